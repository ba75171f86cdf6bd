//! The merge's rules, one by one.

mod histories;
mod world;

use bucketry_core::record::BucketState::*;
use bucketry_core::record::Record;
use bucketry_core::{ErrorKind, ReplicasetId};
use world::World;

use super::{Filter, Merge, Scanning, State};
use crate::{Cursor, Event};

fn start(world: &World, scanning: Option<Scanning>) -> Merge {
    Merge::new(State::at(&world.config, &world.log_ends(), Filter::default(), scanning), true)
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
fn read(merge: &mut Merge, world: &World, log: ReplicasetId) -> Vec<String> {
    let after = merge.hungry().into_iter().find(|hungry| hungry.0 == log).unwrap().1;
    merge.offer_slice(log, world.slice(log, after, usize::MAX).unwrap());
    drain(merge)
}

const NOTHING: [&str; 0] = [];

#[test]
fn rule_1_stamps_rise_from_a_long_log_to_a_short_one() {
    let mut world = World::new(2);
    let mut merge = start(&world, None);
    (0..9).for_each(|id| world.put(1, id));
    world.hand_over(1, 2);
    world.put(1, 0);
    let mut stamps = Vec::new();
    for (log, after) in merge.hungry() {
        merge.offer_slice(log, world.slice(log, after, usize::MAX).unwrap());
    }
    while let Some(Event::Change(change)) = merge.next().unwrap() {
        stamps.push(change.stamp().to_array());
    }
    assert!(stamps.is_sorted() && stamps[9][1] < stamps[8][1]);
    assert_eq!((stamps[8][0], stamps[9][0]), (1, 2));
}

#[test]
fn rule_1_a_bucket_that_is_being_sent_keeps_its_epoch() {
    let mut world = World::new(2);
    world.set(1, 1, Record::new(Sending, 2, 2));
    world.set(2, 1, Record::new(Receiving, 2, 1));
    let mut merge = start(&world, None);
    world.put(1, 0);
    world.set(1, 1, Record::new(Active, 2, 0));
    world.put(1, 0);
    assert_eq!(read(&mut merge, &world, 1), ["insert 0", "update 1"]);
}

#[test]
fn rule_2_changes_below_the_floor_are_dropped_also_after_a_restart() {
    let mut world = World::new(2);
    let early = world.log_end(1);
    world.put(1, 0);
    world.hand_over(1, 2);
    world.put(1, 0);
    let ends = [(1, early), (2, world.log_end(2))].into();
    let cursor = Cursor(State::at(&world.config, &ends, Filter::default(), None));
    let mut merge = Merge::new(cursor.to_string().parse::<Cursor>().unwrap().0, true);
    world.put(1, 0);
    assert_eq!(read(&mut merge, &world, 2), ["update 2"]);
    assert_eq!(read(&mut merge, &world, 1), NOTHING);
}

#[test]
fn rule_3_the_target_waits_for_the_source_from_the_hand_over_on() {
    let mut world = World::new(2);
    let mut merge = start(&world, None);
    world.put(1, 0);
    world.put(2, 0);
    world.hand_over(1, 2);
    world.put(1, 0);
    assert_eq!(read(&mut merge, &world, 2), ["insert 1"]);
    assert_eq!(read(&mut merge, &world, 1), ["insert 0", "update 2"]);
}

#[test]
fn rule_3_a_hand_over_at_the_floor_does_not_wait() {
    let mut world = World::new(2);
    world.set(1, 1, Record::new(Sending, 2, 2));
    world.set(2, 1, Record::new(Receiving, 2, 1));
    world.set(1, 1, Record::new(Sent, 2, 2));
    let mut merge = start(&world, None);
    world.set(2, 1, Record::new(Active, 2, 1));
    world.put(1, 0);
    assert_eq!(read(&mut merge, &world, 2), ["insert 0"]);
}

#[test]
fn rule_3_opposite_moves_do_not_deadlock() {
    let mut world = World::new(2);
    let mut merge = start(&world, None);
    for state in [Sending, Receiving, Sent, Active] {
        for bucket in [1, 2] {
            let at = if matches!(state, Sending | Sent) { bucket } else { 3 - bucket };
            world.set(at, bucket, Record::new(state, 2, 3 - at));
        }
    }
    world.put(1, 0);
    world.put(2, 0);
    assert_eq!(read(&mut merge, &world, 1), NOTHING);
    assert_eq!(read(&mut merge, &world, 2), ["insert 0", "insert 1"]);
}

#[test]
fn rule_4_a_page_below_the_floor_is_refused() {
    let mut world = World::new(1);
    let request = start(&world, Some(Scanning::Exact)).ask_for_rows().remove(0);
    let old = world.page(&request.read, 10).unwrap();
    world.hand_over(1, 2);
    let request = start(&world, Some(Scanning::Exact)).ask_for_rows().remove(0);
    assert!(!request.accepts(&old));
    assert!(request.accepts(&world.page(&request.read, 10).unwrap()));
}

#[test]
fn rule_4_a_bucket_s_rows_come_first_and_then_only_later_changes() {
    let mut world = World::new(1);
    let mut merge = start(&world, Some(Scanning::Exact));
    let scan = |merge: &mut Merge, world: &World| {
        let page = world.page(&merge.ask_for_rows()[0].read, 1).unwrap();
        merge.offer_rows(1, page, 1).unwrap();
        drain(merge)
    };
    world.write(1, &[("a", 0, true), ("a", 1, true)]);
    assert_eq!(scan(&mut merge, &world), ["snapshot 0"]);
    world.write(1, &[("a", 0, true), ("a", 1, true)]);
    assert_eq!(read(&mut merge, &world, 1), NOTHING);
    assert_eq!(scan(&mut merge, &world), ["snapshot 3", "update 2"]);
}

#[test]
fn a_bucket_that_a_repair_brings_back_is_a_gap() {
    let mut world = World::new(2);
    let mut merge = start(&world, None);
    let after = world.log_end(2).position;
    world.set(2, 1, Record::new(Active, 2, 0));
    merge.offer_slice(2, world.slice(2, after, 1).unwrap());
    assert_eq!(merge.next().unwrap_err().kind(), ErrorKind::Gap);
    assert_eq!(merge.state().positions()[&2], after);
}

#[test]
fn a_space_is_dropped_once_every_log_has_passed_it() {
    let mut world = World::new(2);
    let mut merge = start(&world, None);
    world.toggle_space("a");
    world.configure(1);
    world.put(2, 0);
    world.configure(2);
    assert_eq!(read(&mut merge, &world, 1), NOTHING);
    assert_eq!(read(&mut merge, &world, 2), ["insert 0", "drop a"]);
}

#[test]
fn a_space_is_created_again_once_every_log_has_given_the_old_one_s_changes() {
    let mut world = World::new(2);
    let mut merge = start(&world, None);
    world.toggle_space("a");
    world.toggle_space("a");
    world.configure(1);
    world.put(1, 0);
    world.put(2, 0);
    world.configure(2);
    assert_eq!(read(&mut merge, &world, 1), NOTHING);
    assert_eq!(read(&mut merge, &world, 2), ["insert 1", "drop a", "create a", "insert 0"]);
}

#[test]
fn a_space_that_is_created_again_does_not_wait_for_a_log_that_waits_for_it() {
    let mut world = World::new(2);
    let mut merge = start(&world, None);
    world.toggle_space("a");
    world.toggle_space("a");
    world.configure(1);
    world.hand_over(1, 2);
    world.write(1, &[("b", 0, true)]);
    assert_eq!(read(&mut merge, &world, 1), NOTHING);
    assert_eq!(read(&mut merge, &world, 2), ["drop a", "create a", "insert 0"]);
}

#[test]
fn a_bucket_that_moves_to_a_log_that_is_left_out_is_a_gap() {
    let mut world = World::new(2);
    let ends = [(1, world.log_end(1))].into();
    let mut state = State::at(&world.config, &ends, Filter::default(), None);
    state.closed.insert(2);
    let mut merge = Merge::new(state, true);
    world.hand_over(1, 2);
    merge.offer_slice(1, world.slice(1, ends[&1].position, usize::MAX).unwrap());
    assert_eq!(merge.next().unwrap_err().kind(), ErrorKind::Gap);
}

#[test]
fn a_cursor_of_a_later_release_is_refused_as_such() {
    let mut bytes = Cursor(start(&World::new(2), None).state().clone()).to_bytes();
    bytes[7] += 1;
    assert_eq!(Cursor::from_bytes(&bytes).unwrap_err().kind(), ErrorKind::UnsupportedVersion);
}

#[test]
fn a_cursor_survives_readable_and_binary_formats() {
    let cursor = Cursor(start(&World::new(3000), Some(Scanning::Exact)).state().clone());
    let json = serde_json::to_string(&cursor).unwrap();
    assert_eq!(serde_json::from_str::<Cursor>(&json).unwrap(), cursor);
    assert_eq!(bucketry_core::Value::new(&cursor).unwrap().decode::<Cursor>().unwrap(), cursor);
    assert!(json.len() < 500, "{json}");
}
