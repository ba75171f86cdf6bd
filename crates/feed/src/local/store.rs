//! Where a local copy keeps its rows.
//!
//! On disk, each build has a keyspace of its own, in which a row's key is its bucket and its stored
//! key. The record under bucket 0 says what the rows are, and is written in one batch with them.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::{BucketId, Error, ErrorKind, Result, SpaceId, key, limits, value};
use bucketry_files::private_dir;
use bucketry_rpc::messages::BucketSet;
use bucketry_tasks::{Backoff, deadline_in};
use bytes::Bytes;
use fjall::{Database, Keyspace, KeyspaceCreateOptions};
use parking_lot::RwLock;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::Cursor;
use crate::support::blocking;

const FORMAT: u8 = 1;
const RECORD_KEY: [u8; 4] = [0; 4];
/// How long a copy that was just dropped may take to let go of its directory.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);

/// By bucket and stored key, the last row that a batch of changes leaves.
pub(super) type Writes = BTreeMap<(BucketId, Bytes), Option<Box<[u8]>>>;

/// Rows can be kept only while all of this stays the same.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Identity {
    pub cluster: String,
    pub space: SpaceId,
    pub buckets: Option<BucketSet>,
    pub transform: Option<u32>,
}

type Rows = BTreeMap<Box<[u8]>, Box<[u8]>>;

/// The rows of one build.
pub(super) enum Store {
    Memory(RwLock<FxHashMap<BucketId, Rows>>),
    Disk { rows: Keyspace, identity: Identity, directory: Arc<Directory> },
}

impl Store {
    /// Visits up to `limit` of a bucket's rows whose keys start with these whole parts.
    pub fn read(
        &self,
        bucket: BucketId,
        prefix: &[u8],
        limit: usize,
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::Memory(buckets) => {
                let buckets = buckets.read();
                let Some(rows) = buckets.get(&bucket) else { return Ok(()) };
                let from = rows.range::<[u8], _>((Bound::Included(prefix), Bound::Unbounded));
                let continues = |rest: &[u8]| rest.first().is_none_or(|next| *next < key::AFTER);
                let under =
                    from.take_while(|(key, _)| key.strip_prefix(prefix).is_some_and(continues));
                under.take(limit).try_for_each(|(_, row)| visit(row))
            }
            Self::Disk { rows, directory, .. } => {
                let from = disk_key(bucket, prefix);
                let to = [&from[..], &[key::AFTER]].concat();
                let mut found = rows.range(from..to).take(limit);
                found.try_for_each(|row| {
                    visit(&row.value().map_err(|cause| directory.failed(cause))?)
                })
            }
        }
    }

    /// Makes the writes, and on disk saves the cursor with them.
    pub async fn write(self: &Arc<Self>, writes: Writes, cursor: &Cursor) -> Result<()> {
        if let Self::Memory(buckets) = &**self {
            for ((bucket, key), row) in writes {
                let mut buckets = buckets.write();
                let rows = buckets.entry(bucket).or_default();
                match row {
                    Some(row) => rows.insert(key[..].into(), row),
                    None => rows.remove(&key[..]),
                };
            }
            return Ok(());
        }
        let (store, cursor) = (self.clone(), cursor.clone());
        blocking(move || store.write_to_disk(writes, &cursor)).await
    }

    fn write_to_disk(&self, writes: Writes, cursor: &Cursor) -> Result<()> {
        let Self::Disk { rows, identity, directory } = self else { return Ok(()) };
        let mut batch = directory.database()?.batch();
        for ((bucket, key), row) in writes {
            match row {
                Some(row) => batch.insert(rows, disk_key(bucket, &key), &row[..]),
                None => batch.remove(rows, disk_key(bucket, &key)),
            }
        }
        let mut record = vec![FORMAT];
        value::encode_into(&mut record, &(identity, Bytes::from(cursor.to_bytes())))?;
        batch.insert(rows, RECORD_KEY, record);
        batch.commit().map_err(|cause| directory.failed(cause))
    }

    /// Deletes every other build. Those who still read one can finish.
    pub async fn outlive_others(self: &Arc<Self>) -> Result<()> {
        let Self::Disk { rows, directory, .. } = &**self else { return Ok(()) };
        let (directory, kept) = (directory.clone(), rows.name().clone());
        blocking(move || {
            let mut others = directory.builds()?.into_iter().filter(|build| *build.name() != kept);
            let database = directory.database()?;
            others
                .try_for_each(|build| database.delete_keyspace(build))
                .map_err(|cause| directory.failed(cause))
        })
        .await
    }
}

