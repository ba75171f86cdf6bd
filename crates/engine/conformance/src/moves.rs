//! Copying, freezing and clearing buckets.

use std::pin::pin;
use std::time::Duration;

use bucketry_core::journal::{Op, OpWriter, Origin};
use bucketry_core::record::{BucketState, Record};
use bucketry_core::{ErrorKind, key};
use bucketry_engine::Access;
use tokio::time::{Instant, timeout};

use super::Engines;
use super::fixture::*;

fn far() -> Instant {
    Instant::now() + Duration::from_secs(120)
}

async fn pair(engines: &dyn Engines) -> (Fixture, Fixture) {
    let (source, target) = tokio::join!(Fixture::source(engines), Fixture::start(engines, 2));
    target.start_receiving(1).await;
    (source, target)
}

pub async fn a_copy_under_writes_ends_equal_to_its_source(engines: &dyn Engines) {
    let (source, target) = pair(engines).await;
    let spaces = ["first", "second", "rewritable", "view"];
    for space in spaces {
        let rows: Vec<_> = (0..100).map(|id| (id, Some(padded_row(id, id, 100)))).collect();
        source.write(1, space, &rows).await;
        source.put(2, space, 1000, 0).await;
    }
    let mut txn = source.begin(1, Access::Write(Origin::View)).await;
    txn.write(&source.space("view"), key::RESERVED.to_vec(), Some(row(0, 0))).await.unwrap();
    txn.commit().await.unwrap();

    let mut outgoing = source.start_sending(1).await;
    assert!(!outgoing.is_copied());
    let mut random = fastrand::Rng::with_seed(6);
    let mut churn = async || {
        let (id, space) = (random.i64(-20..120), spaces[random.usize(..4)]);
        source.write(1, space, &[(id, random.bool().then(|| row(id, random.i64(..))))]).await;
    };
    let mut chunks = 0;
    for _ in 0..30 {
        churn().await;
        churn().await;
        if let Some(chunk) = outgoing.next(2000).await.unwrap() {
            target.store(1, chunk).await;
            chunks += 1;
        }
    }
    chunks += target.receive(1, outgoing.as_mut(), 2000).await;
    assert!(outgoing.is_copied());
    source.put(1, "first", 500, 1).await;
    assert!(outgoing.backlog().await.unwrap() > 0);
    outgoing.freeze(far()).await.unwrap();
    chunks += target.receive(1, outgoing.as_mut(), 2000).await;
    assert_eq!(outgoing.backlog().await.unwrap(), 0);

    assert!(chunks > 10, "{chunks} chunks cannot have kept to their size");
    assert_eq!(target.engine.record(1).unwrap().last_chunk, chunks);
    for space in spaces {
        let indexes = [None, Some(0)].into_iter().take(1 + source.space(space).indexes.len());
        for scan in indexes.map(|index| bucketry_engine::Scan { index, ..everything() }) {
            assert_eq!(target.scan(1, space, &scan).await, source.scan(1, space, &scan).await);
        }
        assert!(target.rows(2, space).await.is_empty());
    }
}

pub async fn a_row_larger_than_a_chunk_travels_alone(engines: &dyn Engines) {
    let (source, target) = pair(engines).await;
    let rows = [1, 2, 3].map(|id| (id, Some(padded_row(id, 0, 200_000))));
    source.write(1, "second", &rows).await;
    let mut outgoing = source.start_sending(1).await;
    assert_eq!(target.receive(1, outgoing.as_mut(), 1000).await, 3);
    source.write(1, "second", &[4, 5].map(|id| (id, Some(padded_row(id, 0, 200_000))))).await;
    assert_eq!(target.receive(1, outgoing.as_mut(), 1000).await, 2);
    assert!(target.rows(1, "second").await == source.rows(1, "second").await);
}

pub async fn a_rewritable_space_travels_as_operations(engines: &dyn Engines) {
    let (source, target) = pair(engines).await;
    source.write(1, "rewritable", &[1, 2].map(|id| (id, Some(row(id, 0))))).await;
    let space = source.space("rewritable");
    let mut outgoing = source.start_sending(1).await;
    let mut chunk = outgoing.next(1 << 20).await.unwrap().unwrap();
    assert_eq!((chunk.spaces.as_slice(), chunk.rows), (&[space.id][..], 2));

    let (mut writer, mut rewritten) = (OpWriter::default(), Vec::new());
    for (name, key, _, after) in decode_ops(&chunk.data) {
        assert_eq!(name, "rewritable");
        let after = row(number(&after.unwrap(), "id"), 77);
        let op = Op::Row { key: &key, before: None, after: Some(&after) };
        writer.push(&mut rewritten, space.as_ref().into(), op);
    }
    chunk.data = rewritten.into();
    target.store(1, chunk).await;
    source.write(1, "rewritable", &[(1, None)]).await;
    target.receive(1, outgoing.as_mut(), 1 << 20).await;
    let by_n = bucketry_engine::Scan {
        index: Some(0),
        lower: std::ops::Bound::Included(id(77)),
        ..everything()
    };
    let found = target.scan(1, "rewritable", &by_n).await;
    assert_eq!(found.into_iter().map(|entry| entry.row).collect::<Vec<_>>(), [row(2, 77)]);
}

