//! The log and the state together, and the background work that keeps both bounded.
//!
//! The log alone would grow without end, and take ever longer to replay. So disk tables are flushed
//! to the LSM tree (`flush`), the rest of the state is written to a checkpoint, and the segments
//! that neither a restart nor a reader needs are removed (`trim`). A restart loads the checkpoint
//! and replays the log from there (`open`).
//!
//! The order is fixed: entries are synced before a flush stores their rows, the flush is stored
//! before the checkpoint that names it, and the log is trimmed only up to the checkpoint.

pub mod checkpoint;
mod checksums;
mod compact;
mod flush;
pub mod history;
mod open;
pub mod read;
mod trim;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bucketry_core::alert::Alert;
use bucketry_core::{BucketId, Result};
use bucketry_tasks::Tasks;
use checkpoint::LsmRef;
use checksums::ImageRequests;
use history::History;
use openraft::{EntryPayload, LogIdOptionExt};
use tokio::sync::{Mutex, Notify};

use crate::files::{Dir, Retrier};
use crate::log::RaftLog;
use crate::log::entry::LogEntry;
use crate::options::Options;
use crate::state::AppliedState;
use crate::state::image::StateImage;
use crate::state::lsm::Flush;
use crate::state::per_bucket::check_bucket;

/// How often background work looks for something to do.
pub const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A larger entry takes too long to apply on a tokio worker.
const APPLIED_IN_PLACE_BYTES: usize = 2 << 20;

struct FlushProgress {
    tables: LsmRef,
    /// The last write failed, and fjall takes no more until it is reopened.
    is_poisoned: bool,
    /// This flush has begun, and is not known to be stored.
    begun: Option<Arc<Flush>>,
    /// Where the sweep goes on, if there may be anything to sweep.
    sweep: Option<Vec<u8>>,
}

impl FlushProgress {
    fn new(tables: LsmRef) -> Self {
        Self { tables, sweep: (tables.entries > 0).then(Vec::new), is_poisoned: false, begun: None }
    }
}

pub struct MemberStore {
    pub options: Options,
    pub dir: Arc<Dir>,
    pub log: Arc<RaftLog>,
    pub state: AppliedState,
    /// Staging a large entry holds this, as does a flush's start or end, which would invalidate it.
    staging: Arc<Mutex<()>>,
    pub history: Arc<History>,
    image_requests: ImageRequests,
    /// Writing a checkpoint holds this lock. Its value is the size of the last checkpoint.
    checkpointing: Mutex<u64>,
    /// How many entries the stored checkpoint reflects.
    checkpointed: AtomicU64,
    checkpoint_retrier: Retrier,
    /// Writing the LSM tree holds this lock, which is taken after `checkpointing`.
    flusher: Mutex<FlushProgress>,
    flush_retrier: Retrier,
    wake_flusher: Notify,
    flush_ended: Notify,
}

impl MemberStore {
    pub fn start(self: &Arc<Self>, tasks: &Tasks) {
        self.log.start(tasks);
        tasks.spawn(self.clone().keep_flushing());
        tasks.spawn(self.clone().keep_checkpointing());
    }

    /// Applies the next committed entry. Calls must not overlap.
    pub async fn apply(self: &Arc<Self>, entry: LogEntry) -> Result<()> {
        match &entry.payload {
            EntryPayload::Normal(batch) if batch.0.len() > APPLIED_IN_PLACE_BYTES => {
                let (store, staging) = (self.clone(), self.staging.clone().lock_owned().await);
                let apply = move || {
                    let _staging = staging;
                    store.state.stage(&entry).map(|staged| store.state.swap_in(staged))
                };
                self.dir.run(apply).await?;
            }
            _ => self.state.apply(&entry)?,
        }
        self.image_requests.answer(&self.state);
        self.flush_if_due();
        Ok(())
    }

