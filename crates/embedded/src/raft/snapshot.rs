//! Streaming the whole state to a member that the log can no longer bring up to date.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::{Error, Result};
use bytes::Bytes;
use openraft::SnapshotMeta;
use openraft::raft::SnapshotResponse;
use openraft::type_config::alias;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::network::{Link, Request};
use super::{Types, Vote};
use crate::disk::{Fault, failed};
use crate::lsm::Lsm;
use crate::state::image::{Dump, Image, Loader};
use crate::store::{Store, history, new_generation};

const PIECE_PATIENCE: Duration = Duration::from_secs(5);
const ATTEMPTS: usize = 3;
/// The receiver writes a checkpoint before it answers, so this grows with the snapshot: a sender
/// that always gave up first would start again for ever.
const INSTALL_PATIENCE: Duration = Duration::from_secs(10);
const INSTALL_PATIENCE_PER_PIECE: Duration = Duration::from_millis(200);
/// A snapshot that has had no piece for this long is abandoned.
const SILENCE: Duration = Duration::from_secs(30);

pub type Snapshot = alias::SnapshotOf<Types, Image>;

pub fn snapshot_of(image: Image) -> Snapshot {
    let (last_log_id, last_membership) = (image.meta.applied, image.meta.members.clone());
    Snapshot { meta: SnapshotMeta { last_log_id, last_membership }, snapshot: image }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Piece {
    snapshot: u64,
    number: u64,
    pub block: Bytes,
}

pub async fn send(
    link: &Link,
    store: &Store,
    vote: Vote,
    image: Image,
) -> Result<SnapshotResponse<Types>> {
    send_history(link, store, image.meta.entries()).await?;
    let (snapshot, mut dump) = (new_generation(), Dump::new(image, true));
    let mut patience = INSTALL_PATIENCE;
    for number in 0.. {
        let block;
        (block, dump) = store.dir.run(move || Ok((dump.next_block()?, dump))).await?;
        let Some(block) = block else { break };
        let piece = Piece { snapshot, number, block: block.into() };
        insist(link, || Request::Piece(piece.clone())).await?;
        patience += INSTALL_PATIENCE_PER_PIECE;
    }
    link.call(Request::Install(snapshot, vote), patience).await
}

/// Sends the entries before `end` that readers hold. Holds may advance meanwhile.
async fn send_history(link: &Link, store: &Store, end: u64) -> Result<()> {
    let mut next = 0;
    while let Some(start) = store.first_held().map(|held| held.max(next)).filter(|at| *at < end) {
        let entries = store.read_entries(start..end).await?;
        let Some(first) = entries.first().map(|entry| entry.log_id.index) else { break };
        let file = history::pack(&entries)?;
        insist(link, || Request::History(first, file.clone())).await?;
        next = first + entries.len() as u64;
    }
    Ok(())
}

/// One lost message should not cost all the pieces before it.
async fn insist(link: &Link, request: impl Fn() -> Request) -> Result<bool> {
    for _ in 1..ATTEMPTS {
        if let Ok(taken) = link.call(request(), PIECE_PATIENCE).await {
            return Ok(taken);
        }
    }
    link.call(request(), PIECE_PATIENCE).await
}

/// The snapshot that is arriving. Its disk spaces go straight into a tree of their own.
#[derive(Default)]
pub struct Inbox(Mutex<Option<Arriving>>);

struct Arriving {
    id: u64,
    pieces: u64,
    heard: Instant,
    loader: Loader,
    lsm: Option<Arc<Lsm>>,
}

fn out_of_turn() -> Error {
    Error::unavailable("a snapshot's earlier pieces are not here; send it again")
}

impl Arriving {
    /// It blocks.
    fn load(mut self, store: &Store, block: &[u8]) -> Result<Self> {
        let mut entries = Vec::new();
        self.loader.load(block, |table, key, value| entries.push((table, key, value)))?;
        let needs_tree =
            !entries.is_empty() || self.loader.is_done() && self.loader.has_disk_tables();
        if needs_tree && self.lsm.is_none() {
            let lsm = Lsm::open(&store.dir, new_generation(), store.options.disk_cache_bytes)?;
            self.lsm.insert(lsm).set_disposable(true);
        }
        if let Some(lsm) = &self.lsm {
            store.dir.disk.admit(Fault::Tables).map_err(failed("write", &store.dir.path))?;
            let mut batch = lsm.batch();
            entries.into_iter().for_each(|(table, key, value)| batch.set(table, key, value));
            batch.commit()?;
        }
        self.pieces += 1;
        Ok(self)
    }

    /// It blocks.
    fn finish(self) -> Result<Image> {
        let mut image = self.loader.finish()?;
        if let Some(lsm) = self.lsm {
            lsm.batch().commit_as(image.meta.entries())?;
            image.base = Some(lsm.snapshot()?);
        }
        Ok(image)
    }
}

impl Inbox {
    pub async fn take(&self, store: &Arc<Store>, piece: Piece) -> Result<()> {
        let (mut slot, heard) = (self.0.lock().await, Instant::now());
        let known = slot.as_ref().filter(|arriving| arriving.id == piece.snapshot);
        let expected = known.map_or(0, |arriving| arriving.pieces);
        if piece.number != expected {
            return if piece.number < expected { Ok(()) } else { Err(out_of_turn()) };
        }
        let (earlier, shared) = (slot.take(), store.clone());
        let load = move || {
            let (id, loader) = (piece.snapshot, Loader::default());
            let new = Arriving { id, pieces: 0, heard, loader, lsm: None };
            let arriving = earlier.filter(|earlier| earlier.id == id).unwrap_or(new);
            Arriving { heard, ..arriving }.load(&shared, &piece.block)
        };
        *slot = Some(store.dir.run(load).await?);
        Ok(())
    }

    pub async fn finish(&self, store: &Store, id: u64) -> Result<Snapshot> {
        let arrived =
            self.0.lock().await.take_if(|arriving| arriving.id == id).ok_or_else(out_of_turn)?;
        store.dir.run(move || arrived.finish()).await.map(snapshot_of)
    }

    pub fn drop_if_abandoned(&self, store: &Store) {
        if let Ok(mut slot) = self.0.try_lock()
            && let Some(abandoned) = slot.take_if(|arriving| arriving.heard.elapsed() > SILENCE)
        {
            store.dir.disk.discard(abandoned);
        }
    }
}
