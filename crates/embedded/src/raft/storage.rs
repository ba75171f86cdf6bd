//! The log and the state, as openraft sees them. An error from here stops the member.

use std::fmt::{Debug, Display};
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;
use std::vec::IntoIter;

use bucketry_core::Error;
use futures::{Stream, TryStreamExt, stream};
use openraft::storage::{EntryResponder, IOFlushed, RaftLogStorage, RaftStateMachine};
use openraft::type_config::alias;
use openraft::{EntryPayload, LogIdOptionExt, LogState, RaftLogReader, RaftSnapshotBuilder};

use super::snapshot::{RaftSnapshot, snapshot_of};
use crate::log::RaftLog;
use crate::log::entry::{LogEntry, LogId, Members, TxnBatch, Types, Vote};
use crate::state::image::StateImage;
use crate::store::{MemberStore, POLL_INTERVAL};

pub type Raft = openraft::Raft<Types, StateMachine>;

pub fn stopped(cause: impl Display) -> Error {
    Error::unavailable(format!("this member's log has stopped ({cause}); restart the member"))
}

#[derive(Clone)]
pub struct LogStorage(pub Arc<RaftLog>);

fn indexes(range: impl RangeBounds<u64>) -> Range<u64> {
    let start = match range.start_bound() {
        Bound::Included(start) => *start,
        Bound::Excluded(start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    match range.end_bound() {
        Bound::Included(end) => start..end.saturating_add(1),
        Bound::Excluded(end) => start..*end,
        Bound::Unbounded => start..u64::MAX,
    }
}

/// Holds a bounded part of the range in memory at a time.
fn entries(
    log: Arc<RaftLog>,
    range: Range<u64>,
) -> impl Stream<Item = io::Result<LogEntry>> + Send {
    let pages =
        stream::try_unfold((log, range), async |(log, range): (Arc<RaftLog>, Range<u64>)| {
            let page = log.read(range.clone()).await.map_err(io::Error::other)?;
            let rest = page.last().map(|last| last.log_id.index + 1..range.end);
            io::Result::Ok(rest.map(|rest| (stream::iter(page.into_iter().map(Ok)), (log, rest))))
        });
    pages.try_flatten()
}

impl RaftLogReader<Types> for LogStorage {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<LogEntry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        entries(self.0.clone(), indexes(range)).try_collect().await
    }

    /// openraft collects all of these before it applies any, and reads on while the state waits
    /// for its disk. So they come without their transactions, which `apply` reads page by page.
    async fn entries_stream<R>(
        &mut self,
        range: R,
    ) -> impl Stream<Item = io::Result<LogEntry>> + Send
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        entries(self.0.clone(), indexes(range)).map_ok(|mut entry| {
            if let EntryPayload::Normal(batch) = &mut entry.payload {
                *batch = TxnBatch::default();
            }
            entry
        })
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<LogEntry>> {
        self.0.read(start..end).await.map_err(io::Error::other)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.0.vote())
    }
}

impl RaftLogStorage<Types> for LogStorage {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        Ok(LogState { last_purged_log_id: self.0.purged(), last_log_id: self.0.last() })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.0.save_vote(*vote).await.map_err(io::Error::other)
    }

    /// The count is stored with the next entry and in the watermark. The store replays up to it at
    /// a restart, so openraft need not read it back.
    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.0.note_committed(committed.next_index());
        Ok(())
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = LogEntry> + Send,
    {
        self.0.append(entries, callback);
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.0.truncate(last).await.map_err(io::Error::other)
    }

    async fn purge(&mut self, through: LogId) -> io::Result<()> {
        self.0.purge(through).await;
        Ok(())
    }
}

/// A snapshot is no file, but an image of the live state, taken when a peer needs one.
pub struct StateMachine {
    store: Arc<MemberStore>,
    has_snapshot: bool,
}

impl StateMachine {
    pub fn new(store: Arc<MemberStore>) -> Self {
        Self { store, has_snapshot: false }
    }

