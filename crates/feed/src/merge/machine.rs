//! The merge's interface: the next event, and the input that it needs for one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bucketry_core::journal::{Op, Ops, Position};
use bucketry_core::{BucketId, ReplicasetId, Result, SpaceId, Value};
use bucketry_rpc::messages::{LogSlice, RowPage};
use bytes::Bytes;

use super::input::{Input, Open, Step};
use super::snapshot::PageRequest;
use super::state::{Positions, State};
use crate::event::Moment;
use crate::{Change, ChangeKind, Event};

/// How many buckets are scanned at a time.
const SCANS: usize = 16;
/// How many scanned buckets a cursor remembers before the merge checks if the logs passed them.
const SCANS_AHEAD: usize = 128;
/// How much saving of cursors is worth a save, so that the log can be trimmed.
const BOOKKEEPING_BYTES: u64 = 1 << 20;

/// Log ends that the merge wants to pass.
#[derive(Debug)]
pub(super) enum Goal {
    Unset,
    /// The ends were asked for after the buckets below `scanned` were scanned. The last goal is
    /// asked for after all of them.
    Set {
        scanned: BucketId,
        last: bool,
        ends: Option<Positions>,
    },
    Reached,
}

/// A page of the snapshot that is being given.
struct Rows {
    bucket: BucketId,
    at: Moment,
    time_ms: u64,
    rows: VecDeque<(SpaceId, Bytes, Bytes)>,
    next: Option<(SpaceId, Bytes)>,
}

/// Counts what a merge has passed without an event, which can make its cursor worth saving.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogActivity {
    /// Grows as buckets move. A replicaset's removal waits for saved cursors to pass its moves.
    pub records: u64,
    /// Grows as the logs do, but by the saving of cursors only once that adds up.
    pub traffic: u64,
}

pub(crate) struct Merge {
    pub(super) state: State,
    /// Whether logs are read beyond the last goal.
    pub(super) follows: bool,
    pub(super) goal: Goal,
    pub(super) inputs: BTreeMap<ReplicasetId, Input>,
    /// The log that is read until it has to wait.
    pub(super) turn: ReplicasetId,
    pub(super) open: Open,
    requested: BTreeSet<BucketId>,
    pages: VecDeque<Rows>,
    pub(super) passed: LogActivity,
    /// Since it last counted as traffic.
    bookkeeping_bytes: u64,
}

impl Merge {
    pub fn new(state: State, follows: bool) -> Self {
        Self {
            state,
            follows,
            goal: Goal::Unset,
            inputs: BTreeMap::new(),
            turn: 0,
            open: Open::default(),
            requested: BTreeSet::new(),
            pages: VecDeque::new(),
            passed: LogActivity::default(),
            bookkeeping_bytes: 0,
        }
    }

    /// As of the last event that was given.
    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn name_last_event(&mut self, name: u64) {
        self.state.last_event = name;
    }

    pub fn passed(&self) -> LogActivity {
        self.passed
    }

    /// By log, when the last change that it gave was made.
    pub fn change_times(&self) -> BTreeMap<ReplicasetId, u64> {
        self.inputs.iter().map(|(id, input)| (*id, input.changed_ms)).collect()
    }

    /// The next event, or `None` if that takes more input.
    pub fn next(&mut self) -> Result<Option<Event>> {
        loop {
            if let Some(change) = self.next_of_transaction() {
                return Ok(Some(Event::Change(change)));
            }
            if self.state.partial.is_none()
                && let Some(event) = self.next_between_transactions()
            {
                return Ok(Some(event));
            }
            match self.step()? {
                Step::Gave(event) => return Ok(Some(event)),
                Step::Moved => {}
                Step::Stuck => return Ok(None),
            }
        }
    }

    fn next_between_transactions(&mut self) -> Option<Event> {
        let passed = self.state.logs.values().map(|place| place.version).min();
        (self.state.schema.settle(passed.unwrap_or_default()))
            .or_else(|| self.next_row().map(Event::Change))
            .or_else(|| self.reach_goal())
    }

    fn next_row(&mut self) -> Option<Change> {
        let snapshot = self.state.snapshot.as_mut()?;
        loop {
            let page = self.pages.front_mut()?;
            let Some((space_id, key, row)) = page.rows.pop_front() else {
                snapshot.end_page(page.bucket, page.at, page.next.take());
                self.requested.remove(&page.bucket);
                self.pages.pop_front();
                continue;
            };
            let Some(space) = self.state.schema.name(space_id) else { continue };
            return Some(Change {
                space: space.clone(),
                space_id,
                kind: ChangeKind::Snapshot,
                bucket: page.bucket,
                stamp: snapshot.give_row(page.bucket, page.at, (space_id, key.clone())),
                key,
                before: None,
                after: Some(Value::trusted(row)),
                time_ms: page.time_ms,
                ends_transaction: true,
            });
        }
    }

