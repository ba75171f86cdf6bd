//! The file with the member's [`ClusterIdentity`], which is written once.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use bucketry_core::Result;
use bucketry_engine::ClusterIdentity;
use bucketry_files::FileFormat;
use parking_lot::Mutex;

use crate::files::{Dir, corrupt};

const NAME: &str = "enrolment";
const FORMAT: FileFormat = FileFormat { magic: b"BKTRYENR", version: 1 };

pub struct IdentityFile {
    dir: Arc<Dir>,
    pub stored: ArcSwapOption<ClusterIdentity>,
    writing: Mutex<()>,
}

impl IdentityFile {
    pub async fn open(dir: Arc<Dir>, must_exist: bool) -> Result<Arc<Self>> {
        let files = dir.clone();
        let stored = dir.run(move || files.load(&FORMAT, NAME)).await?;
        if stored.is_none() && must_exist {
            return Err(corrupt(&dir.path.join(NAME), "is missing"));
        }
        Ok(Arc::new(Self { dir, stored: ArcSwapOption::new(stored), writing: Mutex::default() }))
    }

    /// Returns the identity that was stored first, which may be an earlier one.
    pub async fn store(
        self: &Arc<Self>,
        identity: ClusterIdentity,
    ) -> Result<Arc<ClusterIdentity>> {
        let file = self.clone();
        let store = move || {
            let _writing = file.writing.lock();
            if let Some(earlier) = file.stored.load_full() {
                return Ok(earlier);
            }
            let identity = Arc::new(identity);
            file.dir.save(&FORMAT, NAME, &identity)?;
            file.stored.store(Some(identity.clone()));
            Ok(identity)
        };
        self.dir.run(store).await
    }
}
