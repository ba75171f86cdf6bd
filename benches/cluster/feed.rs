//! The change feed: how fast it catches up, in how much memory, and how soon it delivers.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bucketry::{Event, Feed};
use futures::TryStreamExt;

use crate::deployment::{Deployment, Plan};
use crate::report::{Report, percentile};
use crate::rows::{Kv, ROWS, SPACE};
use crate::usage::{self, MIB};

pub async fn catch_up(report: &mut Report) -> Result<()> {
    for rows in [ROWS, 10 * ROWS] {
        let deployment = Deployment::new(Plan::default()).await?;
        let mut feed = Feed::builder(&deployment.router).name("bench").start().await?;
        feed.ack().await?;
        let cursor = feed.cursor();
        drop(feed);
        deployment.load(rows).await?;

        let began = Instant::now();
        let mut feed = Feed::builder(&deployment.router).resume(cursor).once().start().await?;
        let mut changes = 0;
        while let Some(event) = feed.try_next().await? {
            if let Event::Change(change) = event {
                std::hint::black_box(change.after().context("no image")?.decode::<Kv>()?);
                changes += 1;
            }
        }
        ensure!(changes == rows, "{changes} of {rows} changes came");
        let name = format!("a backlog of {rows}");
        report.add(&name, rows as f64 / began.elapsed().as_secs_f64(), "changes/s");

        let (seconds, peak) = print(&deployment)?;
        report.add(format!("{name}, `bucketry feed`"), rows as f64 / seconds, "changes/s");
        report.add(format!("{name}, its peak memory"), peak / MIB, "MiB");
    }
    Ok(())
}

/// The seconds and the peak memory of a process that prints the named feed.
fn print(deployment: &Deployment) -> Result<(f64, f64)> {
    let mut command = deployment.cluster.command(&["feed", "--name", "bench"]);
    let (began, mut peak) = (Instant::now(), 0.0);
    let mut reader = command.stdout(std::process::Stdio::null()).spawn()?;
    loop {
        peak = usage::peak_resident_bytes(reader.id()).unwrap_or(peak);
        if let Some(status) = reader.try_wait()? {
            ensure!(status.success(), "the feed failed");
            return Ok((began.elapsed().as_secs_f64(), peak));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Counts from before the write is sent, so it includes the commit.
pub async fn latency(report: &mut Report) -> Result<()> {
    let deployment = Deployment::new(Plan::default()).await?;
    let (space, mut feed) =
        (deployment.router.space(SPACE), Feed::builder(&deployment.router).start().await?);
    let mut millis = Vec::new();
    for id in 0..1000 {
        tokio::time::sleep(Duration::from_millis(3)).await;
        let began = Instant::now();
        let delivery = async {
            while !matches!(feed.try_next().await?, Some(Event::Change(_)) | None) {}
            Ok(began.elapsed())
        };
        let ((), delay) = tokio::try_join!(space.replace(Kv::random(id)), delivery)?;
        millis.push(delay.as_secs_f64() * 1e3);
    }
    report.add("write to delivery, p50", percentile(&mut millis, 0.5), "ms");
    report.add("write to delivery, p99", percentile(&mut millis, 0.99), "ms");
    Ok(())
}
