//! The seam that all blocking work goes through, and the locked directory that it works in.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::{Error, ErrorKind, Result, value};
pub(super) use bucketry_files::private_file;
use bucketry_files::{FileFormat, frame, private_dir};
use bucketry_tasks::{Backoff, deadline_in};
use futures::FutureExt;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// How long a new owner waits for the last one's writes to end.
pub(super) const LOCK_WAIT: Duration = Duration::from_secs(3);

/// The writes that a test makes fail, as if the disk were full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Log,
    Checkpoint,
    /// The files of disk spaces.
    Tables,
    All,
}

/// Runs blocking work, and lets a test make it fail. Clones share their faults.
#[derive(Clone, Debug, Default)]
pub struct Disk {
    simulated: bool,
    fault: Arc<Mutex<Option<Fault>>>,
    synced: Arc<Mutex<BTreeMap<PathBuf, u64>>>,
    longest_delay: Arc<Mutex<Duration>>,
}

impl Disk {
    /// Works on real files, but on the caller's thread, so that it suits a paused clock. It does
    /// not sync them: it notes what would have been synced.
    pub fn simulated() -> Self {
        Self { simulated: true, ..Self::default() }
    }

    /// Makes these writes fail from now on, and no others.
    pub fn fail(&self, fault: Option<Fault>) {
        *self.fault.lock() = fault;
    }

    /// Makes each piece of a simulated disk's work wait for a random time, up to `longest`.
    pub fn delay(&self, longest: Duration) {
        *self.longest_delay.lock() = longest;
    }

    /// Cuts the power to a simulated disk whose engine has been dropped: the log loses every byte
    /// that was not synced.
    pub fn lose_unsynced(&self) -> io::Result<()> {
        for (path, bytes) in std::mem::take(&mut *self.synced.lock()) {
            match OpenOptions::new().write(true).open(path) {
                Ok(file) => file.set_len(bytes.min(file.metadata()?.len()))?,
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub(super) fn admit(&self, write: Fault) -> io::Result<()> {
        match *self.fault.lock() {
            Some(fault) if fault == write || fault == Fault::All => {
                Err(io::ErrorKind::StorageFull.into())
            }
            _ => Ok(()),
        }
    }

    pub(super) fn sync(&self, file: &File) -> io::Result<()> {
        if self.simulated { Ok(()) } else { file.sync_data() }
    }

    /// Makes the creation, renaming or removal of the files in `dir` durable.
    pub(super) fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        if self.simulated || !cfg!(unix) { Ok(()) } else { File::open(dir)?.sync_all() }
    }

    /// Notes how much of a log segment would survive a power cut.
    pub(super) fn note_synced(&self, path: &Path, bytes: u64) {
        if self.simulated {
            self.synced.lock().insert(path.to_owned(), bytes);
        }
    }

    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let task = match self.simulated.then(|| *self.longest_delay.lock()) {
            None => tokio::task::spawn_blocking(work),
            Some(Duration::ZERO) => return work(),
            // Like work on a thread, it goes on if its caller is dropped.
            Some(longest) => {
                let delay = tokio::time::sleep(longest.mul_f64(fastrand::f64()));
                tokio::spawn(delay.map(|()| work()))
            }
        };
        task.await.map_err(|e| Error::io("finish disk work", e))?
    }

    /// Drops something whose destructor is slow.
    pub(super) fn discard(&self, value: impl Send + 'static) {
        if let (false, Ok(runtime)) = (self.simulated, tokio::runtime::Handle::try_current()) {
            runtime.spawn_blocking(move || drop(value));
        }
    }
}

/// A member's directory, which is locked until it is closed and the work under way has ended.
pub struct Dir {
    pub path: PathBuf,
    pub disk: Disk,
    lock: Mutex<Option<Arc<File>>>,
}

impl Dir {
    pub async fn lock(path: PathBuf, disk: Disk) -> Result<Arc<Self>> {
        let (root, seam) = (path.clone(), disk.clone());
        let create = move || {
            private_dir(&root, is_ours)?;
            private_dir(&root.join("log"), |_| true)?;
            let root = root.canonicalize()?;
            seam.sync_dir(&root)?;
            // A parent that cannot be read is one that this call did not change.
            root.parent().map(|parent| seam.sync_dir(parent));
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

    /// For a file beside those of an open engine, which holds the lock.
    pub fn locked_elsewhere(options: &super::Options) -> Self {
        Self { path: options.dir.clone(), disk: options.disk.clone(), lock: Mutex::default() }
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

    /// Like [`run`](Self::run), on this thread, for work that takes microseconds.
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
        self.replace(name, Fault::Log, |file| file.write_all(&bytes))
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
        kind: Fault,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<()> {
        let path = self.path.join(name);
        let draft = path.with_extension("tmp");
        let write = || {
            let mut file = private_file().truncate(true).open(&draft)?;
            fill(&mut file)?;
            self.disk.admit(kind)?;
            self.disk.sync(&file)?;
            fs::rename(&draft, &path)?;
            self.disk.sync_dir(&self.path)
        };
        // The draft may be what fills the disk.
        write().inspect_err(|_| drop(fs::remove_file(&draft))).map_err(failed("write", &path))
    }
}

/// Whether an entry of a member's directory is the engine's.
fn is_ours(name: &str) -> bool {
    ["log", "lock", "enrolment", "manifest", "checkpoint", "safeguards", "watermark"]
        .contains(&name)
        || ["history-", super::lsm::FOLDER_PREFIX].iter().any(|prefix| name.starts_with(prefix))
}

fn closed() -> Error {
    Error::unavailable("this member has stopped; try another")
}

pub(super) fn failed<E>(doing: &str, path: &Path) -> impl FnOnce(E) -> Error
where
    E: Into<Box<dyn std::error::Error + Send + Sync>>,
{
    move |cause| Error::io(format_args!("{doing} {}", path.display()), cause)
}

/// `None` if there is no such file.
pub(super) fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub(super) fn corrupt(path: &Path, what: impl std::fmt::Display) -> Error {
    let remedy = "put back an intact copy, or restore a backup; or empty the directory, so that the member copies the rest of its replicaset, which first needs `bucketry replicaset recover` if it is no majority";
    Error::of(ErrorKind::Corrupt, format!("{} {what}; {remedy}", path.display()))
}

pub(super) fn check_header(format: &FileFormat, path: &Path, file: &[u8]) -> Result<()> {
    format.check_header(path.display(), file, || damaged_at(path, 0))
}

pub(super) fn damaged_at(path: &Path, offset: u64) -> Error {
    corrupt(path, format_args!("is damaged at offset {offset}"))
}
