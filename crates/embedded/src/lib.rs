//! The embedded engine keeps a replicaset's data in its members' own directories.
//!
//! Each replicaset has one log, which Raft replicates. It is both the write-ahead log and the
//! change log. Rows are what the committed entries add up to, and every other file only shortens a
//! restart or lets the log be trimmed. Each layer imports only those that precede it:
//!
//! | Layer | Job |
//! |---|---|
//! | `files` | Locks the directory, runs blocking work, and retries failed writes. |
//! | `log` | Stores entries in segment files. |
//! | `state` | Applies committed entries to rows, in memory and in an LSM tree. |
//! | `store` | Recovers the log and the state, checkpoints and flushes one, and trims the other. |
//! | `raft` | Replicates the log with openraft. |
//! | `leader` | Orders transactions and proposes them, for one term. |
//! | `node` | Implements [`Engine`], and starts a leader when Raft elects this member. |
//!
//! # A write
//!
//! 1. `leader/txn.rs` takes the bucket's lock, and collects the rows that the procedure writes.
//! 2. At the commit, `leader/queue.rs` adds the transaction to a batch, and the lock is released.
//!    The next writer finds the queued rows in `leader/bucket.rs`.
//! 3. The queue proposes the batch as one entry. `raft/storage.rs` hands it to `log/write.rs`,
//!    while `raft/client.rs` sends it to the followers.
//! 4. Once a majority has stored the entry, `state/apply.rs` makes its rows visible, and the queue
//!    answers the batch's writers.
//! 5. Later, `store/flush.rs` and `store/checkpoint.rs` save the rows, so that the entry can go.
//!
//! `docs/embedded.md` has the guarantees, and `docs/formats.md` the files.

mod files;
#[cfg(feature = "testing")]
mod fuzz;
mod leader;
mod log;
mod node;
mod options;
mod raft;
mod state;
mod store;

use std::sync::Arc;

use bucketry_core::Result;
use bucketry_engine::{Engine, Peers};
#[cfg(feature = "testing")]
pub use files::{Disk, Fault};
#[cfg(feature = "testing")]
pub use fuzz::{framed, parse_checkpoint, parse_segment};
pub use node::safeguards;
pub use options::{Durability, Options};

/// Opens or creates a member's directory, and recovers what it holds.
///
/// A member that is alone in its replicaset leads by the time this returns. Fails with `Blocked` if
/// the directory is in use, and with `Corrupt` or `UnsupportedVersion`, naming the file, if it
/// cannot be read.
pub async fn open(options: Options, peers: Arc<dyn Peers>) -> Result<Arc<dyn Engine>> {
    Ok(Arc::new(node::EmbeddedEngine::open(options, peers).await?))
}
