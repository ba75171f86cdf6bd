//! Members whose histories or rows differ, and going on after a majority is lost.

use std::fs;
use std::time::Duration;

use bucketry_conformance::fixture::{address, until};
use bucketry_core::replica::Comparison;
use bucketry_embedded::framed;

use super::damage::frame_bodies;
use super::engines::{EmbeddedEngines, SPACES, bulky_rows, fill};
use super::replicas::Replicas;

/// Longer than any election, on the paused clock.
const ELECTIONS: Duration = Duration::from_secs(20);

impl Replicas {
    async fn filled() -> Self {
        let set = Self::of_three(EmbeddedEngines::simulated()).await;
        fill(&set.leader().await, &["first"], 0..5).await;
        for name in ["b", "c"] {
            until(async || set.stale_rows(name, "first").await.len() == 5).await;
        }
        set
    }

    fn copy(&self, from: &str, to: &str) {
        let (from, to) = (self.hosts.dir(from), self.hosts.dir(to));
        fs::remove_dir_all(&to).ok();
        for folder in ["", "log"] {
            fs::create_dir_all(to.join(folder)).unwrap();
            for file in fs::read_dir(from.join(folder)).unwrap().map(Result::unwrap) {
                if file.path().is_file() {
                    fs::copy(file.path(), to.join(folder).join(file.file_name())).unwrap();
                }
            }
        }
    }

    async fn await_excluded(&self, name: &str, code: &str) {
        until(async || self.engines[name].alerts().iter().any(|alert| alert.code == code)).await;
        assert!(self.engines[name].read_stale(1).await.is_err());
    }

    /// `rs1` has rows 0 to 9, and is down. `b` and `c` have rows 0 to 4 and 20 to 24.
    async fn forked() -> Self {
        let mut set = Self::filled().await;
        set.copy("b", "copy");
        set.crash("c");
        fill(&set.leader().await, &["first"], 5..10).await;
        set.engines.clear();
        set.copy("copy", "b");
        set.start("b").await;
        set.start("c").await;
        fill(&set.leader().await, &["first"], 20..25).await;
        set
    }

    async fn compare(&self) -> Vec<Comparison> {
        let mut compared = self.leader().await.leader.compare_replicas(&[1, 2]).await.unwrap();
        compared.sort_by(|a, b| a.0.cmp(&b.0));
        compared.into_iter().map(|(_, comparison)| comparison).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn a_member_with_another_history_neither_serves_nor_leads_nor_votes() {
    let mut set = Replicas::forked().await;
    set.start("rs1").await;
    assert!(set.engines["rs1"].read_stale(1).await.is_err());
    set.await_excluded("rs1", "replica_differs").await;
    assert_eq!(set.compare().await, [Comparison::Same, Comparison::Same, Comparison::Excluded]);

    // Having restarted, it no longer knows of the difference.
    set.crash("rs1");
    set.crash("b");
    set.start("rs1").await;
    tokio::time::sleep(ELECTIONS).await;
    assert!(set.leading().is_none() && set.engines["rs1"].read_stale(1).await.is_err());
    set.start("b").await;
    let rows = set.leader_among(&["b", "c"]).await.rows(1, "first").await;
    assert!(rows == [bulky_rows(0..5), bulky_rows(20..25)].concat());
}

#[tokio::test(start_paused = true)]
async fn an_excluded_member_keeps_its_writes_and_can_be_recovered_from() {
    let mut set = Replicas::forked().await;
    set.start("rs1").await;
    set.await_excluded("rs1", "replica_differs").await;
    set.crash("b");
    set.crash("c");
    set.engines["rs1"].recover(&address("rs1")).await.unwrap();
    assert!(set.leader().await.rows(1, "first").await == bulky_rows(0..10));
}

#[tokio::test(start_paused = true)]
async fn one_acknowledged_write_is_enough_to_tell_two_histories_apart() {
    let mut set = Replicas::filled().await;
    set.copy("b", "copy");
    set.crash("c");
    fill(&set.leader().await, &["first"], 5..6).await;
    set.engines.clear();
    set.copy("copy", "b");
    set.start("b").await;
    set.start("c").await;
    set.leader().await;
    set.start("rs1").await;
    set.await_excluded("rs1", "replica_differs").await;
}

#[tokio::test(start_paused = true)]
async fn members_that_return_after_a_recovery_do_not_lead_beside_it() {
    let mut set = Replicas::filled().await;
    set.crash("rs1");
    set.crash("c");
    set.engines["b"].recover(&address("b")).await.unwrap();
    set.list(&["b"]).await;
    fill(&set.leader().await, &["first"], 5..10).await;

    set.start("rs1").await;
    set.start("c").await;
    set.await_excluded("rs1", "member_replaced").await;
    set.await_excluded("c", "member_replaced").await;
    set.crash("b");
    tokio::time::sleep(ELECTIONS).await;
    assert!(set.leading().is_none());

    set.start("b").await;
    set.list(&["b", "c"]).await;
    until(async || set.stale_rows("c", "first").await == bulky_rows(0..10)).await;
}

#[tokio::test(start_paused = true)]
async fn a_replica_whose_rows_differ_is_found_by_checksum_and_never_serves_again() {
    let mut set = Replicas::filled().await;
    assert_eq!(set.compare().await, [const { Comparison::Same }; 3]);
    set.engines.remove("c").unwrap().shutdown().await.unwrap();
    let path = set.hosts.dir("c").join("checkpoint");
    let mut bodies = frame_bodies(&fs::read(&path).unwrap());
    let (block, row) = (&mut bodies[1], &bulky_rows(3..4)[0]);
    let at = block.windows(row.len()).position(|window| window == row).unwrap();
    block[at + row.len() / 2] ^= 1;
    fs::write(&path, framed(false, bodies.iter().map(Vec::as_slice))).unwrap();
    set.start("c").await;

    assert_eq!(
        set.compare().await,
        [Comparison::Same, Comparison::Differs(vec![1]), Comparison::Same]
    );
    set.crash("c");
    set.start("c").await;
    set.await_excluded("c", "replica_differs").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn replicas_compare_alike_under_writes_and_flushes() {
    let set = Replicas::of_three(EmbeddedEngines::new().with_small_log()).await;
    let leader = set.leader().await;
    let comparing = async {
        for _ in 0..5 {
            assert_eq!(set.compare().await, [const { Comparison::Same }; 3]);
        }
    };
    let writing = async {
        loop {
            fill(&leader, &SPACES, 0..100).await;
        }
    };
    tokio::select! {
        () = comparing => {}
        () = writing => {}
    }
}
