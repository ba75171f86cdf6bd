//! Counts repeated keys exactly, in memory that does not grow with the file.
//!
//! Keys stand as 128-bit hashes. Those that do not fit go to a temporary file in sorted runs,
//! which are merged at the end.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;

const HASH_BYTES: usize = size_of::<u128>();
/// 16 MiB of hashes.
const RUN: usize = 1 << 20;
const READ_BYTES: u64 = 1024 * HASH_BYTES as u64;

pub struct Repeats {
    run_len: usize,
    recent: Vec<u128>,
    spilled: Option<File>,
    runs: Vec<Run>,
}

/// What is left of a sorted run: a range of the file, and before it some hashes, last first.
#[derive(Default)]
struct Run {
    unread: Range<u64>,
    read: Vec<u128>,
}

impl Default for Repeats {
    fn default() -> Self {
        Self { run_len: RUN, recent: Vec::new(), spilled: None, runs: Vec::new() }
    }
}

impl Repeats {
    pub fn add(&mut self, key: &[u8]) -> io::Result<()> {
        if self.recent.len() == self.run_len {
            self.spill()?;
        }
        self.recent.push(xxhash_rust::xxh3::xxh3_128(key));
        Ok(())
    }

    fn spill(&mut self) -> io::Result<()> {
        let file = match &mut self.spilled {
            Some(file) => file,
            none => none.insert(tempfile::tempfile()?),
        };
        self.recent.sort_unstable();
        let start = file.stream_position()?;
        for hashes in self.recent.chunks(4096) {
            file.write_all(&hashes.iter().flat_map(|hash| hash.to_le_bytes()).collect::<Vec<_>>())?;
        }
        self.runs.push(Run { unread: start..file.stream_position()?, read: Vec::new() });
        self.recent.clear();
        Ok(())
    }

    /// How many of the keys had been added before.
    pub fn count(mut self) -> io::Result<u64> {
        self.recent.sort_unstable_by_key(|hash| Reverse(*hash));
        self.runs.push(Run { read: self.recent, ..Run::default() });
        let mut heads = BinaryHeap::new();
        for (at, run) in self.runs.iter_mut().enumerate() {
            heads.extend(run.next(self.spilled.as_ref())?.map(|hash| Reverse((hash, at))));
        }
        let (mut repeats, mut last) = (0, None);
        while let Some(Reverse((hash, at))) = heads.pop() {
            repeats += u64::from(last.replace(hash) == Some(hash));
            heads
                .extend(self.runs[at].next(self.spilled.as_ref())?.map(|hash| Reverse((hash, at))));
        }
        Ok(repeats)
    }
}

impl Run {
    fn next(&mut self, file: Option<&File>) -> io::Result<Option<u128>> {
        if let Some(mut file) = file.filter(|_| self.read.is_empty() && !self.unread.is_empty()) {
            let mut bytes = vec![0; READ_BYTES.min(self.unread.end - self.unread.start) as usize];
            file.seek(SeekFrom::Start(self.unread.start))?;
            file.read_exact(&mut bytes)?;
            self.unread.start += bytes.len() as u64;
            let hashes = bytes.as_chunks::<HASH_BYTES>().0.iter().rev();
            self.read.extend(hashes.map(|hash| u128::from_le_bytes(*hash)));
        }
        Ok(self.read.pop())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_are_counted_exactly_across_spilled_runs() {
        for run_len in [7, 1500, RUN] {
            let mut repeats = Repeats { run_len, ..Repeats::default() };
            (0..5000u32).try_for_each(|n| repeats.add(&(n * n % 4001).to_le_bytes())).unwrap();
            // A prime p has (p + 1) / 2 squares.
            assert_eq!(repeats.count().unwrap(), 5000 - 2001);
        }
    }
}
