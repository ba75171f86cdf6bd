//! How much of the log is kept.

use std::time::Duration;

use bucketry_conformance::fixture::Member;
use bucketry_core::ErrorKind;

use super::site::{SPACES, Site, assert_filled, fill, until};

fn log_bytes(site: &Site) -> u64 {
    site.segments("rs1").iter().map(|path| path.metadata().unwrap().len()).sum()
}

#[tokio::test(start_paused = true)]
async fn the_retained_amount_stays_readable_and_what_is_trimmed_is_a_gap() {
    let site = Site::simulated().cramped().with(|options| options.log_retention_bytes = 50_000);
    let member = Member::source(&site).await;
    let start = member.log_end().await;
    fill(&member, &SPACES, 0..150).await;
    until(async || log_bytes(&site) < 60_000).await;
    assert!(log_bytes(&site) >= 50_000);

    let gap = member.page(Some(start), 1, Duration::ZERO).await.unwrap_err();
    assert_eq!(gap.kind(), ErrorKind::Gap);
    let kept = member.log(None).await;
    assert_eq!(kept[0].position.entry(), site.log_start("rs1"));
    drop(member);
    let member = Member::reopen(&site, "rs1").await;
    assert_eq!(member.log(None).await, kept);
    assert_filled(&member, 0..150).await;
}

#[tokio::test(start_paused = true)]
async fn a_hold_keeps_the_log_across_a_restart_until_it_advances() {
    let site = Site::simulated().cramped();
    let member = Member::source(&site).await;
    fill(&member, &SPACES, 0..50).await;
    member.reconfigure(|config| config.feeds.push("audit".into())).await;
    fill(&member, &SPACES, 50..150).await;
    until(async || site.log_start("rs1") > 0).await;
    drop(member);

    let member = Member::reopen(&site, "rs1").await;
    tokio::time::sleep(Duration::from_secs(5)).await;
    let hold = member.leader.holds().await.unwrap().remove(0);
    assert!(!hold.lost && (100_000..140_000).contains(&hold.unread_bytes), "{hold:?}");
    assert_eq!(member.log(Some(hold.position)).await.len(), 200);
    member.leader.advance_hold("audit", member.log_end().await).await.unwrap();
    until(async || site.log_start("rs1") > hold.position.entry()).await;
}

#[tokio::test(start_paused = true)]
async fn the_limit_overrides_a_hold_and_its_reader_is_told() {
    let site = Site::simulated().cramped().with(|options| options.log_limit_bytes = 50_000);
    let member = Member::source(&site).await;
    member.reconfigure(|config| config.feeds.push("audit".into())).await;
    fill(&member, &SPACES, 0..150).await;
    until(async || log_bytes(&site) <= 50_000).await;

    let hold = member.leader.holds().await.unwrap().remove(0);
    assert!(hold.lost);
    let gap = member.page(Some(hold.position), 1, Duration::ZERO).await.unwrap_err();
    assert_eq!(gap.kind(), ErrorKind::Gap);
}
