//! The merge's interface: the next event, and the input that it needs for one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bucketry_core::journal::{Op, Ops, Position};
use bucketry_core::{BucketId, ReplicasetId, Result, SpaceId, Value};
use bucketry_rpc::messages::{LogSlice, RowPage};
use bytes::Bytes;

use super::input::{LogInput, MergeStep, OpenTransaction};
use super::snapshot::PageRequest;
use super::state::{MergeState, Positions};
use crate::event::EpochPosition;
use crate::{Change, ChangeKind, Event};

/// This many buckets are scanned at a time.
const SCANS_AT_ONCE: usize = 16;
/// Once a cursor holds this many finished scans, the merge sets a target in order to forget them.
const FINISHED_SCANS: usize = 128;
/// Fetching a target takes time for each bucket, so a snapshot sets at most this many.
const MOST_TARGETS: usize = 32;
/// Saving a cursor writes to a log too. That counts as traffic only once it reaches this size, or
/// an idle feed would save for ever.
const BOOKKEEPING_BYTES: u64 = 1 << 20;

/// The log ends that the merge is to reach. A page that was read before the ends were fetched is
/// older than every change beyond them, so its scan can be forgotten there.
#[derive(Debug)]
pub(super) enum CatchUpTarget {
    Unset,
    /// The ends were requested after the buckets below `scanned` had been scanned. The `last`
    /// target is requested after all scans, and reaching it yields `CaughtUp`.
    Set {
        scanned: BucketId,
        last: bool,
        ends: Option<Positions>,
    },
    Reached,
}

/// The undelivered rows of a page of the snapshot.
struct SnapshotPage {
    bucket: BucketId,
    at: EpochPosition,
    time_ms: u64,
    rows: VecDeque<(SpaceId, Bytes, Bytes)>,
    next: Option<(SpaceId, Bytes)>,
}

/// Counts what a merge has read besides events, which can make its cursor worth saving.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogActivity {
    /// The number of bucket records read. A replicaset is removed only once saved cursors have
    /// passed its moves, so a change here calls for a prompt save.
    pub records: u64,
    /// The number of log slices that had traffic. A save lets the logs be trimmed past them.
    pub traffic: u64,
}

pub(crate) struct Merge {
    pub(super) state: MergeState,
    /// Whether logs are read beyond the last target.
    pub follows: bool,
    pub(super) target: CatchUpTarget,
    pub(super) inputs: BTreeMap<ReplicasetId, LogInput>,
    /// The log that is read until it has to wait.
    pub(super) current_log: ReplicasetId,
    pub(super) open: OpenTransaction,
    requested: BTreeSet<BucketId>,
    pages: VecDeque<SnapshotPage>,
    pub(super) activity: LogActivity,
    /// The bytes of cursor saves in the logs that have not yet counted as traffic.
    bookkeeping_bytes: u64,
}

impl Merge {
    pub fn new(state: MergeState, follows: bool) -> Self {
        Self {
            state,
            follows,
            target: CatchUpTarget::Unset,
            inputs: BTreeMap::new(),
            current_log: 0,
            open: OpenTransaction::default(),
            requested: BTreeSet::new(),
            pages: VecDeque::new(),
            activity: LogActivity::default(),
            bookkeeping_bytes: 0,
        }
    }

    /// The state just after the last event that was delivered.
    pub fn state(&self) -> &MergeState {
        &self.state
    }

    pub fn set_last_event(&mut self, name: u64) {
        self.state.last_event = name;
    }

    pub fn activity(&self) -> LogActivity {
        self.activity
    }

