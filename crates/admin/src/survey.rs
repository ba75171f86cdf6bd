//! What all members say at about one moment.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::{Config, Replicaset};
use bucketry_core::record::Record;
use bucketry_core::{BucketId, Error, ErrorKind, ReplicasetId, Result};
use bucketry_routing::Routing;
use bucketry_rpc::messages::{GetReport, GetSetup, Lead, Report, Sizes};
use bucketry_tasks::deadline_in;
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use tokio::time::Instant;

/// How long a member may take to report before it counts as down.
pub(crate) const PATIENCE: Duration = Duration::from_secs(3);

/// One bucket's records, by replicaset.
pub(crate) type Records = BTreeMap<ReplicasetId, Record>;

/// A replicaset, and its members' reports.
pub(crate) struct Site {
    pub(crate) replicaset: Replicaset,
    /// `Blocked` where another replicaset's member answers.
    pub(crate) reports: Vec<(String, Result<Report>)>,
}

pub(crate) struct Survey {
    pub(crate) config: Arc<Config>,
    pub(crate) sites: Vec<Site>,
}

/// How much to ask, and of whom.
#[derive(Clone, Copy)]
pub(crate) struct Scope {
    pub(crate) sizes: Sizes,
    /// Otherwise a replicaset's other members are not waited for once its leader has answered.
    pub(crate) everyone: bool,
}

impl Site {
    pub(crate) async fn glance(routing: &Routing, replicaset: &Replicaset) -> Self {
        let scope = Scope { sizes: Sizes::Omit, everyone: true };
        Self::visit(routing, replicaset, scope, deadline_in(PATIENCE)).await
    }

    async fn visit(routing: &Routing, replicaset: &Replicaset, scope: Scope, by: Instant) -> Self {
        let cluster = &routing.config().cluster;
        let ask = |address: String| async move {
            let request = GetReport { sizes: scope.sizes };
            let report = routing.dialer().peer(&address).rpc(&request, by).await;
            let report = report.and_then(|report| match &report.cluster {
                Some(other) if other != cluster => {
                    Err(Error::blocked("a member of another cluster listens there"))
                }
                _ if report.replicaset != replicaset.name => Err(Error::blocked(format!(
                    "a member of replicaset {} listens there",
                    report.replicaset
                ))),
                _ => Ok(report),
            });
            (address, report)
        };
        let mut answers: FuturesUnordered<_> =
            replicaset.members.iter().cloned().map(ask).collect();
        let mut site = Self { replicaset: replicaset.clone(), reports: Vec::new() };
        while (scope.everyone || site.lead().is_none())
            && let Some(answer) = answers.next().await
        {
            site.reports.push(answer);
        }
        let members = &replicaset.members;
        site.reports.sort_by_key(|(address, _)| members.iter().position(|m| m == address));
        site
    }

    pub(crate) fn answers(&self) -> impl Iterator<Item = (&str, &Report)> {
        self.reports
            .iter()
            .filter_map(|(address, report)| Some((&**address, report.as_ref().ok()?)))
    }

    pub(crate) fn report_of(&self, member: &str) -> Option<&Report> {
        self.answers().find(|(address, _)| *address == member).map(|(_, report)| report)
    }

    /// A deposed leader may not know yet, so the highest term counts.
    fn leading(&self) -> Option<(&str, &Lead)> {
        let leads = self.answers().filter_map(|(at, report)| Some((at, report.lead.as_ref()?)));
        leads.max_by_key(|(_, lead)| lead.term)
    }

    pub(crate) fn leader(&self) -> Option<&str> {
        self.leading().map(|(address, _)| address)
    }

    pub(crate) fn lead(&self) -> Option<&Lead> {
        self.leading().map(|(_, lead)| lead)
    }

    /// `None` without a leader to say.
    pub(crate) fn votes(&self, member: &str) -> Option<bool> {
        self.lead().map(|lead| lead.voters.iter().any(|voter| voter == member))
    }

    /// Whether enough members are up that one of them should lead in a moment.
    pub(crate) fn is_electing(&self) -> bool {
        self.lead().is_none() && 2 * self.answers().count() > self.replicaset.members.len()
    }
}

