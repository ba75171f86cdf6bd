//! The embedded engine: one replicated log that feeds memory and disk spaces.
//!
//! From the bottom up: `log` stores entries; `state` is what they add up to; `store` keeps both
//! durable and bounded; `raft` replicates the log; a `session` orders a leader's writes; `node`
//! ties them together. `docs/embedded.md` describes the files and the guarantees.

mod checkpoint;
mod disk;
mod log;
mod lsm;
mod map;
mod node;
mod options;
mod per_bucket;
mod raft;
mod read;
pub mod safeguards;
mod session;
mod state;
mod store;
mod trouble;

use std::path::Path;
use std::sync::Arc;

use bucketry_core::Result;
use bucketry_engine::{Engine, Peers};
use bucketry_files::frame;
use bytes::Bytes;
pub use disk::{Disk, Fault};
pub use options::{Durability, Options};

/// Opens or creates a member's directory, and recovers what it holds.
///
/// A member that is alone in its replicaset leads by the time this returns. Fails with `Blocked` if
/// the directory is in use, and with `Corrupt` or `UnsupportedVersion`, naming the file, if it
/// cannot be read.
pub async fn open(options: Options, peers: Arc<dyn Peers>) -> Result<Arc<dyn Engine>> {
    Ok(Arc::new(node::Node::open(options, peers).await?))
}

/// For fuzzers: reads a log segment that starts at entry 0, and returns its number of entries.
#[doc(hidden)]
pub fn parse_segment(bytes: &[u8]) -> Result<u64> {
    let segment =
        log::segment::Segment::scan(Path::new("segment"), 0, &Bytes::copy_from_slice(bytes));
    segment.map(|segment| segment.next)
}

/// For fuzzers: reads a checkpoint file, and returns its number of buckets.
#[doc(hidden)]
pub fn parse_checkpoint(bytes: &[u8]) -> Result<usize> {
    checkpoint::parse(Path::new(checkpoint::NAME), bytes).map(|read| read.image.buckets.len())
}

/// For fuzzers, which cannot guess checksums: a segment or checkpoint file with these frame bodies.
#[doc(hidden)]
pub fn framed<'a>(is_segment: bool, bodies: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut file = if is_segment { log::segment::FORMAT } else { checkpoint::FORMAT }.header();
    bodies.into_iter().for_each(|body| frame::push(&mut file, &[body]));
    file
}
