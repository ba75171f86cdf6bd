//! The change log, its positions and its holds.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bucketry_core::ErrorKind;
use bucketry_core::journal::{Note, Origin, Position};
use bucketry_core::record::{BucketState, Record};
use bucketry_core::space::marker_space;
use bucketry_engine::Access;
use futures::future::join_all;

use super::Engines;
use super::fixture::*;

pub async fn the_log_gives_changes_in_order_with_both_images(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    let start = member.log_end().await;
    let large = padded_row(1, 1, 100_000);
    let mut txn = member.begin(1, WRITE).await;
    txn.write(&member.space("second"), id(1), Some(large.clone())).await.unwrap();
    txn.write(&member.space("first"), id(2), Some(row(2, 2))).await.unwrap();
    txn.commit().await.unwrap();
    member.write(1, "second", &[(1, Some(large.clone())), (7, None), (1, Some(row(1, 3)))]).await;
    member.write(1, "first", &[(2, None)]).await;
    let mut txn = member.begin(2, Access::Write(Origin::View)).await;
    txn.write(&member.space("view"), id(3), Some(row(3, 3))).await.unwrap();
    txn.commit().await.unwrap();

    let log = member.log(Some(start)).await;
    let op = |space: &str, n, before, after| (space.to_owned(), id(n), before, after);
    let large = || Some(large.clone());
    let expected = [
        vec![op("second", 1, None, large()), op("first", 2, None, Some(row(2, 2)))],
        vec![op("second", 1, large(), large()), op("second", 1, large(), Some(row(1, 3)))],
        vec![op("first", 2, Some(row(2, 2)), None)],
        vec![op("view", 3, None, Some(row(3, 3)))],
    ];
    assert!(log.iter().map(|txn| &txn.ops).eq(&expected));
    let heads = Vec::from_iter(log.iter().map(|t| (t.head.origin, t.head.bucket, t.head.epoch)));
    let user = (Origin::User, 1, 1);
    assert_eq!(heads, [user, user, user, (Origin::View, 2, 1)]);
    assert!(log.is_sorted_by(|a, b| a.position < b.position) && start < log[0].position);
    assert!(log[0].head.time_ms.abs_diff(bucketry_core::journal::now_ms()) < 600_000);
}

pub async fn notes_take_their_place_among_the_changes(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    let start = member.log_end().await;
    let sending = Record::new(BucketState::Sending, 2, 2);
    member.change(1, sending).await;
    member.put(1, "first", 1, 1).await;
    member.change(1, active(2)).await;
    member.put(1, "first", 1, 2).await;
    member.reconfigure(|config| config.spaces.retain(|space| space.name != "first")).await;
    member.change(3, active(5)).await;

    let log = member.log(Some(start)).await;
    let notes = [
        Some(Note::Record(Some(BucketState::Active), sending)),
        None,
        Some(Note::Record(Some(BucketState::Sending), active(2))),
        None,
        Some(Note::Setup(member.setup())),
        Some(Note::Record(None, active(5))),
    ];
    assert_eq!(Vec::from_iter(log.iter().map(|txn| txn.note.clone())), notes);
    assert_eq!([0, 2, 5].map(|at| log[at].head.bucket), [1, 1, 3]);
    assert_eq!([1, 3].map(|at| log[at].head.epoch), [1, 2]);
    assert_eq!(log[1].ops[0].0, "first", "a dropped space keeps its name in the log");
    for txn in log.iter().filter(|txn| txn.note.is_some()) {
        assert_eq!((txn.head.origin, txn.ops.len()), (Origin::System, 0));
    }
}

pub async fn a_marker_is_first_in_move_transactions(engines: &dyn Engines) {
    let (source, target) = tokio::join!(Fixture::source(engines), Fixture::start(engines, 2));
    for space in ["first", "second"] {
        source.write(1, space, &[1, 2].map(|id| (id, Some(row(id, 0))))).await;
    }
    target.start_receiving(1).await;
    let start = target.log_end().await;
    let chunks = target.receive(1, source.start_sending(1).await.as_mut(), 1 << 20).await;
    target.change(1, Record::new(BucketState::Garbage, 2, 1)).await;
    target.clean_up(1).await;

    let mut log = target.log(Some(start)).await;
    log.retain(|txn| !txn.ops.is_empty());
    assert!(log.len() as u64 > chunks);
    let puts = log.iter().flat_map(|txn| &txn.ops[1..]).filter(|op| op.3.is_some());
    assert_eq!(puts.count(), 4);
    for txn in log {
        assert_eq!((txn.head.origin, txn.head.bucket), (Origin::Move, 1));
        assert_eq!(txn.ops[0].0, marker_space(target.space(&txn.ops[1].0).engine));
    }
}

