//! Waiting for asynchronous standbys, so that promoting one does not undo half of a hand-over.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::alert::Alert;
use bucketry_core::record::Record;
use bucketry_core::{BucketId, Error, ErrorKind, Result};
use bucketry_pg_client::{Connection, Row};
use bucketry_tasks::{Backoff, deadline_in};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::time::Instant;

use super::session::Session;

const LOOK: &str = "
    SELECT (pg_current_wal_flush_lsn() - '0/1')::bigint, current_user::text, s.name, host(s.address),
        s.slot, (s.flushed - '0/1')::bigint, coalesce(s.seen = now(), false)
    FROM (SELECT) one LEFT JOIN bucketry._asynchronous_standbys() s ON true";

#[derive(Default)]
pub struct Standbys {
    /// The latest look, and when it began. Thousands of buckets may wait, and they share it.
    latest: tokio::sync::Mutex<Option<(Instant, Arc<Progress>)>>,
    /// By bucket, a WAL address after its record. A standby that always lags passes it in the end.
    goals: Mutex<FxHashMap<BucketId, (Record, i64)>>,
    /// The address at which the last wait was given up.
    overdue: Mutex<Option<i64>>,
}

struct Progress {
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

impl Progress {
    fn of(rows: &[Row]) -> Self {
        let end = rows.iter().map(|row| row.get::<_, i64>(0)).max().unwrap_or_default();
        Self { end, standbys: rows.iter().filter_map(Standby::of).collect() }
    }

    fn behind(&self, goal: i64) -> impl Iterator<Item = &Standby> {
        self.standbys.iter().filter(move |standby| standby.flushed < Some(goal))
    }
}

async fn look(session: &Session, since: Instant) -> Result<Arc<Progress>> {
    let mut latest = session.standbys.latest.lock().await;
    if let Some((_, progress)) = latest.as_ref().filter(|(began, _)| *began > since) {
        return Ok(progress.clone());
    }
    let began = Instant::now();
    let progress = Arc::new(Progress::of(&session.chores.query(LOOK, &[]).await?));
    Ok(latest.insert((began, progress)).1.clone())
}

/// See [`Leader::await_standbys`](bucketry_engine::Leader::await_standbys).
pub async fn wait(session: &Session, bucket: Option<BucketId>, patience: Duration) -> Result<()> {
    let (deadline, mut backoff) = (deadline_in(patience), Backoff::from_millis(1, 200));
    let subject = bucket.and_then(|id| Some((id, session.member.records.get(id)?)));
    let mut progress = look(session, Instant::now()).await?;
    let mut goal = progress.end;
    if let Some((bucket, record)) = subject {
        let mut goals = session.standbys.goals.lock();
        goal = goals.get(&bucket).filter(|(of, _)| *of == record).map_or(goal, |(_, goal)| *goal);
        goals.insert(bucket, (record, goal));
    }
    loop {
        let (since, late) = (Instant::now(), progress.behind(goal).next());
        let Some(Standby { name, remedy, .. }) = late else { return Ok(()) };
        if !backoff.pause_before(deadline).await {
            *session.standbys.overdue.lock() = Some(goal);
            let replicaset = &session.member.replicaset;
            let cause = format!("standby {name} of {replicaset} is behind; {remedy}");
            return Err(Error::of(ErrorKind::Timeout, cause));
        }
        progress = look(session, since).await?;
    }
}

/// Remembers the standbys that are connected, and names those that a move has waited for in vain.
pub async fn examine(session: &Session, connection: &Connection) -> Result<Vec<Alert>> {
    // It must not wait for a synchronous standby that is missing.
    let note = "SET LOCAL synchronous_commit = off; SELECT bucketry._note_receivers()";
    connection.script(note).await?;
    let Some(goal) = *session.standbys.overdue.lock() else { return Ok(Vec::new()) };
    let progress = Progress::of(&connection.query(LOOK, &[]).await?);
    let alerts = Vec::from_iter(progress.behind(goal).map(|Standby { name, remedy, .. }| {
        let cause = format!("moves and their clean-up wait for asynchronous standby {name}");
        Alert::new("postgres_standby_behind", cause, remedy)
    }));
    session.standbys.overdue.lock().take_if(|overdue| alerts.is_empty() && *overdue == goal);
    Ok(alerts)
}
