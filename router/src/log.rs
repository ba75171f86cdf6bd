//! Reads one replicaset's log as it was written.
//!
//! The reader fetches slices from the leader, one ahead of its consumer. Each request carries the
//! era of the last reply, so a log that was rolled back behind the reader gives a `Gap`.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bucketry_core::journal::{self, Head, LoggedTxn, Op, Ops, Origin, Position, SpaceTag};
use bucketry_core::space::{Engine, marker_space};
use bucketry_core::{BucketId, ReplicasetId, Result, Value, key};
use bucketry_rpc::messages::{GetLogEnd, LogSelection, LogSlice, ReadLog};
use bucketry_tasks::{OwnedTasks, join};
use bytes::Bytes;
use futures::Stream;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::Router;

const SLICE_BYTES: usize = 1 << 20;
const POLL: Duration = Duration::from_millis(400);

/// The options of a [`LogReader`].
#[derive(Clone, Debug)]
#[must_use]
pub struct LogBuilder {
    router: Router,
    replicaset: String,
    after: Option<Position>,
    era: u64,
    follow: bool,
    markers: Vec<String>,
}

impl LogBuilder {
    pub(crate) fn new(router: Router, replicaset: String) -> Self {
        Self { router, replicaset, after: None, era: 0, follow: false, markers: Vec::new() }
    }

    /// Starts behind this position, and not at the oldest transaction that is kept.
    pub fn after(mut self, position: Position) -> Self {
        self.after = Some(position);
        self
    }

    /// The [`era`](LogReader::era) in which the position given to [`after`](Self::after) was
    /// reached. The start is then a `Gap` if the log has been rolled back to before that position.
    pub fn era(mut self, era: u64) -> Self {
        self.era = era;
        self
    }

    /// Waits for more at the end of the log. By default the reader stops at the end as of its start.
    pub fn follow(mut self) -> Self {
        self.follow = true;
        self
    }

    /// Leaves out moves and the upkeep of views, so that each write of a user comes once. That
    /// includes moves which were logged without a marker.
    pub fn skip_marked(self) -> Self {
        let spaces = [Engine::Memory, Engine::Disk, Engine::Postgres].map(marker_space);
        spaces.into_iter().fold(self, Self::skip_marked_by)
    }

    /// Like [`skip_marked`](Self::skip_marked), and also leaves out any other transaction whose
    /// first operation is in `space`. Call it once for each such space.
    pub fn skip_marked_by(mut self, space: impl Into<String>) -> Self {
        self.markers.push(space.into());
        self
    }

    /// Starts to read. `Gap` if the log behind the given position is no longer kept.
    pub async fn start(self) -> Result<LogReader> {
        let Self { router, replicaset, after, era, follow, markers } = self;
        let (routing, deadline) = (router.inner().clone(), router.deadline());
        let replicaset = routing.refresh(deadline).await?.replicaset_named(&replicaset)?.id;
        let end = match follow {
            true => None,
            false => {
                Some(routing.to_replicaset(replicaset, &GetLogEnd {}, deadline).await?.position)
            }
        };
        let mut reader = LogReader {
            router,
            replicaset,
            markers,
            end,
            position: after.unwrap_or_default(),
            through: Position::default(),
            era,
            ready: VecDeque::new(),
            request: None,
            failed: false,
            tasks: OwnedTasks::default(),
        };
        let first = reader.read(after, Duration::ZERO).await?;
        reader.accept(&first)?;
        Ok(reader)
    }
}

/// A stream of a replicaset's committed transactions, in order. It follows the leader.
///
/// It holds no history back, and ends after an error; go on from [`position`](Self::position) and
/// [`era`](Self::era). If the log is rolled back behind what it has read, that error is a `Gap`.
pub struct LogReader {
    router: Router,
    replicaset: ReplicasetId,
    markers: Vec<String>,
    end: Option<Position>,
    position: Position,
    /// Everything up to here has been received.
    through: Position,
    era: u64,
    ready: VecDeque<LogTransaction>,
    request: Option<JoinHandle<Option<Result<LogSlice>>>>,
    failed: bool,
    tasks: OwnedTasks,
}

impl LogReader {
    /// Every transaction up to here has been yielded or skipped. Pass it to [`LogBuilder::after`].
    pub fn position(&self) -> Position {
        self.position
    }

    /// The random name of the term of the leader that last served it. A log that is put back from
    /// an old copy uses its positions again, but never its eras. Pass it to [`LogBuilder::era`].
    pub fn era(&self) -> u64 {
        self.era
    }

    fn read(
        &self,
        after: Option<Position>,
        wait: Duration,
    ) -> impl Future<Output = Result<LogSlice>> + use<> {
        let (router, replicaset) = (self.router.clone(), self.replicaset);
        let selection = LogSelection::Raw { markers: self.markers.clone() };
        let request = ReadLog {
            after,
            era: self.era,
            bytes: SLICE_BYTES,
            wait_ms: wait.as_millis() as u64,
            selection,
        };
        // Before the known end there must be more to read, so slices that stay empty mean a stall.
        let owed = after.filter(|_| self.end.is_some() && !wait.is_zero());
        async move {
            let (routing, deadline) = (router.inner(), router.deadline());
            loop {
                let slice = routing.to_replicaset(replicaset, &request, deadline + wait).await?;
                if owed.is_none_or(|after| slice.through > after) {
                    return Ok(slice);
                } else if Instant::now() >= deadline {
                    return Err(LogSlice::stalled());
                }
            }
        }
    }

