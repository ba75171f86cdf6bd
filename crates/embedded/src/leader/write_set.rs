//! The rows that a transaction has written, in order and by key.

use std::hash::BuildHasher;
use std::sync::Arc;

use bucketry_core::SpaceId;
use bucketry_core::space::SpaceDef;
use bytes::Bytes;
use rustc_hash::{FxBuildHasher, FxHashMap};

/// The first writes, up to this many, are searched one by one, so small transactions hash nothing.
const FEW: usize = 8;

pub struct RowWrite {
    pub space: Arc<SpaceDef>,
    pub key: Vec<u8>,
    pub row: Option<Bytes>,
    /// The place of the transaction's last write before this one to the same key.
    pub replaces: Option<usize>,
    /// The size of the row that it overwrites or deletes, known at the commit.
    pub old_bytes: usize,
}

#[derive(Default)]
pub struct WriteSet {
    list: Vec<RowWrite>,
    /// By the hash of space and key, the last write among those beyond the first few.
    last: FxHashMap<u64, usize>,
    /// For each write beyond the first few, the place of the previous one with the same hash.
    chain: Vec<Option<usize>>,
}

impl WriteSet {
    pub fn list(&self) -> &[RowWrite] {
        &self.list
    }

    fn place_of(&self, space: SpaceId, key: &[u8]) -> Option<usize> {
        let hashed = (!self.last.is_empty()).then(|| FxBuildHasher.hash_one((space, key)));
        let newest = hashed.and_then(|hash| self.last.get(&hash).copied());
        let mut places = std::iter::successors(newest, |at| self.chain[at - FEW])
            .chain((0..self.list.len().min(FEW)).rev());
        places.find(|at| self.list[*at].space.id == space && self.list[*at].key == key)
    }

    pub fn latest(&self, space: SpaceId, key: &[u8]) -> Option<&RowWrite> {
        self.place_of(space, key).map(|at| &self.list[at])
    }

    pub fn push(&mut self, space: Arc<SpaceDef>, key: Vec<u8>, row: Option<Bytes>) {
        let replaces = self.place_of(space.id, &key);
        if self.list.len() >= FEW {
            let hash = FxBuildHasher.hash_one((space.id, &key[..]));
            self.chain.push(self.last.insert(hash, self.list.len()));
        }
        // Most transactions write one row.
        self.list.reserve_exact(usize::from(self.list.is_empty()));
        self.list.push(RowWrite { space, key, row, replaces, old_bytes: 0 });
    }

    pub fn note_old_sizes(&mut self, before: &[Option<Bytes>]) {
        for (write, before) in self.list.iter_mut().zip(before) {
            write.old_bytes = before.as_ref().map_or(0, Bytes::len);
        }
    }
}
