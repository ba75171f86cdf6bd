//! Seeded histories, start positions, reading orders and restarts.

use std::collections::{BTreeMap, BTreeSet};

use bucketry_core::BucketId;
use bucketry_core::journal::Position;
use bucketry_rpc::messages::RowPage;
use fastrand::Rng;

use super::model::{ClusterModel, RowId, Rows};
use crate::merge::{Filter, Merge, MergeState, PageRequest, SnapshotMode};
use crate::{Change, ChangeKind, Cursor, Event, Stamp};

const SEEDS: u64 = 120;

/// Drives a merge over a world as a network might: late, in any order, and with restarts.
struct Run {
    seed: u64,
    rng: Rng,
    model: ClusterModel,
    changes_schema: bool,
    follows: bool,
    merge: Merge,
    requests: Vec<PageRequest>,
    replies: Vec<(BucketId, RowPage)>,
    owes_ends: bool,
    /// The spaces, and the length of the history, when the start was complete.
    start: (BTreeSet<String>, usize),
    events: Vec<Event>,
}

impl Run {
    fn start(
        seed: u64,
        scanning: Option<SnapshotMode>,
        changes_schema: bool,
        follows: bool,
    ) -> Self {
        let mut rng = Rng::with_seed(seed);
        let buckets =
            if seed.is_multiple_of(30) { 200 } else { rng.choice([1, 2, 3, 5, 20]).unwrap() };
        let mut model = ClusterModel::new(buckets);
        let mut steps = |model: &mut ClusterModel, most| {
            (0..rng.u32(..most)).for_each(|_| model.step(&mut rng, changes_schema))
        };
        steps(&mut model, 200);
        let mut ends = BTreeMap::new();
        while let Some(id) = model.ids().into_iter().find(|id| !ends.contains_key(id)) {
            steps(&mut model, 30);
            ends.insert(id, model.log_end(id));
        }
        let buckets = (seed % 4 == 1).then(|| (1..=buckets).step_by(2).collect());
        let state =
            MergeState::at(&model.config, &ends, Filter { buckets, ..Filter::default() }, scanning);
        Self {
            start: (model.space_names(), model.history.len()),
            merge: Merge::new(state, follows),
            seed,
            rng,
            model,
            changes_schema,
            follows,
            requests: Vec::new(),
            replies: Vec::new(),
            owes_ends: false,
            events: Vec::new(),
        }
    }

    fn restart_from(&mut self, cursor: &Cursor) {
        self.merge = Merge::new(Cursor::from_bytes(&cursor.to_bytes()).unwrap().0, self.follows);
        (self.requests, self.replies, self.owes_ends) = Default::default();
    }

    fn cursor(&self) -> Cursor {
        Cursor(self.merge.state().clone())
    }

    /// Takes one event, or answers one of the merge's requests. True once it has caught up.
    fn turn(&mut self) -> bool {
        if let Some(event) = self.merge.next().unwrap() {
            self.events.extend((event != Event::CaughtUp).then(|| event.clone()));
            return event == Event::CaughtUp;
        }
        self.requests.extend(self.merge.ask_for_rows());
        self.owes_ends |= self.merge.ask_for_ends();
        match self.rng.u8(..4) {
            0 if !self.requests.is_empty() => {
                let request = self.requests.swap_remove(self.rng.usize(..self.requests.len()));
                let page = self.model.page(&request.read, self.rng.usize(1..4));
                match page.filter(|page| request.accepts(page)) {
                    Some(page) => self.replies.push((request.read.bucket, page)),
                    None => self.requests.push(request),
                }
            }
            1 if !self.replies.is_empty() => {
                let (bucket, page) = self.replies.swap_remove(self.rng.usize(..self.replies.len()));
                self.merge.offer_rows(bucket, page, 1).unwrap();
            }
            2 if std::mem::take(&mut self.owes_ends) => {
                let ends = self.model.log_ends().into_iter().map(|(id, end)| (id, end.position));
                self.merge.offer_ends(ends.collect());
            }
            _ => self.read_a_log(),
        }
        false
    }

    fn read_a_log(&mut self) {
        let Some((log, after)) = self.rng.choice(self.merge.logs_to_read()) else { return };
        let is_late = u64::from(log) == self.seed % 5 && self.rng.u8(..20) > 0;
        if !is_late && let Some(slice) = self.model.slice(log, after, self.rng.usize(1..12)) {
            self.merge.offer_slice(log, slice);
        }
    }

