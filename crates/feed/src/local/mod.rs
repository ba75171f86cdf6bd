//! Copies of a space or a view inside the application's process.

mod follower;
mod store;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use bucketry_core::{BucketId, Error, ErrorKind, Result, limits, value};
use bucketry_router::Router;
use bucketry_rpc::messages::BucketSet;
use bucketry_tasks::OwnedTasks;
use follower::{Follower, Published, Served};
use serde::Serialize;
use serde::de::DeserializeOwned;
use store::Directory;
use tokio::sync::watch;

use crate::Views;
use crate::source::{Name, Source};
use crate::stream::fetch::latest_config;
use crate::support::{decode, encode, stopped};

type Map = dyn Fn(&[u8]) -> Result<Option<Vec<u8>>> + Send + Sync;

#[derive(Clone)]
struct Transform {
    version: u32,
    map: Arc<Map>,
}

/// Says what a [`LocalCopy`] holds. By default: every bucket, unchanged, in memory.
#[derive(Clone)]
#[must_use]
pub struct LocalCopyBuilder {
    router: Router,
    name: Name,
    buckets: Option<Vec<BucketId>>,
    dir: Option<PathBuf>,
    transform: Option<Transform>,
}

impl LocalCopyBuilder {
    fn new(router: &Router, name: Name) -> Self {
        Self { router: router.clone(), name, buckets: None, dir: None, transform: None }
    }

    /// Only these buckets. For a view, they are buckets of the view's key.
    pub fn buckets(mut self, buckets: impl IntoIterator<Item = BucketId>) -> Self {
        let most = limits::BUCKETS as usize + 1;
        self.buckets.get_or_insert_default().extend(buckets.into_iter().take(most));
        self
    }

    /// Keeps the rows on disk, so that a restart only catches up. Copies of different spaces and
    /// views can share a directory.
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
        let map = move |row: &[u8]| map(decode(row)?).map(|row| encode(&row)).transpose();
        self.transform = Some(Transform { version, map: Arc::new(map) });
        self
    }

    /// Returns once the copy has every row that was there when this was called. A view's first
    /// build is waited for, and so is a replicaset that goes down meanwhile.
    pub async fn subscribe(self) -> Result<LocalCopy> {
        let Self { router, name, buckets, dir, transform } = self;
        let config = latest_config(&router).await?;
        buckets.iter().flatten().try_for_each(|bucket| config.check_bucket(*bucket))?;
        match (Source::resolve(&config, &name), &name) {
            (Err(error), Name::View(view)) if error.kind() == ErrorKind::Blocked => {
                Views::new(&router).wait(view).await?
            }
            (source, Name::View(_)) => Views::new(&router).check_whole(&source?).await?,
            (source, Name::Space(_)) => drop(source?),
        }
        let directory = match (dir, &name) {
            (None, _) => None,
            (Some(dir), Name::Space(name)) => {
                Some(Directory::open(&dir.join(format!("space-{name}"))).await?)
            }
            (Some(dir), Name::View(name)) => {
                Some(Directory::open(&dir.join(format!("view-{name}"))).await?)
            }
        };
        let buckets = buckets.map(BucketSet::from_iter);
        let (publisher, published) = watch::channel(Published { served: None, synced: 0 });
        let (requests, tasks) = (watch::Sender::new(1), OwnedTasks::default());
        let follower = Follower {
            router: router.clone(),
            name: name.clone(),
            buckets: buckets.clone(),
            transform,
            directory,
            published: publisher,
            requests: requests.subscribe(),
        };
        tasks.spawn(follower.run());
        let copy = LocalCopy { router, name, buckets, published, requests, _tasks: tasks };
        copy.reach(1).await.map(|()| copy)
    }
}

/// Some or all buckets of a space or a view, kept up inside this process until it is dropped.
///
/// Reads are synchronous and never leave the process; on disk, they can wait for the disk. They
/// are a little behind the cluster, and go on while it cannot be reached. If the copy cannot be
/// kept up, as when its space is dropped or its transform fails, they fail and say why.
pub struct LocalCopy {
    router: Router,
    name: Name,
    buckets: Option<BucketSet>,
    published: watch::Receiver<Published>,
    requests: watch::Sender<u64>,
    _tasks: OwnedTasks,
}

