//! Reads the numbers that a sequence may have repeated, for the coordinator to compare.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bucketry_core::{Error, Result, SpaceId};
use bucketry_pg_client::{Pool, Row};
use bucketry_rpc::messages::{NumberPage, NumberRange, Risk};

use super::{PgSchema, SchemaCache, attached_spaces};
use crate::rows::{list as list_of, quote};

/// A column with no index is scanned once for each page, so pages are large.
const PAGE_NUMBERS: usize = 250_000;

/// A column may own a sequence that only a trigger or the application calls.
const NEW_NUMBER: &str = "
    SELECT coalesce(CASE WHEN NOT atthasdef AND attidentity = ''
        THEN 'nextval(' || quote_literal(pg_get_serial_sequence($1, attname)) || ')' END, 'DEFAULT')
    FROM pg_attribute WHERE attrelid = to_regclass($1) AND attname = $2::text";

/// Pairs each attached space with its table's oid.
fn tables(schema: &PgSchema) -> impl Iterator<Item = (SpaceId, u32)> {
    attached_spaces(&schema.setup).map(|space| space.id).zip(schema.oids.iter().copied())
}

pub async fn list(pool: &Arc<Pool>, cache: &SchemaCache, cleared: &[Risk]) -> Result<Vec<Risk>> {
    if !cleared.is_empty() {
        let oids = BTreeMap::from_iter(tables(&*cache.reload(None).await?));
        let ids = Vec::from_iter(cleared.iter().map(|risk| &risk.id));
        let column = |it: &Risk| Some((*oids.get(&it.range.space)?, it.range.column.clone()));
        let columns = BTreeSet::from_iter(cleared.iter().filter_map(column));
        let (roots, names): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
        pool.query("SELECT bucketry._clear_risks($1, $2, $3)", &[&ids, &roots, &names]).await?;
    }
    let rows = pool.query("SELECT * FROM bucketry._risks()", &[]).await?;
    if rows.is_empty() {
        return Ok(Vec::new());
    }
    let schema = cache.reload(None).await?;
    let risk = |row: &Row| {
        let (space, _) = tables(&schema).find(|(_, oid)| *oid == row.get::<_, u32>(1))?;
        let is_hashed = !row.get::<_, bool>(3);
        let (low, high) = if is_hashed { (i64::MIN, i64::MAX) } else { (row.get(4), row.get(5)) };
        let range = NumberRange { space, column: row.get(2), is_hashed, low, high };
        Some(Risk { id: row.get(0), range, is_settled: row.get(6) })
    };
    Ok(rows.iter().filter_map(risk).collect())
}

pub async fn read_numbers(
    pool: &Arc<Pool>,
    cache: &SchemaCache,
    range: &NumberRange,
) -> Result<NumberPage> {
    let schema = cache.reload(None).await?;
    let unknown = || Error::unavailable("its member has yet to get the latest config");
    let table = schema.table(schema.setup.space(range.space).ok_or_else(unknown)?)?;
    let Some(new) = pool.query(NEW_NUMBER, &[&table.name, &range.column]).await?.pop() else {
        return Ok(NumberPage::default());
    };
    let hash = |value: &str| format!("hashtextextended({value}::text COLLATE \"C\", 0)");
    let (name, column) = (&table.name, quote(&range.column));
    let number = if range.is_hashed { hash(&column) } else { column.clone() };
    let shard_key = list_of(table.space.shard_fields(), |field| quote(&field.name));
    let key = hash(&format!("ROW({shard_key})"));
    // One statement sees the records and the rows in one snapshot.
    let sql = format!(
        "SELECT coalesce(array_agg(n::bigint ORDER BY n), '{{}}'), coalesce(array_agg(key ORDER BY n), '{{}}'),
            ARRAY(SELECT bucket FROM bucketry._bucket WHERE state IN ('active', 'sending', 'sent'))
        FROM (
            SELECT {number}, CASE WHEN min({key}) = max({key}) THEN min({key}) END FROM {name}
            WHERE {number} BETWEEN $1::bigint AND $2::bigint GROUP BY 1 ORDER BY 1 LIMIT {PAGE_NUMBERS}
        ) page (n, key)"
    );
    let connection = pool.lease().await?;
    let row = connection.row(&sql, &[&range.low, &range.high]).await?;
    connection.release();
    let (numbers, keys): (Vec<i64>, Vec<Option<i64>>) = (row.get(0), row.get(1));
    Ok(NumberPage {
        is_full: numbers.len() == PAGE_NUMBERS,
        numbers: numbers.into_iter().zip(keys).collect(),
        buckets: row.get::<_, Vec<i32>>(2).into_iter().map(i32::cast_unsigned).collect(),
        renumber: format!("UPDATE {name} SET {column} = {} WHERE {number}", new.get::<_, &str>(0)),
    })
}
