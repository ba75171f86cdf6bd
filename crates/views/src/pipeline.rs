//! The stages of a running builder: gather, write, save the cursor, advance the holds.
//!
//! A window is the writes of a run of changes, with the cursor after them. One window is gathered
//! while the one before is written and an earlier one's cursor is saved, so under load windows grow
//! by themselves. Windows are written one at a time, which keeps each key's order. A cursor is
//! saved only after its window is written, and the holds advance only after that.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use bucketry_bulk::WriteBuffer;
use bucketry_core::alert::Alert;
use bucketry_core::config::{ViewDef, ViewVersion};
use bucketry_core::journal::now_ms;
use bucketry_core::{Error, ErrorKind, ReplicasetId, Result, SpaceId, Value};
use bucketry_feed::saved::{CursorWriter, IDLE_SAVE_INTERVAL};
use bucketry_feed::{Change, Cursor, Event, Feed};
use bucketry_router::Router;
use bucketry_rpc::messages::{Edit, Fence};
use bucketry_tasks::OwnedTasks;
use bucketry_tasks::join::{outcome, stopped};
use futures::{FutureExt, StreamExt};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior};

use crate::mapper::{Mapper, ViewRow};
use crate::progress::{BuildProgress, LagNote, encode_note};

const WINDOW_BYTES: usize = 16 << 20;
/// A scan's window is gathered for this long, and an idle builder looks at its cursor this often.
const TICK: Duration = Duration::from_millis(250);
const SAVE_INTERVAL: Duration = Duration::from_millis(25);
/// Other tasks get a turn after this many events have been mapped.
const EVENTS_PER_YIELD: usize = 512;

/// The builder's state once a window has been written.
#[derive(Clone)]
struct ViewCheckpoint {
    cursor: Cursor,
    progress: BuildProgress,
    caught_up: bool,
    change_times: BTreeMap<ReplicasetId, u64>,
    written_ms: u64,
}

#[derive(Default)]
struct Window {
    writes: WriteBuffer,
    progress: BuildProgress,
    caught_up: bool,
}

/// The alert of one version of a view, which has at most one.
pub(crate) struct VersionAlert {
    /// The alerts of all versions, by the id of each version's space.
    pub all: watch::Sender<BTreeMap<SpaceId, Alert>>,
    pub view: String,
    pub space: SpaceId,
}

impl VersionAlert {
    /// Raises the alert, or clears it if there is no cause.
    pub fn set(&self, code: &str, cause: Option<&str>, remedy: &str) {
        let alert =
            cause.map(|cause| Alert::new(code, format!("view {:?}: {cause}", self.view), remedy));
        self.all.send_if_modified(|alerts| {
            let earlier = alerts.remove(&self.space);
            alerts.extend(alert.clone().map(|alert| (self.space, alert)));
            earlier != alert
        });
    }
}

pub(crate) struct Pipeline<'a> {
    pub router: &'a Router,
    pub version: &'a ViewVersion,
    pub alert: &'a VersionAlert,
    pub writer: &'a CursorWriter,
    pub fence: Fence,
    pub mapper: Mapper,
}

