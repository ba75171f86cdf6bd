//! Entries from before this member's log, which readers still hold.
//!
//! A member that starts from a snapshot has no log before it, yet may come to lead. So the entries
//! under a hold are sent ahead of the snapshot, and kept in files of a segment's format, each
//! written whole. They are all committed, and Raft knows nothing of them.

use std::collections::BTreeSet;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use bucketry_core::Result;
use bucketry_files::FileFormat;
use bytes::Bytes;
use parking_lot::Mutex;

use crate::files::{Dir, HISTORY_PREFIX, check_header, damaged_at, failed, optional};
use crate::log::entry::LogEntry;
use crate::log::segment::Segment;
use crate::log::{RaftLog, segment};

/// A file's entries. Files can overlap, and sort by their ends.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct EntryRange {
    next: u64,
    first: u64,
}

impl EntryRange {
    fn name(self) -> String {
        format!("{HISTORY_PREFIX}{}-{}.log", self.first, self.next)
    }

    fn named(name: &str) -> Option<Self> {
        let (first, next) =
            name.strip_prefix(HISTORY_PREFIX)?.strip_suffix(".log")?.split_once('-')?;
        Some(Self { first: first.parse().ok()?, next: next.parse().ok()? })
    }
}

/// Reads committed entries, from these files or else from the log.
pub struct History {
    dir: Arc<Dir>,
    log: Arc<RaftLog>,
    files: Mutex<BTreeSet<EntryRange>>,
    /// Writing a file holds this lock, since a repeated message names the same file.
    writing: Mutex<()>,
}

impl History {
    /// It blocks.
    pub fn open(dir: Arc<Dir>, log: Arc<RaftLog>) -> Result<Self> {
        let list = || {
            let mut files = BTreeSet::new();
            for file in fs::read_dir(&dir.path)? {
                let (name, path) = file.map(|file| (file.file_name(), file.path()))?;
                let name = name.to_string_lossy();
                if name.starts_with(HISTORY_PREFIX) && name.ends_with(".tmp") {
                    fs::remove_file(path)?;
                }
                files.extend(EntryRange::named(&name));
            }
            io::Result::Ok(files)
        };
        let files = list().map_err(failed("list", &dir.path))?;
        Ok(Self { dir, log, files: Mutex::new(files), writing: Mutex::default() })
    }

    /// The oldest entry from which on none is missing.
    pub fn oldest(&self) -> u64 {
        let reach = |oldest: u64, span: &EntryRange| match span.next >= oldest {
            true => oldest.min(span.first),
            false => oldest,
        };
        let first = self.log.first();
        self.files.lock().iter().rev().fold(first, reach)
    }

    /// The first few of the committed entries in `range` that this member has.
    pub async fn read(&self, range: Range<u64>) -> Result<Vec<LogEntry>> {
        let from = EntryRange { next: range.start.saturating_add(1), first: 0 };
        let has_start = |span: &EntryRange| span.first <= range.start;
        let find = || self.files.lock().range(from..).copied().find(has_start);
        match (range.start < self.log.first()).then(find).flatten() {
            Some(span) => {
                let path = self.dir.path.join(span.name());
                self.dir.run(move || unpack(&path, span, range)).await
            }
            None => self.log.read(range).await,
        }
    }

    /// Stores what a peer has [packed](pack), durably.
    pub async fn store(self: &Arc<Self>, first: u64, file: Bytes) -> Result<()> {
        let history = self.clone();
        let write = move || {
            let next = Segment::scan(Path::new("a peer's history"), first, &file)?.next;
            let (span, _writing) = (EntryRange { next, first }, history.writing.lock());
            if !history.files.lock().contains(&span) {
                history.dir.replace(&span.name(), |out| out.write_all(&file))?;
                history.files.lock().insert(span);
            }
            Ok(())
        };
        self.dir.run(write).await
    }

    /// Removes the files that end before the entry `needed`.
    pub async fn trim(&self, needed: u64) -> Result<()> {
        let is_unneeded = move |span: &EntryRange| span.next <= needed;
        let files = || self.files.lock();
        let unneeded: Vec<_> = files().iter().copied().take_while(is_unneeded).collect();
        for span in unneeded {
            let path = self.dir.path.join(span.name());
            let remove = move || optional(fs::remove_file(&path)).map_err(failed("remove", &path));
            self.dir.run(remove).await?;
            files().remove(&span);
        }
        Ok(())
    }
}

/// The content of a file with these entries.
pub fn pack(entries: &[LogEntry]) -> Result<Bytes> {
    let mut file = segment::FORMAT.header();
    entries.iter().try_for_each(|entry| segment::encode(&mut file, entry, 0))?;
    Ok(file.into())
}

fn unpack(path: &Path, span: EntryRange, wanted: Range<u64>) -> Result<Vec<LogEntry>> {
    // A file that has just been trimmed is a gap.
    let Some(file) = optional(fs::read(path)).map_err(failed("read", path))? else {
        return Ok(Vec::new());
    };
    check_header(&segment::FORMAT, path, &file)?;
    let (file, mut offset, mut entries) = (Bytes::from(file), FileFormat::HEADER_BYTES, Vec::new());
    for index in span.first..span.next.min(wanted.end) {
        let stored =
            segment::decode(&file, offset, index).map_err(|_| damaged_at(path, offset as u64))?;
        offset += stored.size;
        entries.extend(wanted.contains(&index).then_some(stored.entry));
    }
    Ok(entries)
}
