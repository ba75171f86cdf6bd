//! One file of the log: a header, then a frame for each entry.
//!
//! ```text
//! entry = index:u64 term:u64 leader:u64 committed:u64 kind:u8 payload
//! ```
//!
//! `committed` counts the entries that were known to be committed when this one was written.

use std::fs::{File, OpenOptions};
use std::io::{self, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use bucketry_core::msgpack::Reader;
use bucketry_core::{Error, Result, value};
use bucketry_files::frame::FrameError;
use bucketry_files::{FileFormat, frame};
use bytes::Bytes;
use openraft::EntryPayload;
use serde::{Deserialize, Serialize};

use super::entry::{LeaderId, LogEntry, LogId, TxnBatch};
use crate::files::{check_header, damaged_at};

pub const FORMAT: FileFormat = FileFormat { magic: b"BKTRYLOG", version: 1 };
/// The distance between the entries whose offsets are remembered.
const INDEX_STEP_BYTES: u64 = 256 << 10;

const BLANK: u8 = 0;
const BATCH: u8 = 1;
const MEMBERSHIP: u8 = 2;

/// What is known of a segment without reading it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Segment {
    pub first: u64,
    /// The index after its last entry.
    pub next: u64,
    pub bytes: u64,
    /// The index and offset of some entries after the first.
    points: Vec<(u64, u64)>,
}

pub fn path(dir: &Path, first: u64) -> PathBuf {
    dir.join(format!("log/{first:020}.log"))
}

pub fn first_of(file_name: &str) -> Option<u64> {
    file_name.strip_suffix(".log")?.parse().ok()
}

/// Opens a segment for writing at `bytes`, dropping whatever follows.
pub fn open_at(path: &Path, bytes: u64) -> io::Result<File> {
    let mut file = OpenOptions::new().write(true).open(path)?;
    file.set_len(bytes)?;
    file.seek(SeekFrom::Start(bytes))?;
    Ok(file)
}

impl Segment {
    pub fn new(first: u64) -> Self {
        Self { first, next: first, bytes: FileFormat::HEADER_BYTES as u64, points: Vec::new() }
    }

    /// Takes note of one more entry, whose frame has this size.
    pub fn grow(&mut self, size: usize) {
        if self.bytes >= self.points.last().map_or(0, |point| point.1) + INDEX_STEP_BYTES {
            self.points.push((self.next, self.bytes));
        }
        self.next += 1;
        self.bytes += size as u64;
    }

    /// Forgets the entries from `index` on, which starts at `offset`.
    pub fn cut(&mut self, index: u64, offset: u64) {
        self.points.retain(|point| point.0 < index);
        (self.next, self.bytes) = (index, offset);
    }

    /// The index and offset of an entry at or shortly before `index`.
    pub fn seek(&self, index: u64) -> (u64, u64) {
        let earlier = self.points.iter().rfind(|point| point.0 <= index);
        earlier.copied().unwrap_or((self.first, FileFormat::HEADER_BYTES as u64))
    }

    /// The offset of the first known entry that is at or after `index`, or lies beyond `offset`.
    pub fn stop(&self, index: u64, offset: u64) -> u64 {
        let later = self.points.iter().find(|point| point.0 >= index || point.1 > offset);
        later.map_or(self.bytes, |point| point.1)
    }

    /// Estimates the size from `index` on, taking entries between known offsets to be of one size.
    pub fn bytes_from(&self, index: u64) -> u64 {
        let (before, start) = self.seek(index);
        let later = self.points.iter().find(|point| point.0 > index);
        let (after, end) = later.copied().unwrap_or((self.next, self.bytes));
        self.bytes - start - (end - start) * index.saturating_sub(before) / (after - before).max(1)
    }

    /// Checks a whole file, and describes it up to its torn tail, if it has one.
    pub fn scan(path: &Path, first: u64, file: &Bytes) -> Result<Self> {
        check_header(&FORMAT, path, file)?;
        let mut segment = Self::new(first);
        loop {
            match decode(file, segment.bytes as usize, segment.next) {
                Ok(stored) => segment.grow(stored.size),
                Err(FrameError::Torn) => return Ok(segment),
                Err(FrameError::Damaged) => return Err(damaged_at(path, segment.bytes)),
            }
        }
    }
}

pub fn encode(out: &mut Vec<u8>, entry: &LogEntry, committed: u64) -> Result<()> {
    let membership;
    let (kind, payload) = match &entry.payload {
        EntryPayload::Blank => (BLANK, &[][..]),
        EntryPayload::Normal(batch) => (BATCH, &batch.0[..]),
        EntryPayload::Membership(members) => {
            membership = value::encode(members)?;
            (MEMBERSHIP, &membership[..])
        }
    };
    let LogId { leader_id, index } = entry.log_id;
    let numbers = [index, leader_id.term, leader_id.node_id, committed.min(index + 1)];
    frame::push(out, &[numbers.map(u64::to_be_bytes).as_flattened(), &[kind], payload]);
    Ok(())
}

pub struct StoredEntry {
    pub entry: LogEntry,
    pub committed: u64,
    /// The size of the entry's frame.
    pub size: usize,
}

/// Reads the frame at `offset`, which must hold entry `index`.
pub fn decode(bytes: &Bytes, offset: usize, index: u64) -> Result<StoredEntry, FrameError> {
    let body = frame::read(bytes.get(offset..).ok_or(FrameError::Torn)?)?;
    let parse = || {
        let mut reader = Reader::new(body);
        let (index, term, node_id) = (reader.u64()?, reader.u64()?, reader.u64()?);
        let committed = reader.u64()?;
        let payload = match reader.u8()? {
            BLANK => EntryPayload::Blank,
            BATCH => EntryPayload::Normal(TxnBatch(bytes.slice_ref(reader.rest()))),
            MEMBERSHIP => EntryPayload::Membership(value::decode(reader.rest())?),
            _ => return Err(Error::protocol("unknown kind of log entry")),
        };
        let entry = LogEntry { log_id: LogId::new(LeaderId { term, node_id }, index), payload };
        Ok(StoredEntry { entry, committed, size: frame::size(body.len()) })
    };
    let expected = |stored: &StoredEntry| stored.entry.log_id.index == index && index < u64::MAX;
    parse().ok().filter(expected).ok_or(FrameError::Damaged)
}