impl Pipeline<'_> {
    /// Runs until it fails. A `Gap` means that only a new build can make the view right.
    pub async fn run(&self, feed: Feed, progress: BuildProgress) -> Result<Infallible> {
        let window = Window { progress, ..Window::default() };
        // The start is saved before any row is written. Otherwise a restart would begin later, and
        // never delete the rows made from base rows that changed in between.
        let start = window.checkpoint(&feed);
        self.save(&start, &BTreeMap::new()).await?;
        let (written, saved) = (watch::Sender::new(start.clone()), watch::Sender::new(start));
        let (ask, asked) = mpsc::channel(1);
        let (windows, gathered) = mpsc::channel(1);
        tokio::select! {
            biased;
            ended = self.save_cursors(written.subscribe(), &saved) => ended,
            ended = self.advance_holds(saved.subscribe()) => ended,
            ended = self.write_windows(ask, gathered, &written) => ended,
            ended = self.gather_windows(feed, window, asked, windows) => ended,
        }
    }

    /// Hands a window over when the writer has asked for one, and one is due.
    async fn gather_windows(
        &self,
        mut feed: Feed,
        mut window: Window,
        mut asked: mpsc::Receiver<()>,
        windows: mpsc::Sender<(WriteBuffer, ViewCheckpoint)>,
    ) -> Result<Infallible> {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut due, mut last) = (false, (Instant::now(), feed.activity()));
        // A window with events reports a lag, which only one more save sets back to 0.
        let (mut has_events, mut reported_lag) = (false, false);
        loop {
            let is_full = window.writes.bytes() >= WINDOW_BYTES;
            tokio::select! {
                biased;
                _ = asked.recv(), if due || is_full => {
                    (due, last) = (false, (Instant::now(), feed.activity()));
                    reported_lag = std::mem::take(&mut has_events);
                    let handed = (std::mem::take(&mut window.writes), window.checkpoint(&feed));
                    windows.send(handed).await.map_err(|_| stopped())?;
                }
                _ = ticks.tick() => {
                    let passed = feed.activity();
                    let is_stale = reported_lag || self.writer.is_stale(last.1, passed);
                    due |= feed.is_scanning()
                        || window.writes.bytes() > 0
                        || passed.records != last.1.records
                        || last.0.elapsed() >= IDLE_SAVE_INTERVAL && is_stale;
                }
                event = feed.next(), if !is_full => {
                    let ready = std::iter::from_fn(|| feed.next().now_or_never());
                    let taken = window.take(&self.mapper, std::iter::once(event).chain(ready))?;
                    due |= !feed.is_scanning();
                    has_events = true;
                    if taken == EVENTS_PER_YIELD {
                        tokio::task::yield_now().await;
                    }
                }
            }
        }
    }

    async fn write_windows(
        &self,
        ask: mpsc::Sender<()>,
        mut gathered: mpsc::Receiver<(WriteBuffer, ViewCheckpoint)>,
        written: &watch::Sender<ViewCheckpoint>,
    ) -> Result<Infallible> {
        // A task of its own lets the writes have another core than the mapping.
        let tasks = OwnedTasks::default();
        loop {
            ask.send(()).await.map_err(|_| stopped())?;
            let (writes, checkpoint) = gathered.recv().await.ok_or_else(stopped)?;
            let (router, fence) = (self.router.clone(), self.fence);
            outcome(tasks.spawn(async move { writes.write(&router, Some(fence)).await }).await)?;
            written.send_replace(ViewCheckpoint { written_ms: now_ms(), ..checkpoint });
        }
    }

    async fn save_cursors(
        &self,
        mut written: watch::Receiver<ViewCheckpoint>,
        saved: &watch::Sender<ViewCheckpoint>,
    ) -> Result<Infallible> {
        loop {
            written.changed().await.map_err(|_| stopped())?;
            let checkpoint = written.borrow_and_update().clone();
            let reported = saved.borrow().change_times.clone();
            self.save(&checkpoint, &reported).await?;
            let ViewCheckpoint { progress, caught_up, .. } = &checkpoint;
            if progress.needs_rescan() {
                return Err(Error::of(ErrorKind::Gap, "it failed on more rows than it could list"));
            }
            if *caught_up && progress.is_complete() && self.is_building() {
                self.router.edit(Edit::PublishView { space: self.mapper.space.id }).await?;
            }
            saved.send_replace(checkpoint);
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
    }

    fn is_building(&self) -> bool {
        let is_this = |view: &ViewDef| view.building.as_ref() == Some(self.version);
        self.router.inner().config().views.iter().any(is_this)
    }

    /// `reported` has the times of the changes whose lag has been saved already.
    async fn save(
        &self,
        at: &ViewCheckpoint,
        reported: &BTreeMap<ReplicasetId, u64>,
    ) -> Result<()> {
        let mut notes = vec![(0, encode_note(&at.progress)?)];
        for (log, position) in at.cursor.positions() {
            let made = at.change_times.get(&log).filter(|made| **made > 0);
            let made = made.filter(|made| reported.get(&log) != Some(made));
            let lag_ms = made.map_or(0, |made| at.written_ms.saturating_sub(*made));
            notes.push((log, encode_note(&LagNote { position, lag_ms })?));
        }
        let failure = at.progress.failure(&self.version.recipe.base);
        let remedy = "mend or delete the row, or change the view";
        self.alert.set("view_row_failed", failure.as_deref(), remedy);
        self.writer.send(&self.writer.prepare(Some(&at.cursor), notes)).await
    }

    /// This runs apart from the saves, so that a replicaset that is down does not delay them.
    async fn advance_holds(
        &self,
        mut saved: watch::Receiver<ViewCheckpoint>,
    ) -> Result<Infallible> {
        loop {
            saved.changed().await.map_err(|_| stopped())?;
            let positions = saved.borrow_and_update().cursor.positions();
            self.writer.advance_holds(positions).await;
            tokio::time::sleep(TICK).await;
        }
    }
}

impl Window {
    /// Takes up to `EVENTS_PER_YIELD` events, and returns how many it took.
    fn take(
        &mut self,
        mapper: &Mapper,
        events: impl Iterator<Item = Option<Result<Event>>>,
    ) -> Result<usize> {
        let mut taken = 0;
        for event in events.take(EVENTS_PER_YIELD) {
            match event.ok_or_else(stopped)?? {
                Event::Change(change) => self.apply(mapper, &change),
                Event::AlterSpace { .. } => {
                    return Err(Error::of(ErrorKind::Gap, "the table of its base was altered"));
                }
                // A base space cannot be dropped, so there is no other event.
                event => self.caught_up |= event == Event::CaughtUp,
            }
            taken += 1;
            if self.writes.bytes() >= WINDOW_BYTES {
                break;
            }
        }
        Ok(taken)
    }

    fn apply(&mut self, mapper: &Mapper, change: &Change) {
        let map = |row: Option<&Value>| {
            row.map_or(Ok(Vec::new()), |row| mapper.map(change.stored_key(), row.as_msgpack()))
        };
        let (mut old, new) = (map(change.before()).unwrap_or_default(), map(change.after()));
        self.progress.record_row(change.stored_key(), new.as_ref().err().cloned());
        let mut new = new.unwrap_or_default();
        old.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        new.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        let find = |entries: &[ViewRow], key: &[u8]| {
            entries.binary_search_by(|entry| entry.key[..].cmp(key)).ok()
        };
        for gone in old.iter().filter(|entry| find(&new, &entry.key).is_none()) {
            self.writes.push(gone.bucket, &mapper.space, &gone.key, None);
            self.progress.rows_written += 1;
        }
        for put in
            new.iter().filter(|entry| find(&old, &entry.key).is_none_or(|at| old[at] != **entry))
        {
            self.writes.push(put.bucket, &mapper.space, &put.key, Some(&put.encoded));
            self.progress.rows_written += 1;
        }
    }

    fn checkpoint(&self, feed: &Feed) -> ViewCheckpoint {
        ViewCheckpoint {
            cursor: feed.cursor(),
            progress: self.progress.clone(),
            caught_up: self.caught_up,
            change_times: feed.change_times(),
            written_ms: 0,
        }
    }
}
