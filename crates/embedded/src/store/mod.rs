//! All that a member keeps in its directory: the log, the state, and what makes the state durable.

mod checksums;
mod flush;
pub mod history;
mod open;
pub mod trim;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bucketry_core::Result;
use bucketry_core::alert::Alert;
use bucketry_tasks::Tasks;
use openraft::{EntryPayload, LogIdOptionExt};
use tokio::sync::{Mutex, Notify};

use super::Options;
use super::checkpoint::{self, Tables};
use super::disk::Dir;
use super::log::Log;
use super::raft::Entry;
use super::state::State;
use super::state::image::Image;
use super::trouble::Trouble;

/// How often background work looks for something to do.
pub const UPKEEP_INTERVAL: Duration = Duration::from_millis(250);
/// A larger entry takes too long to apply on a tokio worker.
const APPLIED_IN_PLACE_BYTES: usize = 2 << 20;

pub struct Store {
    pub options: Options,
    pub dir: Arc<Dir>,
    pub log: Arc<Log>,
    pub state: State,
    /// Held while a large entry is drafted, and to begin or end a flush, which would void the draft.
    drafting: Arc<Mutex<()>>,
    history: history::History,
    image_requests: checksums::ImageRequests,
    /// Held while a checkpoint is written. It is the size of the last one.
    checkpointing: Mutex<u64>,
    /// How many entries the stored checkpoint reflects.
    checkpointed: AtomicU64,
    checkpoint_trouble: Trouble,
    /// Held while the LSM tree is written. Locked after `checkpointing`.
    flusher: Mutex<flush::Flusher>,
    flush_trouble: Trouble,
    wake_flusher: Notify,
    flush_ended: Notify,
}

impl Store {
    pub fn start(self: &Arc<Self>, tasks: &Tasks) {
        self.log.start(tasks);
        tasks.spawn(self.clone().keep_flushing());
        tasks.spawn(self.clone().keep_checkpointing());
    }

    /// Entries come one at a time.
    pub async fn apply(self: &Arc<Self>, entry: Entry) -> Result<()> {
        match &entry.payload {
            EntryPayload::Normal(batch) if batch.0.len() > APPLIED_IN_PLACE_BYTES => {
                let (store, drafting) = (self.clone(), self.drafting.clone().lock_owned().await);
                let apply = move || {
                    let _drafting = drafting;
                    store.state.draft(&entry).map(|draft| store.state.adopt(draft))
                };
                self.dir.run(apply).await?;
            }
            _ => self.state.apply(&entry)?,
        }
        self.answer_image_requests();
        self.flush_if_due();
        Ok(())
    }

    /// Starts no more work on files. The directory is free once the work under way has ended.
    pub fn close(&self) {
        self.dir.close();
        self.dir.disk.discard(self.state.base.swap(None));
    }

    /// A tree that was published just as the store closed must not stay open.
    fn let_go_if_closed(&self) -> Result<()> {
        self.dir.check_open().inspect_err(|_| self.close())
    }

    /// Saves what speeds up the next start.
    pub async fn save(self: &Arc<Self>) -> Result<()> {
        // Work that is failing holds the locks that a checkpoint needs, and would fail again.
        self.log.check()?;
        self.checkpoint_trouble.check()?;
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
        [self.log.alert(), self.checkpoint_trouble.alert(), self.flush_trouble.alert()]
            .into_iter()
            .flatten()
    }

    pub fn checkpointed(&self) -> u64 {
        self.checkpointed.load(Ordering::Relaxed)
    }

    async fn keep_checkpointing(self: Arc<Self>) -> Result<()> {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            // So checkpoints never write more than the log does.
            let due = self.options.checkpoint_bytes.max(*self.checkpointing.lock().await);
            if self.log.bytes_from(self.checkpointed()) >= due {
                self.checkpoint_trouble.insist(&self.dir, || self.checkpoint()).await?;
            }
        }
    }

    /// Stores the state as it is now, unless that is stored already.
    pub async fn checkpoint(self: &Arc<Self>) -> Result<()> {
        let mut size = self.checkpointing.lock().await;
        let image = Image { base: None, ..self.state.image() };
        let entries = image.meta.entries();
        if entries > self.checkpointed() {
            self.log.sync_through(entries).await?;
            let tables = self.flush().await?;
            *size = self.write_checkpoint(tables, image).await?;
        }
        Ok(())
    }

    async fn write_checkpoint(&self, tables: Tables, image: Image) -> Result<u64> {
        let (dir, entries) = (self.dir.clone(), image.meta.entries());
        let size = self.dir.run(move || checkpoint::write(&dir, tables, image)).await?;
        self.checkpointed.store(entries, Ordering::Relaxed);
        Ok(size)
    }

    /// Replaces the state with a peer's snapshot, durably.
    pub async fn install(&self, image: Image) -> Result<()> {
        let mut size = self.checkpointing.lock().await;
        let mut flusher = self.flusher.lock().await;
        let lsm = image.base.as_ref().map(|base| base.lsm.clone());
        lsm.iter().for_each(|lsm| lsm.set_disposable(false));
        let tables = Tables {
            generation: lsm.as_ref().map_or_else(new_generation, |lsm| lsm.generation),
            entries: image.base.as_ref().map_or(0, |base| base.entries),
        };
        let attempt = || self.write_checkpoint(tables, image.clone());
        *size = self.checkpoint_trouble.insist(&self.dir, attempt).await?;
        self.state.base.load().iter().for_each(|old| old.lsm.set_disposable(true));
        *flusher = flush::Flusher::new(tables);
        self.state.install(image);
        self.let_go_if_closed()?;
        self.flush_ended.notify_waiters();
        Ok(())
    }
}

pub fn new_generation() -> u64 {
    fastrand::u64(1..)
}
