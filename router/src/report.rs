//! Reads every database, and each sharded row once.
//!
//! A cluster transaction holds moves and shared writes only while each database takes its snapshot.
//! The snapshots then agree on where every bucket is, however long they are read.

use bucketry_admin::{ClusterTransaction, Retries};
use bucketry_core::{Error, ErrorKind, ReplicasetId, Result};
use bucketry_pg_client::{Row, ToSql, Transaction};
use bucketry_rpc::messages::LockMode;
use futures::future::try_join_all;
use futures::{Stream, StreamExt, stream};
use tokio::time::{Instant, timeout_at};

use crate::Router;
use crate::sql::guard_script;

/// These methods need a cluster that runs on PostgreSQL.
impl Router {
    /// Runs a query on every database, as the role of [`with_postgres`](Self::with_postgres), and
    /// streams one database's rows after the other's. It cannot write.
    ///
    /// Each row of a sharded table is seen exactly once, while buckets move. Every database answers
    /// for itself, so `count(*)` gives a row for each, and so does a query of shared tables alone.
    /// The timeout bounds the waits for moves and locks, and not the query.
    pub async fn query_all(
        &self,
        query: &str,
        params: &[&(dyn ToSql + Sync)],
    ) -> Result<impl Stream<Item = Result<Row>> + Send + Unpin + use<>> {
        let mut retries = Retries::until(self.deadline());
        loop {
            match self.start_query(query, params, retries.deadline).await {
                Ok(rows) => return Ok(stream::iter(rows).flatten()),
                Err(error) => retries.after(error).await?,
            }
        }
    }

    async fn start_query(
        &self,
        query: &str,
        params: &[&(dyn ToSql + Sync)],
        deadline: Instant,
    ) -> Result<Vec<stream::BoxStream<'static, Result<Row>>>> {
        let (pools, replicasets) = (self.pools()?, self.serving());
        let mut transactions = Vec::new();
        // Two reports would deadlock if they took their connections in different orders.
        for id in &replicasets {
            let mut route = self.route_to(*id);
            let pool = pools.at(&route.location().await?)?;
            let none_free = |_| Error::of(ErrorKind::Busy, "every pooled connection is in use");
            match timeout_at(deadline, pool.lease()).await.map_err(none_free)? {
                Ok(lease) => transactions.push(Transaction::new(lease)),
                Err(error) => return route.retry_after(error.clone()).await.and(Err(error)),
            }
        }
        let begin = &self.snapshot_script(deadline);
        let snapshots = Vec::from_iter(transactions.iter().map(|it| it.script(begin)));
        self.take_snapshots("a report", &replicasets, deadline, try_join_all(snapshots)).await?;
        try_join_all(Vec::from_iter(transactions.into_iter().map(|it| it.into_rows(query, params))))
            .await
    }

    pub(crate) fn serving(&self) -> Vec<ReplicasetId> {
        self.inner().config().serving().map(|replicaset| replicaset.id).collect()
    }

    /// The script turns the idle timeout off, since one database waits while another's rows are read.
    pub(crate) fn snapshot_script(&self, deadline: Instant) -> String {
        let wait = deadline
            .saturating_duration_since(Instant::now())
            .as_millis()
            .clamp(1000, i32::MAX as u128);
        format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL lock_timeout = {wait};
            SET LOCAL idle_in_transaction_session_timeout = 0; {}; SELECT bucketry._begin_scope('report', NULL)",
            guard_script(&self.inner().config(), None)
        )
    }

    /// Runs `snapshots`, which begins a transaction on each of `replicasets`, while nothing moves.
    pub(crate) async fn take_snapshots<T>(
        &self,
        purpose: &str,
        replicasets: &[ReplicasetId],
        deadline: Instant,
        snapshots: impl Future<Output = Result<T>>,
    ) -> Result<()> {
        let txn =
            ClusterTransaction::begin(&self.admin(), purpose, LockMode::Read, deadline).await?;
        let take = async {
            if !txn.sessions.iter().map(|it| it.replicaset()).eq(replicasets.iter().copied()) {
                return Err(Error::unavailable(
                    "the cluster's replicasets have changed; try again",
                ));
            }
            txn.hold_moves().await?;
            let silent = |_| Error::unavailable("a database does not answer");
            timeout_at(self.deadline(), snapshots).await.map_err(silent)?.map(drop)
        };
        let taken = take.await;
        taken.and(txn.release().await)
    }
}
