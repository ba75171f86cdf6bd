//! Reads, writes and scans.

use std::ops::Bound::{self, Excluded, Included, Unbounded};

use bucketry_core::journal::Note;
use bucketry_core::msgpack::{Token, Write};
use bucketry_core::record::{BucketState, Record};
use bucketry_core::space::marker_space;
use bucketry_core::{ErrorKind, LOCAL_BUCKET, key};
use bucketry_engine::{Access, Scan};
use bytes::Bytes;
use futures::future::join_all;

use super::Engines;
use super::fixture::*;

const SPACES: [&str; 2] = ["first", "second"];

pub async fn rows_come_back_byte_for_byte(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    // A wide int, a short float, a zero byte and text that is not UTF-8.
    let mut odd = Vec::new();
    odd.map(4).str("z").raw(&[0xca, 0x3f, 0x80, 0, 0]).str("id").raw(&[0xcd, 0, 1]);
    odd.str("s").token(Token::Str(b"\0\xff")).str("e").token(Token::Ext(9, b"abc"));
    let rows = [Bytes::from(odd), padded_row(2, 0, 3 << 20)];
    for space in SPACES {
        member.write(1, space, &[(1, Some(rows[0].clone())), (2, Some(rows[1].clone()))]).await;
        assert!(member.rows(1, space).await == rows);
        assert!(member.rows(2, space).await.is_empty());
        let mut stale = member.engine.read_stale(1).await.unwrap();
        assert_eq!(stale.get(&member.space(space), &id(1)).await.unwrap(), Some(rows[0].clone()));
    }
}

pub async fn a_transaction_sees_its_own_writes(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    for name in SPACES {
        member.write(1, name, &[1, 2, 3].map(|id| (id, Some(row(id, id))))).await;
        let (space, mut txn) = (member.space(name), member.begin(1, WRITE).await);
        txn.write(&space, id(1), None).await.unwrap();
        txn.write(&space, id(2), Some(row(2, 9))).await.unwrap();
        txn.write(&space, id(4), Some(row(4, 0))).await.unwrap();
        txn.write(&space, id(5), Some(row(5, 5))).await.unwrap();
        assert_eq!(txn.get(&space, &id(1)).await.unwrap(), None);
        assert_eq!(txn.get(&space, &id(2)).await.unwrap(), Some(row(2, 9)));
        assert_eq!(txn.count(&space).await.unwrap(), 4);
        for (index, expected) in [(None, [2, 3, 4, 5]), (Some(0), [4, 3, 5, 2])] {
            let found = txn.scan(&space, &Scan { index, ..everything() }).await.unwrap();
            assert_eq!(found.iter().map(|e| number(&e.row, "id")).collect::<Vec<_>>(), expected);
        }
        txn.commit().await.unwrap();
    }
}

pub async fn an_unfinished_transaction_leaves_nothing(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    let start = member.log_end().await;
    for dropped in [false, true] {
        let mut txn = member.begin(1, WRITE).await;
        for space in SPACES {
            txn.write(&member.space(space), id(1), Some(row(1, 1))).await.unwrap();
        }
        assert!(member.rows(1, "first").await.is_empty(), "a reader saw an uncommitted row");
        if !dropped {
            txn.rollback().await.unwrap();
        }
    }
    member.put(1, "first", 2, 2).await;
    assert_eq!(member.rows(1, "first").await, [row(2, 2)]);
    assert!(member.rows(1, "second").await.is_empty());
    assert_eq!(member.log(Some(start)).await.iter().map(|txn| txn.ops.len()).sum::<usize>(), 1);
}

pub async fn a_read_sees_one_snapshot(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    for (n, access) in [(1, Access::Read), (2, Access::Snapshot)] {
        for space in SPACES {
            member.put(1, space, 1, n).await;
        }
        let mut txn = member.begin(1, access).await;
        for space in SPACES {
            member.put(1, space, 1, -1).await;
            assert_eq!(txn.get(&member.space(space), &id(1)).await.unwrap(), Some(row(1, n)));
        }
        txn.commit().await.unwrap();
    }
}

pub async fn concurrent_increments_are_all_kept(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    for name in SPACES {
        let space = member.space(name);
        join_all((0..8).map(async |_| {
            for _ in 0..10 {
                again_if_busy(async || member.increment(1, &space).await).await;
            }
        }))
        .await;
        assert_eq!(member.rows(1, name).await, [row(1, 80)]);
    }
}

