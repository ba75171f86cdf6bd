//! Removes a replicaset, once it owns nothing, no move names it, and every feed has read its log.
//!
//! That is checked twice, before and after the replicaset is closed to new buckets.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::{Config, PROVEN_IDENTITY, Phase, RemovedReplicaset, Replicaset};
use bucketry_core::journal::Position;
use bucketry_core::record::{BucketState, Record};
use bucketry_core::{BucketId, CATALOG_BUCKET, Error, ErrorKind, Result};
use bucketry_rpc::messages::{GetReport, GetSetup, LeaderReport, Settle, Sizes};
use bucketry_rpc::rpc;
use bucketry_tasks::{Backoff, deadline_in};
use serde::{Deserialize, Serialize};

use super::ClusterEditor;
use crate::catalog::edit::{change_layout, replicaset_mut};
use crate::member::{Push, is_joining};
use crate::sequences::Division;

/// A running feed saves its position in an idle log only now and then.
const FEEDS_TIMEOUT: Duration = Duration::from_secs(6);
const PEER_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a removed replicaset is given to let go of what it holds.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// To a leader.
#[derive(Serialize, Deserialize)]
pub(crate) struct HandedOver {}
rpc!(HandedOver => Position, "handed_over", Cluster, true);

impl ClusterEditor {
    pub(super) async fn remove_replicaset(&self, name: &str) -> Result<Arc<Config>> {
        let _topology = self.topology.lock().await;
        let config = self.catalog.read().await?;
        let leaving = config.replicaset_named(name)?.clone();
        let handed_over = match leaving.phase.is_joining_empty() {
            true => Position::default(),
            false => self.prepare_removal(&config, &leaving).await.map_err(|error| {
                Error::blocked(format!("cannot remove replicaset {name}: {error}"))
            })?,
        };
        let excluded = self.exclude_writers().await?;
        // The leaving database may decide a transaction that another still has prepared.
        let has_decided =
            excluded.is_some() && config.format >= PROVEN_IDENTITY && !is_joining(&leaving);
        for each in config.serving().filter(|_| has_decided) {
            self.peers.ask(each, &Settle {}, PEER_TIMEOUT).await?;
        }
        let remove = |config: &mut Config| {
            let id = change_layout(config, name)?.id;
            config.replicasets.retain(|replicaset| replicaset.id != id);
            config.dedicated.retain(|(_, holder)| *holder != id);
            config.removed.push(RemovedReplicaset { id, name: name.to_owned(), handed_over });
            Ok(())
        };
        let config = self.catalog.change(remove).await?;
        self.peers.publish_config(&config).await.ok();
        drop(excluded);
        // If this fails, the coordinator's routine check divides the sequences later.
        self.sequences.check_sequences().await.ok();
        let push = Push::new(&config, name);
        let limit = if is_joining(&leaving) { PEER_TIMEOUT } else { RELEASE_TIMEOUT };
        match self.peers.ask(&leaving, &push, limit).await {
            Err(error) if !is_joining(&leaving) => Err(Error::of(
                ErrorKind::UnknownOutcome,
                format!(
                    "{name} is removed, but has not confirmed it ({error}); run one of its members once more, or on PostgreSQL its replication slot stays"
                ),
            )),
            _ => Ok(config),
        }
    }

    /// The coordinator tells a removed replicaset only once, so one that may be removed asks.
    pub(crate) async fn watch_for_removal(&self) {
        loop {
            tokio::time::sleep(WATCH_INTERVAL).await;
            let setup = self.member.setup();
            let own = setup.config.replicaset(setup.replicaset);
            if own.is_none_or(|own| own.phase == Phase::Serving) {
                continue;
            }
            let get = GetSetup { known: setup.config.version, wait_ms: 0 };
            for other in setup.config.replicasets.iter().filter(|each| each.id != setup.replicaset)
            {
                if let Ok(Some(newer)) = self.peers.try_ask(other, &get, PEER_TIMEOUT).await
                    && newer.config.replicaset(setup.replicaset).is_none()
                {
                    self.installer.install(Some(newer.config.clone())).await.ok();
                    break;
                }
            }
        }
    }

