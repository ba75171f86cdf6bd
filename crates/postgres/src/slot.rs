//! The life of the replication slot, which holds the server's WAL for as long as it exists.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use bucketry_core::alert::Alert;
use bucketry_core::config::Setup;
use bucketry_core::{Error, Result};
use bucketry_pg_client::Connection;
use bucketry_tasks::{Backoff, deadline_in};

use super::leader::Term;
use super::log;
use super::session::Session;

/// How long a founded replicaset waits for its first config.
const ADOPTION: Duration = Duration::from_secs(30);
const DROPPING: Duration = Duration::from_secs(8);

const OWN: &str = "FROM pg_replication_slots
    WHERE slot_name = (SELECT 'bucketry_' || oid FROM pg_database WHERE datname = current_database())";

fn is_removed(setup: &Setup) -> bool {
    setup.config.removed.iter().any(|removed| removed.id == setup.replicaset)
}

/// Reads the slot for as long as a cluster needs it, and then drops it. What `bucketry._log` has
/// stays readable.
pub async fn tend(term: &Term) -> Infallible {
    let (session, mut backoff) = (&term.session, Backoff::from_millis(20, 2000));
    let mut setups = session.member.setup.subscribe();
    loop {
        let abandoned = async {
            term.log.ready().await;
            tokio::time::sleep(ADOPTION).await;
            if session.member.setup.borrow().is_initialized() {
                pending::<()>().await;
            }
        };
        let removed = tokio::select! {
            biased;
            _ = setups.wait_for(|setup| is_removed(setup)) => true,
            () = abandoned => false,
            never = log::pump(term) => match never {},
        };
        session.member.alerts.set("log", None);
        match release(term, removed).await {
            Ok(true) => return pending().await,
            Ok(false) => {}
            Err(error) => tracing::warn!(%error, "cannot drop the replication slot"),
        }
        backoff.pause().await;
    }
}

/// A replicaset that no `init` or `replicaset add` went on with waits to be founded again. Returns
/// false if its config has come after all.
async fn release(term: &Term, removed: bool) -> Result<bool> {
    let connection = term.session.chores.lease().await?;
    let drop = format!(
        "SELECT pg_terminate_backend(active_pid, 5000) {OWN}; SELECT pg_drop_replication_slot(slot_name) {OWN}"
    );
    if removed {
        return connection.script(&drop).await.map(|_| true);
    }
    let lock = "BEGIN; SELECT 1 FROM bucketry._setup WHERE revision = 0 FOR UPDATE";
    if connection.script(lock).await?.is_empty() {
        return Ok(false);
    }
    let number = term.number;
    let resign = "UPDATE bucketry._member SET founder = NULL, term = term + 1";
    let script = format!("SELECT bucketry._lead({number}); {drop}; {resign}; COMMIT");
    connection.commit(&script).await.map(|()| true)
}

/// For a replicaset that has been removed, returns once its slot is gone.
pub async fn await_release(session: &Session) -> Result<()> {
    let (deadline, mut backoff) = (deadline_in(DROPPING), Backoff::from_millis(2, 100));
    let (sql, removed) = (format!("SELECT {OWN}"), is_removed(&session.member.setup.borrow()));
    while removed && !session.chores.query(&sql, &[]).await?.is_empty() {
        if !backoff.pause_before(deadline).await {
            return Err(Error::blocked(
                "its replication slot is still there; see the member's log",
            ));
        }
    }
    Ok(())
}

/// Warns once the slot holds half of the WAL that it may.
pub async fn examine(connection: &Connection) -> Result<Option<Alert>> {
    let sql = format!(
        "SELECT pg_size_pretty(pg_current_wal_lsn() - restart_lsn), current_setting('max_slot_wal_keep_size')
        {OWN} AND 2 * (pg_current_wal_lsn() - restart_lsn)
            > nullif(pg_size_bytes(current_setting('max_slot_wal_keep_size')), -1)"
    );
    Ok(connection.query(&sql, &[]).await?.first().map(|row| {
        let (held, limit): (&str, &str) = (row.get(0), row.get(1));
        Alert::new(
            "postgres_slot_at_risk",
            format!("the replication slot holds {held} of WAL; past {limit} it is lost, and with it every feed's history"),
            "end long write transactions, mend `postgres_log_stalled` if it is raised, or raise max_slot_wal_keep_size",
        )
    }))
}
