//! Entries from before this member's log, which readers still hold.
//!
//! A member that starts from a snapshot has no log before it, yet may come to lead. So the entries
//! under a hold are sent ahead of the snapshot, and kept in files of a segment's format, each
//! written whole. They are all committed, and Raft knows nothing of them.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bucketry_core::Result;
use bucketry_files::FileFormat;
use bytes::Bytes;
use parking_lot::Mutex;

use super::Store;
use crate::disk::{Dir, Fault, check_header, damaged_at, failed, optional};
use crate::log::segment::{self, Segment};
use crate::raft::Entry;

const PREFIX: &str = "history-";

/// A file's entries. Files can overlap, and sort by their ends.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Span {
    next: u64,
    first: u64,
}

impl Span {
    fn name(self) -> String {
        format!("{PREFIX}{}-{}.log", self.first, self.next)
    }

    fn named(name: &str) -> Option<Self> {
        let (first, next) = name.strip_prefix(PREFIX)?.strip_suffix(".log")?.split_once('-')?;
        Some(Self { first: first.parse().ok()?, next: next.parse().ok()? })
    }
}

pub struct History {
    files: Mutex<BTreeSet<Span>>,
    /// Held by blocking work that writes a file, since a repeated message names the same one.
    writing: Mutex<()>,
}

impl History {
    /// It blocks.
    pub fn open(dir: &Dir) -> Result<Self> {
        let list = || {
            let mut files = BTreeSet::new();
            for file in fs::read_dir(&dir.path)? {
                let (name, path) = file.map(|file| (file.file_name(), file.path()))?;
                let name = name.to_string_lossy();
                if name.starts_with(PREFIX) && name.ends_with(".tmp") {
                    fs::remove_file(path)?;
                }
                files.extend(Span::named(&name));
            }
            io::Result::Ok(files)
        };
        let files = list().map_err(failed("list", &dir.path))?;
        Ok(Self { files: Mutex::new(files), writing: Mutex::default() })
    }
}

/// The content of a file with these entries.
pub fn pack(entries: &[Entry]) -> Result<Bytes> {
    let mut file = segment::FORMAT.header();
    entries.iter().try_for_each(|entry| segment::encode(&mut file, entry, 0))?;
    Ok(file.into())
}

fn unpack(path: &Path, span: Span, wanted: Range<u64>) -> Result<Vec<Entry>> {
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

impl Store {
    /// The entry from which on readers can have them all.
    pub fn oldest(&self) -> u64 {
        let reach = |oldest: u64, span: &Span| match span.next >= oldest {
            true => oldest.min(span.first),
            false => oldest,
        };
        let first = self.log.first();
        self.history.files.lock().iter().rev().fold(first, reach)
    }

    /// The first few of the committed entries in `range` that this member has.
    pub async fn read_entries(&self, range: Range<u64>) -> Result<Vec<Entry>> {
        let from = Span { next: range.start.saturating_add(1), first: 0 };
        let has_start = |span: &Span| span.first <= range.start;
        let find = || self.history.files.lock().range(from..).copied().find(has_start);
        match (range.start < self.log.first()).then(find).flatten() {
            Some(span) => {
                let path = self.dir.path.join(span.name());
                self.dir.run(move || unpack(&path, span, range)).await
            }
            None => self.log.read(range).await,
        }
    }

    /// Stores what a peer has [packed](pack), durably.
    pub async fn keep_history(self: &Arc<Self>, first: u64, file: Bytes) -> Result<()> {
        let store = self.clone();
        let write = move || {
            let next = Segment::scan(Path::new("a peer's history"), first, &file)?.next;
            let (span, _writing) = (Span { next, first }, store.history.writing.lock());
            if !store.history.files.lock().contains(&span) {
                store.dir.replace(&span.name(), Fault::Log, |draft| draft.write_all(&file))?;
                store.history.files.lock().insert(span);
            }
            Ok(())
        };
        self.dir.run(write).await
    }

    /// Removes the files that no hold needs, but for those whose snapshot has yet to come.
    pub async fn trim_history(self: &Arc<Self>) -> Result<()> {
        let past = self.log.first().min(self.state.at_rest(|meta| meta.entries()));
        let needed = past.min(self.first_held().unwrap_or(u64::MAX));
        let is_unneeded = move |span: &Span| span.next <= needed;
        let files = || self.history.files.lock();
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
