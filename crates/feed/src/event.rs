//! What a feed yields.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bucketry_core::journal::Position;
use bucketry_core::space::Space;
use bucketry_core::{BucketId, Result, SpaceId, Value, key};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// One item of a [`Feed`](crate::Feed).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A row of the snapshot, or a change to a row.
    Change(Change),
    /// A space was created after the feed began. It comes before the space's first change.
    #[non_exhaustive]
    CreateSpace {
        /// Its declaration.
        space: Space,
    },
    /// A space is gone, with its rows. No change to it follows.
    #[non_exhaustive]
    DropSpace {
        /// Its name.
        name: String,
    },
    /// Rows of an attached PostgreSQL table have changed in a way that no [`Change`] tells, as when
    /// a column is added or a partition dropped. The feed goes on, but a copy of the space is now
    /// wrong: make it anew from a feed with a snapshot. It comes once for each database.
    #[non_exhaustive]
    AlterSpace {
        /// The space's name.
        name: String,
    },
    /// The snapshot, if any, is complete, and every change made before the feed was started or
    /// resumed has been given. It comes once, and only from a feed that follows.
    CaughtUp,
}

/// What a [`Change`] did. Displays in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ChangeKind {
    /// The row was found by the snapshot. It has only an after image, like an insert.
    Snapshot,
    /// The row has only an after image.
    Insert,
    /// The row has both images.
    Update,
    /// The row has only a before image.
    Delete,
}

impl fmt::Display for ChangeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A transaction's place in the history of its bucket: the epoch, and the position in the one log
/// that holds the epoch.
pub(crate) type EpochPosition = (u64, Position);

/// Orders the changes of one bucket, wherever the bucket was when they were made.
///
/// Stamps of different buckets say nothing about each other. It serializes as four integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Stamp([u64; 4]);

impl Stamp {
    pub(crate) fn new((epoch, position): EpochPosition, index: u64) -> Self {
        Self([epoch, position.entry(), position.transaction().into(), index])
    }

    /// The bucket's epoch, the log entry, the transaction in it, and the change in that.
    pub fn to_array(self) -> [u64; 4] {
        self.0
    }
}

/// A change to one row.
///
/// Its images share the buffer that they arrived in, of up to a megabyte. To keep a few rows for
/// long, decode or copy them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub(crate) space: Arc<str>,
    pub(crate) space_id: SpaceId,
    pub(crate) kind: ChangeKind,
    pub(crate) bucket: BucketId,
    pub(crate) key: Bytes,
    pub(crate) before: Option<Value>,
    pub(crate) after: Option<Value>,
    pub(crate) stamp: Stamp,
    pub(crate) time_ms: u64,
    pub(crate) ends_transaction: bool,
}

impl Change {
    /// The name of the row's space.
    pub fn space(&self) -> &str {
        &self.space
    }

    /// What happened to the row.
    pub fn kind(&self) -> ChangeKind {
        self.kind
    }

    /// The row's bucket.
    pub fn bucket(&self) -> BucketId {
        self.bucket
    }

    /// The row's key: an array with one item for each key field.
    pub fn key(&self) -> Result<Value> {
        key::to_msgpack(&self.key).map(Value::trusted)
    }

    /// The row as it was, if there was one.
    pub fn before(&self) -> Option<&Value> {
        self.before.as_ref()
    }

    /// The row as it became, unless it was deleted.
    pub fn after(&self) -> Option<&Value> {
        self.after.as_ref()
    }

    /// Greater than that of every earlier change to the bucket.
    pub fn stamp(&self) -> Stamp {
        self.stamp
    }

    /// When the change was made, by its leader's clock, or the snapshot's row was read.
    pub fn time(&self) -> SystemTime {
        UNIX_EPOCH.checked_add(Duration::from_millis(self.time_ms)).unwrap_or(UNIX_EPOCH)
    }

    /// Whether this is the last change of its transaction. Nothing comes between the changes of
    /// one transaction. Each row of a snapshot stands alone.
    pub fn ends_transaction(&self) -> bool {
        self.ends_transaction
    }
}

#[doc(hidden)]
impl Change {
    pub fn space_id(&self) -> SpaceId {
        self.space_id
    }

    /// The space's name, in a form that is cheap to clone. The space need not be a shared one.
    pub fn shared_space_name(&self) -> &Arc<str> {
        &self.space
    }

    pub fn stored_key(&self) -> &[u8] {
        &self.key
    }

    pub fn into_stored_key(self) -> Bytes {
        self.key
    }
}