impl Survey {
    /// Each member gets `patience` to answer. It fails only if the caller may not ask.
    pub(crate) async fn take(routing: &Routing, scope: Scope, patience: Duration) -> Result<Self> {
        routing.require_native()?;
        let survey = Self::of_known_members(routing, scope, patience).await;
        if survey.answers().next().is_none() {
            let reports = survey.sites.iter().flat_map(|site| &site.reports);
            let mut errors = reports.filter_map(|(_, report)| report.as_ref().err());
            if let Some(denied) = errors.find(|error| error.kind() == ErrorKind::AccessDenied) {
                return Err(denied.clone());
            }
        }
        let known = survey.config.version;
        let newest = survey.answers().max_by_key(|(_, report)| report.version);
        let Some((address, _)) = newest.filter(|(_, report)| report.version > known) else {
            return Ok(survey);
        };
        let (peer, request) = (routing.dialer().peer(address), GetSetup { known, wait_ms: 0 });
        let Ok(Some(setup)) = peer.rpc(&request, deadline_in(PATIENCE)).await else {
            return Ok(survey);
        };
        let config = routing.adopt(setup.config.clone());
        if config.replicasets == survey.config.replicasets {
            return Ok(Self { config, ..survey });
        }
        Ok(Self::of_known_members(routing, scope, patience).await)
    }

    async fn of_known_members(routing: &Routing, scope: Scope, patience: Duration) -> Self {
        let (config, by) = (routing.config(), deadline_in(patience));
        let visits = config.replicasets.iter().map(|r| Site::visit(routing, r, scope, by));
        let sites = join_all(visits).await;
        Self { config, sites }
    }

    pub(crate) fn answers(&self) -> impl Iterator<Item = (&str, &Report)> {
        self.sites.iter().flat_map(Site::answers)
    }

    pub(crate) fn leads(&self) -> impl Iterator<Item = (&Replicaset, &Lead)> {
        self.sites.iter().filter_map(|site| Some((&site.replicaset, site.lead()?)))
    }

    pub(crate) fn leaderless(&self) -> impl Iterator<Item = &Site> {
        self.sites.iter().filter(|site| site.lead().is_none())
    }

    /// Every bucket's records, the catalog's first.
    pub(crate) fn records(&self) -> Vec<Records> {
        let mut all = vec![Records::new(); self.config.bucket_count as usize + 1];
        for (replicaset, lead) in self.leads() {
            for (bucket, record) in &lead.records {
                if let Some(records) = all.get_mut(*bucket as usize) {
                    records.insert(replicaset.id, *record);
                }
            }
        }
        all
    }
}

/// The replicaset that owns a bucket, or is about to. Records from different moments may show
/// two owners or none; the newest tells.
pub(crate) fn holder(records: &Records) -> Option<ReplicasetId> {
    let owners = records.iter().filter(|(_, record)| record.is_owned());
    let owner = owners.max_by_key(|(id, r)| (r.epoch(), r.peer != 0, std::cmp::Reverse(**id)));
    owner.map(|(id, _)| *id).or_else(|| heir(records))
}

/// The target of a hand-over that is committed and only waits to be activated.
pub(crate) fn heir(records: &Records) -> Option<ReplicasetId> {
    use bucketry_core::record::BucketState::*;
    let handed_over = |(&target, received): (&ReplicasetId, &Record)| {
        let sent = records.get(&received.peer).filter(|_| received.state == Receiving)?;
        let same_move = (sent.generation, sent.peer) == (received.generation, target);
        let complete = sent.last_chunk == received.last_chunk;
        (matches!(sent.state, Sent | Garbage | Gone) && same_move && complete).then_some(target)
    };
    records.iter().find_map(handed_over)
}

/// Sorts buckets into groups, so that a thousand of one kind make one line.
pub(crate) fn group<K: Ord>(
    buckets: impl IntoIterator<Item = (K, BucketId)>,
) -> impl Iterator<Item = (K, bucketry_core::ranges::BucketRanges)> {
    let mut groups: BTreeMap<K, Vec<BucketId>> = BTreeMap::new();
    buckets.into_iter().for_each(|(key, bucket)| groups.entry(key).or_default().push(bucket));
    groups.into_iter().map(|(key, buckets)| (key, buckets.into_iter().collect()))
}
