//! An application's handle on a backup.

use std::path::Path;
use std::sync::Arc;

use bucketry_core::config::CATALOG_FORMAT;
use bucketry_core::{Result, limits};
use bucketry_router::Router;

use crate::files::{BackupDir, BackupManifest};
use crate::missing::Missing;
use crate::take::write_backup;

/// A finished backup in a directory: a cluster's spaces, rows, users, settings and the definitions
/// of its views.
#[derive(Clone, Debug)]
pub struct Backup {
    pub(crate) files: BackupDir,
    pub(crate) manifest: Arc<BackupManifest>,
}

impl Backup {
    /// Backs up a running cluster into a new or empty directory. It needs the role `Admin`.
    ///
    /// Writes and moves go on. Every bucket appears once, as it was at some moment near the end.
    /// It is `Unavailable` if a replicaset has no leader within the router's timeout.
    pub async fn take(router: &Router, dir: impl AsRef<Path>) -> Result<Self> {
        Self::write(router, dir.as_ref(), false).await
    }

    /// Like [`take`](Self::take), but goes on without the replicasets that have no leader within
    /// the router's timeout, even the catalog's. [`missing`](Self::missing) says what that left out.
    pub async fn take_partial(router: &Router, dir: impl AsRef<Path>) -> Result<Self> {
        Self::write(router, dir.as_ref(), true).await
    }

    async fn write(router: &Router, dir: &Path, partial: bool) -> Result<Self> {
        let (files, manifest) = write_backup(router, dir, partial).await?;
        Ok(Self { files, manifest })
    }

    /// Reads a backup through. One that is incomplete or damaged is `Corrupt`, by file name.
    pub async fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let files = BackupDir(dir.as_ref().to_owned());
        let manifest = Arc::new(files.read_manifest().await?);
        limits::check_format("the backup's catalog", manifest.config.format, CATALOG_FORMAT)?;
        for part in Vec::from_iter(manifest.all_parts()) {
            files.read_part(part).await?;
        }
        Ok(Self { files, manifest })
    }

    /// What it lacks, if it is partial.
    pub fn missing(&self) -> Option<&Missing> {
        self.manifest.missing.as_ref()
    }

    /// How many rows it has, apart from those of local spaces.
    pub fn rows(&self) -> u64 {
        self.manifest
            .checksums
            .values()
            .fold(0, |rows, checksum| rows.saturating_add(checksum.rows))
    }

    /// The size of the files that hold rows.
    pub fn bytes(&self) -> u64 {
        self.manifest.all_parts().fold(0, |bytes, part| bytes.saturating_add(part.bytes))
    }

    /// The names of its spaces, apart from local ones.
    pub fn spaces(&self) -> Vec<String> {
        self.manifest.spaces().map(|space| space.name.clone()).collect()
    }

    /// The replicasets that the cluster had, with their members' addresses.
    pub fn replicasets(&self) -> Vec<(String, Vec<String>)> {
        let replicasets = self.manifest.config.replicasets.iter();
        replicasets.map(|it| (it.name.clone(), it.members.clone())).collect()
    }
}