    /// For each log, when the last change that came from it was made.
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
                MergeStep::Delivered(event) => return Ok(Some(event)),
                MergeStep::Advanced => {}
                MergeStep::Paused => return Ok(None),
            }
        }
    }

    fn next_between_transactions(&mut self) -> Option<Event> {
        let version = self.state.logs.values().map(|progress| progress.version).min();
        (self.state.schema.next_drop(version.unwrap_or_default()))
            .or_else(|| self.next_row().map(Event::Change))
            .or_else(|| self.reach_target())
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
                stamp: snapshot.stamp_row(page.bucket, page.at, (space_id, key.clone())),
                key,
                before: None,
                after: Some(Value::trusted(row)),
                time_ms: page.time_ms,
                ends_transaction: true,
            });
        }
    }

    fn reach_target(&mut self) -> Option<Event> {
        let CatchUpTarget::Set { scanned, last, ends: Some(ends) } = &self.target else {
            return None;
        };
        if !self.state.has_passed(ends) {
            return None;
        }
        if *last {
            (self.target, self.state.snapshot) = (CatchUpTarget::Reached, None);
            return Some(Event::CaughtUp);
        }
        self.state.snapshot.as_mut()?.forget_scans_below(*scanned);
        self.target = CatchUpTarget::Unset;
        None
    }

    /// True when the logs' ends should be fetched from now on, and given to [`Self::offer_ends`].
    pub fn ask_for_ends(&mut self) -> bool {
        let last = !self.state.is_scanning();
        let finished = self.state.snapshot.as_ref().map_or(0, |snapshot| snapshot.finished_scans());
        let enough = FINISHED_SCANS.max(self.state.floors.bucket_count() as usize / MOST_TARGETS);
        let asks = matches!(self.target, CatchUpTarget::Unset) && (last || finished >= enough);
        if asks {
            self.target =
                CatchUpTarget::Set { scanned: self.state.buckets_scanned() + 1, last, ends: None };
        }
        asks
    }

    pub fn offer_ends(&mut self, offered: Positions) {
        offered.keys().for_each(|id| self.state.add_log(*id));
        if let CatchUpTarget::Set { ends, .. } = &mut self.target {
            *ends = Some(offered);
        }
    }

    /// The ends of the current target, once they are known.
    pub fn ends(&self) -> Option<&Positions> {
        let CatchUpTarget::Set { ends, .. } = &self.target else { return None };
        ends.as_ref()
    }

    /// Makes the merge ask for ends again, and yield `CaughtUp` when it has reached those.
    pub fn reset_target(&mut self) {
        self.target = CatchUpTarget::Unset;
    }

    /// The pages to fetch for [`Self::offer_rows`]. Each is requested only once.
    pub fn ask_for_rows(&mut self) -> Vec<PageRequest> {
        let MergeState { snapshot: Some(snapshot), partial: None, floors, filter, .. } =
            &mut self.state
        else {
            return Vec::new();
        };
        snapshot.open_scans(SCANS_AT_ONCE, floors.bucket_count(), filter);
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
        let at = snapshot.position_of(&page);
        self.pages.push_back(SnapshotPage { bucket, at, time_ms, rows, next: page.next });
        Ok(())
    }

    /// The logs whose next slice the merge needs, each with the position to read after.
    pub fn logs_to_read(&self) -> Vec<(ReplicasetId, Position)> {
        let is_empty = |id| self.inputs.get(id).is_none_or(|input| input.through.is_none());
        let logs = self.state.logs.iter().map(|(id, progress)| (id, progress.position));
        let logs =
            logs.filter(|(id, at)| is_empty(*id) && self.limit(**id).is_none_or(|end| *at < end));
        logs.filter(|_| self.reads_logs()).map(|(id, position)| (*id, position)).collect()
    }

    pub fn era_of(&self, log: ReplicasetId) -> u64 {
        self.state.logs.get(&log).map_or(0, |progress| progress.era)
    }

    pub fn offer_slice(&mut self, log: ReplicasetId, slice: LogSlice) {
        let bytes = self.bookkeeping_bytes.saturating_add(slice.bookkeeping_bytes);
        self.bookkeeping_bytes = bytes % BOOKKEEPING_BYTES;
        // A new era calls for a save, since its leader may have lost the last one to a power cut.
        let is_new_era = slice.era != self.era_of(log);
        self.state.logs.entry(log).and_modify(|progress| progress.era = slice.era);
        let input = self.inputs.entry(log).or_default();
        (input.page, input.through) = (slice.page, Some(slice.through));
        input.has_traffic = slice.has_traffic || bytes >= BOOKKEEPING_BYTES || is_new_era;
    }

    /// Takes the summary of a removed replicaset's log, in place of its slices up to `through`.
    pub fn offer_summary(&mut self, log: ReplicasetId, page: Bytes, through: Position) {
        let input = self.inputs.entry(log).or_default();
        (input.page, input.through, input.is_summary) = (page, Some(through), true);
    }

    /// Stops reading the log of a removed replicaset, once all of its hand-overs have been read.
    pub fn close(&mut self, log: ReplicasetId) {
        self.state.logs.remove(&log);
        self.inputs.remove(&log);
        self.state.closed.insert(log);
    }
}