pub async fn local_rows_are_shared_by_all_buckets(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    let name = marker_space(member.engine.kinds()[0]);
    let space = member.space(name);
    join_all([1, 2, LOCAL_BUCKET].map(async |bucket| {
        for _ in 0..10 {
            again_if_busy(async || member.increment(bucket, &space).await).await;
        }
    }))
    .await;
    for bucket in [1, 2, LOCAL_BUCKET] {
        assert_eq!(member.rows(bucket, name).await, [row(1, 30)]);
    }
    assert!(member.begin(1, Access::Read).await.occupied().await.unwrap().is_empty());
    assert!(member.leader.sizes(true).await.unwrap().is_empty());
}

async fn ids(member: &Fixture, space: &str, scan: Scan) -> Vec<i64> {
    member.scan(1, space, &scan).await.iter().map(|entry| number(&entry.row, "id")).collect()
}

fn between(lower: Bound<i64>, upper: Bound<i64>) -> Scan {
    Scan { lower: lower.map(id), upper: upper.map(id), ..everything() }
}

pub async fn a_scan_follows_key_order_within_its_bounds(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    for space in SPACES {
        member.write(1, space, &[256, -1, 0, -300, 7].map(|id| (id, Some(row(id, 0))))).await;
        member.put(2, space, 3, 0).await;
        let cases: [(_, &[i64]); 5] = [
            (between(Unbounded, Unbounded), &[-300, -1, 0, 7, 256]),
            (between(Included(-1), Included(7)), &[-1, 0, 7]),
            (between(Excluded(-1), Excluded(7)), &[0]),
            (between(Included(1), Unbounded), &[7, 256]),
            (between(Included(7), Included(0)), &[]),
        ];
        for (scan, expected) in cases {
            assert_eq!(ids(&member, space, scan.clone()).await, expected);
            let mut backwards = ids(&member, space, Scan { descending: true, ..scan }).await;
            backwards.reverse();
            assert_eq!(backwards, expected);
        }
        assert_eq!(member.scan(1, space, &everything()).await[0].key, id(-300));
    }
}

pub async fn a_scan_ends_with_the_row_that_reaches_a_limit(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    for space in SPACES {
        let rows: Vec<_> = (0..600).map(|id| (id, Some(padded_row(id, 0, 1000)))).collect();
        member.write(1, space, &rows).await;
        assert_eq!(ids(&member, space, Scan { rows: 2, ..everything() }).await, [0, 1]);
        assert_eq!(ids(&member, space, Scan { bytes: 1, ..everything() }).await, [0]);
        assert_eq!(ids(&member, space, Scan { bytes: 2500, ..everything() }).await, [0, 1, 2]);
        assert_eq!(ids(&member, space, everything()).await, Vec::from_iter(0..600));
    }
}

pub async fn an_index_follows_its_rows(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    let mut unindexed = Vec::new();
    unindexed.map(1).str("id").int(9);
    for space in SPACES {
        let rows = [(1, 20), (2, 10), (3, 20), (4, 30), (5, 20)];
        member.write(1, space, &rows.map(|(id, n)| (id, Some(row(id, n))))).await;
        let changes = [(4, Some(row(4, 5))), (5, None), (9, Some(unindexed.clone().into()))];
        member.write(1, space, &changes).await;
        let by_n = |scan| Scan { index: Some(0), ..scan };
        assert_eq!(ids(&member, space, by_n(everything())).await, [9, 4, 2, 1, 3]);
        let twenty = by_n(between(Included(20), Included(20)));
        assert_eq!(ids(&member, space, twenty.clone()).await, [1, 3]);
        assert_eq!(ids(&member, space, by_n(between(Excluded(5), Excluded(20)))).await, [2]);

        let entry = member.scan(1, space, &twenty).await.remove(0);
        assert_eq!(entry.key, key::of(&[Token::Int(20), Token::Int(1)]));
        let rest = Scan { lower: Excluded(entry.key.to_vec()), ..twenty };
        assert_eq!(ids(&member, space, rest).await, [3]);
    }
}

pub async fn no_write_commits_under_a_changed_record(engines: &dyn Engines) {
    let member = Fixture::source(engines).await;
    let start = member.log_end().await;
    let mut txn = member.begin(1, WRITE).await;
    let write = async {
        member.put(2, "first", 2, 2).await;
        txn.write(&member.space("first"), id(1), Some(row(1, 1))).await?;
        txn.commit().await
    };
    let ((), written) = tokio::join!(member.change(1, Record::new(BucketState::Sent, 2, 2)), write);

    let mut log = member.log(Some(start)).await;
    log.retain(|txn| txn.head.bucket == 1);
    assert!(matches!(log.last().unwrap().note, Some(Note::Record(..))), "{log:?}");
    match written {
        Ok(()) => assert_eq!(log.len(), 2),
        Err(error) => assert_eq!((error.kind(), log.len()), (ErrorKind::Busy, 1)),
    }
}
