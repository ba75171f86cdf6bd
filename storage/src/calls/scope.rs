//! An engine's transaction behind the checks of rights, rows and keys.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::access::{Role, require};
use bucketry_core::config::Setup;
use bucketry_core::internal::InternalSpaces;
use bucketry_core::journal::now_ms;
use bucketry_core::rows::Page;
use bucketry_core::space::{Bounds, Engine, Key, Purpose, Query, SpaceDef, canonical_key};
use bucketry_core::{
    BucketId, CATALOG_BUCKET, Error, ErrorKind, Result, SHARED_BUCKET, key, limits, value,
};
use bucketry_engine::EngineTxn;
use bucketry_rpc::reentry::Writer;
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::constraints::{check_unique, expired_rows, shown};
use super::select::Selection;
use super::update;
use crate::schedule::{Job, until};
use crate::shared::SharedChanges;

#[derive(Clone, Copy)]
pub(crate) enum Rights {
    Read(Role),
    Write(Role),
    /// Reads and writes the local spaces of one engine, and nothing else.
    Trigger(Engine),
}

/// What must follow a transaction's commit.
#[derive(Default)]
pub(crate) struct FollowUp {
    /// Each of these jobs is due after so long.
    pub jobs: BTreeMap<Job, Duration>,
    pub shared: SharedChanges,
    /// An earlier run of the call wrote shared rows, which may have yet to reach every replicaset.
    pub publishes: bool,
    /// The transaction must run again once these spaces exist.
    pub lacks: Option<InternalSpaces>,
}

/// Its methods take and return keys and rows in their encoded form.
pub(crate) struct Scope {
    pub txn: Box<dyn EngineTxn>,
    pub setup: Arc<Setup>,
    pub bucket: BucketId,
    pub rights: Rights,
    /// An application's code runs in it, which must do the same on any bucket.
    pub is_lent: bool,
    written: usize,
    /// It is boxed, since most transactions have none.
    pub follow_up: Option<Box<FollowUp>>,
}

impl Scope {
    pub(crate) fn new(
        txn: Box<dyn EngineTxn>,
        setup: Arc<Setup>,
        bucket: BucketId,
        rights: Rights,
    ) -> Self {
        Self { txn, setup, bucket, rights, is_lent: false, written: 0, follow_up: None }
    }

    pub(crate) fn follow_up(&mut self) -> &mut FollowUp {
        self.follow_up.get_or_insert_default()
    }

    pub(crate) fn schedule(&mut self, job: Job, after: Duration) {
        let due = self.follow_up().jobs.entry(job).or_insert(after);
        *due = after.min(*due);
    }

    /// Returns one of a group of spaces that are created when they are first needed.
    pub(crate) fn internal(&mut self, group: InternalSpaces, name: &str) -> Result<Arc<SpaceDef>> {
        self.setup.config.space_named(name).cloned().map_err(|_| {
            self.follow_up().lacks = Some(group);
            Error::of(ErrorKind::Busy, format!("space {name:?} is being created; try again"))
        })
    }

    pub(crate) async fn load<T: DeserializeOwned>(
        &mut self,
        space: &Arc<SpaceDef>,
        key: &[u8],
    ) -> Result<Option<T>> {
        self.live_row(space, key).await?.map(|row| value::decode(&row)).transpose()
    }

    pub(crate) async fn store(
        &mut self,
        space: &Arc<SpaceDef>,
        row: &impl Serialize,
    ) -> Result<()> {
        let row = value::encode(row)?;
        self.write(space, space.check_row(&row)?.stored(), Some(row.into())).await
    }

    /// Returns `None` unless this is a write call, which has the bucket's turn.
    pub(crate) fn writer(&self) -> Option<Writer> {
        let is_write = matches!(self.rights, Rights::Write(_));
        is_write.then(|| Writer { config: self.setup.config.clone(), bucket: self.bucket })
    }

    /// For a shared space, it returns the one that has the rows on this replicaset.
    fn readable(&self, name: &str) -> Result<Arc<SpaceDef>> {
        let space = self.permitted(name)?;
        let copy = self.setup.config.copy_of(space).filter(|_| self.bucket != SHARED_BUCKET);
        Ok(copy.unwrap_or(space).clone())
    }

