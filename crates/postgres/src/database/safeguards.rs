//! The [`Safeguards`] of a replicaset, in a database that the caller's engine has open.

use bucketry_core::Result;
use bucketry_core::limits::check_format;
use bucketry_engine::Safeguards;
use bucketry_pg_client::{Connection, Database};
use bucketry_tasks::OwnedTasks;

const FORMAT: u32 = 1;

async fn connect(url: &str, tasks: &OwnedTasks) -> Result<Connection> {
    Connection::open(&Database::parse(url).await?, tasks).await
}

pub async fn load(url: &str) -> Result<Option<Safeguards>> {
    let tasks = OwnedTasks::default();
    let connection = connect(url, &tasks).await?;
    if connection.value("SELECT to_regclass('bucketry._safeguards') IS NULL", &[]).await? {
        return Ok(None);
    }
    let sql = "SELECT format, secret, tls, member_certificates FROM bucketry._safeguards";
    let Some(row) = connection.query(sql, &[]).await?.pop() else { return Ok(None) };
    check_format("bucketry._safeguards", row.get::<_, i32>(0).cast_unsigned(), FORMAT)?;
    let (secret, tls, member_certificates) = (row.get(1), row.get(2), row.get(3));
    Ok(Some(Safeguards { secret, tls, member_certificates, address: None }))
}

pub async fn store(url: &str, safeguards: Safeguards) -> Result<()> {
    let Safeguards { secret, tls, member_certificates, .. } = safeguards;
    // The lock is the installer's, since members may start at the same time.
    let sql = format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(1651862388, -2);
        CREATE TABLE IF NOT EXISTS bucketry._safeguards (
            format integer PRIMARY KEY,
            secret boolean NOT NULL,
            tls boolean NOT NULL,
            member_certificates boolean NOT NULL
        );
        DELETE FROM bucketry._safeguards;
        INSERT INTO bucketry._safeguards VALUES ({FORMAT}, {secret}, {tls}, {member_certificates});
        COMMIT"
    );
    let tasks = OwnedTasks::default();
    connect(url, &tasks).await?.commit(&sql).await
}