pub async fn a_chunk_leaves_out_dropped_spaces(engines: &dyn Engines) {
    let (source, target) = pair(engines).await;
    source.put(1, "first", 1, 1).await;
    source.put(1, "second", 2, 2).await;
    target.reconfigure(|config| config.spaces.retain(|space| space.name != "first")).await;
    target.receive(1, source.start_sending(1).await.as_mut(), 1 << 20).await;
    assert_eq!(target.rows(1, "second").await, [row(2, 2)]);
    assert_eq!(target.leader.sizes(true).await.unwrap()[&1].rows, 1);
}

pub async fn only_a_transition_ends_a_freeze(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    for (bucket, end) in [(1, Record::new(BucketState::Sent, 2, 2)), (2, active(2))] {
        member.put(bucket, "first", 1, 1).await;
        let mut outgoing = member.start_sending(bucket).await;
        outgoing.freeze(far()).await.unwrap();
        drop(outgoing);
        let mut writer = pin!(again_if_busy(async || member.leader.begin(bucket, WRITE).await));
        assert!(timeout(Duration::from_millis(200), &mut writer).await.is_err());
        assert_eq!(member.rows(bucket, "first").await, [row(1, 1)]);
        let ((), writer) = tokio::join!(member.change(bucket, end), writer);
        assert_eq!(writer.record(), Some(end));
    }
    member.put(2, "first", 1, 2).await;
}

pub async fn a_freeze_that_times_out_leaves_the_bucket_writable(engines: &dyn Engines) {
    let (source, target) = pair(engines).await;
    let mut outgoing = source.start_sending(1).await;
    let mut slow = source.begin(1, WRITE).await;
    slow.write(&source.space("first"), id(1), Some(row(1, 1))).await.unwrap();
    let late = outgoing.freeze(Instant::now() + Duration::from_millis(100)).await.unwrap_err();
    assert_eq!(late.kind(), ErrorKind::Timeout);
    slow.commit().await.unwrap();
    source.put(1, "first", 2, 2).await;

    let mut last = source.begin(1, WRITE).await;
    last.write(&source.space("first"), id(3), Some(row(3, 3))).await.unwrap();
    let (frozen, committed) = tokio::join!(outgoing.freeze(far()), last.commit());
    frozen.and(committed).unwrap();
    target.receive(1, outgoing.as_mut(), 1 << 20).await;
    assert_eq!(target.rows(1, "first").await, [row(1, 1), row(2, 2), row(3, 3)]);
}

pub async fn slowed_writers_take_longer(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    let mut outgoing = member.start_sending(1).await;
    let pause = Duration::from_millis(300);
    outgoing.slow_writers(pause).await.unwrap();
    let start = Instant::now();
    member.put(1, "first", 1, 1).await;
    assert!(start.elapsed() >= pause);
}

pub async fn clearing_empties_one_bucket_only(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    for space in ["first", "second"] {
        member.write(1, space, &[1, 2, 3].map(|id| (id, Some(row(id, 0))))).await;
        member.put(2, space, 4, 0).await;
    }
    let sizes = member.leader.sizes(true).await.unwrap();
    assert_eq!(Vec::from_iter(sizes.iter().map(|(id, size)| (*id, size.rows))), [(1, 6), (2, 2)]);
    assert!(sizes[&1].bytes > sizes[&2].bytes);
    let occupied = member.begin(1, Access::Read).await.occupied().await.unwrap();
    assert_eq!(occupied, [member.space("first"), member.space("second")]);

    member.change(1, Record::new(BucketState::Garbage, 2, 2)).await;
    member.clean_up(1).await;
    assert_eq!(Vec::from_iter(member.leader.sizes(true).await.unwrap().into_keys()), [2]);
    for space in ["first", "second"] {
        let by_n = bucketry_engine::Scan { index: Some(0), ..everything() };
        assert!(member.scan(1, space, &by_n).await.is_empty());
        assert_eq!(member.rows(2, space).await, [row(4, 0)]);
    }
}
