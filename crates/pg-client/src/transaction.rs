//! An open transaction, and the handle through which an application runs SQL in it.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use bucketry_core::{Error, ErrorKind, Result};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio_postgres::Row;
use tokio_postgres::types::ToSql;

use crate::connection::{Connection, Params};
use crate::pool::{Lease, OnDrop};

/// The handles share this, and so does each statement while it runs.
struct SharedConnection {
    connection: Arc<Connection>,
    /// The application has run SQL, so its row security policies apply until the transaction ends.
    is_used: Arc<AtomicBool>,
}

/// Runs SQL in an open PostgreSQL transaction. Statements are prepared once for each connection.
///
/// Bucketry ends the transaction, so never run `COMMIT` or `ROLLBACK`; savepoints are fine. The
/// connection is pooled, so change settings with `SET LOCAL`. Once the transaction is over, every
/// method gives an error.
#[derive(Clone)]
pub struct Sql(Arc<Mutex<Option<Arc<SharedConnection>>>>);

impl Sql {
    async fn shared(&self) -> Result<Arc<SharedConnection>> {
        let shared = self.0.lock().clone().ok_or_else(|| {
            Error::invalid("the transaction is over; run its SQL before the callback returns")
        })?;
        if shared.connection.refuses_row_security && !shared.is_used.swap(true, SeqCst) {
            shared.connection.script("SET LOCAL row_security = on").await?;
        }
        Ok(shared)
    }

    /// Runs a statement, and returns the number of rows that it changed.
    pub async fn execute(&self, statement: &str, params: &[&(dyn ToSql + Sync)]) -> Result<u64> {
        self.shared().await?.connection.execute(statement, params).await
    }

    /// Runs a statement, and returns its rows.
    pub async fn query(&self, statement: &str, params: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>> {
        self.shared().await?.connection.query(statement, params).await
    }

    /// Runs a statement, and returns its first row. Fails with `NotFound` if there is none.
    pub async fn query_one(&self, statement: &str, params: &[&(dyn ToSql + Sync)]) -> Result<Row> {
        self.shared().await?.connection.row(statement, params).await
    }
}

impl fmt::Debug for Sql {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sql").finish_non_exhaustive()
    }
}

/// Owns a connection for one transaction. Dropping it rolls back.
pub struct Transaction {
    lease: Lease,
    handle: Sql,
    is_used: Arc<AtomicBool>,
}

impl Transaction {
    /// The caller runs `BEGIN`.
    pub fn new(lease: Lease) -> Self {
        let is_used = Arc::<AtomicBool>::default();
        let shared = Arc::new(SharedConnection {
            connection: lease.connection.clone(),
            is_used: is_used.clone(),
        });
        Self { handle: Sql(Arc::new(Mutex::new(Some(shared)))), lease, is_used }
    }

    /// Runs `begin` and a first statement in one round trip. Should `begin` fail, the statement
    /// runs by itself, so it must leave nothing behind.
    pub async fn begin_with(&self, begin: &str, first: &str, params: &Params<'_>) -> Result<Row> {
        self.prepare(first).await?;
        let (begun, row) = tokio::join!(biased; self.script(begin), self.row(first, params));
        begun.and(row)
    }

    /// Gives the connection back, when no transaction has begun on it.
    pub fn release(mut self) {
        self.lease.on_drop = OnDrop::Reuse;
    }

    /// Fails if a policy may have hidden rows of `table`, a quoted name, from the last statement.
    /// Until the application has run SQL, that statement would have failed by itself.
    pub async fn check_nothing_hidden(&self, table: &str) -> Result<()> {
        if !self.is_used.load(SeqCst) {
            return Ok(());
        }
        let check = format!(
            "SET LOCAL row_security = off; SELECT FROM {table} LIMIT 0; SET LOCAL row_security = on"
        );
        self.lease.script(&check).await.map(drop)
    }

    pub fn sql(&self) -> Sql {
        self.handle.clone()
    }

    /// Makes the handles fail from now on. A statement still under way could outlive the
    /// transaction and commit by itself, so its connection is closed.
    pub fn revoke_handles(&mut self) -> Result<()> {
        if self.handle.0.lock().take().is_none_or(|shared| Arc::strong_count(&shared) == 1) {
            return Ok(());
        }
        self.lease.on_drop = OnDrop::Close;
        Err(Error::invalid("a statement was still running when its callback returned; await it"))
    }

    /// `before` and `after` surround the `COMMIT`. `after` may clean up the session, so the
    /// connection is closed if there is one and the script fails.
    pub async fn commit(mut self, before: &str, after: &str) -> Result<()> {
        self.revoke_handles()?;
        if !after.is_empty() {
            self.lease.on_drop = OnDrop::Close;
        }
        // In a broken transaction `COMMIT` would roll back and report success; `SELECT` fails.
        self.lease.commit(&format!("SELECT; {before}; COMMIT; {after}")).await?;
        self.lease.on_drop = OnDrop::Reuse;
        Ok(())
    }

    /// Runs a query, and streams its rows. The transaction rolls back after the last.
    pub async fn into_rows(
        self,
        sql: &str,
        params: &Params<'_>,
    ) -> Result<BoxStream<'static, Result<Row>>> {
        let statement = self.prepare_for(sql, params).await?;
        let rows = self.client().query_raw(&statement, params.to_vec()).await;
        let rows = rows.map_err(|cause| self.failed(cause))?;
        Ok(rows.map_err(move |cause| self.failed(cause)).boxed())
    }

    /// Fails with `Busy` if the transaction lost a conflict, whatever its callback made of that.
    pub async fn rollback(mut self) -> Result<()> {
        self.revoke_handles()?;
        let conflict = self.lease.take_failure().filter(|error| error.kind() == ErrorKind::Busy);
        self.lease.script("ROLLBACK").await?;
        self.lease.on_drop = OnDrop::Reuse;
        conflict.map_or(Ok(()), Err)
    }
}

impl Deref for Transaction {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.lease
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        self.revoke_handles().ok();
    }
}