    /// Reads while the world changes, and restarts now and then from a cursor that `lags`.
    fn read_under_change(&mut self, lags: bool) {
        let (pace, mut saved) = (self.rng.u8(1..6), self.cursor());
        for _ in 0..600 {
            self.model.step(&mut self.rng, self.changes_schema);
            for _ in 0..self.rng.u8(..=pace) {
                self.turn();
                match self.rng.u8(..60) {
                    0 if lags => {
                        saved.0.expect_unacknowledged_rows();
                        self.restart_from(&saved);
                    }
                    0 => self.restart_from(&self.cursor()),
                    1 => saved = self.cursor(),
                    _ => {}
                }
            }
        }
    }

    fn read_the_rest(&mut self) {
        self.model.finish_moves(&mut self.rng);
        self.restart_from(&self.cursor());
        assert!((0..1_000_000).any(|_| self.turn()), "seed {}: the merge is stuck", self.seed);
    }

    fn changes(&self) -> impl Iterator<Item = &Change> {
        self.events.iter().filter_map(|event| match event {
            Event::Change(change) => Some(change),
            _ => None,
        })
    }

    fn is_wanted(&self, row: &RowId) -> bool {
        self.merge.state().filter.has_bucket(row.0) && self.model.config.space(row.1).is_some()
    }

    fn wanted_rows(&self) -> Rows {
        self.model.rows.clone().into_iter().filter(|(id, _)| self.is_wanted(id)).collect()
    }

    /// Replays the events into a sink that takes no duplicate, no gap and no disorder.
    fn strict_sink(&self) -> (BTreeSet<String>, Rows) {
        let (seed, mut spaces) = (self.seed, self.start.0.clone());
        let mut rows = BTreeMap::<RowId, (String, Vec<u8>)>::new();
        let mut stamps = BTreeMap::<BucketId, Stamp>::new();
        let mut open = None;
        for event in &self.events {
            match event {
                Event::CreateSpace { space } => {
                    assert!(spaces.insert(space.name().into()), "seed {seed}")
                }
                Event::DropSpace { name } => {
                    assert!(spaces.remove(name), "seed {seed}");
                    rows.retain(|_, row| row.0 != *name);
                }
                Event::Change(change) => {
                    assert!(spaces.contains(change.space()), "seed {seed}: {change:?}");
                    assert!(
                        open.take().is_none_or(|bucket| bucket == change.bucket),
                        "seed {seed}"
                    );
                    open = (!change.ends_transaction).then_some(change.bucket);
                    let last = stamps.insert(change.bucket, change.stamp);
                    assert!(last < Some(change.stamp), "seed {seed}: {change:?} after {last:?}");
                    let before = rows.remove(&id_of(change)).map(|row| row.1);
                    assert_eq!(before, image(&change.before), "seed {seed}: {change:?}");
                    let after = image(&change.after).map(|row| (change.space().to_owned(), row));
                    rows.extend(after.map(|row| (id_of(change), row)));
                }
                Event::CaughtUp | Event::AlterSpace { .. } => unreachable!(),
            }
            assert!(open.is_none() || matches!(event, Event::Change(_)), "seed {seed}");
        }
        (spaces, rows.into_iter().map(|(id, row)| (id, row.1)).collect())
    }

    /// What each bucket gave is a run of its history, with all from `from` up to `to`.
    fn assert_gave_history(&self, from: usize, to: usize) {
        for bucket in 1..=self.model.config.bucket_count {
            let given = self.changes().filter(|change| change.bucket == bucket);
            let given: Vec<_> = given.map(|change| (id_of(change), image(&change.after))).collect();
            let of_bucket = |range: std::ops::Range<usize>| {
                let history = self.model.history[range].iter();
                Vec::from_iter(
                    history.filter(|(id, _)| id.0 == bucket && self.is_wanted(id)).cloned(),
                )
            };
            let (all, early) = (of_bucket(0..self.model.history.len()), of_bucket(0..from).len());
            let needed = of_bucket(from..to).len();
            let fits = |first: usize| {
                all[first..].starts_with(&given)
                    && (needed == 0 || first + given.len() >= early + needed)
            };
            assert!((0..=early).any(fits), "seed {}, bucket {bucket}", self.seed);
        }
    }
}

fn id_of(change: &Change) -> RowId {
    (change.bucket, change.space_id, change.key.to_vec())
}

fn image(row: &Option<bucketry_core::Value>) -> Option<Vec<u8>> {
    row.as_ref().map(|row| row.as_msgpack().to_vec())
}

