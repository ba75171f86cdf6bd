//! Builds indexes while a table's writers go on: the one by which an attached table's buckets are
//! read, and those that a created space gains.

use std::time::Duration;

use bucketry_core::Result;
use bucketry_pg_client::Connection;

use super::locks;
use crate::rows::PgTable;

/// A build waits for older transactions, and holds up no writer meanwhile.
const SETTINGS: &str = "SET lock_timeout = '10min'";

/// These are left from a build that was cut short, or from before the table changed.
const OUTDATED: &str = r"
    SELECT i.oid::regclass::text, relkind = 'I' FROM pg_index JOIN pg_class i ON i.oid = indexrelid
    WHERE indrelid = ANY (bucketry._parts($1)) AND relname ~ '_bucketry_\d+_[0-9a-f]{8}$' AND NOT relispartition
        AND (indrelid = $1 OR NOT indisvalid OR right(relname, 8) <> $2)";

/// The partitioned table comes last, when it only has to take in its partitions' indexes. A name is the
/// same on every database, unless a table that once had this one's name still has it.
const PARTS: &str = r"
    SELECT oid::regclass::text, relkind = 'p', quote_ident(coalesce(
        (SELECT min(i.relname::text) FROM pg_index JOIN pg_class i ON i.oid = indexrelid
            WHERE indrelid = c.oid AND i.relname ~ ('_bucketry_\d+_' || $2::text || '$')),
        (SELECT name FROM generate_series(0, 19) n, format('%s_bucketry_%s_%s',
            left(c.relname, CASE WHEN octet_length(c.relname::text) = length(c.relname) THEN 30 ELSE 7 END),
            (hashtext(c.relname) & 1073741823) + n, $2::text) name
            WHERE NOT EXISTS (SELECT FROM pg_class WHERE (relname, relnamespace) = (name::name, c.relnamespace)) ORDER BY n LIMIT 1)))
    FROM pg_class c WHERE oid = ANY (bucketry._parts($1)) AND (relkind = 'r' OR oid = $1) ORDER BY 2, oid";

/// It changes the settings of `connection`, which must not be a pool's.
pub async fn build(connection: &Connection, table: &PgTable, max_wait: Duration) -> Result<()> {
    let Some(attached) = &table.attached else { return Ok(()) };
    let Some(index) = &attached.missing_index else { return Ok(()) };
    connection.script(SETTINGS).await?;
    for row in connection.query(OUTDATED, &[&attached.oid, &index.suffix]).await? {
        let name: &str = row.get(0);
        if row.get(1) {
            let drop = format!("DROP INDEX {name}");
            locks::alter(connection, &table.name, "ACCESS EXCLUSIVE", &drop, max_wait).await?;
        } else {
            connection.script(&format!("DROP INDEX CONCURRENTLY IF EXISTS {name}")).await?;
        }
    }
    for row in connection.query(PARTS, &[&attached.oid, &index.suffix]).await? {
        let (part, name): (&str, &str) = (row.get(0), row.get(2));
        let definition = format!("IF NOT EXISTS {name} ON {part} {}", index.sql);
        if row.get(1) {
            let create = format!("CREATE INDEX {definition}");
            locks::alter(connection, part, "SHARE", &create, max_wait).await?;
        } else {
            connection.script(&format!("CREATE INDEX CONCURRENTLY {definition}")).await?;
        }
    }
    Ok(())
}

/// Builds the index within the transaction that has made the table.
pub async fn build_unseen(connection: &Connection, table: &PgTable) -> Result<()> {
    let Some(attached) = &table.attached else { return Ok(()) };
    let Some(index) = &attached.missing_index else { return Ok(()) };
    for row in connection.query(PARTS, &[&attached.oid, &index.suffix]).await? {
        let (part, name): (&str, &str) = (row.get(0), row.get(2));
        connection.script(&format!("CREATE INDEX {name} ON {part} {}", index.sql)).await?;
    }
    Ok(())
}

/// Returns what follows `CREATE INDEX` for the index at this place of a created space.
pub fn of_created(table: &PgTable, place: usize) -> String {
    format!("_index_{}_{place} ON {} (bucket_id, index_{place})", table.space.id, table.name)
}

/// Gives a created space's table the indexes that the space has, and no others. `connection` must
/// not be used for anything else afterwards.
pub async fn match_space(connection: Connection, table: &PgTable) -> Result<()> {
    connection.script(SETTINGS).await?;
    for (place, index) in table.space.indexes.iter().enumerate() {
        let name = format!("bucketry._index_{}_{place}", table.space.id);
        let sql = "SELECT EXISTS (SELECT FROM pg_index WHERE indexrelid = to_regclass($1) AND indisvalid)";
        if index.is_live() && connection.value(sql, &[&name]).await? {
            continue;
        }
        connection.script(&format!("DROP INDEX CONCURRENTLY IF EXISTS {name}")).await?;
        if index.is_live() {
            connection
                .script(&format!("CREATE INDEX CONCURRENTLY {}", of_created(table, place)))
                .await?;
        }
    }
    Ok(())
}
