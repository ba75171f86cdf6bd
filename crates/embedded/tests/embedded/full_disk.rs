//! A disk that takes no more writes, and then does again.

use std::sync::Arc;
use std::time::Duration;

use bucketry_conformance::fixture::{Fixture, WRITE, id, row, until};
use bucketry_core::space::SpaceDef;
use bucketry_core::{ErrorKind, Result};
use bucketry_embedded::Fault;

use super::engines::{EmbeddedEngines, SPACES, assert_filled, bulky_rows, fill};

fn alerts(member: &Fixture) -> Vec<String> {
    member.engine.alerts().into_iter().map(|alert| alert.code).collect()
}

async fn try_put(member: &Fixture, space: &str, n: i64) -> Result<()> {
    let mut txn = member.leader.begin(1, WRITE).await?;
    txn.write(&member.space(space), id(n), bulky_rows(n..n + 1).pop()).await?;
    txn.commit().await
}

#[tokio::test(start_paused = true)]
async fn while_the_log_is_full_writes_are_refused_and_reads_go_on() {
    let hosts = EmbeddedEngines::simulated();
    let member = Fixture::source(&hosts).await;
    fill(&member, &SPACES, 0..5).await;
    hosts.disk("rs1").fail(Some(Fault::All));
    let outage = async {
        until(async || alerts(&member) == ["log_write_failed"]).await;
        assert_eq!(try_put(&member, "first", 99).await.unwrap_err().kind(), ErrorKind::Io);
        tokio::time::sleep(Duration::from_secs(30)).await;
        assert_filled(&member, 0..5).await;
        hosts.disk("rs1").fail(None);
    };
    // The write that met the failure is in the log's queue, and commits once there is room.
    tokio::join!(biased; try_put(&member, "first", 5), outage).0.unwrap();
    until(async || alerts(&member).is_empty()).await;
    try_put(&member, "second", 5).await.unwrap();
    drop(member);
    hosts.disk("rs1").lose_unsynced().unwrap();
    assert_filled(&Fixture::reopen(&hosts, "rs1").await, 0..6).await;
}

#[tokio::test(start_paused = true)]
async fn a_member_that_starts_on_a_full_disk_leads_once_there_is_room() {
    let hosts = EmbeddedEngines::simulated();
    fill(&Fixture::source(&hosts).await, &SPACES, 0..5).await;
    hosts.disk("rs1").fail(Some(Fault::All));
    let engine = hosts.try_open("rs1").await.unwrap();
    assert_eq!(engine.alerts()[0].code, "log_write_failed");
    hosts.disk("rs1").fail(None);
    let member =
        Fixture { leader: bucketry_conformance::fixture::leader_of(&engine).await, engine };
    assert_filled(&member, 0..5).await;
}

#[tokio::test(start_paused = true)]
async fn while_flushes_fail_only_disk_spaces_refuse_writes() {
    let hosts = EmbeddedEngines::simulated().with_small_log();
    let member = Fixture::source(&hosts).await;
    fill(&member, &SPACES, 0..40).await;
    hosts.disk("rs1").fail(Some(Fault::Tables));
    let mut written = 40;
    let refusal = loop {
        match try_put(&member, "second", written).await {
            Ok(()) => written += 1,
            Err(refusal) => break refusal,
        }
        assert!(written < 200, "changes pile up in memory without bound");
    };
    assert_eq!(refusal.kind(), ErrorKind::Io);
    assert!(alerts(&member).contains(&"disk_flush_failed".into()));
    fill(&member, &["first"], 40..written).await;
    assert_filled(&member, 0..written).await;

    hosts.disk("rs1").fail(None);
    until(async || alerts(&member).is_empty()).await;
    fill(&member, &SPACES, written..300).await;
    assert_filled(&member, 0..300).await;
    drop(member);
    assert_filled(&Fixture::reopen(&hosts, "rs1").await, 0..300).await;
}

#[tokio::test(start_paused = true)]
async fn the_first_flush_gets_past_a_tree_that_a_full_disk_left_half_made() {
    // Where fjall stops if it cannot size its journal, or cannot write its version.
    for left in [&["lock", "0.jnl"][..], &["lock", "0.jnl", "version"]] {
        let hosts = EmbeddedEngines::simulated().with_small_log();
        let member = Fixture::source(&hosts).await;
        let tree = hosts.dir("rs1").join("tables-0");
        std::fs::create_dir(&tree).unwrap();
        left.iter().for_each(|file| std::fs::write(tree.join(file), []).unwrap());
        for n in 0..100 {
            until(async || try_put(&member, "second", n).await.is_ok()).await;
        }
        fill(&member, &["first"], 0..100).await;
        until(async || hosts.log_start("rs1") > 0 && alerts(&member).is_empty()).await;
        drop(member);
        assert_filled(&Fixture::reopen(&hosts, "rs1").await, 0..100).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_space_made_anew_while_checkpoints_fail_stalls_nothing_and_stays_empty() {
    for (fault, crashes_early) in
        [(Fault::Checkpoint, false), (Fault::Checkpoint, true), (Fault::Tables, false)]
    {
        let hosts = EmbeddedEngines::simulated().with_small_log();
        let mut member = Fixture::source(&hosts).await;
        fill(&member, &SPACES, 0..40).await;
        until(async || hosts.log_start("rs1") > 0).await;
        hosts.disk("rs1").fail(Some(fault));
        fill(&member, &SPACES, 40..45).await;
        fill(&member, &["first"], 45..150).await;
        until(async || alerts(&member).contains(&"checkpoint_failed".into())).await;

        let old = SPACES.map(|name| member.space(name));
        member.reconfigure(|config| config.spaces.retain(|space| !old.contains(space))).await;
        let anew = |config: &mut bucketry_core::config::Config| {
            for space in &old {
                config
                    .spaces
                    .push(Arc::new(SpaceDef { id: config.next_space, ..SpaceDef::clone(space) }));
                config.next_space += 1;
            }
        };
        member.reconfigure(anew).await;
        for space in SPACES {
            member.put(1, space, 7, 7).await;
        }
        if crashes_early {
            drop(member);
            member = Fixture::reopen(&hosts, "rs1").await;
        }
        let end = member.log_end().await.entry();
        hosts.disk("rs1").fail(None);
        fill(&member, &["rewritable"], 0..100).await;
        until(async || hosts.log_start("rs1") > end && alerts(&member).is_empty()).await;
        drop(member);

        let member = Fixture::reopen(&hosts, "rs1").await;
        for space in SPACES {
            assert_eq!(member.rows(1, space).await, [row(7, 7)]);
        }
        assert_eq!(member.leader.sizes(true).await.unwrap()[&1].rows, 102);
    }
}
