//! Waiting for a bucket's writers without holding up the ones that come after them.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::alert::Alert;
use bucketry_core::{BucketId, Error, ErrorKind, Result};
use bucketry_tasks::Backoff;
use tokio::time::Instant;

use super::session::Session;

const FIRST_WAIT_MS: i32 = 20;
/// Below PostgreSQL's `deadlock_timeout`.
const LONGEST_WAIT_MS: i32 = 640;
const WORTH_AN_ALERT: Duration = Duration::from_millis(500);

/// Names no statement, since one may hold a secret. A transaction in `guard_all` is in the way of
/// a bucket at rest only.
const WRITERS: &str = "
    SELECT virtualtransaction, coalesce(
        'process ' || l.pid || format(' (user %s, application %L', usename, application_name)
            || coalesce(', open since ' || date_trunc('second', xact_start), '') || ')',
        'a prepared transaction')
    FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
    WHERE locktype = 'advisory' AND classid = 1651862388 AND objsubid = 2 AND granted
        AND (objid = $1 OR (objid = (-3)::oid AND mode = 'ShareLock' AND NOT EXISTS (
            SELECT FROM bucketry._bucket WHERE bucket::oid = $1 AND state NOT IN ('active', 'gone'))))
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

/// The state between attempts at a bucket's exclusive lock.
///
/// Writers queue behind an attempt, so after one fails, the next is made only when the
/// transactions that were in its way have ended. A long one thus costs the others one short wait.
pub struct Patience {
    session: Arc<Session>,
    bucket: BucketId,
    since: Instant,
    source: String,
    pub wait_ms: i32,
}

impl Patience {
    pub fn new(session: &Arc<Session>, bucket: BucketId) -> Self {
        let (since, source) = (Instant::now(), format!("bucket {bucket}"));
        Self { session: session.clone(), bucket, since, source, wait_ms: FIRST_WAIT_MS }
    }

    /// Returns when another attempt is worth making. Fails with `Timeout` at `by`.
    pub async fn outlast_writers(&mut self, by: Option<Instant>) -> Result<()> {
        let (bucket, mut backoff) = (self.bucket, Backoff::from_millis(5, 50));
        let mut writers = self.writers().await?;
        loop {
            let names: Vec<_> = writers.iter().map(|(_, name)| name.as_str()).collect();
            let who = if names.is_empty() { "its writers".into() } else { names.join(", ") };
            let cause = format!("bucket {bucket} waits for a long transaction: {who}");
            if by.is_some_and(|by| Instant::now() >= by) {
                return Err(Error::of(ErrorKind::Timeout, cause));
            }
            if writers.is_empty() {
                self.wait_ms = (self.wait_ms * 2).min(LONGEST_WAIT_MS);
                return Ok(());
            }
            if self.since.elapsed() > WORTH_AN_ALERT {
                let remedy = "let it finish, or end it with pg_terminate_backend";
                let alert = Alert::new("postgres_long_transaction", cause, remedy);
                self.session.member.alerts.set(&self.source, [alert]);
            }
            backoff.pause().await;
            let now = self.writers().await?;
            writers.retain(|(id, _)| now.iter().any(|(still, _)| still == id));
        }
    }

    async fn writers(&self) -> Result<Vec<(String, String)>> {
        let rows = self.session.chores.query(WRITERS, &[&self.bucket]).await?;
        Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
    }
}

impl Drop for Patience {
    fn drop(&mut self) {
        self.session.member.alerts.set(&self.source, None);
    }
}
