//! Writing and cutting the log's files. A failed write is retried until it succeeds.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bucketry_core::Result;
use openraft::{EntryPayload, LogIdOptionExt};

use super::segment::{self, Segment};
use super::{Log, weight};
use crate::Durability;
use crate::disk::{Fault, failed, optional, private_file};
use crate::raft::{Entry, LogId};

const BUFFER_BYTES: usize = 2 << 20;
const QUICK_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Appender {
    /// The last segment, positioned at its end, unless the last write to it failed.
    open: Option<(u64, PathBuf, File)>,
    buffer: Vec<u8>,
}

/// Opens a segment for writing at `bytes`, dropping whatever follows.
pub fn open_at(path: &Path, bytes: u64) -> io::Result<File> {
    let mut file = OpenOptions::new().write(true).open(path)?;
    file.set_len(bytes)?;
    file.seek(SeekFrom::Start(bytes))?;
    Ok(file)
}

/// Such an entry is always synced: a founder that forgot who has joined it would lead on its own.
fn names_members(entry: &Entry) -> bool {
    matches!(entry.payload, EntryPayload::Membership(_))
}

impl Log {
    pub(super) async fn keep_writing(self: Arc<Self>) -> Result<()> {
        loop {
            self.wake_writer.notified().await;
            while self.has_unwritten() {
                let attempt = || async {
                    if self.is_quick_to_write() {
                        return self.dir.run_in_place(|| self.write_some(1));
                    }
                    let log = self.clone();
                    self.dir.run(move || log.write_some(usize::MAX)).await
                };
                self.write_trouble.insist(&self.dir, attempt).await?;
            }
        }
    }

    fn has_unwritten(&self) -> bool {
        let inner = self.inner.lock();
        inner.last.next_index() > inner.manifest.written()
    }

    /// Whether the next write only copies one small entry into the page cache, which takes less
    /// time than handing it to another thread.
    fn is_quick_to_write(&self) -> bool {
        let open = self.appender.try_lock().and_then(|appender| Some(appender.open.as_ref()?.0));
        let inner = self.inner.lock();
        let has_room = |s: &Segment| Some(s.first) == open && s.bytes < self.segment_bytes;
        let mut waiting = inner.tail_from(inner.manifest.written());
        self.durability == Durability::Write
            && inner.manifest.segments.last().is_some_and(has_room)
            && (inner.manifest.segments.len() > 1 || inner.listed == open)
            && waiting
                .next()
                .is_some_and(|entry| weight(entry) <= QUICK_BYTES && !names_members(entry))
            && waiting.next().is_none()
    }

    /// Writes at most `most` of the waiting entries, and only those that belong in one segment.
    fn write_some(&self, most: usize) -> Result<()> {
        let appender = &mut *self.appender.lock();
        let (entries, committed): (Vec<Entry>, _) = {
            let inner = self.inner.lock();
            let waiting = inner.tail_from(inner.manifest.written());
            (waiting.take(most).cloned().collect(), inner.committed)
        };
        let Some(start) = entries.first().map(|entry| entry.log_id.index) else { return Ok(()) };
        let (first, offset) = self.segment_for(start)?;

        let mut sizes = Vec::with_capacity(entries.len());
        appender.buffer.clear();
        for (index, entry) in (start..).zip(&entries) {
            let before = appender.buffer.len();
            let is_full = before > 0 && offset + before as u64 >= self.segment_bytes;
            if is_full || entry.log_id.index != index {
                break;
            }
            segment::encode(&mut appender.buffer, entry, committed)?;
            sizes.push(appender.buffer.len() - before);
        }
        let mut syncs = self.durability == Durability::Fsync;
        if !syncs && entries.iter().any(names_members) {
            // Recovery would not get past an earlier segment that a power cut had shortened.
            self.sync_files()?;
            syncs = true;
        }
        let appended = self.append_buffer(appender, first, offset, syncs);
        appended.map_err(|error| failed("write", &self.path(first))(error))?;
        if syncs {
            // If this fails, the entries are written again at the same offset.
            let marked = self.mark(|marks| marks.synced = start + sizes.len() as u64);
            marked.inspect_err(|_| appender.open = None)?;
        }
        appender.buffer.clear();
        appender.buffer.shrink_to(BUFFER_BYTES);

        let inner = &mut *self.inner.lock();
        if let Some(segment) = inner.manifest.segments.last_mut() {
            sizes.into_iter().for_each(|size| segment.grow(size));
        }
        let written = inner.manifest.written();
        if self.durability == Durability::Fsync {
            inner.synced = written;
        }
        while let Some((_, callback)) = inner.callbacks.pop_front_if(|due| due.0 <= written) {
            callback.io_completed(Ok(()));
        }
        self.written.send_replace(written);
        Ok(())
    }

    /// A retry writes the bytes anew, since those of a failed sync may never reach the disk.
    fn append_buffer(
        &self,
        appender: &mut Appender,
        first: u64,
        offset: u64,
        syncs: bool,
    ) -> io::Result<()> {
        let (_, path, mut file) = match appender.open.take().filter(|open| open.0 == first) {
            Some(open) => open,
            None => (first, self.path(first), open_at(&self.path(first), offset)?),
        };
        let (disk, bytes) = (&self.dir.disk, &appender.buffer);
        // A full disk takes a part of the write.
        disk.admit(Fault::Log).inspect_err(|_| drop(file.write(&bytes[..bytes.len() / 2])))?;
        file.write_all(bytes)?;
        if syncs {
            disk.sync(&file)?;
            disk.note_synced(&path, offset + bytes.len() as u64);
        }
        appender.open = Some((first, path, file));
        Ok(())
    }

