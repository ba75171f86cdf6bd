//! Describes a local copy, and starts its updater.

use std::fmt;
#[cfg(feature = "disk")]
use std::path::PathBuf;
use std::sync::Arc;

use bucketry_core::value::decode_exact;
use bucketry_core::{BucketId, ErrorKind, Result, limits};
use bucketry_feed::log_ends::latest_config;
use bucketry_router::Router;
use bucketry_rpc::messages::BucketSet;
use bucketry_tasks::OwnedTasks;
use bucketry_views::callback::encode_exact;
use bucketry_views::{RowSource, SourceName, Views, check_complete};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::contents::Transform;
use crate::copy::LocalCopy;
#[cfg(feature = "disk")]
use crate::disk::CopyDir;
use crate::store::StoreLocation;
use crate::updater::{CopyStatus, CopyUpdater};

/// Says what a [`LocalCopy`] holds. By default: every bucket, unchanged, in memory.
#[derive(Clone)]
#[must_use]
pub struct LocalCopyBuilder {
    router: Router,
    name: SourceName,
    buckets: Option<Vec<BucketId>>,
    #[cfg(feature = "disk")]
    dir: Option<PathBuf>,
    transform: Option<Transform>,
}

impl LocalCopy {
    /// Describes a copy of a space.
    pub fn space(router: &Router, name: impl Into<String>) -> LocalCopyBuilder {
        LocalCopyBuilder::new(router, SourceName::Space(name.into()))
    }

    /// Describes a copy of a view. It passes to each new version once it has all of that.
    pub fn view(router: &Router, name: impl Into<String>) -> LocalCopyBuilder {
        LocalCopyBuilder::new(router, SourceName::View(name.into()))
    }
}

impl LocalCopyBuilder {
    fn new(router: &Router, name: SourceName) -> Self {
        Self {
            router: router.clone(),
            name,
            buckets: None,
            #[cfg(feature = "disk")]
            dir: None,
            transform: None,
        }
    }

    /// Only these buckets. For a view, they are buckets of the view's key.
    pub fn buckets(mut self, buckets: impl IntoIterator<Item = BucketId>) -> Self {
        let most = limits::BUCKETS as usize + 1;
        self.buckets.get_or_insert_default().extend(buckets.into_iter().take(most));
        self
    }

    /// Keeps the rows on disk, so that a restart only catches up. Copies of different spaces and
    /// views can share a directory. It needs the Cargo feature `local-copy-disk`.
    #[cfg(feature = "disk")]
    pub fn dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.dir = Some(dir.into());
        self
    }

    /// Keeps what `map` makes of each row under that row's key, or nothing for `None`. A copy on
    /// disk is built anew when `version` differs from the one that it was built with.
    pub fn transform<T: DeserializeOwned + 'static, U: Serialize + 'static>(
        mut self,
        version: u32,
        map: impl Fn(T) -> Option<U> + Send + Sync + 'static,
    ) -> Self {
        let map =
            move |row: &[u8]| map(decode_exact(row)?).map(|row| encode_exact(&row)).transpose();
        self.transform = Some(Transform { version, map: Arc::new(map) });
        self
    }

    /// Returns once the copy has every row that was there when this was called. A view's first
    /// build is waited for, and so is a replicaset that goes down meanwhile.
    pub async fn subscribe(self) -> Result<LocalCopy> {
        let Self { router, name, buckets, transform, .. } = self;
        let config = latest_config(&router).await?;
        buckets.iter().flatten().try_for_each(|bucket| config.check_bucket(*bucket))?;
        match (RowSource::resolve(&config, &name), &name) {
            (Err(error), SourceName::View(view)) if error.kind() == ErrorKind::Blocked => {
                Views::new(&router).wait(view).await?
            }
            (source, SourceName::View(_)) => check_complete(&router, &source?).await?,
            (source, SourceName::Space(_)) => drop(source?),
        }
        let location = StoreLocation::Memory;
        #[cfg(feature = "disk")]
        let location = match self.dir {
            Some(dir) => StoreLocation::Disk(CopyDir::open(&dir, &name).await?),
            None => location,
        };
        let buckets = buckets.map(BucketSet::from_iter);
        let (publisher, published) = watch::channel(CopyStatus { served: None, synced: 0 });
        let (requests, tasks) = (watch::Sender::new(1), OwnedTasks::default());
        let updater = CopyUpdater {
            router: router.clone(),
            name: name.clone(),
            buckets: buckets.clone(),
            transform,
            location,
            published: publisher,
            requests: requests.subscribe(),
        };
        tasks.spawn(updater.run());
        let copy = LocalCopy { router, name, buckets, published, requests, _tasks: tasks };
        copy.reach(1).await.map(|()| copy)
    }
}

impl fmt::Debug for LocalCopyBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LocalCopyBuilder").field(&self.name).finish()
    }
}
