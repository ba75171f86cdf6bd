//! Making the log durable. The segments are synced first, and then the manifest and the watermark
//! are written, so that a crash leaves neither of them ahead of the segments.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::Result;

use super::segment::Segment;
use super::{MANIFEST, MANIFEST_FORMAT, RaftLog, segment};
use crate::files::{Dir, corrupt, failed};

/// How often a log that is not synced with each write is synced all the same.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// Writes the entries from `index` on again, if they are still intact.
///
/// After a failed sync, Linux takes the pages for written, and a second sync succeeds without them.
pub fn rewrite(dir: &Dir, segment: &Segment, index: u64) -> Result<()> {
    let (path, (first, offset)) = (segment::path(&dir.path, segment.first), segment.seek(index));
    let mut bytes = vec![0; (segment.bytes - offset) as usize];
    let mut read = || {
        let mut file = File::options().read(true).write(true).open(&path)?;
        file.seek(SeekFrom::Start(offset))?;
        file.read_exact(&mut bytes)?;
        file.seek(SeekFrom::Start(offset)).map(|_| file)
    };
    let mut file = read().map_err(failed("read", &path))?;
    let (bytes, mut at) = (bytes.into(), 0);
    for index in first..segment.next {
        let lost = |_| corrupt(&path, format!("lost entry {index} when a sync failed"));
        at += segment::decode(&bytes, at, index).map_err(lost)?.size;
    }
    file.write_all(&bytes).map_err(failed("write", &path))
}

impl RaftLog {
    pub(super) async fn keep_syncing(self: Arc<Self>) -> Result<()> {
        let mut noted = (self.committed(), self.is_copy());
        loop {
            drop(tokio::time::timeout(SYNC_INTERVAL, self.wake_syncer.notified()).await);
            let marks = (self.committed(), self.is_copy());
            let is_due = {
                let inner = self.inner.lock();
                inner.changed || inner.synced < inner.manifest.written()
            };
            if is_due || marks != noted {
                self.sync_retrier.retry(&self.dir, || self.sync()).await?;
                noted = marks;
            }
        }
    }

    /// Makes the vote and all that is written durable.
    pub(super) async fn sync(self: &Arc<Self>) -> Result<()> {
        let log = self.clone();
        self.dir.run(move || log.sync_files()).await
    }

    /// Makes this many entries durable. Nothing derived from an entry may be stored before it is.
    pub async fn sync_through(self: &Arc<Self>, entries: u64) -> Result<()> {
        while tokio::time::timeout(SYNC_INTERVAL, self.wait_written(entries)).await.is_err() {
            self.check()?;
            self.dir.check_open()?;
        }
        // Unlike the watermark, the manifest is synced, so it cannot fall behind a checkpoint.
        self.inner.lock().changed = true;
        self.sync().await
    }

    pub(super) fn sync_files(&self) -> Result<()> {
        let _syncing = self.syncing.lock();
        let (manifest, changed, listed, synced, purged, was_cut) = {
            let inner = &mut *self.inner.lock();
            let changed = std::mem::take(&mut inner.changed);
            let purged = inner.purged_segments.clone();
            (inner.manifest.clone(), changed, inner.listed, inner.synced, purged, inner.was_cut)
        };
        let written = manifest.written();
        let store = || {
            if was_cut {
                self.mark(|marks| marks.synced = marks.synced.min(written))?;
            }
            let is_unsynced = |s: &&Segment| s.next > synced || Some(s.first) > listed;
            let mut unsynced = manifest.segments.iter().filter(is_unsynced);
            let outcome = unsynced.try_for_each(|segment| self.sync_segment(segment, synced));
            self.inner.lock().must_rewrite = outcome.is_err();
            outcome?;
            if changed {
                self.sync_folder()?;
                self.dir.save(&MANIFEST_FORMAT, MANIFEST, &manifest)?;
            }
            self.mark(|marks| marks.synced = marks.synced.max(written))?;
            self.remove_segments(&purged)
        };
        let stored = store();
        let mut inner = self.inner.lock();
        stored.inspect_err(|_| inner.changed |= changed)?;
        (inner.synced, inner.was_cut) = (inner.synced.max(written), false);
        inner.listed = manifest.segments.last().map(|segment| segment.first);
        inner.purged_segments.drain(..purged.len());
        Ok(())
    }

    fn sync_segment(&self, segment: &Segment, synced: u64) -> Result<()> {
        let (disk, path) = (&self.dir.disk, self.path(segment.first));
        #[cfg(feature = "testing")]
        disk.check_fault(crate::files::Fault::Log).map_err(failed("sync", &path))?;
        if self.inner.lock().must_rewrite {
            rewrite(&self.dir, segment, synced)?;
        }
        let file = File::options().write(true).open(&path);
        file.and_then(|file| disk.sync(&file)).map_err(failed("sync", &path))?;
        #[cfg(feature = "testing")]
        disk.note_synced(&path, segment.bytes);
        Ok(())
    }

    pub(super) fn sync_folder(&self) -> Result<()> {
        let folder = self.dir.path.join("log");
        self.dir.disk.sync_dir(&folder).map_err(failed("sync", &folder))
    }
}