impl LocalCopy {
    /// Describes a copy of a space.
    pub fn space(router: &Router, name: impl Into<String>) -> LocalCopyBuilder {
        LocalCopyBuilder::new(router, Name::Space(name.into()))
    }

    /// Describes a copy of a view. It passes to each new version once it has all of that.
    pub fn view(router: &Router, name: impl Into<String>) -> LocalCopyBuilder {
        LocalCopyBuilder::new(router, Name::View(name.into()))
    }

    /// The row with this key; of a view, the first of them. A key in a bucket that the copy does
    /// not hold is `WrongBucket`.
    pub fn get<T: DeserializeOwned + 'static>(&self, key: impl Serialize) -> Result<Option<T>> {
        let mut found = None;
        self.read_key(&key, true, |row| decode(row).map(|row| found = Some(row)))?;
        Ok(found)
    }

    /// The rows, in order, under a view's key, or under the first parts of a space's key, which
    /// must include its shard key.
    pub fn get_all<T: DeserializeOwned + 'static>(&self, key: impl Serialize) -> Result<Vec<T>> {
        let mut found = Vec::new();
        self.read_key(&key, false, |row| decode(row).map(|row| found.push(row)))?;
        Ok(found)
    }

    /// All rows of a bucket, in order.
    pub fn bucket<T: DeserializeOwned + 'static>(&self, bucket: BucketId) -> Result<Vec<T>> {
        self.router.inner().config().check_bucket(bucket)?;
        let mut found = Vec::new();
        let keep = |row: &[u8]| decode(row).map(|row| found.push(row));
        self.served(|served| {
            self.check(bucket).and_then(|()| served.store.read(bucket, &[], usize::MAX, keep))
        })?;
        Ok(found)
    }

    /// Returns once the copy reflects every earlier write. It has no time limit.
    pub async fn sync(&self) -> Result<()> {
        if let Name::View(view) = &self.name {
            Views::new(&self.router).wait_for_serving(view).await?;
        }
        let mut request = 0;
        self.requests.send_modify(|last| {
            *last += 1;
            request = *last;
        });
        self.reach(request).await
    }

    async fn reach(&self, request: u64) -> Result<()> {
        let mut published = self.published.clone();
        // An error from before the request may be over.
        let mut is_news = request == 1;
        loop {
            match &*published.borrow_and_update() {
                Published { served: Some(Ok(_)), synced } if *synced >= request => return Ok(()),
                Published { served: Some(Err(error)), .. } if is_news => return Err(error.clone()),
                _ => is_news = true,
            }
            published.changed().await.map_err(|_| stopped())?;
        }
    }

    fn read_key(
        &self,
        key: &impl Serialize,
        one: bool,
        visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let key = value::encode(key)?;
        self.served(|served| {
            let (bucket, prefix) = served.source.locate(&key, one)?;
            self.check(bucket)?;
            served.store.read(bucket, &prefix, if one { 1 } else { usize::MAX }, visit)
        })
    }

    fn served(&self, read: impl FnOnce(&Served) -> Result<()>) -> Result<()> {
        // Cloned, so that a slow read does not hold the lock that the follower needs.
        let served = self.published.borrow().served.clone();
        let is_followed = self.published.has_changed().is_ok();
        match served {
            Some(Ok(served)) if is_followed => read(&served),
            Some(Err(error)) => Err(error.within("the local copy is not kept up")),
            _ => Err(stopped().within("the local copy is not kept up")),
        }
    }

    fn check(&self, bucket: BucketId) -> Result<()> {
        if self.buckets.as_ref().is_none_or(|buckets| buckets.contains(bucket)) {
            return Ok(());
        }
        let message = format!(
            "the local copy of {} does not hold bucket {bucket}; subscribe to it, or ask the router",
            self.name
        );
        Err(Error::of(ErrorKind::WrongBucket, message))
    }
}

impl fmt::Debug for LocalCopy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LocalCopy").field(&self.name).finish()
    }
}

impl fmt::Debug for LocalCopyBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LocalCopyBuilder").field(&self.name).finish()
    }
}
