//! A member's directory. Blocking work holds its lock, so the next owner cannot start while a write
//! of the last one is still under way.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use bucketry_core::{Error, Result, value};
use bucketry_files::{FileFormat, frame, private_dir, private_file};
use bucketry_tasks::{Backoff, deadline_in};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Disk;
use super::error::{check_header, damaged_at, failed, optional};

/// How long a new owner waits for the last one's writes to end.
pub const LOCK_WAIT: Duration = Duration::from_secs(3);
pub const HISTORY_PREFIX: &str = "history-";
pub const TREE_PREFIX: &str = "tables-";

/// The directory stays locked until it is closed and the work under way has ended.
pub struct Dir {
    pub path: PathBuf,
    pub disk: Disk,
    lock: Mutex<Option<Arc<File>>>,
}

impl Dir {
    pub async fn lock(path: PathBuf, disk: Disk) -> Result<Arc<Self>> {
        let (root, syncer) = (path.clone(), disk.clone());
        let create = move || {
            private_dir(&root, is_ours)?;
            private_dir(&root.join("log"), |_| true)?;
            let root = root.canonicalize()?;
            syncer.sync_dir(&root)?;
            // A parent that cannot be read is one that this call did not change.
            root.parent().map(|parent| syncer.sync_dir(parent));
            private_file().truncate(false).open(root.join("lock"))
        };
        let named = path.clone();
        let file = disk.run(move || create().map_err(failed("use the directory", &named))).await?;
        let (deadline, mut backoff) = (deadline_in(LOCK_WAIT), Backoff::from_millis(1, 50));
        loop {
            match file.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => return Err(failed("lock", &path)(error)),
                Err(TryLockError::WouldBlock) if backoff.pause_before(deadline).await => {}
                Err(TryLockError::WouldBlock) => {
                    return Err(Error::blocked(format!(
                        "the directory {} is in use by another member; stop that one, or give this one a directory of its own",
                        path.display()
                    )));
                }
            }
        }
        Ok(Arc::new(Self { path, disk, lock: Mutex::new(Some(Arc::new(file))) }))
    }

    /// Gives access to a directory whose lock an open engine holds.
    pub fn locked_elsewhere(path: PathBuf, disk: Disk) -> Self {
        Self { path, disk, lock: Mutex::default() }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let lock = self.lock.lock().clone().ok_or_else(closed)?;
        let locked = move || {
            let result = work();
            drop(lock);
            result
        };
        self.disk.run(locked).await
    }

    /// Does what [`run`](Self::run) does, but on this thread, for work that takes microseconds.
    pub fn run_in_place<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _lock = self.lock.lock().clone().ok_or_else(closed)?;
        work()
    }

    pub fn close(&self) {
        self.lock.lock().take();
    }

    pub fn check_open(&self) -> Result<()> {
        self.lock.lock().as_ref().map(drop).ok_or_else(closed)
    }

    /// Replaces a file that holds one value, in one frame.
    pub fn save(&self, format: &FileFormat, name: &str, content: &impl Serialize) -> Result<()> {
        let (mut bytes, body) = (format.header(), value::encode(content)?);
        frame::push(&mut bytes, &[&body]);
        self.replace(name, |file| file.write_all(&bytes))
    }

    pub fn load<T: DeserializeOwned>(&self, format: &FileFormat, name: &str) -> Result<Option<T>> {
        let path = self.path.join(name);
        let Some(bytes) = optional(fs::read(&path)).map_err(failed("read", &path))? else {
            return Ok(None);
        };
        check_header(format, &path, &bytes)?;
        let body = frame::read(&bytes[FileFormat::HEADER_BYTES..]).ok();
        let content = body.and_then(|body| value::decode(body).ok());
        content.map(Some).ok_or_else(|| damaged_at(&path, FileFormat::HEADER_BYTES as u64))
    }

    /// Replaces a file with what `fill` writes, whole or not at all.
    pub fn replace(
        &self,
        name: &str,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<()> {
        let path = self.path.join(name);
        let temporary = path.with_extension("tmp");
        let write = || {
            let mut file = private_file().truncate(true).open(&temporary)?;
            fill(&mut file)?;
            #[cfg(feature = "testing")]
            self.disk.check_fault(match name {
                "checkpoint" => super::Fault::Checkpoint,
                _ => super::Fault::Log,
            })?;
            self.disk.sync(&file)?;
            fs::rename(&temporary, &path)?;
            self.disk.sync_dir(&self.path)
        };
        // The temporary file may be what fills the disk.
        write().inspect_err(|_| drop(fs::remove_file(&temporary))).map_err(failed("write", &path))
    }
}

/// Whether an entry of a member's directory is the engine's.
fn is_ours(name: &str) -> bool {
    ["log", "lock", "enrolment", "manifest", "checkpoint", "safeguards", "watermark"]
        .contains(&name)
        || [HISTORY_PREFIX, TREE_PREFIX].iter().any(|prefix| name.starts_with(prefix))
}

fn closed() -> Error {
    Error::unavailable("this member has stopped; try another")
}
