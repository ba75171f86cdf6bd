//! Crashes and restarts of a lone member.

use std::collections::BTreeMap;
use std::time::Duration;

use bucketry_conformance::fixture::{
    Fixture, WRITE, everything, id, number, padded_row, row, soon,
};
use bucketry_core::space::{Engine, marker_space};
use bucketry_core::{BucketId, ErrorKind, limits};
use bucketry_embedded::Durability;
use bucketry_engine::{Access, Scan};
use bucketry_tasks::poll_once;
use bytes::Bytes;
use futures::future::join;

use super::engines::{EmbeddedEngines, SPACES, assert_filled, bulky_rows, fill};

type Model = BTreeMap<(BucketId, &'static str), BTreeMap<i64, Bytes>>;

async fn assert_equals(member: &Fixture, model: &Model, seed: u64) {
    for ((bucket, space), rows) in model {
        let mut expected: Vec<_> = rows.values().cloned().collect();
        assert!(member.rows(*bucket, space).await == expected, "seed {seed}: rows of {space}");
        let count = member.begin(*bucket, Access::Read).await.count(&member.space(space)).await;
        assert_eq!(count.unwrap(), rows.len() as u64, "seed {seed}");
        expected.sort_by_key(|row| number(row, "n"));
        let by_index = Scan { index: Some(0), descending: true, ..everything() };
        let found = member.scan(*bucket, space, &by_index).await.into_iter().rev();
        assert!(found.map(|entry| entry.row).eq(expected), "seed {seed}: index of {space}");
    }
}

async fn change_at_random(member: &Fixture, model: &mut Model, random: &mut fastrand::Rng) {
    let (bucket, space) = (random.u32(1..=2), SPACES[random.usize(..2)]);
    if random.u8(..60) == 0 {
        member.clean_up(bucket).await;
        return model
            .iter_mut()
            .filter(|(at, _)| at.0 == bucket)
            .for_each(|(_, rows)| rows.clear());
    }
    let rows = model.entry((bucket, space)).or_default();
    let mut writes = Vec::new();
    for _ in 0..random.usize(1..14) {
        let id = random.i64(-40..40);
        let row =
            (random.u8(..3) > 0).then(|| padded_row(id, random.i64(..9), random.usize(..300)));
        match &row {
            Some(row) => rows.insert(id, row.clone()),
            None => rows.remove(&id),
        };
        writes.push((id, row));
    }
    member.write(bucket, space, &writes).await;
}

#[tokio::test(start_paused = true)]
async fn acknowledged_writes_survive_power_cuts_amid_flushes_checkpoints_and_trimming() {
    for seed in 0..4 {
        let (hosts, mut random) =
            (EmbeddedEngines::simulated().with_small_log(), fastrand::Rng::with_seed(seed));
        let (mut member, mut model) = (Fixture::source(&hosts).await, Model::new());
        for _ in 0..10 {
            for _ in 0..random.usize(..80) {
                change_at_random(&member, &mut model, &mut random).await;
                tokio::time::advance(Duration::from_millis(random.u64(..20))).await;
            }
            assert_equals(&member, &model, seed).await;
            drop(member);
            hosts.disk("rs1").lose_unsynced().unwrap();
            member = Fixture::reopen(&hosts, "rs1").await;
            assert_equals(&member, &model, seed).await;
        }
        assert!(hosts.log_start("rs1") > 0, "seed {seed} never trimmed the log");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_crash_amid_concurrent_writes_keeps_every_acknowledged_one() {
    let hosts = EmbeddedEngines::new()
        .with_small_log()
        .with(|options| options.durability = Durability::Write);
    let (mut member, mut acknowledged) = (Fixture::source(&hosts).await, [0, 0]);
    for _ in 0..5 {
        let (acks, mut acked) = tokio::sync::mpsc::unbounded_channel();
        for writer in 0..8 {
            let (leader, acks) = (member.leader.clone(), acks.clone());
            let space = member.space(SPACES[writer % 2]);
            tokio::spawn(async move {
                loop {
                    let mut txn = leader.begin(1, WRITE).await?;
                    let n = txn.get(&space, &id(1)).await?.map_or(0, |row| number(&row, "n")) + 1;
                    txn.write(&space, id(1), Some(padded_row(1, n, 400))).await?;
                    txn.commit().await?;
                    if acks.send((writer % 2, n)).is_err() {
                        return bucketry_core::Result::<()>::Ok(());
                    }
                }
            });
        }
        let (mut running, mut count) = (Some((member, acks)), 0);
        while let Some((space, n)) = acked.recv().await {
            (acknowledged[space], count) = (n.max(acknowledged[space]), count + 1);
            running.take_if(|_| count == 400);
        }
        member = Fixture::reopen(&hosts, "rs1").await;
        for (space, least) in SPACES.into_iter().zip(acknowledged) {
            let kept = number(&member.rows(1, space).await[0], "n");
            assert!((least..=least + 4).contains(&kept), "{space}: {kept} after {least}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn without_fsync_a_power_cut_loses_only_the_last_second() {
    let hosts = EmbeddedEngines::simulated()
        .with_small_log()
        .with(|options| options.durability = Durability::Write);
    let member = Fixture::source(&hosts).await;
    fill(&member, &SPACES, 0..50).await;
    tokio::time::sleep(Duration::from_millis(1100)).await;
    fill(&member, &["first"], 50..53).await;
    drop(member);
    hosts.disk("rs1").lose_unsynced().unwrap();

    let member = Fixture::reopen(&hosts, "rs1").await;
    let rows = member.rows(1, "first").await;
    assert!((50..53).contains(&rows.len()), "{} rows are left", rows.len());
    assert!(rows == bulky_rows(0..rows.len() as i64));
    assert!(member.rows(1, "second").await == bulky_rows(0..50));
}

#[tokio::test(start_paused = true)]
async fn a_directory_serves_one_member_at_a_time() {
    let hosts = EmbeddedEngines::simulated();
    let member = Fixture::source(&hosts).await;
    let refusal = hosts.try_open("rs1").await.err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::Blocked);
    assert!(refusal.to_string().contains(hosts.dir("rs1").to_str().unwrap()), "{refusal}");

    fill(&member, &SPACES, 0..3).await;
    member.engine.shutdown().await.unwrap();
    assert_filled(&Fixture::reopen(&hosts, "rs1").await, 0..3).await;
}

#[cfg(unix)]
#[tokio::test(start_paused = true)]
async fn only_the_owner_can_read_the_secret() {
    use std::os::unix::fs::PermissionsExt;
    let hosts = EmbeddedEngines::simulated();
    Fixture::source(&hosts).await;
    let mode = hosts.dir("rs1").join("enrolment").metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
}

#[tokio::test(start_paused = true)]
async fn a_read_of_a_memory_space_never_yields() {
    let hosts = EmbeddedEngines::simulated();
    let member = Fixture::source(&hosts).await;
    member.put(1, "first", 1, 7).await;
    let space = member.space("first");
    for _ in 0..1000 {
        let read = std::pin::pin!(async {
            let mut txn = member.leader.begin(1, Access::Read).await?;
            let row = txn.get(&space, &id(1)).await?;
            txn.commit().await.map(|()| row)
        });
        assert_eq!(poll_once(read).map(Result::unwrap), Some(row(1, 7)).into());
    }
}

#[tokio::test(start_paused = true)]
async fn the_writers_of_one_bucket_share_log_entries() {
    let hosts = EmbeddedEngines::simulated();
    let member = Fixture::source(&hosts).await;
    let (space, before) = (member.space("first"), member.log_end().await);
    futures::future::try_join_all((0..64).map(|_| member.increment(1, &space))).await.unwrap();
    assert_eq!(member.rows(1, "first").await, [row(1, 64)]);
    assert!(member.log_end().await.entry() <= before.entry() + 2);
}

#[tokio::test(start_paused = true)]
async fn a_transaction_is_refused_if_it_outgrows_a_frame_with_its_before_images() {
    let hosts = EmbeddedEngines::simulated();
    let member = Fixture::source(&hosts).await;
    let (space, large) = (member.space("first"), padded_row(0, 0, limits::ROW_BYTES - 64));
    member.write(1, "first", &[(0, Some(large.clone()))]).await;
    let mut txn = member.begin(1, WRITE).await;
    for _ in 0..2 {
        txn.write(&space, id(0), Some(large.clone())).await.unwrap();
    }
    assert_eq!(txn.commit().await.unwrap_err().kind(), ErrorKind::LimitExceeded);
    assert!(member.rows(1, "first").await == [large]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn large_transactions_are_seen_whole_and_kept_whole_amid_flushes() {
    const ROWS: i64 = 600;
    const ROUNDS: i64 = 6;
    let hosts = EmbeddedEngines::new().with(|options| {
        (options.durability, options.checkpoint_bytes) = (Durability::Write, 4 << 20);
    });
    let member = Fixture::source(&hosts).await;
    let (spaces, local) =
        (SPACES.map(|it| member.space(it)), member.space(marker_space(Engine::Disk)));
    let large = |key| padded_row(key, key, 2 << 10);
    // Each bucket's entry is applied while the other's sets a flush going.
    let write = async |bucket: BucketId| {
        for round in 0..ROUNDS {
            let mut txn = member.begin(bucket, WRITE).await;
            for key in round * ROWS..(round + 1) * ROWS {
                for space in &spaces {
                    txn.write(space, id(key), Some(large(key))).await.unwrap();
                }
            }
            txn.write(&local, id(bucket.into()), Some(row(0, round + 1))).await.unwrap();
            txn.commit().await.unwrap();
        }
    };
    let read = async {
        for bucket in [1, 2].into_iter().cycle() {
            let mut txn = member.begin(bucket, Access::Read).await;
            let done = txn.get(&local, &id(bucket.into())).await.unwrap();
            let done = done.map_or(0, |row| number(&row, "n"));
            for (space, round) in spaces.iter().flat_map(|it| (0..ROUNDS).map(move |n| (it, n))) {
                let found = txn.get(space, &id(round * ROWS)).await.unwrap();
                assert_eq!(found.is_some(), round < done, "{} in round {round}", space.name);
            }
            tokio::task::yield_now().await;
        }
    };
    tokio::select! { _ = soon(join(write(1), write(2))) => {}, () = read => {} }

    member.engine.shutdown().await.unwrap();
    let member = Fixture::reopen(&hosts, "rs1").await;
    let expected = Vec::from_iter((0..ROUNDS * ROWS).map(large));
    for (bucket, space) in [1, 2].into_iter().flat_map(|bucket| SPACES.map(|it| (bucket, it))) {
        assert!(member.rows(bucket, space).await == expected, "{space} of {bucket} differs");
    }
}