    /// Closes the replicaset to new buckets, and checks that nothing needs it. If something does,
    /// the coordinator opens it again.
    async fn prepare_removal(&self, config: &Config, leaving: &Replicaset) -> Result<Position> {
        self.check_unneeded(config, leaving).await?;
        let close = |config: &mut Config| {
            replicaset_mut(config, &leaving.name)?.phase = Phase::Leaving;
            Ok(())
        };
        let config = self.catalog.change(close).await?;
        self.peers.push(leaving, &config).await?;
        let handed_over = self.check_unneeded(&config, leaving).await?;
        drop(self.sequences.divide_sequences(Division::Leave(leaving.id)).await?);
        if let Err(error) = self.keep_log_summary(leaving, handed_over).await {
            let replicaset = &leaving.name;
            tracing::warn!(replicaset, %error, "unnamed cursors before its last move will have a gap");
        }
        Ok(handed_over)
    }

    pub(super) async fn reopen_leaving(&self) -> Result<()> {
        let reopen = |config: &mut Config| {
            let leaving = config.replicasets.iter_mut().filter(|each| each.phase == Phase::Leaving);
            leaving.for_each(|replicaset| replicaset.phase = Phase::Serving);
            Ok(())
        };
        self.catalog.change(reopen).await.map(drop)
    }

    /// The leaving replicaset is asked again after the others: a move to it that their records no
    /// longer show is in its own records by then.
    async fn check_unneeded(&self, config: &Config, leaving: &Replicaset) -> Result<Position> {
        if is_joining(leaving) {
            return Err(Error::blocked(
                "it has yet to take its first buckets; bring its members up",
            ));
        }
        check_empty(&self.lead_of(leaving).await?.records)?;
        for other in config.serving().filter(|other| other.id != leaving.id) {
            let records = self.lead_of(other).await?.records;
            if let Some((bucket, _)) =
                records.iter().find(|(_, r)| is_moving(r) && r.peer == leaving.id)
            {
                return Err(Error::blocked(format!(
                    "bucket {bucket} is moving between it and {}; run `bucketry rebalance wait`",
                    other.name
                )));
            }
        }
        let (deadline, mut backoff) = (deadline_in(FEEDS_TIMEOUT), Backoff::from_millis(10, 200));
        loop {
            let lead = self.lead_of(leaving).await?;
            check_empty(&lead.records)?;
            let end = self.peers.ask(leaving, &HandedOver {}, PEER_TIMEOUT).await?;
            let Some(hold) = lead.holds.iter().find(|hold| !hold.lost && hold.position < end)
            else {
                return Ok(end);
            };
            if !backoff.pause_before(deadline).await {
                return Err(Error::blocked(format!(
                    "feed {:?} has not read all of its history; let the feed catch up, or drop it",
                    hold.feed
                )));
            }
        }
    }

    async fn lead_of(&self, replicaset: &Replicaset) -> Result<LeaderReport> {
        let report = self.peers.leader_report(replicaset, &GetReport { sizes: Sizes::Omit }).await;
        report.ok().and_then(|report| report.leader).ok_or_else(|| {
            Error::blocked(format!(
                "replicaset {} is down, so its buckets are unknown; bring it back",
                replicaset.name
            ))
        })
    }
}

fn is_moving(record: &Record) -> bool {
    matches!(record.state, BucketState::Sending | BucketState::Receiving | BucketState::Sent)
}

fn check_empty(records: &[(BucketId, Record)]) -> Result<()> {
    let buckets = |wanted: fn(&Record) -> bool| -> Vec<BucketId> {
        records.iter().filter(|(_, record)| wanted(record)).map(|(bucket, _)| *bucket).collect()
    };
    let drain = "set its weight to 0 and run `bucketry rebalance wait`";
    let owned = buckets(Record::is_owned);
    let pinned = buckets(|record| record.is_owned() && record.pinned);
    let why = match (&owned[..], &pinned[..]) {
        ([CATALOG_BUCKET], _) => format!("it still owns the catalog bucket; {drain}"),
        ([_, ..], pinned) => {
            let count = owned.iter().filter(|bucket| **bucket != CATALOG_BUCKET).count();
            let pins = &pinned[..pinned.len().min(10)];
            let pins = (!pins.is_empty()).then(|| format!("unpin the pinned {pins:?}, "));
            format!("it still owns {count} buckets; {}{drain}", pins.unwrap_or_default())
        }
        _ => match (buckets(is_moving).first(), buckets(|r| r.state == BucketState::Stale).first())
        {
            (Some(bucket), _) => {
                format!("bucket {bucket} is still moving; run `bucketry rebalance wait`")
            }
            (_, Some(bucket)) => {
                format!("it has a stale copy of bucket {bucket}; run `bucketry check --repair`")
            }
            _ => return Ok(()),
        },
    };
    Err(Error::blocked(why))
}
