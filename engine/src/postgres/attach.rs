//! Putting a table under guard: triggers, the publication, and the checks that come first.

use std::pin::pin;
use std::sync::Arc;

use bucketry_protocol::hash::{BucketHash, Hasher};
use bucketry_protocol::msgpack::Reader;
use bucketry_protocol::space::SpaceDef;
use bucketry_protocol::sql::Connection;
use bucketry_protocol::{Error, Result};
use futures::TryStreamExt;

use super::facts::{Facts, bucket_expression, unfit};
use super::table::{Column, Table, list, names};
use super::values::{Kind, split_row};

/// The space that a table would make. It reads every row, and changes nothing.
pub async fn describe(
    connection: &Connection,
    table: &str,
    shard_key: &[String],
    bucket_count: u32,
) -> Result<SpaceDef> {
    let facts = Facts::of(connection, table).await?;
    let columns = facts.shard_key(shard_key)?;
    let misplaced = match facts.has_bucket_column() {
        true => count_misplaced(connection, &facts.name, &columns, bucket_count).await?,
        false => 0,
    };
    facts.check(&columns, misplaced)?;
    check_ownership(connection, &facts.name, "'active', 'sending'").await?;
    let space = facts.space(&table.replace('"', ""), shard_key)?;
    space.validate().map(|()| space)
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
async fn check_ownership(connection: &Connection, table: &str, states: &str) -> Result<()> {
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

/// The table of an attached space, if it is fit and under guard. With `term`, it is put under
/// guard if need be.
pub async fn adopt(
    connection: &Connection,
    space: &Arc<SpaceDef>,
    attached: &[&str],
    term: Option<i64>,
) -> Result<Table> {
    let facts = Facts::of(connection, space.table.as_deref().unwrap_or_default()).await?;
    let shard_key = facts.shard_key(&space.shard_key)?;
    facts.check(&shard_key, 0)?;
    let table = facts.table(space, attached)?;
    let wanted = [guard_function(space), "bucketry._refuse_truncate".into()];
    let mut guards = facts.parts.iter().map(|part| &part.guards);
    if facts.published && guards.all(|guards| wanted.iter().all(|f| guards.contains(f))) {
        return Ok(table);
    }
    let name = &table.name;
    let term = term.ok_or_else(|| Error::unavailable(format!("{name} is not under guard yet")))?;
    let mut sql = vec!["BEGIN; SET LOCAL lock_timeout = '100ms'".into(), guard(&table, &shard_key)];
    sql.extend(facts.parts.iter().map(|part| refuse_truncate(&part.name)));
    sql.extend((!facts.published).then(|| format!("ALTER PUBLICATION bucketry ADD TABLE {name}")));
    sql.push(format!("SELECT bucketry._lead({term})"));
    let guarded = async {
        connection.script(&sql.join(";\n")).await?;
        // A table that was guarded before may well hold buckets on their way in or out.
        let moving = ", 'receiving', 'sending', 'sent', 'garbage', 'stale'";
        let states = format!("'active'{}", if facts.published { moving } else { "" });
        check_ownership(connection, name, &states).await
    };
    let outcome = guarded.await;
    connection.commit(if outcome.is_ok() { "COMMIT" } else { "ROLLBACK" }).await?;
    outcome.map(|()| table)
}

fn guard_function(space: &SpaceDef) -> String {
    format!("bucketry._guard_{}", space.id)
}

pub fn refuse_truncate(table: &str) -> String {
    format!(
        "CREATE OR REPLACE TRIGGER bucketry_truncate BEFORE TRUNCATE ON {table}
        EXECUTE FUNCTION bucketry._refuse_truncate()"
    )
}

/// Triggers that admit each written row's bucket and, while it is being sent, record the key.
/// With a `shard_key` they also fill in and check `bucket_id`.
pub fn guard(table: &Table, shard_key: &[Column]) -> String {
    let (name, function, id) = (&table.name, guard_function(&table.space), table.space.id);
    let record = |row: &str| {
        let key = list(&table.key, |Column { quoted, kind, .. }| match kind {
            // Unlike its text, a time's JSON does not depend on the writer's settings.
            Kind::Other => format!("to_json({row}.{quoted}) #>> '{{}}'"),
            _ => format!("{row}.{quoted}::text"),
        });
        format!(
            "IF bucketry._admit({row}.bucket_id::integer) THEN
                INSERT INTO bucketry._changed VALUES ({row}.bucket_id, {id}, ARRAY[{key}]);
            END IF;"
        )
    };
    let image = |row: &str| list(&table.key, |column| format!("{row}.{}", column.quoted));
    let bucket = bucket_expression(shard_key, "NEW.");
    let (fill, check) = match shard_key {
        [] => Default::default(),
        _ => (
            format!("IF TG_WHEN = 'BEFORE' THEN NEW.bucket_id := {bucket}; RETURN NEW; END IF;"),
            format!(
                "IF NEW.bucket_id IS DISTINCT FROM {bucket} THEN
                    RAISE 'the row has bucket_id %, but its shard key belongs to bucket %', NEW.bucket_id, {bucket}
                        USING ERRCODE = 'check_violation', HINT = 'Leave bucket_id out, and it is filled in.';
                END IF;"
            ),
        ),
    };
    let mut sql = format!(
        "CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql VOLATILE
        SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $bucketry$ BEGIN
            {fill}
            IF TG_OP <> 'INSERT' THEN
                {}
                IF TG_OP = 'DELETE' OR ROW(NEW.bucket_id, {})::record *= ROW(OLD.bucket_id, {})::record THEN
                    RETURN NULL;
                END IF;
            END IF;
            {check}
            {}
            RETURN NULL;
        END $bucketry$;
        REVOKE ALL ON FUNCTION {function} FROM PUBLIC;
        CREATE OR REPLACE TRIGGER bucketry_guard AFTER INSERT OR UPDATE OR DELETE ON {name}
        FOR EACH ROW EXECUTE FUNCTION {function}()",
        record("OLD"),
        image("NEW"),
        image("OLD"),
        record("NEW"),
    );
    if !shard_key.is_empty() {
        sql += &format!(
            "; CREATE OR REPLACE TRIGGER bucketry_fill BEFORE INSERT ON {name}
            FOR EACH ROW WHEN (NEW.bucket_id IS NULL) EXECUTE FUNCTION {function}()"
        );
    }
    sql
}

/// Takes the guard off. An attached table keeps its rows.
pub async fn release(connection: &Connection, space: &Arc<SpaceDef>) -> Result<String> {
    let mut sql = vec![format!("DROP FUNCTION IF EXISTS {} CASCADE", guard_function(space))];
    let Some(table) = &space.table else {
        sql.push(format!("DROP TABLE IF EXISTS {}", Table::created(space.clone()).name));
        return Ok(sql.join("; "));
    };
    if connection.value("SELECT to_regclass($1) IS NOT NULL", &[table]).await? {
        let facts = Facts::of(connection, table).await?;
        let guarded = facts.parts.iter().filter(|part| !part.guards.is_empty());
        sql.extend(
            guarded.map(|p| format!("DROP TRIGGER IF EXISTS bucketry_truncate ON {}", p.name)),
        );
        sql.extend(
            facts.published.then(|| format!("ALTER PUBLICATION bucketry DROP TABLE {table}")),
        );
    }
    Ok(sql.join("; "))
}
