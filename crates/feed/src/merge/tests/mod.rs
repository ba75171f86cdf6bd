//! The merge's rules, one by one.

mod histories;
mod model;

use bucketry_core::record::BucketState::*;
use bucketry_core::record::Record;
use bucketry_core::{ErrorKind, ReplicasetId};
use model::ClusterModel;

use super::{Filter, Merge, MergeState, SnapshotMode};
use crate::{Cursor, Event};

fn start(model: &ClusterModel, scanning: Option<SnapshotMode>) -> Merge {
    Merge::new(MergeState::at(&model.config, &model.log_ends(), Filter::default(), scanning), true)
}

/// Events as text; a change is its kind and its number in the world's history.
fn drain(merge: &mut Merge) -> Vec<String> {
    let events = std::iter::from_fn(|| merge.next().unwrap());
    let number = |row: &bucketry_core::Value| row.decode::<usize>().unwrap();
    Vec::from_iter(events.map(|event| match event {
        Event::Change(change) => format!("{} {}", change.kind, number(change.after().unwrap())),
        Event::CreateSpace { space } => format!("create {}", space.name()),
        Event::DropSpace { name } => format!("drop {name}"),
        Event::AlterSpace { name } => format!("alter {name}"),
        Event::CaughtUp => "caught up".to_owned(),
    }))
}

/// Offers the rest of one log.
fn read(merge: &mut Merge, model: &ClusterModel, log: ReplicasetId) -> Vec<String> {
    let after =
        merge.logs_to_read().into_iter().find(|logs_to_read| logs_to_read.0 == log).unwrap().1;
    merge.offer_slice(log, model.slice(log, after, usize::MAX).unwrap());
    drain(merge)
}

const NOTHING: [&str; 0] = [];

#[test]
fn rule_1_stamps_rise_from_a_long_log_to_a_short_one() {
    let mut model = ClusterModel::new(2);
    let mut merge = start(&model, None);
    (0..9).for_each(|id| model.put(1, id));
    model.hand_over(1, 2);
    model.put(1, 0);
    let mut stamps = Vec::new();
    for (log, after) in merge.logs_to_read() {
        merge.offer_slice(log, model.slice(log, after, usize::MAX).unwrap());
    }
    while let Some(Event::Change(change)) = merge.next().unwrap() {
        stamps.push(change.stamp().to_array());
    }
    assert!(stamps.is_sorted() && stamps[9][1] < stamps[8][1]);
    assert_eq!((stamps[8][0], stamps[9][0]), (1, 2));
}

#[test]
fn rule_1_a_bucket_that_is_being_sent_keeps_its_epoch() {
    let mut model = ClusterModel::new(2);
    model.set(1, 1, Record::new(Sending, 2, 2));
    model.set(2, 1, Record::new(Receiving, 2, 1));
    let mut merge = start(&model, None);
    model.put(1, 0);
    model.set(1, 1, Record::new(Active, 2, 0));
    model.put(1, 0);
    assert_eq!(read(&mut merge, &model, 1), ["insert 0", "update 1"]);
}

#[test]
fn rule_2_changes_below_the_floor_are_dropped_also_after_a_restart() {
    let mut model = ClusterModel::new(2);
    let early = model.log_end(1);
    model.put(1, 0);
    model.hand_over(1, 2);
    model.put(1, 0);
    let ends = [(1, early), (2, model.log_end(2))].into();
    let cursor = Cursor(MergeState::at(&model.config, &ends, Filter::default(), None));
    let mut merge = Merge::new(cursor.to_string().parse::<Cursor>().unwrap().0, true);
    model.put(1, 0);
    assert_eq!(read(&mut merge, &model, 2), ["update 2"]);
    assert_eq!(read(&mut merge, &model, 1), NOTHING);
}

#[test]
fn rule_3_the_target_waits_for_the_source_from_the_hand_over_on() {
    let mut model = ClusterModel::new(2);
    let mut merge = start(&model, None);
    model.put(1, 0);
    model.put(2, 0);
    model.hand_over(1, 2);
    model.put(1, 0);
    assert_eq!(read(&mut merge, &model, 2), ["insert 1"]);
    assert_eq!(read(&mut merge, &model, 1), ["insert 0", "update 2"]);
}

#[test]
fn rule_3_a_hand_over_at_the_floor_does_not_wait() {
    let mut model = ClusterModel::new(2);
    model.set(1, 1, Record::new(Sending, 2, 2));
    model.set(2, 1, Record::new(Receiving, 2, 1));
    model.set(1, 1, Record::new(Sent, 2, 2));
    let mut merge = start(&model, None);
    model.set(2, 1, Record::new(Active, 2, 1));
    model.put(1, 0);
    assert_eq!(read(&mut merge, &model, 2), ["insert 0"]);
}

#[test]
fn rule_3_opposite_moves_do_not_deadlock() {
    let mut model = ClusterModel::new(2);
    let mut merge = start(&model, None);
    for state in [Sending, Receiving, Sent, Active] {
        for bucket in [1, 2] {
            let at = if matches!(state, Sending | Sent) { bucket } else { 3 - bucket };
            model.set(at, bucket, Record::new(state, 2, 3 - at));
        }
    }
    model.put(1, 0);
    model.put(2, 0);
    assert_eq!(read(&mut merge, &model, 1), NOTHING);
    assert_eq!(read(&mut merge, &model, 2), ["insert 0", "insert 1"]);
}

