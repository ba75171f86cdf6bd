//! What the replicasets report, and the layout that follows from it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::{BalanceBy, Config, Phase, Replicaset};
use bucketry_core::placement::latest_records;
use bucketry_core::record::{BucketState, Record};
use bucketry_core::{BucketId, CATALOG_BUCKET, Error, ReplicasetId, Result};
use bucketry_rpc::messages::{GetReport, LeaderReport, Report, Sizes};
use bucketry_rpc::survey::{Next, ask_members};
use bucketry_tasks::deadline_in;
use futures::future::join_all;

use super::planner::{self, Bucket, Goal, Holder, Mobility, Plan};
use crate::member::Member;

const REPORT_PATIENCE: Duration = Duration::from_secs(2);

/// Reports are taken at slightly different moments, so a bucket can show on both sides of a move.
pub(super) struct Survey {
    pub config: Arc<Config>,
    /// Of each leader, or why there is none.
    pub reports: BTreeMap<ReplicasetId, Result<Report>>,
    /// By bucket, the record that tells most about where it is, and who has that record.
    latest: Vec<Option<(ReplicasetId, Record)>>,
}

impl Member {
    /// The report of a replicaset's leader.
    pub(crate) async fn survey_one(
        &self,
        replicaset: &Replicaset,
        get: &GetReport,
    ) -> Result<Report> {
        let (dialer, deadline) = (self.neighbours.dialer(), deadline_in(REPORT_PATIENCE));
        let cluster = self.engine.identity().map(|own| own.cluster.clone());
        let mut has_followed = false;
        let mut failure = Error::unavailable("it has no leader");
        let report = ask_members(dialer, &replicaset.members, get, deadline, |_, answer| {
            match answer {
                Ok(report)
                    if (&report.cluster, &report.replicaset) != (&cluster, &replicaset.name) =>
                {
                    failure = Error::unavailable(
                        "a member has lost its data, or another answers at its address",
                    );
                }
                Ok(report) if report.leader.is_some() => return Next::Finish(report),
                // A member that was removed leads on until it hears of that.
                Ok(Report { follows: Some(leader), .. })
                    if !has_followed && !replicaset.members.contains(&leader) =>
                {
                    has_followed = true;
                    return Next::AlsoAsk(leader);
                }
                Ok(_) => {}
                Err(error) => failure = error,
            }
            Next::Wait
        });
        report.await.ok_or(failure)
    }
}

impl Survey {
    pub(super) async fn take(member: &Member, config: Arc<Config>, with_sizes: bool) -> Self {
        let sized = with_sizes || config.rebalancer.balance_by == BalanceBy::Bytes;
        let get = GetReport { sizes: if sized { Sizes::Estimate } else { Sizes::Omit } };
        let reports =
            join_all(config.replicasets.iter().map(|each| member.survey_one(each, &get))).await;
        let reports =
            config.replicasets.iter().map(|replicaset| replicaset.id).zip(reports).collect();
        let mut survey = Self { config, reports, latest: Vec::new() };
        survey.latest = latest_records(survey.config.bucket_count, survey.records());
        survey
    }

    pub(super) fn leads(&self) -> impl Iterator<Item = (ReplicasetId, &LeaderReport)> {
        self.reports
            .iter()
            .filter_map(|(id, report)| Some((*id, report.as_ref().ok()?.leader.as_ref()?)))
    }

    pub(super) fn records(&self) -> impl Iterator<Item = (ReplicasetId, BucketId, Record)> {
        self.leads().flat_map(|(id, lead)| {
            lead.records.iter().map(move |(bucket, record)| (id, *bucket, *record))
        })
    }

    /// The owners whose bucket has a newer record elsewhere: stale, or merely reported earlier.
    pub(super) fn superseded(&self) -> impl Iterator<Item = (ReplicasetId, BucketId, Record)> {
        self.records().filter(|(_, bucket, record)| {
            let latest = self.latest.get(*bucket as usize).copied().flatten();
            latest.is_some_and(|(_, latest)| record.is_superseded_by(&latest))
        })
    }

    /// The buckets that nobody owns or is moving.
    pub(super) fn homeless(&self) -> BTreeSet<BucketId> {
        use BucketState::*;
        let is_home =
            |(_, record): (_, Record)| matches!(record.state, Active | Sending | Receiving | Sent);
        let buckets = (0..).zip(&self.latest);
        buckets
            .filter(|(_, latest)| !latest.is_some_and(is_home))
            .map(|(bucket, _)| bucket)
            .collect()
    }

    pub(super) fn is_available(&self, replicaset: &Replicaset) -> bool {
        let answers = self.reports.get(&replicaset.id).is_some_and(Result::is_ok);
        answers && !replicaset.locked && replicaset.phase == Phase::Serving
    }

    /// A bucket on its way counts as arrived.
    pub(super) fn plan(&self, threshold: f64) -> Plan {
        let available = self.config.replicasets.iter().filter(|each| self.is_available(each));
        let holder = |each: &Replicaset| {
            (each.id, Holder { id: each.id, weight: each.weight, buckets: Vec::new() })
        };
        let mut holders: BTreeMap<_, _> = available.map(holder).collect();
        let (mut bytes, mut resting) = (vec![0; self.latest.len()], BTreeSet::new());
        for (id, lead) in self.leads() {
            for (bucket, _, size) in &lead.sizes {
                bytes
                    .get_mut(*bucket as usize)
                    .into_iter()
                    .for_each(|most| *most = *size.max(most));
            }
            resting.extend(
                lead.failed_moves.iter().filter(|s| s.is_backing_off).map(|s| (id, s.bucket)),
            );
            resting.extend(lead.moves.iter().map(|running| (id, running.bucket)));
        }
        for (id, latest) in (0..).zip(&self.latest).skip(1) {
            let Some((at, record)) = *latest else { continue };
            let (home, mobility) = match record.state {
                BucketState::Active if record.pinned || record.placed == self.config.layout => {
                    (at, Mobility::Fixed)
                }
                BucketState::Active if resting.contains(&(at, id)) => (at, Mobility::Delayed),
                BucketState::Active => (at, Mobility::Free),
                BucketState::Receiving => (at, Mobility::Fixed),
                _ => (record.peer, Mobility::Fixed),
            };
            let bucket = Bucket { id, bytes: bytes[id as usize], mobility };
            holders.entry(home).and_modify(|holder| holder.buckets.push(bucket));
        }
        let by_bytes = self.config.rebalancer.balance_by == BalanceBy::Bytes;
        planner::plan(&holders.into_values().collect::<Vec<_>>(), Goal { by_bytes, threshold })
    }

    /// The catalog leaves a replicaset of weight 0, for the weightiest that can take it.
    pub(super) fn catalog_route(&self) -> Option<(ReplicasetId, ReplicasetId)> {
        let (from, record) = self.latest[CATALOG_BUCKET as usize]?;
        let available =
            || self.config.replicasets.iter().rev().filter(|each| self.is_available(each));
        let draining = available().any(|each| each.id == from && each.weight == 0.0);
        let to = available()
            .filter(|each| each.weight > 0.0)
            .max_by(|a, b| a.weight.total_cmp(&b.weight))?;
        (draining && record.state == BucketState::Active).then_some((from, to.id))
    }
}
