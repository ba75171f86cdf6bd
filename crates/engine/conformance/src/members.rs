//! A member's identity, terms, setups and records.

use std::sync::Arc;

use bucketry_core::ErrorKind;
use bucketry_core::record::{BucketState, Record};
use bucketry_core::space::SpaceDef;
use bucketry_engine::{Access, RecordChange};

use super::Engines;
use super::fixture::*;

pub async fn the_first_identity_holds(engines: &dyn Engines) {
    let engine = engines.open("rs1").await;
    assert_eq!(engine.identity(), None);
    assert!(!engine.setup().borrow().is_initialized());
    let first = identity("one", "rs1");
    assert_eq!(*engine.store_identity(first.clone()).await.unwrap(), first);
    assert_eq!(*engine.store_identity(identity("two", "rs1")).await.unwrap(), first);
    engine.shutdown().await.unwrap();
    drop(engine);
    assert_eq!(engines.open("rs1").await.identity().as_deref(), Some(&first));
}

async fn restart(engines: &dyn Engines, cleanly: bool) {
    let member = Fixture::source(engines).await;
    member.put(1, "first", 1, 10).await;
    member.put(1, "second", 2, 20).await;
    member.change(2, Record { pinned: true, placed: 7, ..active(3) }).await;
    let before = (member.leader.term(), member.setup(), member.engine.records());
    let mut log = member.log(None).await;
    if cleanly {
        member.engine.shutdown().await.unwrap();
    }
    drop(member);

    let member = Fixture::reopen(engines, "rs1").await;
    member.engine.bootstrap(&address("rs1")).await.unwrap();
    assert!(member.leader.term() > before.0);
    assert_eq!((member.setup(), member.engine.records()), (before.1, before.2));
    assert_eq!(member.leader.voters(), [address("rs1")]);
    assert_eq!(member.rows(1, "first").await, [row(1, 10)]);
    assert_eq!(member.rows(1, "second").await, [row(2, 20)]);
    let mut kept = member.log(None).await;
    log.retain(|txn| !txn.ops.is_empty());
    kept.retain(|txn| !txn.ops.is_empty());
    assert_eq!(kept, log);
}

pub async fn what_was_committed_survives_a_shutdown(engines: &dyn Engines) {
    restart(engines, true).await;
}

pub async fn what_was_committed_survives_a_crash(engines: &dyn Engines) {
    restart(engines, false).await;
}

pub async fn a_leader_is_of_no_use_after_its_term(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    member.engine.shutdown().await.unwrap();
    let barrier = RecordChange { bucket: 1, old: Some(active(1)), new: active(1) };
    let refused = member.leader.transition(&[barrier]).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::NotLeader);
    for access in [Access::Read, WRITE] {
        let refused = member.leader.begin(1, access).await.err().unwrap();
        assert_eq!(refused.kind(), ErrorKind::NotLeader);
    }
}

pub async fn a_dropped_space_takes_its_rows_along(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    member.put(1, "first", 1, 1).await;
    member.put(1, "second", 1, 1).await;
    let again = Arc::new(SpaceDef { id: 5, ..SpaceDef::clone(&member.space("second")) });
    member.reconfigure(|config| config.spaces.retain(|space| space.name != "second")).await;
    member.reconfigure(|config| config.spaces.push(again)).await;
    assert!(member.rows(1, "second").await.is_empty());
    assert_eq!(member.leader.sizes(true).await.unwrap()[&1].rows, 1);
}

pub async fn a_record_changes_only_from_the_expected_one(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    let sending = Record::new(BucketState::Sending, 2, 2);
    let pinned = Record { pinned: true, ..active(1) };
    let changes = [
        RecordChange { bucket: 1, old: Some(active(1)), new: sending },
        RecordChange { bucket: 2, old: Some(pinned), new: sending },
        RecordChange { bucket: 3, old: Some(active(1)), new: sending },
        RecordChange { bucket: 0, old: None, new: active(1) },
    ];
    assert_eq!(member.leader.transition(&changes).await.unwrap(), [true, false, false, true]);
    let changes = [
        RecordChange { bucket: 1, old: None, new: active(1) },
        RecordChange { bucket: 2, old: Some(active(1)), new: active(1) },
    ];
    assert_eq!(member.leader.transition(&changes).await.unwrap(), [false, true]);

    let expected = [(0, active(1)), (1, sending), (2, active(1))];
    assert_eq!(member.engine.records(), expected);
    assert_eq!(member.leader.log_end().await.unwrap().1, expected);
    for access in [Access::Read, Access::Snapshot, WRITE] {
        assert_eq!(member.begin(1, access).await.record(), Some(sending));
        assert_eq!(member.begin(3, access).await.record(), None);
    }
    assert_eq!(member.engine.read_stale(1).await.unwrap().record(), Some(sending));
}
