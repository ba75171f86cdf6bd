//! How much of the log is kept.

use std::time::Duration;

use bucketry_conformance::fixture::{Fixture, until};
use bucketry_core::ErrorKind;
use bucketry_core::journal::Position;

use super::engines::{EmbeddedEngines, SPACES, assert_filled, fill};

fn log_bytes(hosts: &EmbeddedEngines) -> u64 {
    hosts.segments("rs1").iter().map(|path| path.metadata().unwrap().len()).sum()
}

#[tokio::test(start_paused = true)]
async fn the_retained_amount_stays_readable_and_what_is_trimmed_is_a_gap() {
    let hosts = EmbeddedEngines::simulated()
        .with_small_log()
        .with(|options| options.log_retention_bytes = 50_000);
    let member = Fixture::source(&hosts).await;
    let start = member.log_end().await;
    fill(&member, &SPACES, 0..150).await;
    until(async || log_bytes(&hosts) < 60_000).await;
    assert!(log_bytes(&hosts) >= 50_000);

    let gap = member.page(Some(start), 1, Duration::ZERO).await.unwrap_err();
    assert_eq!(gap.kind(), ErrorKind::Gap);
    let kept = member.log(None).await;
    assert_eq!(kept[0].position.entry(), hosts.log_start("rs1"));
    drop(member);
    let member = Fixture::reopen(&hosts, "rs1").await;
    assert_eq!(member.log(None).await, kept);
    assert_filled(&member, 0..150).await;
}

#[tokio::test(start_paused = true)]
async fn a_hold_keeps_the_log_across_a_restart_until_it_advances() {
    let hosts = EmbeddedEngines::simulated().with_small_log();
    let member = Fixture::source(&hosts).await;
    fill(&member, &SPACES, 0..50).await;
    member.reconfigure(|config| config.feeds.push("audit".into())).await;
    fill(&member, &SPACES, 50..150).await;
    until(async || hosts.log_start("rs1") > 0).await;
    drop(member);

    let member = Fixture::reopen(&hosts, "rs1").await;
    tokio::time::sleep(Duration::from_secs(5)).await;
    let hold = member.leader.holds().await.unwrap().remove(0);
    assert!(!hold.lost && (100_000..140_000).contains(&hold.unread_bytes), "{hold:?}");
    assert_eq!(member.log(Some(hold.position)).await.len(), 200);
    member.leader.advance_hold("audit", member.log_end().await).await.unwrap();
    until(async || hosts.log_start("rs1") > hold.position.entry()).await;
}

#[tokio::test(start_paused = true)]
async fn a_feed_from_before_a_join_holds_the_log_from_its_start() {
    let hosts = EmbeddedEngines::simulated().with_small_log();
    let member = Fixture::source(&hosts).await;
    let fill_and_trim = async |ids| {
        fill(&member, &SPACES, ids).await;
        tokio::time::sleep(Duration::from_secs(5)).await;
    };
    member.rejoin(async || fill_and_trim(0..50).await, "audit").await;
    fill_and_trim(50..100).await;
    let log = member.log(Some(Position::default())).await;
    assert_eq!(log.iter().flat_map(|txn| &txn.ops).count(), 200);
    member.leader.advance_hold("audit", member.log_end().await).await.unwrap();
    until(async || hosts.log_start("rs1") > 0).await;
}

#[tokio::test(start_paused = true)]
async fn the_limit_overrides_a_hold_and_its_reader_is_told() {
    let hosts = EmbeddedEngines::simulated()
        .with_small_log()
        .with(|options| options.log_limit_bytes = 50_000);
    let member = Fixture::source(&hosts).await;
    member.reconfigure(|config| config.feeds.push("audit".into())).await;
    fill(&member, &SPACES, 0..150).await;
    until(async || log_bytes(&hosts) <= 50_000).await;

    let hold = member.leader.holds().await.unwrap().remove(0);
    assert!(hold.lost);
    let gap = member.page(Some(hold.position), 1, Duration::ZERO).await.unwrap_err();
    assert_eq!(gap.kind(), ErrorKind::Gap);
}
