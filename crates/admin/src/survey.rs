//! Collects the reports of all members at about one moment.
//!
//! A member that does not answer is part of the result, so a survey works on a damaged cluster. If
//! a member has a newer config with other replicasets, the survey is taken again with that.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::{Config, Replicaset};
use bucketry_core::placement::{self, BucketRecords};
use bucketry_core::ranges::BucketRanges;
use bucketry_core::{BucketId, Error, ErrorKind, Result};
use bucketry_routing::Routing;
use bucketry_rpc::messages::{GetReport, GetSetup, LeaderReport, Report, Sizes};
use bucketry_rpc::survey::{Next, ask_members};
use bucketry_tasks::{Backoff, deadline_in};
use futures::future::join_all;
use tokio::time::Instant;

use crate::Admin;

/// How long a member may take to report before it counts as down.
pub(crate) const REPORT_TIMEOUT: Duration = Duration::from_secs(3);

/// A replicaset, and its members' reports.
pub(crate) struct ReplicasetSurvey {
    pub(crate) replicaset: Replicaset,
    /// Each member's report, which is `Blocked` where another replicaset's member answers.
    pub(crate) reports: Vec<(String, Result<Report>)>,
}

pub(crate) struct ClusterSurvey {
    pub(crate) config: Arc<Config>,
    pub(crate) replicasets: Vec<ReplicasetSurvey>,
}

/// How much to ask, and of whom.
#[derive(Clone, Copy)]
pub(crate) struct SurveyScope {
    pub(crate) sizes: Sizes,
    /// Whether to wait for a replicaset's other members once its leader has answered.
    pub(crate) everyone: bool,
}

impl ReplicasetSurvey {
    pub(crate) async fn take(routing: &Routing, replicaset: &Replicaset) -> Self {
        let scope = SurveyScope { sizes: Sizes::Omit, everyone: true };
        Self::take_by(routing, replicaset, scope, deadline_in(REPORT_TIMEOUT)).await
    }

    async fn take_by(
        routing: &Routing,
        replicaset: &Replicaset,
        scope: SurveyScope,
        by: Instant,
    ) -> Self {
        let cluster = &routing.config().cluster;
        let request = GetReport { sizes: scope.sizes };
        let mut survey = Self { replicaset: replicaset.clone(), reports: Vec::new() };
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
            survey.reports.push((address, report));
            if scope.everyone || survey.leader_report().is_none() {
                Next::Wait
            } else {
                Next::Finish(())
            }
        })
        .await;
        let members = &replicaset.members;
        survey.reports.sort_by_key(|(address, _)| members.iter().position(|m| m == address));
        survey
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
        let leaders = self.answers().filter_map(|(at, report)| Some((at, report.leader.as_ref()?)));
        leaders.max_by_key(|(_, leader)| leader.term)
    }

    pub(crate) fn leader(&self) -> Option<&str> {
        self.leading().map(|(address, _)| address)
    }

    pub(crate) fn leader_report(&self) -> Option<&LeaderReport> {
        self.leading().map(|(_, leader)| leader)
    }

    /// Whether a member votes; `None` if there is no leader to say.
    pub(crate) fn votes(&self, member: &str) -> Option<bool> {
        self.leader_report().map(|leader| leader.voters.iter().any(|voter| voter == member))
    }

    /// Whether enough members are up that one of them should lead in a moment.
    pub(crate) fn is_electing(&self) -> bool {
        self.leader_report().is_none() && 2 * self.answers().count() > self.replicaset.members.len()
    }
}

impl ClusterSurvey {
    /// Each member gets `timeout` to answer. It fails only if the caller may not ask.
    pub(crate) async fn take(
        routing: &Routing,
        scope: SurveyScope,
        timeout: Duration,
    ) -> Result<Self> {
        routing.require_native()?;
        let survey = Self::of_known_members(routing, scope, timeout).await;
        if survey.answers().next().is_none() {
            let reports = survey.replicasets.iter().flat_map(|each| &each.reports);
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
        let Ok(Some(setup)) = peer.rpc(&request, deadline_in(REPORT_TIMEOUT)).await else {
            return Ok(survey);
        };
        let config = routing.adopt(setup.config.clone());
        if config.replicasets == survey.config.replicasets {
            return Ok(Self { config, ..survey });
        }
        Ok(Self::of_known_members(routing, scope, timeout).await)
    }

    async fn of_known_members(routing: &Routing, scope: SurveyScope, timeout: Duration) -> Self {
        let (config, by) = (routing.config(), deadline_in(timeout));
        let surveys =
            config.replicasets.iter().map(|r| ReplicasetSurvey::take_by(routing, r, scope, by));
        let replicasets = join_all(surveys).await;
        Self { config, replicasets }
    }

    pub(crate) fn answers(&self) -> impl Iterator<Item = (&str, &Report)> {
        self.replicasets.iter().flat_map(ReplicasetSurvey::answers)
    }

    pub(crate) fn leader_reports(&self) -> impl Iterator<Item = (&Replicaset, &LeaderReport)> {
        self.replicasets.iter().filter_map(|each| Some((&each.replicaset, each.leader_report()?)))
    }

    pub(crate) fn leaderless(&self) -> impl Iterator<Item = &ReplicasetSurvey> {
        self.replicasets.iter().filter(|each| each.leader_report().is_none())
    }

    /// Every bucket's records, the catalog's first.
    pub(crate) fn records(&self) -> Vec<BucketRecords> {
        let reported = self.leader_reports().flat_map(|(replicaset, leader)| {
            leader.records.iter().map(|(bucket, record)| (replicaset.id, *bucket, *record))
        });
        placement::all_records(self.config.bucket_count, reported)
    }
}

impl Admin {
    /// The time for one survey of a check or a repair, in which members may count their rows.
    pub(crate) fn survey_timeout(&self) -> Duration {
        self.timeout.max(REPORT_TIMEOUT)
    }

    /// Waits until the timeout for every replicaset to have a leader.
    pub(crate) async fn survey_leaders(&self, sizes: Sizes) -> Result<ClusterSurvey> {
        let (mut backoff, deadline) = (Backoff::from_millis(20, 1000), self.deadline());
        loop {
            let scope = SurveyScope { sizes, everyone: false };
            let survey = ClusterSurvey::take(&self.routing, scope, self.survey_timeout()).await?;
            if survey.leaderless().next().is_none() || !backoff.pause_before(deadline).await {
                return Ok(survey);
            }
        }
    }
}

/// A member gets its config with its replicaset's data, so one without a config is empty.
pub(crate) fn has_data(report: &Report) -> bool {
    report.version > 0
}

/// Sorts buckets into groups, so that a thousand of one kind make one line.
pub(crate) fn group<K: Ord>(
    buckets: impl IntoIterator<Item = (K, BucketId)>,
) -> impl Iterator<Item = (K, BucketRanges)> {
    let mut groups: BTreeMap<K, Vec<BucketId>> = BTreeMap::new();
    buckets.into_iter().for_each(|(key, bucket)| groups.entry(key).or_default().push(bucket));
    groups.into_iter().map(|(key, buckets)| (key, buckets.into_iter().collect()))
}