    /// The segment that takes entry `index`, and the offset at which it goes.
    fn segment_for(&self, index: u64) -> Result<(u64, u64)> {
        let has_room = |s: &&Segment| s.first == s.next || s.bytes < self.segment_bytes;
        let current = {
            let inner = self.inner.lock();
            let last = inner.manifest.segments.last().filter(|s| s.next == index).filter(has_room);
            last.map(|segment| (segment.first, segment.bytes))
        };
        let (first, offset) = current.map_or_else(|| self.start_segment(index), Ok)?;
        // Recovery finds an unlisted segment only by following on from a listed one, and cannot
        // tell if it is missing.
        let must_list = {
            let inner = self.inner.lock();
            let is_alone = inner.manifest.segments.len() == 1;
            inner.listed != Some(first) && (is_alone || self.durability == Durability::Fsync)
        };
        if must_list {
            self.sync_files()?;
        }
        Ok((first, offset))
    }

    fn start_segment(&self, first: u64) -> Result<(u64, u64)> {
        let (path, segment) = (self.path(first), Segment::new(first));
        let create = || {
            self.dir.disk.admit(Fault::Log)?;
            private_file().truncate(true).open(&path)?.write_all(&segment::FORMAT.header())
        };
        create().map_err(failed("create", &path))?;
        self.dir.disk.note_synced(&path, 0);
        let (mut inner, offset) = (self.inner.lock(), segment.bytes);
        inner.manifest.segments.push(segment);
        inner.changed = true;
        self.wake_syncer.notify_one();
        Ok((first, offset))
    }

    pub(super) fn remove_segments(&self, firsts: &[u64]) -> Result<()> {
        firsts.iter().rev().map(|first| self.path(*first)).try_for_each(|path| {
            let _files = self.files.write();
            optional(fs::remove_file(&path)).map(drop).map_err(failed("remove", &path))
        })
    }

    /// Drops the entries after `last`, durably.
    pub async fn truncate(self: &Arc<Self>, last: Option<LogId>) -> Result<()> {
        self.drain().await;
        if last.next_index() >= self.last().next_index() {
            return Ok(());
        }
        let log = self.clone();
        let dropped = Arc::new(self.dir.run(move || log.forget_after(last)).await?);
        let attempt = || {
            let (log, dropped) = (self.clone(), dropped.clone());
            self.dir.run(move || log.cut_files(&dropped))
        };
        self.write_trouble.insist(&self.dir, attempt).await
    }

    /// Returns the segments that go whole.
    fn forget_after(&self, last: Option<LogId>) -> Result<Vec<u64>> {
        let next = last.next_index();
        let offset = self.read_stored(next..next + 1)?.first().map(|(offset, _)| *offset);
        self.appender.lock().open = None;
        let _syncing = self.syncing.lock();
        let inner = &mut *self.inner.lock();
        let segments = &mut inner.manifest.segments;
        let kept = segments.partition_point(|segment| segment.first < next);
        let dropped = segments.drain(kept..).map(|segment| segment.first).collect();
        if let (Some(segment), Some(offset)) =
            (segments.last_mut().filter(|s| s.next > next), offset)
        {
            segment.cut(next, offset);
        }
        inner.keep_in_tail(|index| index < next);
        inner.last = last.max(inner.manifest.purged);
        (inner.synced, inner.changed, inner.was_cut) = (inner.synced.min(next), true, true);
        self.written.send_replace(inner.manifest.written());
        Ok(dropped)
    }

    /// The watermark and the manifest go first, since they must never list more than there is.
    fn cut_files(&self, dropped: &[u64]) -> Result<()> {
        self.sync_files()?;
        self.remove_segments(dropped)?;
        self.sync_folder()?;
        let last = self.inner.lock().manifest.segments.last().map(|s| (s.first, s.bytes));
        let Some((first, bytes)) = last else { return Ok(()) };
        let (_files, disk, path) = (self.files.write(), &self.dir.disk, self.path(first));
        open_at(&path, bytes).and_then(|file| disk.sync(&file)).map_err(failed("cut", &path))?;
        disk.note_synced(&path, bytes);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use openraft::storage::IOFlushed;
    use openraft::testing::{blank_ent, membership_ent};

    use crate::raft::Types;
    use crate::store::Store;
    use crate::{Disk, Durability, Options};

    #[tokio::test(start_paused = true)]
    async fn a_change_of_members_survives_a_power_cut_behind_unsynced_segments() {
        let (dir, disk) = (tempfile::tempdir().unwrap(), Disk::simulated());
        let (durability, segment_bytes) = (Durability::Write, 1);
        let options =
            Options { durability, segment_bytes, disk: disk.clone(), ..Options::new(dir.path()) };
        let store = Store::open(options.clone()).await.unwrap();
        let members = membership_ent::<Types>(1, 1, 4, vec![[1, 2].into()]);
        let last = Some(members.log_id);
        for entry in (0..4).map(|index| blank_ent::<Types>(1, 1, index)).chain([members]) {
            store.log.append([entry], IOFlushed::noop());
            store.log.write_some(1).unwrap();
        }
        store.close();
        disk.lose_unsynced().unwrap();
        assert_eq!(Store::open(options).await.unwrap().log.last(), last);
    }
}