#[test]
fn rule_4_a_page_below_the_floor_is_refused() {
    let mut model = ClusterModel::new(1);
    let request = start(&model, Some(SnapshotMode::Exact)).ask_for_rows().remove(0);
    let old = model.page(&request.read, 10).unwrap();
    model.hand_over(1, 2);
    let request = start(&model, Some(SnapshotMode::Exact)).ask_for_rows().remove(0);
    assert!(!request.accepts(&old));
    assert!(request.accepts(&model.page(&request.read, 10).unwrap()));
}

#[test]
fn rule_4_a_bucket_s_rows_come_first_and_then_only_later_changes() {
    let mut model = ClusterModel::new(1);
    let mut merge = start(&model, Some(SnapshotMode::Exact));
    let scan = |merge: &mut Merge, model: &ClusterModel| {
        let page = model.page(&merge.ask_for_rows()[0].read, 1).unwrap();
        merge.offer_rows(1, page, 1).unwrap();
        drain(merge)
    };
    model.write(1, &[("a", 0, true), ("a", 1, true)]);
    assert_eq!(scan(&mut merge, &model), ["snapshot 0"]);
    model.write(1, &[("a", 0, true), ("a", 1, true)]);
    assert_eq!(read(&mut merge, &model, 1), NOTHING);
    assert_eq!(scan(&mut merge, &model), ["snapshot 3", "update 2"]);
}

#[test]
fn a_bucket_that_a_repair_brings_back_is_a_gap() {
    let mut model = ClusterModel::new(2);
    let mut merge = start(&model, None);
    let after = model.log_end(2).position;
    model.set(2, 1, Record::new(Active, 2, 0));
    merge.offer_slice(2, model.slice(2, after, 1).unwrap());
    assert_eq!(merge.next().unwrap_err().kind(), ErrorKind::Gap);
    assert_eq!(merge.state().positions()[&2], after);
}

#[test]
fn a_space_is_dropped_once_every_log_has_passed_it() {
    let mut model = ClusterModel::new(2);
    let mut merge = start(&model, None);
    model.toggle_space("a");
    model.configure(1);
    model.put(2, 0);
    model.configure(2);
    assert_eq!(read(&mut merge, &model, 1), NOTHING);
    assert_eq!(read(&mut merge, &model, 2), ["insert 0", "drop a"]);
}

#[test]
fn a_space_is_created_again_once_every_log_has_given_the_old_one_s_changes() {
    let mut model = ClusterModel::new(2);
    let mut merge = start(&model, None);
    model.toggle_space("a");
    model.toggle_space("a");
    model.configure(1);
    model.put(1, 0);
    model.put(2, 0);
    model.configure(2);
    assert_eq!(read(&mut merge, &model, 1), NOTHING);
    assert_eq!(read(&mut merge, &model, 2), ["insert 1", "drop a", "create a", "insert 0"]);
}

#[test]
fn a_space_that_is_created_again_does_not_wait_for_a_log_that_waits_for_it() {
    let mut model = ClusterModel::new(2);
    let mut merge = start(&model, None);
    model.toggle_space("a");
    model.toggle_space("a");
    model.configure(1);
    model.hand_over(1, 2);
    model.write(1, &[("b", 0, true)]);
    assert_eq!(read(&mut merge, &model, 1), NOTHING);
    assert_eq!(read(&mut merge, &model, 2), ["drop a", "create a", "insert 0"]);
}

#[test]
fn a_bucket_that_moves_to_a_log_that_is_left_out_is_a_gap() {
    let mut model = ClusterModel::new(2);
    let ends = [(1, model.log_end(1))].into();
    let mut state = MergeState::at(&model.config, &ends, Filter::default(), None);
    state.closed.insert(2);
    let mut merge = Merge::new(state, true);
    model.hand_over(1, 2);
    merge.offer_slice(1, model.slice(1, ends[&1].position, usize::MAX).unwrap());
    assert_eq!(merge.next().unwrap_err().kind(), ErrorKind::Gap);
}

#[test]
fn a_cursor_of_a_later_release_is_refused_as_such() {
    let mut bytes = Cursor(start(&ClusterModel::new(2), None).state().clone()).to_bytes();
    bytes[7] += 1;
    assert_eq!(Cursor::from_bytes(&bytes).unwrap_err().kind(), ErrorKind::UnsupportedVersion);
}

#[test]
fn a_cursor_survives_readable_and_binary_formats() {
    let cursor = Cursor(start(&ClusterModel::new(3000), Some(SnapshotMode::Exact)).state().clone());
    let json = serde_json::to_string(&cursor).unwrap();
    assert_eq!(serde_json::from_str::<Cursor>(&json).unwrap(), cursor);
    assert_eq!(bucketry_core::Value::new(&cursor).unwrap().decode::<Cursor>().unwrap(), cursor);
    assert!(json.len() < 500, "{json}");
}