    fn accept(&mut self, slice: &LogSlice) -> Result<()> {
        for item in journal::read_page(&slice.page) {
            let (position, encoded) = item?;
            if self.end.is_some_and(|end| position > end) {
                break;
            }
            let txn @ LoggedTxn { head, ops, .. } = LoggedTxn::parse(encoded)?;
            // A member that has yet to be upgraded skips by the markers alone.
            if !self.markers.is_empty() && txn.repeats_writes() {
                continue;
            }
            let ops = slice.page.slice_ref(ops);
            self.ready.push_back(LogTransaction { position, head, ops });
        }
        self.era = slice.era;
        self.through = self.end.map_or(slice.through, |end| slice.through.min(end));
        Ok(())
    }
}

impl Stream for LogReader {
    type Item = Result<LogTransaction>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        while !this.failed {
            if this.request.is_none() && this.end != Some(this.through) {
                this.request = Some(this.tasks.spawn(this.read(Some(this.through), POLL)));
            }
            if let Some(transaction) = this.ready.pop_front() {
                this.position = transaction.position;
                return Poll::Ready(Some(Ok(transaction)));
            }
            this.position = this.position.max(this.through);
            let Some(request) = &mut this.request else { break };
            let slice = join::outcome(ready!(Pin::new(request).poll(cx)));
            this.request = None;
            if let Err(error) = slice.and_then(|slice| this.accept(&slice)) {
                this.failed = true;
                return Poll::Ready(Some(Err(error)));
            }
        }
        Poll::Ready(None)
    }
}

impl fmt::Debug for LogReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LogReader").field("position", &self.position).finish_non_exhaustive()
    }
}

/// A committed transaction. Its operations are decoded only as they are asked for.
#[derive(Clone)]
pub struct LogTransaction {
    position: Position,
    head: Head,
    ops: Bytes,
}

impl LogTransaction {
    /// Its place in the log.
    pub fn position(&self) -> Position {
        self.position
    }

    /// When it committed, by the leader's clock.
    pub fn time(&self) -> SystemTime {
        UNIX_EPOCH.checked_add(Duration::from_millis(self.head.time_ms)).unwrap_or(UNIX_EPOCH)
    }

    /// Whether it sent, stored or cleaned up moved rows, with or without a marker.
    pub fn is_move(&self) -> bool {
        self.head.origin == Origin::Move
    }

    /// The operations in order, beginning with what triggers wrote.
    pub fn ops(&self) -> impl Iterator<Item = Result<LogOp<'_>>> {
        let bucket = self.head.bucket;
        Ops::new(&self.ops).map(move |op| op.map(|(space, op)| LogOp { bucket, space, op }))
    }
}

impl fmt::Debug for LogTransaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ops: Vec<_> = self.ops().collect();
        f.debug_struct("LogTransaction")
            .field("position", &self.position)
            .field("ops", &ops)
            .finish()
    }
}

/// What an operation does. Displays as `put`, `delete`, `drop_bucket` or `alter_space`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LogOpKind {
    /// Adds or replaces a row.
    Put,
    /// Removes a row.
    Delete,
    /// Removes all of the bucket's rows from the space, once they have moved away.
    DropBucket,
    /// Says that rows of a PostgreSQL table have changed in a way that the log does not show.
    AlterSpace,
}

impl fmt::Display for LogOpKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Put => "put",
            Self::Delete => "delete",
            Self::DropBucket => "drop_bucket",
            Self::AlterSpace => "alter_space",
        })
    }
}

/// One operation of a [`LogTransaction`].
#[derive(Clone, Copy, Debug)]
pub struct LogOp<'a> {
    bucket: BucketId,
    space: SpaceTag<'a>,
    op: Op<'a>,
}

impl<'a> LogOp<'a> {
    /// What it does.
    pub fn kind(&self) -> LogOpKind {
        match self.op {
            Op::Row { after: Some(_), .. } => LogOpKind::Put,
            Op::Row { after: None, .. } => LogOpKind::Delete,
            Op::DropBucket => LogOpKind::DropBucket,
            Op::AlterSpace => LogOpKind::AlterSpace,
        }
    }

    /// The name that the space had at the time.
    pub fn space(&self) -> &'a str {
        self.space.name
    }

    /// Where the space keeps its rows.
    pub fn engine(&self) -> Engine {
        self.space.engine
    }

    /// `None` in a local space, and for an alteration, which is of all buckets.
    pub fn bucket(&self) -> Option<BucketId> {
        (!self.space.local && self.op != Op::AlterSpace).then_some(self.bucket)
    }

    /// The key of a put or a delete, as an array.
    pub fn key(&self) -> Result<Option<Value>> {
        let Op::Row { key, .. } = self.op else { return Ok(None) };
        key::to_msgpack(key).map(|key| Some(Value::trusted(key)))
    }

    /// The row that a put stored.
    pub fn row(&self) -> Option<Value> {
        let Op::Row { after, .. } = self.op else { return None };
        after.map(|row| Value::trusted(row.to_vec()))
    }

    /// The row that was replaced or deleted. Moves do not record it.
    pub fn before(&self) -> Option<Value> {
        let Op::Row { before, .. } = self.op else { return None };
        before.map(|row| Value::trusted(row.to_vec()))
    }
}