    /// Returns the entry with its transactions. `page` has what the last read left over.
    async fn whole(&self, entry: LogEntry, page: &mut IntoIter<LogEntry>) -> io::Result<LogEntry> {
        if !matches!(&entry.payload, EntryPayload::Normal(batch) if batch.0.is_empty()) {
            return Ok(entry);
        }
        // The whole id must match, since a page may end in entries that were replaced later.
        let id = entry.log_id;
        if let Some(read) = page.find(|read| read.log_id == id) {
            return Ok(read);
        }
        *page =
            self.store.log.read(id.index..u64::MAX).await.map_err(io::Error::other)?.into_iter();
        let missing = || io::Error::other(format!("the committed entry {id} is not in the log"));
        page.next().filter(|read| read.log_id == id).ok_or_else(missing)
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = StateImage;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, Members)> {
        Ok(self.store.state.with_meta(|meta| (meta.applied, meta.members.clone())))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut page = IntoIter::default();
        while let Some((entry, responder)) = entries.try_next().await? {
            // A leader's writers have waited for room already, and only those of disk spaces.
            while responder.is_none() && self.store.room().await.is_err() {
                self.store.dir.check_open().map_err(io::Error::other)?;
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            let entry = self.whole(entry, &mut page).await?;
            self.store.apply(entry).await.map_err(io::Error::other)?;
            match responder {
                Some(responder) => responder.send(()),
                None => tokio::task::consume_budget().await,
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        self.has_snapshot = true;
        let meta = self.store.state.with_meta(Clone::clone);
        SnapshotBuilder(StateImage { meta, ..StateImage::default() })
    }

    async fn install_snapshot(
        &mut self,
        _: &alias::SnapshotMetaOf<Types>,
        image: StateImage,
    ) -> io::Result<()> {
        self.has_snapshot = true;
        self.store.install(image).await.map_err(io::Error::other)
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<RaftSnapshot>> {
        Ok(self.has_snapshot.then(|| snapshot_of(self.store.state.image())))
    }
}

/// openraft keeps only the position of a snapshot that it builds, and may purge up to there.
pub struct SnapshotBuilder(StateImage);

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = StateImage;

    async fn build_snapshot(&mut self) -> io::Result<RaftSnapshot> {
        Ok(snapshot_of(self.0.clone()))
    }
}

#[cfg(test)]
mod tests {
    use bucketry_tasks::Tasks;
    use openraft::StorageError;
    use openraft::storage::RaftLogStorageExt;
    use openraft::testing::log::{StoreBuilder, Suite};
    use tempfile::TempDir;

    use super::*;
    use crate::files::Disk;
    use crate::options::Options;

    struct Stores {
        segment_bytes: u64,
    }

    impl StoreBuilder<Types, LogStorage, StateMachine, TempDir> for Stores {
        async fn build(&self) -> Result<(TempDir, LogStorage, StateMachine), StorageError<Types>> {
            let dir = TempDir::new().unwrap();
            let (segment_bytes, disk) = (self.segment_bytes, Disk::simulated());
            let options = Options { segment_bytes, disk, ..Options::new(dir.path()) };
            let store = MemberStore::open(options).await.unwrap();
            store.log.start(&Tasks::default());
            Ok((dir, LogStorage(store.log.clone()), StateMachine::new(store)))
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_store_passes_openrafts_storage_suite() {
        for segment_bytes in [1, 150, 1 << 20] {
            Suite::test_all(Stores { segment_bytes }).await.unwrap();
        }
    }

    #[tokio::test(start_paused = true)]
    async fn entries_wait_to_be_applied_without_their_transactions_and_get_them_back() {
        let (_dir, mut log, machine) = Stores { segment_bytes: 1 << 20 }.build().await.unwrap();
        let data = |index| vec![index as u8; 300 << 10];
        let entry = |index| LogEntry {
            log_id: openraft::testing::log_id::<Types>(1, 1, index),
            payload: EntryPayload::Normal(TxnBatch(data(index).into())),
        };
        // The earlier ones leave the log's tail, and are read from their files.
        for index in 0..30 {
            log.blocking_append([entry(index)]).await.unwrap();
        }
        let batch = |entry: &LogEntry| match &entry.payload {
            EntryPayload::Normal(batch) => batch.0.clone(),
            _ => panic!("entry {} has no batch", entry.log_id),
        };
        let waiting: Vec<_> = log.entries_stream(..).await.try_collect().await.unwrap();
        assert_eq!(waiting.len(), 30);
        let mut page = IntoIter::default();
        for (index, entry) in (0..).zip(waiting) {
            assert!(batch(&entry).is_empty());
            assert!(batch(&machine.whole(entry, &mut page).await.unwrap()) == data(index));
            assert!(page.len() < 4);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_member_can_stop_between_installing_a_snapshot_and_purging_its_log() {
        let (_dir, _log, machine) = Stores { segment_bytes: 1 << 20 }.build().await.unwrap();
        let mut image = StateImage::default();
        image.meta.applied = Some(openraft::testing::log_id::<Types>(1, 1, 50));
        machine.store.install(image).await.unwrap();
        let minute = std::time::Duration::from_secs(60);
        tokio::time::timeout(minute, machine.store.save()).await.unwrap().unwrap();
    }
}