    fn reach_goal(&mut self) -> Option<Event> {
        let Goal::Set { scanned, last, ends: Some(ends) } = &self.goal else { return None };
        if !self.state.has_passed(ends) {
            return None;
        }
        if *last {
            (self.goal, self.state.snapshot) = (Goal::Reached, None);
            return Some(Event::CaughtUp);
        }
        self.state.snapshot.as_mut()?.pass(*scanned);
        self.goal = Goal::Unset;
        None
    }

    /// True when the logs' ends should be fetched from now on, and given to [`Self::offer_ends`].
    pub fn ask_for_ends(&mut self) -> bool {
        let last = !self.state.is_scanning();
        let ahead = self.state.snapshot.as_ref().map_or(0, |snapshot| snapshot.buckets_ahead());
        let asks = matches!(self.goal, Goal::Unset) && (last || ahead >= SCANS_AHEAD);
        if asks {
            self.goal = Goal::Set { scanned: self.state.buckets_scanned() + 1, last, ends: None };
        }
        asks
    }

    pub fn offer_ends(&mut self, offered: Positions) {
        offered.keys().for_each(|id| self.state.meet(*id));
        if let Goal::Set { ends, .. } = &mut self.goal {
            *ends = Some(offered);
        }
    }

    /// The ends that the merge has yet to pass.
    pub fn ends(&self) -> Option<&Positions> {
        let Goal::Set { ends, .. } = &self.goal else { return None };
        ends.as_ref()
    }

    /// Makes the merge ask for ends again, and give `CaughtUp` when it has passed those.
    pub fn forget_goal(&mut self) {
        self.goal = Goal::Unset;
    }

    /// The pages to fetch for [`Self::offer_rows`]. Each is named once.
    pub fn ask_for_rows(&mut self) -> Vec<PageRequest> {
        let State { snapshot: Some(snapshot), partial: None, floors, filter, .. } = &mut self.state
        else {
            return Vec::new();
        };
        snapshot.widen(SCANS, floors.bucket_count(), filter);
        let requests = snapshot.requests(|bucket| floors.of(bucket));
        requests.filter(|request| self.requested.insert(request.read.bucket)).collect()
    }

    /// Takes a page that its request [accepts](PageRequest::accepts).
    pub fn offer_rows(&mut self, bucket: BucketId, page: RowPage, time_ms: u64) -> Result<()> {
        let Some(snapshot) = &self.state.snapshot else { return Ok(()) };
        let mut rows = VecDeque::new();
        for op in Ops::new(&page.ops) {
            if let (space, Op::Row { key, after: Some(row), .. }) = op? {
                rows.push_back((space.id, page.ops.slice_ref(key), page.ops.slice_ref(row)));
            }
        }
        let at = snapshot.moment_of(&page);
        self.pages.push_back(Rows { bucket, at, time_ms, rows, next: page.next });
        Ok(())
    }

    /// The logs of which the merge can take a slice, and the position to read after.
    pub fn hungry(&self) -> Vec<(ReplicasetId, Position)> {
        let is_empty = |id| self.inputs.get(id).is_none_or(Input::is_empty);
        let logs = self.state.logs.iter().map(|(id, place)| (id, place.position));
        let logs =
            logs.filter(|(id, at)| is_empty(*id) && self.limit(**id).is_none_or(|end| *at < end));
        logs.filter(|_| self.reads_logs()).map(|(id, position)| (*id, position)).collect()
    }

    pub fn era_of(&self, log: ReplicasetId) -> u64 {
        self.state.logs.get(&log).map_or(0, |place| place.era)
    }

    pub fn offer_slice(&mut self, log: ReplicasetId, mut slice: LogSlice) {
        let bytes = self.bookkeeping_bytes.saturating_add(slice.bookkeeping_bytes);
        self.bookkeeping_bytes = bytes % BOOKKEEPING_BYTES;
        // A new leader may have lost the last save to a power cut.
        slice.has_traffic |= bytes >= BOOKKEEPING_BYTES || slice.era != self.era_of(log);
        self.state.logs.entry(log).and_modify(|place| place.era = slice.era);
        self.inputs.entry(log).or_default().fill(slice);
    }

    /// Takes the summary of a removed replicaset's log, in place of its slices up to `through`.
    pub fn offer_summary(&mut self, log: ReplicasetId, page: Bytes, through: Position) {
        self.inputs.entry(log).or_default().fill_with_summary(page, through);
    }

    /// A [hungry](Self::hungry) log's replicaset has been removed, and all it handed over was read.
    pub fn close(&mut self, log: ReplicasetId) {
        self.state.logs.remove(&log);
        self.inputs.remove(&log);
        self.state.closed.insert(log);
    }
}
