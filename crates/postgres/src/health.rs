//! What the leader watches for, and the alerts that it raises.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use bucketry_core::Result;
use bucketry_core::alert::Alert;
use bucketry_engine::Role;
use bucketry_pg_client::{Connection, Pool};
use parking_lot::Mutex;

use super::session::Session;
use super::{install, slot, standbys};

const INTERVAL: Duration = Duration::from_secs(2);

/// A role that may not see a standby's state still sees the standby.
const STANDBYS: &str = "
    WITH standby AS (
        SELECT r.* FROM pg_stat_replication r JOIN pg_stat_activity a USING (pid)
        WHERE a.datid IS NULL AND r.application_name NOT IN ('pg_basebackup', 'pg_receivewal'))
    SELECT current_setting('synchronous_standby_names'),
        ARRAY(SELECT application_name FROM standby
            WHERE sync_state = 'async' OR current_setting('synchronous_standby_names') = ''),
        EXISTS (SELECT FROM standby WHERE sync_state IS DISTINCT FROM 'async')";

/// By what raised them.
#[derive(Default)]
pub struct Alerts(Mutex<BTreeMap<String, Vec<Alert>>>);

impl Alerts {
    pub fn set(&self, source: &str, alerts: impl IntoIterator<Item = Alert>) {
        match Vec::from_iter(alerts) {
            alerts if alerts.is_empty() => self.0.lock().remove(source),
            alerts => self.0.lock().insert(source.to_owned(), alerts),
        };
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }

    pub fn current(&self) -> Vec<Alert> {
        self.0.lock().values().flatten().cloned().collect()
    }
}

pub async fn watch(session: &Session) -> Infallible {
    tokio::join!(watch_server(session), watch_tables(session)).0
}

/// On a connection of its own, since a lost standby leaves every other one stuck in a commit.
async fn watch_server(session: &Session) -> Infallible {
    let pool = Pool::new(session.server.clone(), 1, session.tasks.clone());
    loop {
        if let Ok(connection) = pool.lease().await
            && let Ok(alerts) = examine(session, &connection).await
        {
            session.member.alerts.set("server", alerts);
            connection.release();
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn examine(session: &Session, connection: &Connection) -> Result<Vec<Alert>> {
    let row = connection.row(STANDBYS, &[]).await?;
    let (named, asynchronous, served): (&str, Vec<&str>, bool) =
        (row.get(0), row.get(1), row.get(2));
    let mut alerts = Vec::from_iter(asynchronous.iter().map(|name| {
        Alert::new(
            "postgres_standby_async",
            format!(
                "standby {name:?} is asynchronous, so promoting it can lose acknowledged writes"
            ),
            "name it in synchronous_standby_names, or never promote it",
        )
    }));
    if !named.is_empty() && !served {
        alerts.push(Alert::new(
            "postgres_standby_missing",
            format!("every commit waits for synchronous standby {named}, which is not connected"),
            "start the standby, or take it out of synchronous_standby_names",
        ));
    }
    if let Some(sql) = install::shortcomings(connection).await? {
        let cause = "the server lacks a setting or a privilege";
        alerts.push(Alert::new("postgres_setting", cause, format!("run:\n{sql}")));
    }
    alerts.extend(standbys::examine(session, connection).await?);
    alerts.extend(slot::examine(connection).await?);
    Ok(alerts)
}

/// Picks up tables and partitions that were created or altered behind Bucketry's back.
async fn watch_tables(session: &Session) -> Infallible {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Role::Leader(leader) = session.member.role.borrow().clone() else { continue };
        let Ok(schema) = session.reload(Some(leader.term().cast_signed())).await else { continue };
        let alerts = schema.faults().map(|fault| {
            Alert::new(
                "postgres_table_unfit",
                fault.to_string(),
                "no bucket moves until it is mended",
            )
        });
        session.member.alerts.set("tables", alerts);
    }
}