#[test]
fn every_change_after_the_start_comes_once_and_in_order() {
    for seed in 0..SEEDS {
        let mut run = Run::start(seed, None, false, true);
        run.read_under_change(false);
        run.read_the_rest();
        run.assert_gave_history(run.start.1, run.model.history.len());
    }
}

#[test]
fn a_strict_sink_fed_by_a_snapshot_equals_the_cluster() {
    let mut kinds = BTreeSet::new();
    for seed in 0..2 * SEEDS {
        let mut run = Run::start(seed, Some(SnapshotMode::Exact), seed >= SEEDS, true);
        run.read_under_change(false);
        run.read_the_rest();
        assert_eq!(run.strict_sink(), (run.model.space_names(), run.wanted_rows()), "seed {seed}");
        assert!(run.merge.state().snapshot.is_none(), "a passed snapshot leaves the cursor");
        kinds.extend(run.changes().map(|change| change.kind.to_string()));
    }
    assert_eq!(kinds.len(), 4);
}

#[test]
fn a_consumer_that_sleeps_until_all_is_over_misses_nothing() {
    for seed in 0..SEEDS {
        let mut run = Run::start(seed, None, false, false);
        (0..600).for_each(|_| run.model.step(&mut run.rng, false));
        run.read_the_rest();
        run.assert_gave_history(run.start.1, run.model.history.len());
    }
}

#[test]
fn a_feed_that_does_not_follow_ends_while_the_cluster_goes_on() {
    for seed in 0..SEEDS {
        let mut run = Run::start(seed, None, false, false);
        (0..200).for_each(|_| run.model.step(&mut run.rng, false));
        let made = run.model.history.len();
        let mut ends = BTreeMap::<_, Position>::new();
        for id in run.model.ids() {
            ends.insert(id, run.model.log_end(id).position);
            (0..30).for_each(|_| run.model.step(&mut run.rng, false));
        }
        assert!(run.merge.ask_for_ends());
        run.merge.offer_ends(ends);
        assert!((0..100_000).any(|_| run.turn()), "seed {seed}: the merge is stuck");
        run.assert_gave_history(run.start.1, made);
    }
}

/// The sink keeps every version that it is given until a before image takes it away, as a view
/// does when each change moves a row to another key.
#[test]
fn an_overlapping_scan_that_restarts_from_old_cursors_leaves_no_ghost() {
    for seed in 0..SEEDS {
        let mut run = Run::start(seed, Some(SnapshotMode::Overlapping), false, true);
        run.read_under_change(true);
        run.read_the_rest();
        let mut versions = BTreeSet::new();
        for change in run.changes() {
            image(&change.before).map(|row| versions.remove(&(id_of(change), row)));
            versions.extend(image(&change.after).map(|row| (id_of(change), row)));
        }
        assert_eq!(versions, run.wanted_rows().into_iter().collect(), "seed {seed}");
        assert!(run.changes().any(|change| change.kind != ChangeKind::Snapshot));
    }
}

#[test]
fn an_exact_scan_that_restarts_from_old_cursors_leaves_no_deleted_row() {
    for seed in 0..SEEDS {
        let mut run = Run::start(seed, Some(SnapshotMode::Exact), false, true);
        run.read_under_change(true);
        run.read_the_rest();
        let latest = BTreeMap::from_iter(run.changes().map(|it| (id_of(it), image(&it.after))));
        let rows = Rows::from_iter(latest.into_iter().filter_map(|(id, row)| Some((id, row?))));
        assert_eq!(rows, run.wanted_rows(), "seed {seed}");
    }
}

#[test]
fn a_damaged_cursor_is_refused_or_harmless() {
    let mut run = Run::start(30, Some(SnapshotMode::Exact), true, true);
    run.read_under_change(false);
    let (bytes, mut accepted) = (run.cursor().to_bytes(), 0);
    for _ in 0..3000 {
        let mut damaged = bytes.clone();
        let at = run.rng.usize(..bytes.len());
        match run.rng.u8(..10) {
            0 => damaged.truncate(at),
            _ => damaged[at] ^= run.rng.u8(1..),
        }
        assert!(Cursor::from_bytes(&damaged).is_err());
        if let Ok(cursor) = Cursor::from_unchecked_body(damaged.get(8..).unwrap_or_default()) {
            let mut merge = Merge::new(cursor.0, true);
            merge.ask_for_rows();
            merge.ask_for_ends();
            merge.offer_slice(1, run.model.slice(1, Position::default(), 20).unwrap());
            // A floor that is out of step with the log is a gap.
            while let Ok(Some(_)) = merge.next() {}
            accepted += 1;
        }
    }
    assert!(accepted > 0);
}
