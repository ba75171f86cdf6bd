//! How much each bucket holds.

use std::collections::BTreeMap;

use bucketry_protocol::{BucketId, Result};

use super::attach::distinct_buckets;
use super::session::Session;
use crate::BucketSize;

/// Of a larger table, an estimate reads about this much.
const SAMPLE_BYTES: f64 = (16 << 20) as f64;

pub async fn measure(session: &Session, exact: bool) -> Result<BTreeMap<BucketId, BucketSize>> {
    let (schema, connection) = (session.member.schema.load_full(), session.calls.lease().await?);
    let mut sizes = BTreeMap::<BucketId, BucketSize>::new();
    for table in schema.sharded() {
        let size = "SELECT coalesce(
            (SELECT sum(pg_relation_size(relid)) FROM pg_partition_tree($1::text::regclass)),
            pg_relation_size($1::text::regclass))::float8";
        let stored: f64 = connection.value(size, &[&table.name]).await?;
        let share = if exact { 1.0 } else { (SAMPLE_BYTES / stored.max(1.0)).min(1.0) };
        let columns =
            table.columns.iter().map(|c| format!("coalesce(pg_column_size({}), 0)", c.quoted));
        let mut sql = format!(
            "SELECT bucket_id::bigint, count(*), sum({}) FROM {}
            TABLESAMPLE SYSTEM ($1::float8 * 100) REPEATABLE (0) WHERE bucket_id IS NOT NULL GROUP BY 1",
            columns.collect::<Vec<_>>().join(" + "),
            table.name,
        );
        if share < 1.0 {
            sql += &format!(
                " UNION ALL SELECT bucket, 0, 0 FROM ({}) d",
                distinct_buckets(&table.name)
            );
        }
        for row in connection.query(&sql, &[&share]).await? {
            // A bucket id that is out of range still shows up, as one that nobody owns.
            let size =
                sizes.entry(row.get::<_, i64>(0).try_into().unwrap_or(BucketId::MAX)).or_default();
            let scaled = |at| (row.get::<_, i64>(at) as f64 / share) as u64;
            size.rows += scaled(1).max(1);
            size.bytes += scaled(2);
        }
    }
    connection.release();
    Ok(sizes)
}
