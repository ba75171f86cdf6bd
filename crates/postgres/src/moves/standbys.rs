//! Waiting for asynchronous standbys, so that promoting one does not undo half of a hand-over.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::alert::Alert;
use bucketry_core::record::Record;
use bucketry_core::{BucketId, Error, ErrorKind, Result};
use bucketry_pg_client::{Connection, Pool, Row};
use bucketry_tasks::{Backoff, deadline_in};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::time::Instant;

const PROGRESS: &str = "
    SELECT (pg_current_wal_flush_lsn() - '0/1')::bigint, current_user::text, s.name, host(s.address),
        s.slot, (s.flushed - '0/1')::bigint, coalesce(s.seen = now(), false)
    FROM (SELECT) one LEFT JOIN bucketry._asynchronous_standbys() s ON true";

pub struct Standbys {
    pool: Arc<Pool>,
    replicaset: String,
    /// Thousands of waiting buckets share the latest query's result, kept with when it began.
    latest: tokio::sync::Mutex<Option<(Instant, Arc<WalProgress>)>>,
    /// Each bucket waits for a fixed WAL address, which even a standby that always lags will pass.
    goals: Mutex<FxHashMap<BucketId, (Record, i64)>>,
    /// The last wait that timed out was for this address.
    overdue: Mutex<Option<i64>>,
}

struct WalProgress {
    end: i64,
    standbys: Vec<Standby>,
}

struct Standby {
    flushed: Option<i64>,
    name: String,
    remedy: String,
}

impl Standby {
    fn of(row: &Row) -> Option<Self> {
        let [name, address, slot] = [2, 3, 4].map(|at| row.get::<_, Option<&str>>(at));
        let (flushed, is_connected): (Option<i64>, bool) = (row.get(5), row.get(6));
        let start = if is_connected { "let it catch up" } else { "start it" };
        let remedy = match slot {
            Some(slot) => format!(
                "{start}, or if it is gone for good, run SELECT pg_drop_replication_slot('{slot}')"
            ),
            None if !is_connected => {
                "start it, or if it is gone for good, wait ten minutes or run DELETE FROM bucketry._standby".into()
            }
            None if flushed.is_some() => "let it catch up, or stop it".into(),
            None => format!(
                "the member cannot see its progress, so give it a replication slot, or run GRANT pg_read_all_stats TO \"{}\"",
                row.get::<_, &str>(1).replace('"', "\"\"")
            ),
        };
        let place = address.map(|address| format!(" at {address}")).unwrap_or_default();
        Some(Self { flushed, name: format!("{:?}{place}", name.or(slot)?), remedy })
    }
}

impl WalProgress {
    fn of(rows: &[Row]) -> Self {
        let end = rows.iter().map(|row| row.get::<_, i64>(0)).max().unwrap_or_default();
        Self { end, standbys: rows.iter().filter_map(Standby::of).collect() }
    }

    fn behind(&self, goal: i64) -> impl Iterator<Item = &Standby> {
        self.standbys.iter().filter(move |standby| standby.flushed < Some(goal))
    }
}

impl Standbys {
    pub fn new(pool: Arc<Pool>, replicaset: String) -> Arc<Self> {
        let (latest, goals, overdue) = Default::default();
        Arc::new(Self { pool, replicaset, latest, goals, overdue })
    }

    async fn progress_since(&self, since: Instant) -> Result<Arc<WalProgress>> {
        let mut latest = self.latest.lock().await;
        if let Some((_, progress)) = latest.as_ref().filter(|(began, _)| *began > since) {
            return Ok(progress.clone());
        }
        let began = Instant::now();
        let progress = Arc::new(WalProgress::of(&self.pool.query(PROGRESS, &[]).await?));
        Ok(latest.insert((began, progress)).1.clone())
    }

    /// Waits for the WAL up to a bucket's record, or without a subject, for all of it so far.
    pub async fn wait(&self, subject: Option<(BucketId, Record)>, timeout: Duration) -> Result<()> {
        let (deadline, mut backoff) = (deadline_in(timeout), Backoff::from_millis(1, 200));
        let mut progress = self.progress_since(Instant::now()).await?;
        let mut goal = progress.end;
        if let Some((bucket, record)) = subject {
            let mut goals = self.goals.lock();
            goal =
                goals.get(&bucket).filter(|(of, _)| *of == record).map_or(goal, |(_, goal)| *goal);
            goals.insert(bucket, (record, goal));
        }
        loop {
            let (since, late) = (Instant::now(), progress.behind(goal).next());
            let Some(Standby { name, remedy, .. }) = late else { return Ok(()) };
            if !backoff.pause_before(deadline).await {
                *self.overdue.lock() = Some(goal);
                let replicaset = &self.replicaset;
                let cause = format!("standby {name} of {replicaset} is behind; {remedy}");
                return Err(Error::of(ErrorKind::Timeout, cause));
            }
            progress = self.progress_since(since).await?;
        }
    }

    /// Remembers the standbys that are connected, and names those that a move has waited for in vain.
    pub async fn alerts(&self, connection: &Connection) -> Result<Vec<Alert>> {
        // It must not wait for a synchronous standby that is missing.
        let note = "SET LOCAL synchronous_commit = off; SELECT bucketry._note_receivers()";
        connection.script(note).await?;
        let Some(goal) = *self.overdue.lock() else { return Ok(Vec::new()) };
        let progress = WalProgress::of(&connection.query(PROGRESS, &[]).await?);
        let alerts =
            Vec::from_iter(progress.behind(goal).map(|Standby { name, remedy, .. }| {
                let cause =
                    format!("moves and their clean-up wait for asynchronous standby {name}");
                Alert::new("postgres_standby_behind", cause, remedy)
            }));
        self.overdue.lock().take_if(|overdue| alerts.is_empty() && *overdue == goal);
        Ok(alerts)
    }
}
