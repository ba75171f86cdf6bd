//! Receiving the whole state, on a member that the log can no longer bring up to date.
//!
//! The pieces arrive in order, and a repeated one is ignored. They are gathered beside the present
//! state, which stays in use until the last has arrived.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::{Error, Result};
use bytes::Bytes;
use openraft::SnapshotMeta;
use openraft::type_config::alias;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::log::entry::Types;
use crate::state::image::{Loader, StateImage};
use crate::state::lsm::Lsm;
use crate::store::{MemberStore, new_tree_id};

/// A snapshot that has had no piece for this long is abandoned.
const ABANDON_AFTER: Duration = Duration::from_secs(30);

pub type RaftSnapshot = alias::SnapshotOf<Types, StateImage>;

pub fn snapshot_of(image: StateImage) -> RaftSnapshot {
    let (last_log_id, last_membership) = (image.meta.applied, image.meta.members.clone());
    RaftSnapshot { meta: SnapshotMeta { last_log_id, last_membership }, snapshot: image }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SnapshotPiece {
    pub snapshot: u64,
    pub number: u64,
    pub block: Bytes,
}

/// The snapshot that is arriving. Its disk spaces go straight into a tree of their own.
#[derive(Default)]
pub struct SnapshotReceiver(Mutex<Option<IncomingSnapshot>>);

struct IncomingSnapshot {
    id: u64,
    pieces: u64,
    heard: Instant,
    loader: Loader,
    lsm: Option<Arc<Lsm>>,
}

fn out_of_order() -> Error {
    Error::unavailable("a snapshot's earlier pieces are not here; send it again")
}

impl IncomingSnapshot {
    /// It blocks.
    fn load(mut self, store: &MemberStore, block: &[u8]) -> Result<Self> {
        let mut entries = Vec::new();
        self.loader.load(block, |table, key, value| entries.push((table, key, value)))?;
        let needs_tree =
            !entries.is_empty() || self.loader.is_done() && self.loader.has_disk_tables();
        if needs_tree && self.lsm.is_none() {
            let lsm = Lsm::open(&store.dir, new_tree_id(), store.options.disk_cache_bytes)?;
            self.lsm.insert(lsm).set_disposable(true);
        }
        if let Some(lsm) = &self.lsm {
            #[cfg(feature = "testing")]
            store.dir.disk.check_tables(&store.dir.path)?;
            let mut batch = lsm.batch();
            entries.into_iter().for_each(|(table, key, value)| batch.set(table, key, value));
            batch.commit()?;
        }
        self.pieces += 1;
        Ok(self)
    }

    /// It blocks.
    fn finish(self) -> Result<StateImage> {
        let mut image = self.loader.finish()?;
        if let Some(lsm) = self.lsm {
            lsm.batch().commit_as(image.meta.entries())?;
            image.base = Some(lsm.snapshot()?);
        }
        Ok(image)
    }
}

impl SnapshotReceiver {
    pub async fn take(&self, store: &Arc<MemberStore>, piece: SnapshotPiece) -> Result<()> {
        let (mut slot, heard) = (self.0.lock().await, Instant::now());
        let known = slot.as_ref().filter(|incoming| incoming.id == piece.snapshot);
        let expected = known.map_or(0, |incoming| incoming.pieces);
        if piece.number != expected {
            return if piece.number < expected { Ok(()) } else { Err(out_of_order()) };
        }
        let (earlier, shared) = (slot.take(), store.clone());
        let load = move || {
            let (id, loader) = (piece.snapshot, Loader::default());
            let new = IncomingSnapshot { id, pieces: 0, heard, loader, lsm: None };
            let incoming = earlier.filter(|earlier| earlier.id == id).unwrap_or(new);
            IncomingSnapshot { heard, ..incoming }.load(&shared, &piece.block)
        };
        *slot = Some(store.dir.run(load).await?);
        Ok(())
    }

    pub async fn finish(&self, store: &MemberStore, id: u64) -> Result<RaftSnapshot> {
        let arrived =
            self.0.lock().await.take_if(|incoming| incoming.id == id).ok_or_else(out_of_order)?;
        store.dir.run(move || arrived.finish()).await.map(snapshot_of)
    }

    pub fn drop_if_abandoned(&self, store: &MemberStore) {
        if let Ok(mut slot) = self.0.try_lock()
            && let Some(abandoned) =
                slot.take_if(|incoming| incoming.heard.elapsed() > ABANDON_AFTER)
        {
            store.dir.disk.discard(abandoned);
        }
    }
}
