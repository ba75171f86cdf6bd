//! All blocking work and every sync goes through [`Disk`], so that tests can replace it.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use bucketry_core::Result;
use bucketry_core::replica::DiskUse;

#[derive(Clone, Debug, Default)]
pub struct Disk(());

impl Disk {
    pub(crate) fn sync(&self, file: &File) -> io::Result<()> {
        file.sync_data()
    }

    /// Makes the creation, renaming or removal of the files in `dir` durable.
    pub(crate) fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        if cfg!(unix) { File::open(dir)?.sync_all() } else { Ok(()) }
    }

    /// Runs `work` on another thread, where it goes on even if the caller is dropped.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        bucketry_tasks::join::blocking(work).await
    }

    pub(crate) async fn usage(&self, path: PathBuf) -> Option<DiskUse> {
        self.run(move || Ok(bucketry_files::disk_use(&path))).await.ok()?
    }

    /// Drops a value whose destructor is slow, on another thread.
    pub(crate) fn discard(&self, value: impl Send + 'static) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || drop(value));
        }
    }
}
