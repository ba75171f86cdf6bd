//! Brings each replicaset's copy of the shared spaces to the latest version.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::{Config, Replicaset};
use bucketry_core::internal::SHARED_VERSION;
use bucketry_core::journal::{Op, OpWriter, Ops, Origin};
use bucketry_core::msgpack::Token;
use bucketry_core::space::SpaceDef;
use bucketry_core::{
    Error, ErrorKind, LOCAL_BUCKET, ReplicasetId, Result, SHARED_BUCKET, key, value,
};
use bucketry_engine::{Access, EngineTxn, Entry, Scan};
use bucketry_rpc::rpc;
use bytes::Bytes;
use futures::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::changes::{LogEntry, Version};
use crate::member::{BucketOwners, LocalMember, PeerClients};
use crate::term::ServingTerm;

/// To a leader: replaces the version `from` of its copies. Returns the version that they then have.
#[derive(Serialize, Deserialize)]
pub(crate) struct UpdateCopy {
    from: Version,
    to: Version,
    /// The operations give all rows, and not only those that have changed.
    is_whole: bool,
    ops: Bytes,
    config_version: u64,
}
rpc!(UpdateCopy => Version, "update_copy", Cluster, true);

/// To the owner of the shared rows: gives them to a replicaset that the config lists.
#[derive(Serialize, Deserialize)]
pub(crate) struct CopyShared {
    pub config: Arc<Config>,
    pub to: ReplicasetId,
}
rpc!(CopyShared => (), "copy_shared", Cluster, true);

#[derive(Serialize, Deserialize)]
struct VersionRow {
    id: u8,
    version: Version,
}

pub(crate) struct SharedCopies {
    pub member: LocalMember,
    pub peers: Arc<PeerClients>,
    pub owners: Arc<BucketOwners>,
    pub serving: ServingTerm,
    /// The version that each replicaset had last. Its lock puts that one's updates in order.
    pub known: Mutex<BTreeMap<ReplicasetId, Arc<tokio::sync::Mutex<Version>>>>,
}

async fn all_rows(txn: &mut dyn EngineTxn, space: &Arc<SpaceDef>) -> Result<Vec<Entry>> {
    let (mut rows, mut scan) = (Vec::new(), Scan::prefixed(None, &[], usize::MAX));
    loop {
        let page = txn.scan(space, &scan).await?;
        let Some(last) = page.last() else { return Ok(rows) };
        scan = scan.after(&last.key);
        rows.extend(page);
        tokio::task::yield_now().await;
    }
}

impl SharedCopies {
    /// Returns once every replicaset has the writes that are committed by now.
    pub(crate) async fn publish(&self, deadline: Instant) -> Result<()> {
        let config = self.member.setup().config.clone();
        let updates = join_all(config.replicasets.iter().map(|to| self.update(to, deadline))).await;
        updates.into_iter().collect::<Result<()>>().map_err(|error| {
            let context = "the write is committed, but has yet to reach every replicaset";
            error.as_kind(ErrorKind::UnknownOutcome).within(context)
        })
    }

    /// Has the rows' owner fill a joining replicaset. The config goes along, so that the owner
    /// also sends that replicaset every later write.
    pub(crate) async fn fill(
        &self,
        config: &Arc<Config>,
        to: ReplicasetId,
        limit: Duration,
    ) -> Result<()> {
        if config.shared_spaces().next().is_none() {
            return Ok(());
        }
        self.owners.ask(SHARED_BUCKET, &CopyShared { config: config.clone(), to }, limit).await
    }

    pub(crate) async fn update(&self, to: &Replicaset, deadline: Instant) -> Result<()> {
        let known = self.known.lock().entry(to.id).or_default().clone();
        let update = async {
            let mut known = known.lock().await;
            loop {
                let update = self.difference(*known).await?;
                *known = self.peers.ask(to, &update, deadline - Instant::now()).await?;
                if *known == update.to {
                    return Ok(());
                }
            }
        };
        let late = |_| Error::unavailable(format!("replicaset {} did not answer in time", to.name));
        timeout_at(deadline, update).await.map_err(late)?
    }

    /// The rows are read after `from` was seen, so no copy is ever taken back.
    async fn difference(&self, from: Version) -> Result<UpdateCopy> {
        let mut txn = self.serving.records()?.admit(SHARED_BUCKET, Access::Read).await?;
        let config = self.member.setup().config.clone();
        let latest = LogEntry::latest(&mut *txn, &config).await?;
        let changed = latest.keys_since(from, &mut *txn, &config).await?;
        let (mut ops, mut writer) = (Vec::new(), OpWriter::default());
        for (space, copy) in config.shared_spaces() {
            let mut push = |key: &[u8], after: Option<&[u8]>| {
                writer.push(&mut ops, (&**copy).into(), Op::Row { key, before: None, after });
            };
            let Some(changed) = &changed else {
                all_rows(&mut *txn, space)
                    .await?
                    .iter()
                    .for_each(|it| push(&it.key, Some(&it.row)));
                continue;
            };
            for (_, key) in changed.range((space.id, Bytes::new())..(space.id + 1, Bytes::new())) {
                push(key, txn.get(space, key).await?.as_deref());
            }
        }
        txn.commit().await?;
        let (to, is_whole) = (latest.version(), changed.is_none());
        Ok(UpdateCopy { from, to, is_whole, ops: ops.into(), config_version: config.version })
    }

    pub(crate) async fn apply(&self, update: UpdateCopy) -> Result<Version> {
        self.member.check_version(update.config_version)?;
        let mut txn =
            self.serving.records()?.admit(LOCAL_BUCKET, Access::Write(Origin::View)).await?;
        let config = self.member.setup().config.clone();
        let (versions, version_key) =
            (config.space_named(SHARED_VERSION)?, key::of(&[Token::Int(1)]));
        let stored = txn.get(versions, &version_key).await?;
        let own = stored.map(|row| value::decode::<VersionRow>(&row)).transpose()?;
        let own = own.map_or(Version::default(), |row| row.version);
        if own != update.from || own == update.to {
            return txn.rollback().await.map(|()| own);
        }
        let mut surplus = BTreeMap::new();
        for (_, copy) in config.shared_spaces().filter(|_| update.is_whole) {
            let rows = all_rows(&mut *txn, copy).await?.into_iter();
            surplus.extend(rows.map(|entry| ((copy.id, entry.key), (copy, entry.row))));
        }
        for op in Ops::new(&update.ops) {
            if let (tag, Op::Row { key, after, .. }) = op?
                && let Some(copy) = config.space(tag.id)
            {
                let old = surplus.remove(&(tag.id, update.ops.slice_ref(key)));
                if old.is_none_or(|(_, old)| Some(&old[..]) != after) {
                    txn.write(copy, key.to_vec(), after.map(|row| update.ops.slice_ref(row)))
                        .await?;
                }
            }
            tokio::task::coop::consume_budget().await;
        }
        for ((_, key), (copy, _)) in surplus {
            txn.write(copy, key.to_vec(), None).await?;
        }
        let row = value::encode(&VersionRow { id: 1, version: update.to })?;
        txn.write(versions, version_key, Some(row.into())).await?;
        txn.commit().await.map(|()| update.to)
    }
}
