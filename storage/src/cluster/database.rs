//! Gives the database of a new replicaset the schema and the shared tables of the coordinator's.
//!
//! The schema comes before the replicaset is listed, so a refusal changes nothing. The shared tables
//! come after, since listing it is what makes their writers wait.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::{Config, Replicaset};
use bucketry_core::{Error, Result};
use bucketry_engine::Permit;
use bucketry_rpc::messages::{AdoptionStep, CheckPrepare, FillDatabase};
use bucketry_tasks::deadline_in;
use futures::TryStreamExt;

use super::ClusterEditor;

/// A schema or a table may be large.
const STEP_TIMEOUT: Duration = Duration::from_secs(3600);
/// How long the application's open transactions are given to end.
const MAX_WAIT: Duration = Duration::from_secs(20);

impl ClusterEditor {
    async fn fill(&self, new: &Replicaset, step: FillDatabase) -> Result<bool> {
        let member = self.peers.dialer().peer(&new.members[0]);
        let reply = member.rpc(&step, deadline_in(STEP_TIMEOUT)).await;
        reply.map_err(|error| error.within(format!("replicaset {}", new.name)))
    }

    /// A database that joins or leaves must miss no part of a cluster transaction.
    pub(super) async fn exclude_writers(&self) -> Result<Option<Permit>> {
        let Ok(participant) = self.leader.participant() else { return Ok(None) };
        participant.exclude_writers().await.map(Some)
    }

    pub(super) async fn copy_schema(&self, config: &Config, new: &Replicaset) -> Result<()> {
        let Ok(tables) = self.leader.tables() else { return Ok(()) };
        if config.attached_tables().next().is_none() && tables.migrations().await?.is_empty()
            || config.serving().any(|it| it.id == new.id)
        {
            return Ok(());
        }
        let needs = tables.schema_needs().await?;
        for known in config.serving().filter(|_| needs.prepared_transactions) {
            self.peers.ask(known, &CheckPrepare {}, MAX_WAIT).await?;
        }
        let is_empty = self.fill(new, FillDatabase::Check(needs)).await?;
        self.verify_tenants(config).await?;
        if is_empty {
            self.fill(new, FillDatabase::Schema(tables.dump_schema().await?)).await?;
        }
        Ok(())
    }

    /// A lone database accepts rows that cannot be sharded, so it is checked before a second joins.
    async fn verify_tenants(&self, config: &Config) -> Result<()> {
        if config.serving().count() == 1 {
            self.leader.tables()?.adopt(&AdoptionStep::Verify, MAX_WAIT).await?;
        }
        Ok(())
    }

    pub(super) async fn copy_shared_tables(
        &self,
        config: &Arc<Config>,
        new: &Replicaset,
    ) -> Result<()> {
        let Ok(tables) = self.leader.tables() else { return Ok(()) };
        let applied = tables.migrations().await?;
        if config.attached_tables().next().is_none() && applied.is_empty() {
            return Ok(());
        }
        self.installer.install(Some(config.clone())).await?;
        let shared = tables.shared_tables(MAX_WAIT).await?;
        self.verify_tenants(config).await?;
        for table in shared {
            if !self.fill(new, FillDatabase::Compare(table.clone())).await? {
                continue;
            }
            let mut pieces = tables.read_shared(&table.name).await?;
            while let Some(rows) = pieces.try_next().await? {
                self.fill(new, FillDatabase::Rows { table: table.name.clone(), rows }).await?;
            }
            if self.fill(new, FillDatabase::Compare(table.clone())).await? {
                return Err(Error::blocked(format!(
                    "the shared table {} differs on {} after its copy; make its columns alike",
                    table.name, new.name
                )));
            }
        }
        self.fill(new, FillDatabase::Finish(applied)).await.map(drop)
    }
}
