//! A place in a replicaset's log.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A transaction's place in one replicaset's log. Later transactions have greater positions.
///
/// It serializes as an array of two integers. The default precedes every transaction.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Position(u64, u32);

impl Position {
    /// The position of a transaction within a log entry.
    pub const fn new(entry: u64, transaction: u32) -> Self {
        Self(entry, transaction)
    }

    /// The log entry; on PostgreSQL, an LSN.
    pub const fn entry(self) -> u64 {
        self.0
    }

    /// The transaction's number within its entry.
    pub const fn transaction(self) -> u32 {
        self.1
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}
