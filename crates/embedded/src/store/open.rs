//! Recovery: the checkpoint, the LSM tree that goes with it, and the log since.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bucketry_core::{ErrorKind, Result};
use bucketry_tasks::{Backoff, deadline_in};
use tokio::sync::{Mutex, Notify};

use super::checkpoint::{Checkpoint, LsmRef};
use super::history::History;
use super::{FlushProgress, MemberStore, checkpoint};
use crate::files::{Dir, LOCK_WAIT, Retrier, TREE_PREFIX, corrupt, failed};
use crate::log::RaftLog;
use crate::options::Options;
use crate::state::image::StateImage;
use crate::state::lsm::{Lsm, LsmSnapshot};
use crate::state::{AppliedState, lsm};

impl MemberStore {
    pub async fn open(options: Options) -> Result<Arc<Self>> {
        let dir = Dir::lock(options.dir.clone(), options.disk.clone()).await?;
        let (files, settings) = (dir.clone(), options.clone());
        let (log, history, checkpoint) = dir.run(move || read_files(files, &settings)).await?;
        let Checkpoint { tables, image, bytes } = checkpoint;
        let base = open_tables(&dir, tables, options.disk_cache_bytes).await?;
        let flushed = base.as_ref().map_or(0, |base| base.entries);
        let store = Arc::new(Self {
            state: AppliedState::new(options.disk.clone()),
            options,
            dir,
            log,
            staging: Arc::default(),
            history: Arc::new(history),
            image_requests: Default::default(),
            checkpointing: Mutex::new(bytes),
            checkpointed: AtomicU64::new(image.meta.entries()),
            checkpoint_retrier: Retrier::new("checkpoint_failed"),
            flusher: Mutex::new(FlushProgress::new(LsmRef { entries: flushed, ..tables })),
            flush_retrier: Retrier::new("disk_flush_failed"),
            wake_flusher: Notify::new(),
            flush_ended: Notify::new(),
        });
        store.state.install(StateImage { base, ..image });
        let replayed = store.clone();
        store.dir.run(move || replayed.replay(flushed)).await?;
        Ok(store)
    }

    /// Applies the entries that are known to be committed, which include all flushed ones.
    fn replay(&self, flushed: u64) -> Result<()> {
        let (mut next, end) = (self.checkpointed(), self.log.committed().max(flushed));
        while next < end {
            let entries = self.log.read_files(next..end)?;
            if entries.first().is_none_or(|entry| entry.log_id.index != next) {
                let lack = format!("lacks entry {next}, which disk spaces reflect");
                return Err(corrupt(&self.dir.path.join("log"), lack));
            }
            entries.iter().try_for_each(|entry| self.state.apply(entry))?;
            next += entries.len() as u64;
        }
        Ok(())
    }
}

fn read_files(dir: Arc<Dir>, options: &Options) -> Result<(Arc<RaftLog>, History, Checkpoint)> {
    let checkpoint = checkpoint::read(&dir)?;
    let log = Arc::new(RaftLog::open(dir.clone(), options, checkpoint.is_some())?);
    let checkpoint = checkpoint.unwrap_or_default();
    if checkpoint.image.meta.entries() < log.first() {
        let lack = format!("is missing or too old for a log that starts at entry {}", log.first());
        return Err(corrupt(&dir.path.join(checkpoint::NAME), lack));
    }
    Ok((log.clone(), History::open(dir, log)?, checkpoint))
}

async fn open_tables(
    dir: &Arc<Dir>,
    tables: LsmRef,
    cache_bytes: u64,
) -> Result<Option<Arc<LsmSnapshot>>> {
    let (deadline, mut backoff) = (deadline_in(LOCK_WAIT), Backoff::from_millis(1, 50));
    loop {
        let files = dir.clone();
        match dir.run(move || try_open_tables(&files, tables, cache_bytes)).await {
            // The last owner of the directory is still closing them.
            Err(e) if e.kind() == ErrorKind::Blocked && backoff.pause_before(deadline).await => {}
            opened => return opened,
        }
    }
}

fn try_open_tables(
    dir: &Dir,
    tables: LsmRef,
    cache_bytes: u64,
) -> Result<Option<Arc<LsmSnapshot>>> {
    let folder = lsm::folder(dir, tables.tree_id);
    let open = || Lsm::open(dir, tables.tree_id, cache_bytes)?.snapshot();
    // A tree that no checkpoint relies on may be half made, and the log has all that it holds.
    let base = (tables.entries > 0 && folder.exists()).then(open).transpose()?;
    if base.as_ref().map_or(0, |base| base.entries) < tables.entries {
        return Err(corrupt(&folder, "is missing, or older than the checkpoint"));
    }
    let remove_leftovers = || {
        for file in fs::read_dir(&dir.path)? {
            let (name, path) = file.map(|file| (file.file_name(), file.path()))?;
            let name = name.to_string_lossy();
            let is_tree = name.strip_prefix(TREE_PREFIX).is_some_and(|n| n.parse::<u64>().is_ok());
            if is_tree && (base.is_none() || path != folder) {
                fs::remove_dir_all(path)?;
            } else if name == "checkpoint.tmp" {
                fs::remove_file(path)?;
            }
        }
        std::io::Result::Ok(())
    };
    remove_leftovers().map_err(failed("remove leftovers from", &dir.path))?;
    Ok(base)
}
