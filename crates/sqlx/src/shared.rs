//! Commits a write to shared tables through sqlx's connection.

use bucketry_core::{Error, Result};
use bucketry_router::{RunSql, SharedWrite};
use sqlx::{AssertSqlSafe, Executor, PgConnection, PgTransaction, Row};
use tokio::time::{Instant, timeout_at};

use crate::errors::classify;

struct Connection<'a> {
    inner: &'a mut PgConnection,
    deadline: Instant,
    refusal: &'a mut Option<sqlx::Error>,
}

impl RunSql for Connection<'_> {
    async fn run(&mut self, sql: String) -> Result<Option<String>> {
        let value = async {
            let rows = self.inner.fetch_all(AssertSqlSafe(sql)).await?;
            rows.last().map_or(Ok(None), |row| row.try_get_unchecked(0))
        };
        let late = |_| Error::unavailable("the shared write passed its deadline");
        timeout_at(self.deadline, value).await.map_err(late)?.map_err(|cause: sqlx::Error| {
            let error = classify(&cause).unwrap_or_else(|| Error::unavailable(cause.to_string()));
            self.refusal.get_or_insert(cause);
            error
        })
    }
}

/// If this database refused the commit, its error is also returned as sqlx gave it.
pub(crate) async fn commit(
    write: SharedWrite,
    mut transaction: PgTransaction<'_>,
    deadline: Instant,
) -> Result<(), (Error, Option<sqlx::Error>)> {
    let mut refusal = None;
    let outcome =
        write.commit(Connection { inner: &mut transaction, deadline, refusal: &mut refusal }).await;
    if outcome.is_ok() {
        // sqlx does not know of the commit, and would log a warning when it rolls nothing back.
        timeout_at(deadline, transaction.execute("BEGIN")).await.ok();
    }
    timeout_at(deadline, transaction.rollback()).await.ok();
    outcome.map_err(|error| {
        let is_same = |it: &sqlx::Error| {
            it.as_database_error().is_some()
                && classify(it).is_some_and(|it| it.kind() == error.kind())
        };
        let refusal = refusal.filter(is_same);
        (error, refusal)
    })
}
