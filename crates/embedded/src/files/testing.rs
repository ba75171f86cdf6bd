//! A disk that tests can slow down, fill up and cut the power to. Release builds do not have it.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::Result;
use bucketry_core::replica::DiskUse;
use futures::FutureExt;
use parking_lot::Mutex;

/// A test makes these writes fail, as if the disk were full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Log,
    Checkpoint,
    /// The files of disk spaces.
    Tables,
    All,
}

/// It acts as the real disk unless it is simulated or told to fail. Clones share their faults.
#[derive(Clone, Debug, Default)]
pub struct TestDisk {
    real: super::disk::Disk,
    simulated: bool,
    fault: Arc<Mutex<Option<Fault>>>,
    synced: Arc<Mutex<BTreeMap<PathBuf, u64>>>,
    longest_delay: Arc<Mutex<Duration>>,
}

impl TestDisk {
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
            if let Some(file) = super::optional(OpenOptions::new().write(true).open(path))? {
                file.set_len(bytes.min(file.metadata()?.len()))?;
            }
        }
        Ok(())
    }

    pub(crate) fn check_fault(&self, write: Fault) -> io::Result<()> {
        match *self.fault.lock() {
            Some(fault) if fault == write || fault == Fault::All => {
                Err(io::ErrorKind::StorageFull.into())
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn check_tables(&self, path: &Path) -> Result<()> {
        self.check_fault(Fault::Tables).map_err(super::error::failed("write", path))
    }

    pub(crate) fn sync(&self, file: &File) -> io::Result<()> {
        if self.simulated { Ok(()) } else { self.real.sync(file) }
    }

    pub(crate) fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        if self.simulated { Ok(()) } else { self.real.sync_dir(dir) }
    }

    /// Notes how much of a log segment would survive a power cut.
    pub(crate) fn note_synced(&self, path: &Path, bytes: u64) {
        if self.simulated {
            self.synced.lock().insert(path.to_owned(), bytes);
        }
    }

    /// The real disk's figures would make a simulated run differ each time.
    pub(crate) async fn usage(&self, path: PathBuf) -> Option<DiskUse> {
        let empty = DiskUse::new(1 << 40, 1 << 40);
        if self.simulated { Some(empty) } else { self.real.usage(path).await }
    }

    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        match self.simulated.then(|| *self.longest_delay.lock()) {
            None => self.real.run(work).await,
            Some(Duration::ZERO) => work(),
            // Like work on a thread, it goes on if its caller is dropped.
            Some(longest) => {
                let delay = tokio::time::sleep(longest.mul_f64(fastrand::f64()));
                let task = tokio::spawn(delay.map(|()| work()));
                task.await.map_err(bucketry_tasks::join::failure)?
            }
        }
    }

    pub(crate) fn discard(&self, value: impl Send + 'static) {
        if !self.simulated {
            self.real.discard(value);
        }
    }
}
