//! Saves a feed's cursor in the catalog, and advances the holds that keep its history.
//!
//! Only one consumer may write under a name, and its saves may arrive out of order. So every save
//! carries a rising fence, and the catalog refuses one below the last. A hold advances only after
//! the cursor is saved, so the logs always reach back to the saved cursor.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use bucketry_core::{CATALOG_BUCKET, ErrorKind, ReplicasetId, Result};
use bucketry_router::Router;
use bucketry_rpc::messages::{AdvanceHold, CursorRow, Fence, LoadCursor, SaveCursor};
use bucketry_tasks::deadline_in;
use bytes::Bytes;
use futures::future::join_all;
use parking_lot::Mutex;

use crate::Cursor;
use crate::merge::{LogActivity, Positions};

/// An empty row that every save includes, so that one write shuts out all earlier writers.
const CLAIM: u32 = 0;
const CURSOR: u32 = 1;
/// A row for the consumer's own use, of which the cluster and each replicaset can have one.
const NOTE: u32 = 2;

const HOLD_TIMEOUT: Duration = Duration::from_secs(2);
/// A cursor that has passed only transactions without events is saved this often.
pub const IDLE_SAVE_INTERVAL: Duration = Duration::from_secs(5);

/// A feed's rows in the catalog.
#[derive(Debug)]
pub struct SavedFeed(Vec<CursorRow>);

impl SavedFeed {
    /// Reads the rows. It is `NotFound` if the catalog has no feed of this name.
    pub async fn load(router: &Router, feed: &str) -> Result<Self> {
        let (routing, load) = (router.inner(), LoadCursor { feed: feed.to_owned() });
        routing.to_owner(CATALOG_BUCKET, &load, router.deadline()).await.map(Self)
    }

    /// Like [`load`](Self::load), but returns `None` if there is no such feed.
    pub async fn find(router: &Router, feed: &str) -> Result<Option<Self>> {
        match Self::load(router, feed).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            saved => saved.map(Some),
        }
    }

    fn row(&self, replicaset: ReplicasetId, part: u32) -> Option<&CursorRow> {
        self.0.iter().find(|row| (row.replicaset, row.part) == (replicaset, part))
    }

    /// The fence of the last save.
    pub fn fence(&self) -> Fence {
        self.row(0, CLAIM).map(|row| row.fence).unwrap_or_default()
    }

    /// The cursor, once one has been saved.
    pub fn cursor(&self) -> Result<Option<Cursor>> {
        self.row(0, CURSOR).map(|row| Cursor::from_bytes(&row.data)).transpose()
    }

    /// The consumer's note about a replicaset, or under id 0 about the cluster.
    pub fn note(&self, replicaset: ReplicasetId) -> Option<&[u8]> {
        self.row(replicaset, NOTE).map(|row| &row.data[..])
    }
}

/// The one writer of a feed's rows.
#[derive(Debug)]
pub struct CursorWriter {
    router: Router,
    feed: String,
    claim: Fence,
    /// The number of saves so far. It raises each one's fence, so a late one cannot undo the next.
    saves: AtomicU64,
    holds: Mutex<Positions>,
    /// The last save has taken effect, in the catalog and in every hold.
    is_saved: AtomicBool,
}

impl CursorWriter {
    /// Shuts out earlier writers, and then reads what they left.
    pub async fn claim(router: &Router, feed: &str, claim: Fence) -> Result<(Self, SavedFeed)> {
        let (saves, holds, is_saved) = Default::default();
        let writer =
            Self { router: router.clone(), feed: feed.to_owned(), claim, saves, holds, is_saved };
        writer.send(&writer.prepare(None, [])).await?;
        Ok((writer, SavedFeed::load(router, feed).await?))
    }

    /// Whether an idle feed should save, given its activity at the last save and now.
    pub fn is_stale(&self, then: LogActivity, now: LogActivity) -> bool {
        then != now || !self.is_saved.load(Ordering::Relaxed)
    }

    /// Builds a save. Saves take effect in the order in which they were prepared, or are refused.
    pub fn prepare(
        &self,
        cursor: Option<&Cursor>,
        notes: impl IntoIterator<Item = (ReplicasetId, Vec<u8>)>,
    ) -> SaveCursor {
        self.is_saved.store(false, Ordering::Relaxed);
        let count = self.claim.2 + self.saves.fetch_add(1, Ordering::Relaxed);
        let fence = Fence(self.claim.0, self.claim.1, count);
        let row = |replicaset, part, data| CursorRow { replicaset, part, fence, data };
        let mut rows = vec![row(0, CLAIM, Bytes::new())];
        rows.extend(cursor.map(|cursor| row(0, CURSOR, cursor.to_bytes().into())));
        rows.extend(notes.into_iter().map(|(replicaset, note)| row(replicaset, NOTE, note.into())));
        SaveCursor { feed: self.feed.clone(), rows }
    }

    /// Commits a save. It is `Blocked` if a later writer has claimed the feed.
    pub async fn send(&self, save: &SaveCursor) -> Result<()> {
        let routing = self.router.inner();
        let saved = routing.to_owner(CATALOG_BUCKET, save, self.router.deadline()).await;
        saved.map_err(|error| match error.kind() {
            ErrorKind::Blocked => error.within(format!(
                "another consumer has taken over feed {:?}, and a name serves one at a time",
                self.feed
            )),
            _ => error.within(format!("cannot save the cursor of feed {:?}", self.feed)),
        })
    }

    /// Lets the logs be trimmed up to a saved cursor. A log that cannot be reached is left for the
    /// next save.
    pub async fn advance_holds(&self, saved: Positions) {
        let (routing, deadline) = (self.router.inner(), deadline_in(HOLD_TIMEOUT));
        let advance = async |(log, to)| {
            let advance = AdvanceHold { feed: self.feed.clone(), to };
            let is_behind = self.holds.lock().get(&log).is_none_or(|hold| *hold < to);
            if is_behind {
                routing.to_replicaset(log, &advance, deadline).await.ok()?;
                self.holds.lock().insert(log, to);
            }
            Some(())
        };
        let advanced = join_all(saved.into_iter().map(advance)).await;
        self.is_saved.store(advanced.iter().all(Option::is_some), Ordering::Relaxed);
    }
}
