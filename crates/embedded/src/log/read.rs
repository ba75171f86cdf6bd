//! Reading entries, from memory if they are recent and else from their segment.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use bucketry_core::Result;
use openraft::LogIdOptionExt;

use super::entry::LogEntry;
use super::segment::StoredEntry;
use super::{RaftLog, memory_bytes, segment};
use crate::files::{damaged_at, failed};

/// About how much one read returns. A larger entry comes alone.
const READ_BYTES: usize = 1 << 20;

fn limited(entries: impl Iterator<Item = LogEntry>) -> Vec<LogEntry> {
    let mut bytes = 0;
    let fits = |entry: &LogEntry| {
        let is_first = bytes == 0;
        bytes += memory_bytes(entry);
        is_first || bytes <= READ_BYTES
    };
    entries.take_while(fits).collect()
}

impl RaftLog {
    /// The first few of the entries in `range` that the log has.
    pub async fn read(self: &Arc<Self>, range: Range<u64>) -> Result<Vec<LogEntry>> {
        {
            let inner = self.inner.lock();
            let start = range.start.max(inner.manifest.purged.next_index());
            let in_tail = inner.tail.front().is_some_and(|entry| entry.log_id.index <= start);
            if in_tail || start >= range.end || inner.manifest.segments.is_empty() {
                let entries = inner.tail_from(start).take_while(|e| e.log_id.index < range.end);
                return Ok(limited(entries.cloned()));
            }
        }
        let log = self.clone();
        self.dir.run(move || log.read_files(range)).await
    }

    /// Does what [`read`](Self::read) does, for entries that have been written. It blocks.
    pub fn read_files(&self, range: Range<u64>) -> Result<Vec<LogEntry>> {
        Ok(limited(self.read_stored(range)?.into_iter().map(|(_, stored)| stored.entry)))
    }

    /// Each entry comes with its offset.
    pub(super) fn read_stored(&self, range: Range<u64>) -> Result<Vec<(u64, StoredEntry)>> {
        let _files = self.files.read();
        let inner = self.inner.lock();
        let start = range.start.max(inner.manifest.purged.next_index());
        let Some(segment) = inner.manifest.segments.iter().find(|s| s.next > start) else {
            return Ok(Vec::new());
        };
        let (path, (mut index, offset)) = (self.path(segment.first), segment.seek(start));
        let len = segment.stop(range.end, offset + READ_BYTES as u64 / 2).saturating_sub(offset);
        drop(inner);

        let read = || {
            let (mut file, mut bytes) = (File::open(&path)?, Vec::with_capacity(len as usize));
            file.seek(SeekFrom::Start(offset))?;
            file.take(len).read_to_end(&mut bytes).map(|_| bytes)
        };
        let bytes = read().map_err(failed("read", &path))?.into();
        let (mut entries, mut at) = (Vec::new(), 0);
        while at < len && index < range.end {
            let stored = segment::decode(&bytes, at as usize, index)
                .map_err(|_| damaged_at(&path, offset + at))?;
            let size = stored.size as u64;
            if index >= start {
                entries.push((offset + at, stored));
            }
            (at, index) = (at + size, index + 1);
        }
        Ok(entries)
    }
}
