//! The leader of three members with default settings is killed.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bucketry::{Durability, ErrorKind};
use bucketry_testkit::processes::Signal;

use crate::deployment::{Deployment, Plan};
use crate::report::Report;
use crate::rows::{Kv, SPACE};

pub async fn run(report: &mut Report) -> Result<()> {
    let plan =
        Plan { replicasets: 1, members: 3, durability: Durability::Fsync, ..Plan::default() };
    let mut deployment = Deployment::loaded(plan, 10_000).await?;
    let space = deployment.router.space(SPACE);
    for _ in 0..3 {
        let leader = stable_leader(&deployment).await?;
        let leader = deployment.cluster.members.iter_mut().find(|member| member.address == leader);
        let leader = leader.context("a stranger leads")?;
        let killed = Instant::now();
        leader.process.signal(Signal::KILL);
        leader.process.wait();
        while let Err(error) = space.replace(Kv::random(1)).await {
            anyhow::ensure!(error.kind() == ErrorKind::UnknownOutcome, error);
        }
        report.add("writes resume after", killed.elapsed().as_secs_f64(), "s");
        leader.restart();
    }
    Ok(())
}

/// Waits until all members are up and vote.
async fn stable_leader(deployment: &Deployment) -> Result<String> {
    let all_vote = async {
        loop {
            tokio::time::sleep(Duration::from_millis(500)).await;
            let replicaset = deployment.router.admin().status().await?.replicasets.remove(0);
            if replicaset.members.iter().all(|member| member.up && member.voter)
                && let Some(leader) = replicaset.leader
            {
                return Ok(leader);
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(30), all_vote).await?
}
