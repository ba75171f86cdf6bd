//! The checks of a table's rows that come before it is attached.

use std::pin::pin;

use bucketry_core::Result;
use bucketry_core::hash::{BucketHash, Hasher};
use bucketry_core::msgpack::Reader;
use bucketry_core::space::SpaceDef;
use bucketry_pg_client::Connection;
use futures::TryStreamExt;

use super::facts::{Facts, unfit};
use super::table::{Column, names};
use super::values::split_row;

/// The space that a table would make. It reads every row, and changes nothing.
pub async fn describe(
    connection: &Connection,
    table: &str,
    shard_key: &[String],
    bucket_count: u32,
) -> Result<SpaceDef> {
    let facts = Facts::of(connection, table).await?;
    let columns = facts.shard_key(shard_key)?;
    // A table whose rows are hidden or foreign is refused before any is read.
    facts.check_obstacles()?;
    super::encoding::check_rows(connection, &facts.name).await?;
    let misplaced = match facts.has_bucket_column() {
        true => count_misplaced(connection, &facts.name, &columns, bucket_count).await?,
        false => 0,
    };
    facts.check(&columns, misplaced)?;
    check_ownership(connection, &facts.name, "'active', 'sending'").await?;
    let sql = "SELECT bucketry._broken_constraint($1::oid)";
    if let Some(broken) = connection.value(sql, &[&facts.oid]).await? {
        return Err(unfit(broken));
    }
    facts.space(&table.replace('"', ""), shard_key)
}

/// Hashes here, several times faster than the SQL function would.
async fn count_misplaced(
    connection: &Connection,
    table: &str,
    shard_key: &[Column],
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

/// A query for the distinct buckets of a table, which skips through its index.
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
    Err(unfit(format!(
        "table {table} has rows of bucket {bucket}, which is not settled on this replicaset; attach a filled table while its replicaset owns every bucket, and start other replicasets with an empty one"
    )))
}