    fn permitted(&self, name: &str) -> Result<&Arc<SpaceDef>> {
        let space = self.setup.space_named(name)?;
        match self.rights {
            Rights::Trigger(engine) if !space.is_local() || space.engine != engine => {
                return Err(Error::invalid(format!(
                    "this event's transaction cannot touch space {name:?}; use a local {engine} space"
                )));
            }
            Rights::Read(role) | Rights::Write(role)
                if name.starts_with('_') && space.purpose != Purpose::View =>
            {
                require(Some(role), Role::Admin, "a system space")?;
            }
            _ => {}
        }
        if space.purpose == Purpose::Catalog && self.bucket != CATALOG_BUCKET {
            return Err(Error::invalid(format!("space {name:?} lives in bucket 0; read it there")));
        }
        Ok(space)
    }

    fn writable(&self, name: &str) -> Result<Arc<SpaceDef>> {
        let space = self.permitted(name)?;
        let why = match (self.rights, space.purpose) {
            (Rights::Read(_), _) => "a read call cannot write; make it a write call",
            (_, Purpose::View) => "a view is written only by its builder; write to its base space",
            (_, Purpose::Shared) => {
                "a shared table is written on all databases at once; use `bucketry sql --shared`"
            }
            (_, Purpose::Catalog) => "the catalog is changed only by the admin commands",
            (_, Purpose::Internal | Purpose::Copy) => "Bucketry keeps it up by itself",
            _ if space.shared && self.is_lent => {
                "a procedure only reads a shared space; write it through a router"
            }
            _ => return Ok(space.clone()),
        };
        Err(Error::of(ErrorKind::AccessDenied, format!("cannot write to {name:?}: {why}")))
    }

    fn stored(&self, space: &SpaceDef, key: &Key<'_>) -> Result<Vec<u8>> {
        let stored = key.stored();
        self.check_home(space, &stored, key.bucket(self.setup.config.bucket_count)?)?;
        Ok(stored)
    }

    fn stored_argument(&self, space: &SpaceDef, key: &[u8]) -> Result<Vec<u8>> {
        self.stored(space, &space.key_of_argument(&canonical_key(key, &space.key))?)
    }

