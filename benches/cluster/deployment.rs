//! A cluster of processes with one space, and a router.

use std::time::Instant;

use anyhow::{Result, ensure};
use bucketry::{Durability, Engine, Router, Space};
use bucketry_testkit::processes::ProcessCluster;

use crate::rows::{self, SPACE};
use crate::usage;

#[derive(Clone, Copy)]
pub struct Plan {
    pub replicasets: usize,
    /// In each replicaset.
    pub members: usize,
    pub buckets: u32,
    pub durability: Durability,
    pub engine: Engine,
    /// More for `bucketry storage`.
    pub flags: &'static [&'static str],
}

/// The cluster that vshard is measured on.
impl Default for Plan {
    fn default() -> Self {
        Self {
            replicasets: 2,
            members: 1,
            buckets: 3000,
            durability: Durability::Write,
            engine: Engine::Memory,
            flags: &[],
        }
    }
}

pub struct Deployment {
    pub router: Router,
    pub cluster: ProcessCluster,
    plan: Plan,
}

/// A change of topology, from the command until clean-up has ended.
pub struct Rebalance {
    pub rows: u64,
    pub seconds: f64,
    /// Of all members.
    pub cpu_seconds: f64,
}

impl Rebalance {
    pub fn rows_per_second(&self) -> f64 {
        self.rows as f64 / self.seconds
    }
}

impl Deployment {
    pub async fn new(plan: Plan) -> Result<Self> {
        let durability = plan.durability.to_string();
        let flags = [&["--durability", &durability], plan.flags].concat();
        let cluster =
            ProcessCluster::start(&vec![plan.members; plan.replicasets], plan.buckets, &flags);
        let router = Router::connect(cluster.addresses()).await?;
        let space = match plan.engine {
            Engine::Disk => Space::disk(SPACE),
            _ => Space::memory(SPACE),
        };
        router.admin().create_space(rows::keyed(space)).await?;
        Ok(Self { router, cluster, plan })
    }

    pub async fn loaded(plan: Plan, rows: u64) -> Result<Self> {
        let deployment = Self::new(plan).await?;
        deployment.load(rows).await.map(|()| deployment)
    }

    /// Stores the ids from 1 to `rows`.
    pub async fn load(&self, rows: u64) -> Result<()> {
        rows::load(&self.router, rows).await
    }

    /// Starts the members of one more replicaset, and returns its name.
    pub fn spawn_replicaset(&mut self) -> String {
        self.plan.replicasets += 1;
        let name = format!("rs{}", self.plan.replicasets);
        self.cluster.spawn(&name, self.plan.members);
        name
    }

    /// Adds a replicaset, and checks that every row is still there.
    pub async fn grow(&mut self) -> Result<Rebalance> {
        let (name, rows) = (self.spawn_replicaset(), self.count().await?);
        let (seconds, cpu_seconds) = self.time(self.add(&name)).await?;
        ensure!(self.count().await? == rows, "the rebalance changed the number of rows");
        Ok(Rebalance { rows: self.rows_on(&name).await?, seconds, cpu_seconds })
    }

    /// Takes in what [`spawn_replicaset`](Self::spawn_replicaset) started, and waits for balance.
    pub async fn add(&self, name: &str) -> Result<()> {
        let members = self.cluster.members.iter().filter(|member| member.replicaset == name);
        self.router.admin().add_replicaset(name, members.map(|member| &member.address)).await?;
        Ok(self.router.admin().wait_balanced().await?)
    }

    /// Sets a weight, and waits for balance.
    pub async fn weigh(&self, name: &str, weight: f64) -> Result<()> {
        self.router.admin().set_weight(name, weight).await?;
        Ok(self.router.admin().wait_balanced().await?)
    }

    pub async fn count(&self) -> Result<u64> {
        Ok(self.router.space(SPACE).count().await?)
    }

    async fn rows_on(&self, name: &str) -> Result<u64> {
        let counts = self.router.map_ro::<u64>("count", (SPACE,)).await?;
        let status = self.router.admin().status().await?;
        let named = status.replicasets.iter().filter(|replicaset| replicaset.name == name);
        Ok(named.flat_map(|replicaset| replicaset.ranges.iter()).map(|id| counts[&id]).sum())
    }

    /// The seconds that `work` takes, and those that the members compute meanwhile.
    pub async fn time(&self, work: impl Future<Output = Result<()>>) -> Result<(f64, f64)> {
        let (cpu, began) = (self.cpu_seconds()?, Instant::now());
        work.await?;
        Ok((began.elapsed().as_secs_f64(), self.cpu_seconds()? - cpu))
    }

    pub fn cpu_seconds(&self) -> Result<f64> {
        self.cluster.members.iter().map(|member| usage::cpu_seconds(member.process.id())).sum()
    }
}
