//! A read-only transaction. It sees one committed state of its bucket, and waits for no writer.

use std::sync::Arc;

use async_trait::async_trait;
use bucketry_core::journal::{Chunk, Position};
use bucketry_core::record::Record;
use bucketry_core::space::SpaceDef;
use bucketry_core::{BucketId, Error, Result};
use bucketry_engine::{EngineTxn, Entry, Scan};
use bytes::Bytes;

use super::MemberStore;
use crate::files::Disk;
use crate::state::bucket::BucketView;
use crate::state::image::Meta;
use crate::state::rows::TableView;
use crate::state::table::check_stored;

pub struct ReadTxn {
    store: Arc<MemberStore>,
    view: BucketView,
    position: Position,
}

impl ReadTxn {
    pub fn latest(store: &Arc<MemberStore>, bucket: BucketId) -> Self {
        Self { store: store.clone(), view: store.state.view(bucket), position: Position::default() }
    }

    /// Call this inside `with_meta`, so that no entry is applied between `meta` and the view.
    pub fn at_position(store: &Arc<MemberStore>, bucket: BucketId, meta: &Meta) -> Self {
        Self { position: meta.position(), ..Self::latest(store, bucket) }
    }
}

pub fn check_index(space: &SpaceDef, scan: &Scan) -> Result<()> {
    match scan.index.filter(|index| *index >= space.indexes.len()) {
        Some(index) => Err(Error::invalid(format!("space {:?} has no index {index}", space.name))),
        None => Ok(()),
    }
}

pub async fn scan(rows: TableView, disk: &Disk, scan: &Scan) -> Result<Vec<Entry>> {
    let scan = scan.clone();
    rows.with(disk, move |rows| rows.scan(&scan)).await
}

fn read_only<T>() -> Result<T> {
    Err(Error::invalid("this transaction only reads; make the call a write"))
}

#[async_trait]
impl EngineTxn for ReadTxn {
    fn record(&self) -> Option<Record> {
        self.view.record()
    }

    fn position(&self) -> Position {
        self.position
    }

    async fn get(&mut self, space: &Arc<SpaceDef>, key: &[u8]) -> Result<Option<Bytes>> {
        check_stored(key, None)?;
        match self.view.table(space).map_or(Some(None), |table| table.peek(key)) {
            Some(row) => Ok(row.map(Bytes::copy_from_slice)),
            // The fetch is boxed, to keep the future of a read from memory small.
            None => Box::pin(self.view.rows(space).fetch(&self.store.dir.disk, key)).await,
        }
    }

    async fn write(&mut self, _: &Arc<SpaceDef>, _: Vec<u8>, _: Option<Bytes>) -> Result<()> {
        read_only()
    }

    async fn scan(&mut self, space: &Arc<SpaceDef>, range: &Scan) -> Result<Vec<Entry>> {
        check_index(space, range)?;
        scan(self.view.rows(space), &self.store.dir.disk, range).await
    }

    async fn count(&mut self, space: &Arc<SpaceDef>) -> Result<u64> {
        Ok(self.view.table(space).map_or(0, |table| table.rows))
    }

    async fn store(&mut self, _: Chunk, _: u64) -> Result<()> {
        read_only()
    }

    async fn occupied(&mut self) -> Result<Vec<Arc<SpaceDef>>> {
        let setup = self.store.state.setup.borrow().clone();
        let occupied = self.view.tables().iter().filter(|table| table.rows > 0);
        Ok(occupied.filter_map(|table| setup.space(table.space).cloned()).collect())
    }

    async fn clear(&mut self, _: &[Arc<SpaceDef>]) -> Result<()> {
        read_only()
    }

    async fn commit(self: Box<Self>) -> Result<()> {
        Ok(())
    }

    async fn rollback(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
