//! Writing and cutting the log's files. A failed write is retried until it succeeds.

use std::io::Write;
use std::sync::Arc;
use std::{fs, io};

use bucketry_core::Result;
use bucketry_files::private_file;
use openraft::{EntryPayload, LogIdOptionExt};

use super::entry::{LogEntry, LogId};
use super::segment::{Segment, open_at};
use super::{Appender, RaftLog, memory_bytes, segment};
use crate::files::{failed, optional};
use crate::options::Durability;

const BUFFER_BYTES: usize = 2 << 20;
const QUICK_BYTES: usize = 64 << 10;

/// A change of members is always synced. If a power cut made a replicaset's first member forget
/// that others have joined, it would lead on its own.
fn names_members(entry: &LogEntry) -> bool {
    matches!(entry.payload, EntryPayload::Membership(_))
}

impl RaftLog {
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
                self.write_retrier.retry(&self.dir, attempt).await?;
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
                .is_some_and(|entry| memory_bytes(entry) <= QUICK_BYTES && !names_members(entry))
            && waiting.next().is_none()
    }

    /// Writes at most `most` of the waiting entries, and only those that belong in one segment.
    fn write_some(&self, most: usize) -> Result<()> {
        let appender = &mut *self.appender.lock();
        let (entries, committed): (Vec<LogEntry>, _) = {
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
        #[cfg(feature = "testing")]
        if let Err(full) = disk.check_fault(crate::files::Fault::Log) {
            // A full disk takes a part of the write.
            drop(file.write(&bytes[..bytes.len() / 2]));
            return Err(full);
        }
        file.write_all(bytes)?;
        if syncs {
            disk.sync(&file)?;
            #[cfg(feature = "testing")]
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
            #[cfg(feature = "testing")]
            self.dir.disk.check_fault(crate::files::Fault::Log)?;
            private_file().truncate(true).open(&path)?.write_all(&segment::FORMAT.header())
        };
        create().map_err(failed("create", &path))?;
        #[cfg(feature = "testing")]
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
        self.write_retrier.retry(&self.dir, attempt).await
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
        #[cfg(feature = "testing")]
        disk.note_synced(&path, bytes);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use openraft::storage::IOFlushed;
    use openraft::testing::{blank_ent, membership_ent};

    use super::*;
    use crate::files::{Dir, Disk};
    use crate::log::entry::Types;
    use crate::options::Options;

    #[tokio::test(start_paused = true)]
    async fn a_change_of_members_survives_a_power_cut_behind_unsynced_segments() {
        let (dir, disk) = (tempfile::tempdir().unwrap(), Disk::simulated());
        let (durability, segment_bytes) = (Durability::Write, 1);
        let options = Options { durability, segment_bytes, ..Options::new(dir.path()) };
        let open = async || {
            let dir = Dir::lock(options.dir.clone(), disk.clone()).await.unwrap();
            RaftLog::open(dir, &options, false).unwrap()
        };
        let log = open().await;
        let members = membership_ent::<Types>(1, 1, 4, vec![[1, 2].into()]);
        let last = Some(members.log_id);
        for entry in (0..4).map(|index| blank_ent::<Types>(1, 1, index)).chain([members]) {
            log.append([entry], IOFlushed::noop());
            log.write_some(1).unwrap();
        }
        log.dir.close();
        disk.lose_unsynced().unwrap();
        assert_eq!(open().await.last(), last);
    }

    #[tokio::test(start_paused = true)]
    async fn a_purge_keeps_the_empty_segment_that_takes_the_next_entry() {
        let dir = tempfile::tempdir().unwrap();
        let options = Options { disk: Disk::simulated(), ..Options::new(dir.path()) };
        let open = async || {
            let dir = Dir::lock(options.dir.clone(), options.disk.clone()).await.unwrap();
            RaftLog::open(dir, &options, false).unwrap()
        };
        let entry = |index: u64| blank_ent::<Types>(1, 1, index);
        let log = open().await;
        log.append([entry(0)], IOFlushed::noop());
        log.write_some(1).unwrap();
        // A crash can leave a segment that is listed and has no entry yet.
        log.start_segment(1).unwrap();
        log.sync_files().unwrap();

        log.purge(entry(0).log_id).await;
        log.append([entry(1)], IOFlushed::noop());
        log.write_some(1).unwrap();
        log.sync_files().unwrap();
        log.dir.close();
        assert_eq!(open().await.last(), Some(entry(1).log_id));
    }
}
