//! Takes a replicaset in. It is listed as joining first, and gets buckets only once it has the
//! config, all its members vote, and its sequences are divided.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::{Config, Phase, Replicaset};
use bucketry_core::{Error, ReplicasetId, Result};
use bucketry_engine::ClusterIdentity;
use bucketry_rpc::messages::{Edit, GetReport, Sizes};
use bucketry_tasks::{Backoff, deadline_in};
use futures::future::join_all;

use super::ClusterEditor;
use super::attach::TABLE_TIMEOUT;
use super::join_checks::{CONTACT_TIMEOUT, check_distinct};
use crate::catalog;
use crate::catalog::edit;
use crate::member::{Join, Push, is_joining};
use crate::sequences::Division;

pub(super) const JOIN_TIMEOUT: Duration = Duration::from_secs(20);

impl ClusterEditor {
    /// A listed replicaset whose members have all lost their data starts anew without buckets,
    /// and `check` then reports those as lost.
    pub(super) async fn add_replicaset(&self, edit: Edit) -> Result<Arc<Config>> {
        // A removal retires the members, so they are checked only once none can come between.
        let _topology = self.topology.lock().await;
        let (config, kinds) = (&*self.catalog.read().await?, self.member.engine.kinds());
        let mut supposed = config.clone();
        edit::apply(&mut supposed, &edit, kinds)?;
        let Edit::AddReplicaset { name, .. } = &edit else { return Ok(Arc::new(supposed)) };
        let found = self.checks.probe_all(supposed.replicaset_named(name)?, Some(config)).await?;
        check_distinct(found.iter())?;
        let add = |config: &mut Config| {
            edit::apply(config, &edit, kinds)?;
            let mut spaces = found.iter().flat_map(|found| &found.spaces);
            spaces.try_for_each(|space| catalog::spaces::declare(config, space, kinds))
        };
        let excluded = self.exclude_writers().await?;
        self.copy_schema(&*self.catalog.read().await?, supposed.replicaset_named(name)?).await?;
        let config = self.catalog.change(add).await?;
        if let Some(_excluded) = excluded {
            self.installer.install(Some(config.clone())).await?;
        }
        self.complete_join(&config, config.replicaset_named(name)?).await?;
        self.open_for_buckets(&[config.replicaset_named(name)?.id]).await
    }

    /// Finishes the replicasets that `init`, or a coordinator that crashed, left joining.
    pub(super) async fn complete_pending_joins(&self, config: &Arc<Config>) -> Result<()> {
        let pending: Vec<_> = config.replicasets.iter().filter(|each| is_joining(each)).collect();
        let outcomes = join_all(pending.iter().map(|each| self.complete_join(config, each))).await;
        let joined = pending.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok());
        let joined: Vec<_> = joined.map(|(replicaset, _)| replicaset.id).collect();
        if !joined.is_empty() {
            self.open_for_buckets(&joined).await?;
        }
        outcomes.into_iter().collect()
    }

    /// Returns once the replicaset has the config, its first buckets, and all its members voting.
    async fn complete_join(&self, config: &Arc<Config>, replicaset: &Replicaset) -> Result<()> {
        let member = &self.member;
        if self.checks.probe_all(replicaset, Some(config)).await?.iter().all(|found| found.id == 0)
        {
            let own = member.engine.identity().ok_or_else(|| member.not_initialized())?;
            let identity = ClusterIdentity {
                replicaset: replicaset.name.clone(),
                ..ClusterIdentity::clone(&own)
            };
            let join = Join { identity, found_as: replicaset.members.first().cloned() };
            let founder = self.peers.dialer().peer(&replicaset.members[0]);
            founder.rpc(&join, deadline_in(CONTACT_TIMEOUT)).await?;
        }
        let push = Push::new(config, &replicaset.name);
        // On its first config, the replicaset puts every attached table under guard.
        let limit = JOIN_TIMEOUT + TABLE_TIMEOUT * config.attached_tables().count() as u32;
        self.peers.ask(replicaset, &push, limit).await?;
        if is_joining(replicaset) {
            self.copy_shared_tables(config, replicaset).await?;
        }
        self.guard_joining(config, replicaset).await?;
        // Only `init` assigns buckets here, and its replicasets are listed before any shared write.
        if !matches!(&replicaset.phase, Phase::Joining(buckets) if !buckets.is_empty()) {
            self.shared.fill(config, replicaset.id, JOIN_TIMEOUT).await?;
        }
        let (deadline, mut backoff) = (deadline_in(JOIN_TIMEOUT), Backoff::from_millis(2, 100));
        loop {
            let get = GetReport { sizes: Sizes::Omit };
            let report = self.peers.leader_report(replicaset, &get).await.ok();
            let leader = report.and_then(|report| report.leader);
            if leader.is_some_and(|leader| leader.voters.len() >= replicaset.members.len()) {
                return Ok(());
            }
            if !backoff.pause_before(deadline).await {
                return Err(Error::unavailable(format!(
                    "the members of {} are still joining",
                    replicaset.name
                )));
            }
        }
    }

    async fn open_for_buckets(&self, joined: &[ReplicasetId]) -> Result<Arc<Config>> {
        let open = |config: &mut Config| {
            for replicaset in &mut config.replicasets {
                if joined.contains(&replicaset.id) && is_joining(replicaset) {
                    replicaset.phase = Phase::Serving;
                    config.layout = config.version;
                }
            }
            Ok(())
        };
        let divided = self.sequences.divide_sequences(Division::Join(joined)).await?;
        let config = self.catalog.change(open).await?;
        drop(divided);
        self.peers.publish_config(&config).await.ok();
        Ok(config)
    }
}