pub async fn readers_resume_from_any_position(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    for n in 0..6 {
        member.put(1, "first", n, n).await;
    }
    let log = member.log(None).await;
    assert_eq!(log.iter().filter(|txn| !txn.ops.is_empty()).count(), 6);
    join_all(log.iter().enumerate().rev().map(async |(at, txn)| {
        assert_eq!(member.log(Some(txn.position)).await, log[at + 1..]);
    }))
    .await;

    let (mut after, mut paged) = (None, Vec::new());
    while paged.len() < log.len() {
        let (page, through) = member.page(after, 1, Duration::from_secs(1)).await.unwrap();
        assert!(page.len() < log.len() && page.iter().all(|txn| txn.position <= through));
        paged.extend(page);
        after = Some(through);
    }
    assert_eq!(paged, log);
}

pub async fn a_waiting_reader_gets_the_next_commit(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    let mut after = member.log_end().await;
    let (nothing, through) = member.page(Some(after), 1 << 20, Duration::ZERO).await.unwrap();
    assert!(nothing.is_empty() && through >= after);
    let read = async {
        loop {
            let wait = Duration::from_secs(3600);
            let (page, through) = member.page(Some(after), 1 << 20, wait).await.unwrap();
            match page.into_iter().next() {
                Some(txn) => return txn,
                None => after = through,
            }
        }
    };
    let (txn, ()) = tokio::join!(read, member.put(1, "first", 1, 1));
    assert_eq!(txn.ops[0].3, Some(row(1, 1)));
}

pub async fn a_position_beyond_the_log_is_a_gap(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    let beyond = Position::new(member.log_end().await.entry() + (1 << 40), 0);
    let gap = member.page(Some(beyond), 1 << 20, Duration::ZERO).await.unwrap_err();
    assert_eq!(gap.kind(), ErrorKind::Gap);
}

pub async fn a_snapshot_holds_exactly_the_log_up_to_its_position(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    let (space, done) = (member.space("second"), AtomicBool::new(false));
    let writers = join_all((0..3).map(async |_| {
        while !done.load(Ordering::Relaxed) {
            again_if_busy(async || member.increment(1, &space).await).await;
        }
    }));
    let snapshots = async {
        let mut cuts = Vec::new();
        while cuts.len() < 20 || cuts.last().is_some_and(|(_, n)| *n < 20) {
            let end = member.log_end().await;
            let mut txn =
                again_if_busy(async || member.leader.begin(1, Access::Snapshot).await).await;
            assert!(txn.position() >= end);
            let n = txn.get(&space, &id(1)).await.unwrap().map_or(0, |row| number(&row, "n"));
            cuts.push((txn.position(), n));
            txn.commit().await.unwrap();
            tokio::task::yield_now().await;
        }
        done.store(true, Ordering::Relaxed);
        cuts
    };
    let (cuts, _) = tokio::join!(snapshots, writers);
    let log = member.log(None).await;
    for (position, n) in cuts {
        let before = log.iter().filter(|txn| txn.position <= position && !txn.ops.is_empty());
        assert_eq!(before.count() as i64, n);
    }
}

pub async fn holds_follow_the_feeds_and_never_move_back(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    member.put(1, "first", 1, 1).await;
    let written = member.log(None).await.pop().unwrap().position;
    member.reconfigure(|config| config.feeds = vec!["audit".into()]).await;
    let hold = async || member.leader.holds().await.unwrap().remove(0);
    let made = hold().await;
    assert_eq!((made.reader.as_str(), made.lost), ("audit", false));
    assert!(made.position >= written);

    member.put(1, "first", 1, 2).await;
    member.reconfigure(|config| config.layout += 1).await;
    assert_eq!(hold().await.position, made.position);
    assert_eq!(member.log(Some(made.position)).await.iter().flat_map(|t| &t.ops).count(), 1);
    let end = member.log_end().await;
    member.leader.advance_hold("audit", end).await.unwrap();
    member.leader.advance_hold("audit", made.position).await.unwrap();
    assert_eq!(hold().await.position, end);
    member.leader.advance_hold("audit", Position::new(1 << 60, 0)).await.unwrap();
    let held = hold().await.position;
    member.put(1, "first", 1, 3).await;
    assert_eq!(member.log(Some(held)).await.iter().flat_map(|t| &t.ops).count(), 1);

    member.reconfigure(|config| config.feeds.clear()).await;
    assert_eq!(member.leader.holds().await.unwrap(), []);
}

pub async fn the_hand_over_position_covers_the_last_sent_bucket(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    for state in [BucketState::Sending, BucketState::Sent, BucketState::Gone] {
        member.change(1, Record::new(state, 2, 2)).await;
    }
    member.put(2, "first", 1, 1).await;
    let log = member.log(None).await;
    let position_of = |state| {
        let is_it =
            |txn: &&Logged| matches!(txn.note, Some(Note::Record(_, r)) if r.state == state);
        log.iter().find(is_it).unwrap().position
    };
    let allowed = position_of(BucketState::Sent)..=position_of(BucketState::Gone);
    assert!(allowed.contains(&member.leader.handed_over().await.unwrap()));
}
