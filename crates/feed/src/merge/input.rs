//! What the merge has fetched from the logs and not yet delivered. None of it is in a cursor.

use std::collections::VecDeque;

use bucketry_core::journal::Position;
use bucketry_core::record::Record;
use bucketry_core::{BucketId, ReplicasetId};
use bucketry_rpc::messages::LogSlice;
use bytes::Bytes;

use crate::event::Moment;
use crate::{Change, Event};

/// What is left of a log's slice.
#[derive(Default)]
pub(super) struct Input {
    pub page: Bytes,
    pub through: Option<Position>,
    pub has_traffic: bool,
    /// The hand-over at which the log last had to wait.
    pub hold: Option<(BucketId, Record)>,
    /// The version of the config at which the log last had to wait.
    pub awaited_version: u64,
    /// The page is a removed replicaset's summary, whose changes have no keys and no rows.
    pub is_summary: bool,
    pub changed_ms: u64,
}

impl Input {
    pub fn is_empty(&self) -> bool {
        self.through.is_none()
    }

    pub fn fill(&mut self, slice: LogSlice) {
        (self.page, self.through) = (slice.page, Some(slice.through));
        self.has_traffic = slice.has_traffic;
    }

    pub fn fill_with_summary(&mut self, page: Bytes, through: Position) {
        (self.page, self.through, self.is_summary) = (page, Some(through), true);
    }
}

/// The changes that a transaction has yet to give, with their places among its operations.
#[derive(Default)]
pub(super) struct Open {
    pub log: ReplicasetId,
    pub at: Moment,
    pub changes: VecDeque<(u32, Change)>,
}

pub(super) enum Step {
    Gave(Event),
    Moved,
    Stuck,
}
