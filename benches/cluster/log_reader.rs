//! A raw reader goes through the log of a replicaset that a rebalance has filled.

use std::time::Instant;

use anyhow::{Result, ensure};
use bucketry::LogBuilder;
use futures::TryStreamExt;

use crate::deployment::{Deployment, Plan};
use crate::report::Report;
use crate::rows::{Kv, ROWS, SPACE};

pub async fn run(report: &mut Report) -> Result<()> {
    let mut deployment = Deployment::loaded(Plan::default(), ROWS).await?;
    let moved = deployment.grow().await?.rows;
    let (decoding, decoded) = read(deployment.router.log("rs3")).await?;
    let (skipping, unmarked) = read(deployment.router.log("rs3").skip_marked()).await?;
    ensure!((decoded, unmarked) == (moved, 0), "{decoded} and {unmarked} of {moved} rows came");
    report.add("decoding moved rows", moved as f64 / decoding, "rows/s");
    report.add("passing them by their markers", moved as f64 / skipping, "rows/s");
    report.add("passing against decoding", decoding / skipping, "x");
    Ok(())
}

/// Decodes every row that comes. Returns the seconds and the rows.
async fn read(log: LogBuilder) -> Result<(f64, u64)> {
    let (began, mut rows) = (Instant::now(), 0);
    let mut log = log.start().await?;
    while let Some(transaction) = log.try_next().await? {
        for op in transaction.ops() {
            let op = op?;
            if let Some(row) = op.row().filter(|_| op.space() == SPACE) {
                std::hint::black_box((op.key()?, row.decode::<Kv>()?));
                rows += 1;
            }
        }
    }
    Ok((began.elapsed().as_secs_f64(), rows))
}