    fn check_home(&self, space: &SpaceDef, key: &[u8], home: BucketId) -> Result<()> {
        let here = self.bucket;
        if home == here || !matches!(space.purpose, Purpose::Sharded | Purpose::View) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "key {:?} of space {:?} belongs to bucket {home}, not {here}; call that bucket",
            shown(key),
            space.name
        )))
    }

    pub(crate) async fn write(
        &mut self,
        space: &Arc<SpaceDef>,
        key: Vec<u8>,
        row: Option<Bytes>,
    ) -> Result<()> {
        self.count_written(key.len() + row.as_ref().map_or(0, Bytes::len))?;
        if space.shared || !space.indexes.is_empty() {
            Box::pin(self.prepare_write(space, &key, row.as_deref())).await?;
        }
        self.txn.write(space, key, row).await
    }

    async fn prepare_write(
        &mut self,
        space: &Arc<SpaceDef>,
        key: &[u8],
        row: Option<&[u8]>,
    ) -> Result<()> {
        if let Some(row) = row {
            for index in 0..space.indexes.len() {
                check_unique(&mut *self.txn, space, index, key, row).await?;
            }
        }
        if space.shared {
            let changes = &mut self.follow_up.get_or_insert_default().shared;
            changes.note(&mut *self.txn, space, key, row).await?;
        }
        if let Some(at) = row.and_then(|row| space.expires_at(row)) {
            self.schedule(Job::Expire, until(at));
        }
        // An expired row is deleted first, so that feeds show a delete and an insert.
        if row.is_some()
            && space.expiry().is_some()
            && self.txn.get(space, key).await?.is_some_and(|old| space.has_expired(&old, now_ms))
        {
            self.txn.write(space, key.to_vec(), None).await?;
        }
        Ok(())
    }

    async fn live_row(&mut self, space: &Arc<SpaceDef>, key: &[u8]) -> Result<Option<Bytes>> {
        Ok(self.txn.get(space, key).await?.filter(|row| !space.has_expired(row, now_ms)))
    }

    fn count_written(&mut self, bytes: usize) -> Result<()> {
        limits::check_size("transaction", self.written + bytes, limits::TRANSACTION_BYTES)?;
        self.written += bytes;
        Ok(())
    }

    pub(crate) async fn get(&mut self, space: &str, key: &[u8]) -> Result<Option<Bytes>> {
        let space = self.readable(space)?;
        let key = self.stored_argument(&space, key)?;
        self.live_row(&space, &key).await
    }

    pub(crate) async fn insert(&mut self, space: &str, row: &[u8]) -> Result<()> {
        let space = self.writable(space)?;
        let row = &*space.canonical_row(row);
        let key = self.stored(&space, &space.check_row(row)?)?;
        if self.live_row(&space, &key).await?.is_some() {
            let (name, key) = (&space.name, shown(&key));
            let message = format!("space {name:?} already has key {key:?}; replace or update it");
            return Err(Error::of(ErrorKind::AlreadyExists, message));
        }
        self.write(&space, key, Some(Bytes::copy_from_slice(row))).await
    }

    pub(crate) async fn replace(&mut self, space: &str, row: &[u8]) -> Result<()> {
        let space = self.writable(space)?;
        let row = &*space.canonical_row(row);
        let key = self.stored(&space, &space.check_row(row)?)?;
        self.write(&space, key, Some(Bytes::copy_from_slice(row))).await
    }

    /// Returns the new row.
    pub(crate) async fn update(
        &mut self,
        space: &str,
        key: &[u8],
        changes: &[u8],
    ) -> Result<Bytes> {
        let space = self.writable(space)?;
        let key = self.stored_argument(&space, key)?;
        let Some(old) = self.live_row(&space, &key).await? else {
            let (name, key) = (&space.name, shown(&key));
            let message = format!("space {name:?} has no key {key:?} to update; insert it first");
            return Err(Error::of(ErrorKind::NotFound, message));
        };
        let (new, named) = update::apply(&old, changes)?;
        let new = Bytes::copy_from_slice(&space.canonical_row(&new));
        let new_key = space.check_row(&new)?.stored();
        // An application's table may hold another spelling of the key, such as 1.00 for 1.
        if new_key != key && new_key != space.key_of_row(&old)?.stored() {
            let message = "an update cannot change the key; delete the row and insert another";
            return Err(Error::invalid(message));
        }
        if space.table.is_none() {
            return self.write(&space, key, Some(new.clone())).await.map(|()| new);
        }
        self.count_written(key.len() + new.len())?;
        self.txn.update(&space, key.clone(), new.clone(), &named).await?;
        // An application's table may round a value, or fill in a default.
        Ok(self.txn.get(&space, &key).await?.unwrap_or(new))
    }

    pub(crate) async fn delete(&mut self, space: &str, key: &[u8]) -> Result<()> {
        let space = self.writable(space)?;
        let key = self.stored_argument(&space, key)?;
        self.write(&space, key, None).await
    }

    fn selection<'a>(
        &'a mut self,
        space: &'a Arc<SpaceDef>,
        options: &[u8],
        form: Bounds,
    ) -> Result<Selection<'a>> {
        let query = Query::parse(space, options, form)?;
        if let Some((key, home)) =
            query.shard_key().zip(query.bucket(self.setup.config.bucket_count)?)
        {
            self.check_home(space, &key, home)?;
        }
        Selection::new(&mut *self.txn, space, self.bucket, &query)
    }

    /// For a caller on the wire, whose pages must fit in a reply.
    pub(crate) async fn select_page(&mut self, space: &str, options: &[u8]) -> Result<Page<Bytes>> {
        let space = self.readable(space)?;
        self.selection(&space, options, Bounds::IncludeShardKey)?.page(limits::ROW_BYTES).await
    }

    pub(crate) async fn select(&mut self, space: &str, options: &[u8]) -> Result<Page<Bytes>> {
        let space = self.readable(space)?;
        self.selection(&space, options, Bounds::OmitShardKey)?.page(usize::MAX).await
    }

    pub(crate) async fn count_selected(&mut self, space: &str, options: &[u8]) -> Result<u64> {
        let space = self.readable(space)?;
        self.selection(&space, options, Bounds::OmitShardKey)?.count().await
    }

    /// Refuses a space in which the bucket's count could be taken for that of one shard key.
    pub(crate) async fn count_unless_grouped(&mut self, name: &str) -> Result<u64> {
        let space = self.readable(name)?;
        if !space.is_local() && !space.is_shared() && space.shard_parts().count() < space.key.len()
        {
            return Err(Error::invalid(format!(
                "count would add up the rows of all shard keys of space {name:?} in the bucket; \
                 use `count_selected`, with `shard_key` or `whole_bucket`"
            )));
        }
        self.count(name).await
    }

    pub(crate) async fn count(&mut self, space: &str) -> Result<u64> {
        let space = self.readable(space)?;
        let fenced =
            space.purpose == Purpose::View && self.txn.get(&space, key::RESERVED).await?.is_some();
        let (mut absent, mut expired) = (u64::from(fenced), expired_rows(&space, now_ms(), 1024));
        while let Some(scan) = expired {
            let page = self.txn.scan(&space, &scan).await?;
            absent += page.len() as u64;
            expired = page.last().map(|last| scan.after(&last.key));
        }
        Ok(self.txn.count(&space).await?.saturating_sub(absent))
    }
}
