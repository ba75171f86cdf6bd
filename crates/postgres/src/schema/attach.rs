//! The checks of a table's rows that come before it is attached.

use std::pin::pin;

use bucketry_core::Result;
use bucketry_core::hash::{BucketHash, Hasher};
use bucketry_core::msgpack::Reader;
use bucketry_core::space::SpaceDef;
use bucketry_pg_client::Connection;
use futures::TryStreamExt;

use super::description::TableDescription;
use crate::database::encoding;
use crate::rows::{PgColumn, mismatch, names, split_row};

/// Returns the space that a table would make. It reads every row, and changes nothing.
pub async fn describe(
    connection: &Connection,
    table: &str,
    shard_key: &[String],
    bucket_count: u32,
) -> Result<SpaceDef> {
    let description = TableDescription::of(connection, table).await?;
    let columns = description.shard_key(shard_key)?;
    // A table whose rows are hidden or foreign is refused before any is read.
    description.check_obstacles()?;
    check_encoding(connection, &description.name).await?;
    let misplaced = match description.has_bucket_column() {
        true => count_misplaced(connection, &description.name, &columns, bucket_count).await?,
        false => 0,
    };
    description.check(&columns, misplaced)?;
    check_ownership(connection, &description.name, "'active', 'sending'").await?;
    let sql = "SELECT bucketry._broken_constraint($1::oid)";
    if let Some(broken) = connection.value(sql, &[&description.oid]).await? {
        return Err(mismatch(broken));
    }
    description.space(&table.replace('"', ""), shard_key)
}

/// Hashes here, several times faster than the SQL function would.
async fn count_misplaced(
    connection: &Connection,
    table: &str,
    shard_key: &[PgColumn],
    bucket_count: u32,
) -> Result<u64> {
    let sql = format!("SELECT bucket_id::bigint, ROW({})::text FROM {table}", names(shard_key));
    let rows = connection.client().query_raw(&sql, [0; 0]).await;
    let mut rows = pin!(rows.map_err(|cause| connection.failed(cause))?);
    let (mut misplaced, mut part) = (0, Vec::new());
    while let Some(row) = rows.try_next().await.map_err(|cause| connection.failed(cause))? {
        let mut hasher = Hasher::new(BucketHash::Mpcrc32);
        let hashed = shard_key.iter().zip(split_row(row.get(1))).try_for_each(|(column, text)| {
            part.clear();
            column.kind.pack(&mut part, &text?);
            hasher.add(Reader::new(&part).token().ok()?).ok()
        });
        let right = hashed.map(|()| i64::from(hasher.bucket(bucket_count)));
        misplaced += u64::from(right.is_none() || right != row.get(0));
    }
    Ok(misplaced)
}

/// Returns a query for the distinct buckets of a table, which skips through its index.
pub fn distinct_buckets(table: &str) -> String {
    format!(
        "WITH RECURSIVE found (bucket) AS (
            SELECT min(bucket_id) FROM {table}
            UNION ALL SELECT (SELECT min(bucket_id) FROM {table} t WHERE t.bucket_id > found.bucket)
            FROM found WHERE found.bucket IS NOT NULL)
        SELECT bucket::bigint FROM found WHERE bucket IS NOT NULL"
    )
}

/// Rows in any other bucket would never be served, or be removed by a clean-up.
pub async fn check_ownership(connection: &Connection, table: &str, states: &str) -> Result<()> {
    let sql = format!(
        "SELECT min(bucket) FROM ({}) f WHERE NOT EXISTS (
            SELECT FROM bucketry._bucket b WHERE b.bucket = f.bucket AND state IN ({states}))",
        distinct_buckets(table)
    );
    let Some(bucket) = connection.value::<Option<i64>>(&sql, &[]).await? else { return Ok(()) };
    Err(mismatch(format!(
        "table {table} has rows of bucket {bucket}, which is not settled on this replicaset; attach a filled table while its replicaset owns every bucket, and start other replicasets with an empty one"
    )))
}

/// Reads every row, unless the database holds UTF-8.
async fn check_encoding(connection: &Connection, table: &str) -> Result<()> {
    let sql = format!(
        "SELECT count(convert_to(ROW(t.*)::text, 'UTF8')) FROM {table} t WHERE getdatabaseencoding() <> 'UTF8'"
    );
    match connection.script(&sql).await {
        Err(error) if encoding::is_fault(&error) => {
            Err(mismatch(encoding::explain(error, table).to_string()))
        }
        outcome => outcome.map(drop),
    }
}
