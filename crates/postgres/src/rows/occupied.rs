//! Which tables hold rows of a bucket.

use std::sync::Arc;

use bucketry_core::{BucketId, Result};
use bucketry_pg_client::Connection;

use super::table::{PgTable, list};

/// A transaction keeps a lock on each table and index that it uses, and the server has few slots.
pub const TABLES_AT_ONCE: usize = 64;

/// Rolling back to the savepoint undoes these, and gives up the tables' locks.
const SETTINGS: &str = "SET LOCAL row_security = off; SET LOCAL enable_seqscan = off;
    SET LOCAL plan_cache_mode = force_generic_plan";

/// Returns the first `most` of these tables in which the bucket has rows. It runs in the
/// connection's open transaction.
pub async fn occupied<'a>(
    connection: &Connection,
    tables: impl IntoIterator<Item = &'a Arc<PgTable>>,
    bucket: BucketId,
    most: usize,
) -> Result<Vec<&'a Arc<PgTable>>> {
    let (tables, mut found) = (Vec::from_iter(tables), Vec::new());
    if tables.is_empty() {
        return Ok(found);
    }
    // A partitioned table is queried alone, since it may take thousands of locks.
    let groups = tables.chunk_by(|a, b| !a.is_partitioned() && !b.is_partitioned());
    for (number, group) in groups.flat_map(|group| group.chunks(TABLES_AT_ONCE)).enumerate() {
        let start = if number == 0 { "SAVEPOINT" } else { "ROLLBACK TO" };
        let (start, sql) = (format!("{start} occupied; {SETTINGS}"), query(group));
        let bucket = bucket.cast_signed();
        let (_, row) = tokio::try_join!(biased; connection.script(&start), async {
            connection.row(&sql, &[&bucket]).await
        })?;
        let has_rows = |at: &usize| row.get::<_, Option<bool>>(*at).is_some();
        found.extend((0..group.len()).filter(has_rows).map(|at| group[at]));
        if found.len() >= most {
            break;
        }
    }
    connection.script("ROLLBACK TO occupied; RELEASE occupied").await?;
    found.truncate(most);
    Ok(found)
}

/// Selects a column for each table, which is null unless bucket `$1` has rows there. Asking for the
/// least of a range makes the planner use the bucket's index, whatever the statistics say.
fn query(tables: &[&Arc<PgTable>]) -> String {
    let columns = list(tables, |table| {
        let (bucket, within) = (table.bucket(), table.bucket_is("BETWEEN $1::integer AND $1"));
        format!("(SELECT min({bucket}) = $1::integer FROM {} t WHERE {within})", table.name)
    });
    format!("SELECT {columns}")
}
