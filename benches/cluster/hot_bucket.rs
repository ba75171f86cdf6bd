//! One large bucket moves under a writer.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bucketry::{FieldType, Select, Space, SpaceHandle};
use serde::{Deserialize, Serialize};

use crate::deployment::{Deployment, Plan};
use crate::report::Report;
use crate::rows::{self, VALUE_BYTES};

const SPACE: &str = "hot";
/// The shard key of every row.
const GROUP: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Row<Text> {
    group: u64,
    id: u64,
    value: Text,
}

pub async fn run(report: &mut Report, count: u64) -> Result<()> {
    let deployment = Deployment::new(Plan::default()).await?;
    let (admin, space) = (deployment.router.admin(), deployment.router.space(SPACE));
    let declared = Space::memory(SPACE).key("group", FieldType::Int).key("id", FieldType::Int);
    admin.create_space(declared.shard_key(["group"])).await?;
    let bucket = deployment.router.bucket_id(&GROUP)?;
    let row = |id| Row { group: GROUP, id, value: rows::random_value() };
    let batch = |first| (bucket, rows::batch(SPACE, (first..first + 1000).map(row)));
    rows::store(&deployment.router, (0..count).step_by(1000).map(batch)).await?;
    let target = if admin.bucket_info(bucket).await?.replicaset == "rs1" { "rs2" } else { "rs1" };

    let (text, stopping) = ("w".repeat(VALUE_BYTES), Cell::new(false));
    let writer = async {
        let (mut written, mut longest) = (0, Duration::ZERO);
        while !stopping.get() && written < count {
            let began = Instant::now();
            space.replace(Row { group: GROUP, id: written, value: &text }).await?;
            (written, longest) = (written + 1, longest.max(began.elapsed()));
        }
        anyhow::Ok((written, longest))
    };
    let mover = async {
        tokio::time::sleep(Duration::from_millis(300)).await;
        let began = Instant::now();
        admin.move_bucket(bucket, target).await?;
        let transfer = began.elapsed();
        tokio::time::sleep(Duration::from_millis(700)).await;
        stopping.set(true);
        Ok(transfer)
    };
    let ((written, longest), transfer) = tokio::try_join!(writer, mover)?;
    ensure!(space.count().await? == count, "the move changed the number of rows");
    ensure!(kept(&space, written, &text).await? == written, "an acknowledged write is lost");
    report.add("longest write wait", longest.as_secs_f64() * 1e3, "ms");
    report.add("transfer", transfer.as_secs_f64(), "s");
    Ok(())
}

/// How many of the rows below `written` hold `text`.
async fn kept(space: &SpaceHandle, written: u64, text: &str) -> Result<u64> {
    let (mut select, mut kept) = (Select::new().lt(written).limit(1000), 0);
    loop {
        let page = space.select::<Row<String>>(GROUP, &select).await?;
        kept += page.rows.iter().filter(|row| row.value == text).count() as u64;
        let Some(next) = page.next else { return Ok(kept) };
        select = select.after(&next);
    }
}
