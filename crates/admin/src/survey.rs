//! What all members say at about one moment.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::{Config, Replicaset};
use bucketry_core::placement::{self, BucketRecords};
use bucketry_core::{BucketId, Error, ErrorKind, Result};
use bucketry_routing::Routing;
use bucketry_rpc::messages::{GetReport, GetSetup, LeaderReport, Report, Sizes};
use bucketry_rpc::survey::{Next, ask_members};
use bucketry_tasks::deadline_in;
use futures::future::join_all;
use tokio::time::Instant;

/// How long a member may take to report before it counts as down.
pub(crate) const PATIENCE: Duration = Duration::from_secs(3);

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
        let request = GetReport { sizes: scope.sizes };
        let mut site = Self { replicaset: replicaset.clone(), reports: Vec::new() };
        ask_members(routing.dialer(), &replicaset.members, &request, by, |address, report| {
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
            site.reports.push((address, report));
            if scope.everyone || site.lead().is_none() { Next::Wait } else { Next::Finish(()) }
        })
        .await;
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
    fn leading(&self) -> Option<(&str, &LeaderReport)> {
        let leads = self.answers().filter_map(|(at, report)| Some((at, report.leader.as_ref()?)));
        leads.max_by_key(|(_, lead)| lead.term)
    }

    pub(crate) fn leader(&self) -> Option<&str> {
        self.leading().map(|(address, _)| address)
    }

    pub(crate) fn lead(&self) -> Option<&LeaderReport> {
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

    pub(crate) fn leads(&self) -> impl Iterator<Item = (&Replicaset, &LeaderReport)> {
        self.sites.iter().filter_map(|site| Some((&site.replicaset, site.lead()?)))
    }

    pub(crate) fn leaderless(&self) -> impl Iterator<Item = &Site> {
        self.sites.iter().filter(|site| site.lead().is_none())
    }

    /// Every bucket's records, the catalog's first.
    pub(crate) fn records(&self) -> Vec<BucketRecords> {
        let reported = self.leads().flat_map(|(replicaset, lead)| {
            lead.records.iter().map(|(bucket, record)| (replicaset.id, *bucket, *record))
        });
        placement::all_records(self.config.bucket_count, reported)
    }
}

/// Sorts buckets into groups, so that a thousand of one kind make one line.
pub(crate) fn group<K: Ord>(
    buckets: impl IntoIterator<Item = (K, BucketId)>,
) -> impl Iterator<Item = (K, bucketry_core::ranges::BucketRanges)> {
    let mut groups: BTreeMap<K, Vec<BucketId>> = BTreeMap::new();
    buckets.into_iter().for_each(|(key, bucket)| groups.entry(key).or_default().push(bucket));
    groups.into_iter().map(|(key, buckets)| (key, buckets.into_iter().collect()))
}
