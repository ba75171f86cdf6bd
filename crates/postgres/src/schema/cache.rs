//! The latest schema that one primary has shown. A leader also installs missing guards through it.

use std::sync::Arc;

use arc_swap::ArcSwap;
use bucketry_core::config::Setup;
use bucketry_core::{Error, Result};
use bucketry_pg_client::Pool;
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;

use super::PgSchema;

pub const UNDEFINED_TABLE: &str = "42P01";

pub struct SchemaCache {
    pub latest: ArcSwap<PgSchema>,
    pub setup: watch::Sender<Arc<Setup>>,
    pool: Arc<Pool>,
    /// The lock puts refreshes in one order, and holds the time at which the last one began.
    refreshing: Mutex<Option<Instant>>,
    guarding: Mutex<()>,
}

impl SchemaCache {
    pub fn new(pool: Arc<Pool>, setup: watch::Sender<Arc<Setup>>) -> Arc<Self> {
        let (latest, refreshing, guarding) = Default::default();
        Arc::new(Self { latest, setup, pool, refreshing, guarding })
    }

    /// Reads the setup and the tables afresh. A leader gives its `term`, and guards them too.
    pub async fn reload(&self, term: Option<i64>) -> Result<Arc<PgSchema>> {
        let schema = self.refresh().await?;
        let Some(term) = term.filter(|_| !schema.pending.is_empty()) else { return Ok(schema) };
        let _alone = self.guarding.lock().await;
        let mut failures = Vec::new();
        for (space, guard) in &self.refresh().await?.pending {
            let connection = self.pool.lease().await?;
            match guard.install(&connection, term).await {
                Ok(()) => connection.release(),
                Err(error) => failures.push((*space, error)),
            }
        }
        let schema = self.refresh().await?;
        for (space, error) in failures {
            schema.pending.get(&space).into_iter().for_each(|it| it.set_fault(error.clone()));
        }
        Ok(schema)
    }

    /// Says whether the error came of a space of `used` that has been dropped since. A view drops
    /// one whenever it is built again, so work on all spaces must then start over.
    pub async fn lost_a_space(&self, used: &PgSchema, error: &Error) -> bool {
        let lacks_one =
            |now: Arc<PgSchema>| used.tables.keys().any(|id| !now.tables.contains_key(id));
        error.sql_state() == Some(UNDEFINED_TABLE) && self.refresh().await.is_ok_and(lacks_one)
    }

    /// Refreshes unless a refresh is under way. If that one misses the new setup, the election's
    /// next poll calls this again.
    pub async fn catch_up(self: Arc<Self>) {
        if self.refreshing.try_lock().is_ok() {
            self.refresh().await.ok();
        }
    }

    /// Returns the schema from a refresh that began after this call. Callers share refreshes, since
    /// one is slow with a thousand tables.
    pub async fn refresh(&self) -> Result<Arc<PgSchema>> {
        let asked = Instant::now();
        let mut last = self.refreshing.lock().await;
        if last.is_some_and(|began| began > asked) {
            return Ok(self.latest.load_full());
        }
        let (began, connection) = (Instant::now(), self.pool.lease().await?);
        let schema = self.latest.load_full().refresh(&connection).await?;
        connection.release();
        self.latest.store(schema.clone());
        self.setup.send_if_modified(|setup| {
            let changed = *setup != schema.setup;
            *setup = schema.setup.clone();
            changed
        });
        *last = Some(began);
        Ok(schema)
    }
}
