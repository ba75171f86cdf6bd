//! The parsers of the engine's files, as fuzzers and tests call them.

use std::path::Path;

use bucketry_core::Result;
use bucketry_files::frame;
use bytes::Bytes;

use crate::log::segment;
use crate::store::checkpoint;

/// Reads a log segment that starts at entry 0, and returns its number of entries.
pub fn parse_segment(bytes: &[u8]) -> Result<u64> {
    let segment = segment::Segment::scan(Path::new("segment"), 0, &Bytes::copy_from_slice(bytes));
    segment.map(|segment| segment.next)
}

/// Reads a checkpoint file, and returns its number of buckets.
pub fn parse_checkpoint(bytes: &[u8]) -> Result<usize> {
    checkpoint::parse(Path::new(checkpoint::NAME), bytes).map(|read| read.image.buckets.len())
}

/// Builds a segment or a checkpoint from frame bodies, since a fuzzer cannot guess checksums.
pub fn framed<'a>(is_segment: bool, bodies: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut file = if is_segment { segment::FORMAT } else { checkpoint::FORMAT }.header();
    bodies.into_iter().for_each(|body| frame::push(&mut file, &[body]));
    file
}