fn disk_key(bucket: BucketId, key: &[u8]) -> Vec<u8> {
    [&bucket.to_be_bytes(), key].concat()
}

/// Copies of several spaces and views may share the directory above `path`.
fn open_private(path: &Path) -> fjall::Result<Database> {
    let is_copy = |name: &str| name.starts_with("space-") || name.starts_with("view-");
    if let Some(shared) = path.parent().filter(|shared| !shared.as_os_str().is_empty()) {
        private_dir(shared, is_copy)?;
    }
    let database = Database::builder(path).worker_threads(1).open()?;
    private_dir(path, |_| true)?;
    Ok(database)
}

/// The builds of one copy.
pub(super) struct Directory {
    path: PathBuf,
    /// Until it is dropped.
    database: Option<Database>,
}

impl Directory {
    pub async fn open(path: &Path) -> Result<Arc<Self>> {
        let (mut backoff, deadline) = (Backoff::from_millis(5, 100), deadline_in(LOCK_PATIENCE));
        loop {
            let (mut directory, at) = (Self { path: path.into(), database: None }, path.to_owned());
            match blocking(move || Ok(open_private(&at))).await? {
                Ok(database) => {
                    directory.database = Some(database);
                    return Ok(Arc::new(directory));
                }
                Err(fjall::Error::Locked) if backoff.pause_before(deadline).await => {}
                Err(fjall::Error::Locked) => {
                    return Err(Error::blocked(format!(
                        "another local copy is using {}; drop that one, or give this one another directory",
                        path.display()
                    )));
                }
                Err(cause) => return Err(directory.failed(cause)),
            }
        }
    }

    fn database(&self) -> Result<&Database> {
        self.database.as_ref().ok_or_else(crate::support::stopped)
    }

    fn failed(&self, cause: fjall::Error) -> Error {
        Error::io(format!("use the local copy in {}", self.path.display()), cause)
    }

    fn build(&self, name: &str) -> Result<Keyspace> {
        let build = self.database()?.keyspace(name, KeyspaceCreateOptions::default);
        build.map_err(|cause| self.failed(cause))
    }

    /// Oldest first.
    fn builds(&self) -> Result<Vec<Keyspace>> {
        let mut names = self.database()?.list_keyspace_names();
        names.sort();
        names.iter().map(|name| self.build(name)).collect()
    }

    /// The newest build and its cursor, if it has this identity and `resumes`; or else a new one.
    pub fn store(
        self: Arc<Self>,
        identity: Identity,
        resumes: bool,
    ) -> Result<(Store, Option<Cursor>)> {
        let newest = self.builds()?.pop();
        let record = newest.as_ref().map(|build| self.record(build)).transpose()?.flatten();
        let (rows, cursor) = match (newest, record) {
            (Some(build), Some((found, cursor))) if resumes && found == identity => {
                (build, Some(cursor))
            }
            (newest, _) => {
                let number = newest.and_then(|build| build.name().parse::<u64>().ok());
                (self.build(&format!("{:020}", number.unwrap_or(0).saturating_add(1)))?, None)
            }
        };
        Ok((Store::Disk { rows, identity, directory: self }, cursor))
    }

    fn record(&self, build: &Keyspace) -> Result<Option<(Identity, Cursor)>> {
        let record = build.get(RECORD_KEY).map_err(|cause| self.failed(cause))?;
        let Some((format, record)) = record.as_deref().and_then(<[u8]>::split_first) else {
            return Ok(None);
        };
        let what = format!("the local copy in {}", self.path.display());
        limits::check_format(&what, (*format).into(), FORMAT.into())?;
        let damaged = |_| Error::of(ErrorKind::Corrupt, format!("{what} is damaged; delete it"));
        let (identity, cursor): (Identity, Bytes) = value::decode(record).map_err(damaged)?;
        Ok(Some((identity, Cursor::from_bytes(&cursor)?)))
    }
}

/// Closing waits for a compaction, which must not hold up the runtime.
impl Drop for Directory {
    fn drop(&mut self) {
        if let (Some(database), Ok(runtime)) =
            (self.database.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn_blocking(move || drop(database));
        }
    }
}