    /// Returns a checksum for each bucket as of so many entries, or `None` if more are applied.
    pub async fn checksums_at(
        &self,
        entries: u64,
        buckets: Vec<BucketId>,
    ) -> Result<Option<Vec<u32>>> {
        buckets.iter().copied().try_for_each(check_bucket)?;
        let Some(image) = self.image_requests.wait(&self.state, entries).await? else {
            return Ok(None);
        };
        self.dir.run(move || checksums::of(&image, &buckets)).await.map(Some)
    }

    /// Starts no more work on files. The directory is free once the work under way has ended.
    pub fn close(&self) {
        self.dir.close();
        self.dir.disk.discard(self.state.base.swap(None));
    }

    /// A tree that was published just as the store closed must not stay open.
    fn release_if_closed(&self) -> Result<()> {
        self.dir.check_open().inspect_err(|_| self.close())
    }

    /// Saves what speeds up the next start.
    pub async fn save(self: &Arc<Self>) -> Result<()> {
        // Work that is failing holds the locks that a checkpoint needs, and would fail again.
        self.log.check()?;
        self.checkpoint_retrier.check()?;
        self.checkpoint().await?;
        // A snapshot that was installed as Raft stopped is ahead of the log.
        self.log.sync_through(self.checkpointed().min(self.log.last().next_index())).await
    }

    /// Closes the LSM tree and waits for that. The background tasks have stopped.
    pub async fn release(&self) {
        let tree = self.state.base.swap(None);
        let close = move || {
            drop(tree);
            Ok(())
        };
        drop(self.dir.run(close).await);
    }

    pub fn alerts(&self) -> impl Iterator<Item = Alert> {
        [self.log.alert(), self.checkpoint_retrier.alert(), self.flush_retrier.alert()]
            .into_iter()
            .flatten()
    }

    pub fn checkpointed(&self) -> u64 {
        self.checkpointed.load(Ordering::Relaxed)
    }

    async fn keep_checkpointing(self: Arc<Self>) -> Result<()> {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            // The log must outgrow the last checkpoint, so that checkpoints write less than it does.
            let due = self.options.checkpoint_bytes.max(*self.checkpointing.lock().await);
            if self.log.bytes_from(self.checkpointed()) >= due {
                self.checkpoint_retrier.retry(&self.dir, || self.checkpoint()).await?;
            }
        }
    }

    /// Stores the state as it is now, unless that is stored already.
    pub async fn checkpoint(self: &Arc<Self>) -> Result<()> {
        let mut size = self.checkpointing.lock().await;
        let image = StateImage { base: None, ..self.state.image() };
        let entries = image.meta.entries();
        if entries > self.checkpointed() {
            self.log.sync_through(entries).await?;
            let tables = self.flush().await?;
            *size = self.write_checkpoint(tables, image).await?;
        }
        Ok(())
    }

    async fn write_checkpoint(&self, tables: LsmRef, image: StateImage) -> Result<u64> {
        let (dir, entries) = (self.dir.clone(), image.meta.entries());
        let size = self.dir.run(move || checkpoint::write(&dir, tables, image)).await?;
        self.checkpointed.store(entries, Ordering::Relaxed);
        Ok(size)
    }

    /// Replaces the state with a peer's snapshot, durably.
    pub async fn install(&self, image: StateImage) -> Result<()> {
        let mut size = self.checkpointing.lock().await;
        let mut flusher = self.flusher.lock().await;
        let lsm = image.base.as_ref().map(|base| base.lsm.clone());
        lsm.iter().for_each(|lsm| lsm.set_disposable(false));
        let tables = LsmRef {
            tree_id: lsm.as_ref().map_or_else(new_tree_id, |lsm| lsm.tree_id),
            entries: image.base.as_ref().map_or(0, |base| base.entries),
        };
        let attempt = || self.write_checkpoint(tables, image.clone());
        *size = self.checkpoint_retrier.retry(&self.dir, attempt).await?;
        self.state.base.load().iter().for_each(|old| old.lsm.set_disposable(true));
        *flusher = FlushProgress::new(tables);
        self.state.install(image);
        self.release_if_closed()?;
        self.flush_ended.notify_waiters();
        Ok(())
    }
}

pub fn new_tree_id() -> u64 {
    fastrand::u64(1..)
}
