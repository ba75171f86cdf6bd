//! The leader's periodic checks of the server and the tables, which raise alerts.

use std::convert::Infallible;
use std::time::Duration;

use bucketry_core::Result;
use bucketry_core::alert::Alert;
use bucketry_engine::MemberRole;
use bucketry_pg_client::Connection;
use tokio::sync::watch;

use crate::adoption::PgTables;
use crate::database::{AlertSet, Primary, requirements};
use crate::log::slot;
use crate::moves::Standbys;
use crate::schema::SchemaCache;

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

pub async fn watch(
    primary: &Primary,
    schema: &SchemaCache,
    standbys: &Standbys,
    role: &watch::Sender<MemberRole>,
) -> Infallible {
    tokio::join!(watch_server(primary, standbys), watch_tables(schema, role, &primary.alerts)).0
}

/// Uses its own connection, since a lost standby leaves every other one stuck in a commit.
async fn watch_server(primary: &Primary, standbys: &Standbys) -> Infallible {
    let pool = primary.dedicated_pool();
    loop {
        if let Ok(connection) = pool.lease().await
            && let Ok(alerts) = server_alerts(standbys, &connection).await
        {
            primary.alerts.set("server", alerts);
            connection.release();
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn server_alerts(standbys: &Standbys, connection: &Connection) -> Result<Vec<Alert>> {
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
    if let Some(sql) = requirements::missing(connection).await? {
        let cause = "the server lacks a setting or a privilege";
        alerts.push(Alert::new("postgres_setting", cause, format!("run:\n{sql}")));
    }
    alerts.extend(standbys.alerts(connection).await?);
    alerts.extend(slot::alerts(connection).await?);
    Ok(alerts)
}

/// Finishes the changes of tables that nobody waits for.
pub async fn maintain_tables(tables: &PgTables) -> Infallible {
    loop {
        tokio::time::sleep(INTERVAL).await;
        tables.close_idle();
        if let Err(error) = tables.remove_leftovers().await {
            tracing::warn!(%error, "cannot take everything off a table whose space is dropped");
        }
        if let Err(error) = tables.build_missing_indexes().await {
            tracing::warn!(%error, "cannot build a table's index on its buckets");
        }
    }
}

/// Notices tables and partitions that the application has created or altered.
async fn watch_tables(
    cache: &SchemaCache,
    role: &watch::Sender<MemberRole>,
    raised: &AlertSet,
) -> Infallible {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let MemberRole::Leader(leader) = role.borrow().clone() else { continue };
        let Ok(schema) = cache.reload(Some(leader.term().cast_signed())).await else { continue };
        let alerts = |of_shared, remedy| {
            let faults = schema.faults(of_shared);
            faults.map(move |fault| Alert::new("postgres_table_unfit", fault.to_string(), remedy))
        };
        let shared =
            alerts(true, "no feed can read it until it is mended, or `bucketry adopt` runs again");
        raised.set("tables", alerts(false, "no bucket moves until it is mended").chain(shared));
    }
}
