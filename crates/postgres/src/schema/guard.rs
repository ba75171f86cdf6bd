//! Each table's guard: the trigger function that admits a written row's bucket and, while that is
//! being sent, records the row's key.
//!
//! The function names columns, so DDL can outdate it. It then finds the bucket by the columns'
//! numbers, and the application's writes go on. It cannot record a key meanwhile, so no move may
//! run: the leader first installs a new one, under a lock that waits for the old one's writers.

use std::sync::Arc;

use bucketry_core::space::SpaceDef;
use bucketry_core::{Error, ErrorKind, Result};
use bucketry_pg_client::Connection;
use parking_lot::Mutex;

use super::attach::check_ownership;
use super::description::TableDescription;
use crate::rows::{BUCKET, Kind, PgColumn, PgTable, list};

/// PL/pgSQL raises these for a column that has been renamed or given another type.
const OUTDATED: &str = "undefined_column OR datatype_mismatch OR undefined_function";

pub fn function_name(space: &SpaceDef) -> String {
    format!("bucketry._guard_{}", space.id)
}

fn create_function(space: &SpaceDef, source: &str) -> String {
    let function = function_name(space);
    let source = source.replace('\\', "\\\\").replace('\'', "''");
    format!(
        "CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql VOLATILE
        SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS E'{source}';
        REVOKE ALL ON FUNCTION {function} FROM PUBLIC"
    )
}

/// Returns the key of `row` as an array of texts that no setting of the writer changes.
fn key_texts(key: &[PgColumn], row: &str) -> String {
    let texts = list(key, |PgColumn { quoted, kind, .. }| match kind {
        Kind::Int | Kind::Text | Kind::Uuid | Kind::Bool => format!("{row}.{quoted}::text"),
        _ => format!("bucketry._text({row}.{quoted})"),
    });
    format!("ARRAY[{texts}]")
}

/// Writes the guard of a created space, whose columns never change.
fn created_source(table: &PgTable) -> String {
    let (id, key) = (table.space.id, key_texts(&table.key, "written"));
    format!(
        "DECLARE
            written record;
        BEGIN
            IF TG_OP = 'DELETE' THEN written := OLD; ELSE written := NEW; END IF;
            IF bucketry._admit(written.bucket_id) THEN
                INSERT INTO bucketry._changed VALUES (written.bucket_id, {id}, {key});
            END IF;
            RETURN NULL;
        END"
    )
}

pub fn for_created(table: &PgTable) -> String {
    format!(
        "{}; CREATE TRIGGER bucketry_guard AFTER INSERT OR UPDATE OR DELETE ON {}
        FOR EACH ROW EXECUTE FUNCTION {}()",
        create_function(&table.space, &created_source(table)),
        table.name,
        function_name(&table.space),
    )
}

/// Replaces the functions that another release wrote for created spaces.
pub async fn update_created(connection: &Connection, tables: &[&Arc<PgTable>]) -> Result<()> {
    let names = Vec::from_iter(tables.iter().map(|table| function_name(&table.space)));
    let sources = Vec::from_iter(tables.iter().map(|table| created_source(table)));
    let sql = "SELECT place::int - 1 FROM unnest($1::text[], $2::text[]) WITH ORDINALITY g (name, source, place)
        WHERE source <> (SELECT prosrc FROM pg_proc WHERE oid = to_regproc(name))";
    for row in connection.query(sql, &[&names, &sources]).await? {
        let place = row.get::<_, i32>(0) as usize;
        connection.script(&create_function(&tables[place].space, &sources[place])).await?;
    }
    Ok(())
}

/// Returns the numbers of the key's columns, and those of the bucket's and the shard key's.
fn column_numbers(table: &PgTable, named: &TableDescription) -> (String, String) {
    let shard_key = table.space.shard_key.iter().map(String::as_str);
    let key = named.numbers_of(table.key.iter().map(|column| &*column.name));
    (key, named.numbers_of([BUCKET].into_iter().chain(shard_key)))
}

/// Writes the guard of an attached table, which also fills in and checks `bucket_id`.
///
/// An insert that names no bucket is admitted before the row is stored too, so that a
/// writer on the wrong database hears of that and not of a unique or a foreign key.
fn attached_source(table: &PgTable, named: &TableDescription, bucket_count: u32) -> Result<String> {
    let (id, shard_key) = (table.space.id, named.shard_key(&table.space.shard_key)?);
    let image = |row: &str| list(&shard_key, |column| format!("{row}.{}", column.quoted));
    let parts = shard_key.iter().map(|column| format!("bucketry.key_part(NEW.{})", column.quoted));
    let (parts, old, new) = (Vec::from_iter(parts).join(" || "), image("OLD"), image("NEW"));
    let (old_key, new_key) = (key_texts(&table.key, "OLD"), key_texts(&table.key, "NEW"));
    let (key, numbers) = column_numbers(table, named);
    let read = format!("bucketry._read_buckets(TG_RELID, '{numbers}', {bucket_count}");
    // A session keeps its plans until the function is replaced, so the types are part of it.
    let used = table.columns.iter().filter(|column| column.name == BUCKET).chain(&table.key);
    let types = crc32c::crc32c(list(used, |column| column.sql_type.clone()).as_bytes());
    Ok(format!(
        "-- The key is columns {key}, of types {types:08x}.
        DECLARE
            was integer; was_due integer; given integer; due integer; name text;
            tracks_old boolean := false; tracks_new boolean; old_key text[]; new_key text[];
        BEGIN
            BEGIN
                was := OLD.bucket_id;
                given := NEW.bucket_id;
                due := CASE WHEN TG_WHEN = 'BEFORE' AND given IS NOT NULL THEN given
                    WHEN was = given AND ROW({new})::record *= ROW({old})::record THEN given
                    ELSE bucketry._bucket_of({parts}, {bucket_count}) END;
                IF given IS NULL AND TG_WHEN = 'BEFORE' THEN
                    NEW.bucket_id := due;
                END IF;
            EXCEPTION WHEN {OUTDATED} THEN
                SELECT r.given, r.due INTO was, was_due FROM {read}, OLD) r;
                SELECT r.name, r.given, r.due INTO name, given, due FROM {read}, NEW) r;
                due := CASE WHEN (was, was_due) = (given, due) THEN given ELSE due END;
                IF given IS NULL AND TG_WHEN = 'BEFORE' THEN
                    NEW := jsonb_populate_record(NEW, jsonb_build_object(name, due));
                END IF;
            END;
            IF TG_WHEN = 'BEFORE' THEN
                IF due IS NOT NULL AND current_setting('bucketry.named', true) IS DISTINCT FROM '{{' || due || '}}' THEN
                    PERFORM bucketry._admit(due) FROM bucketry._topology WHERE has_peers;
                END IF;
                RETURN NEW;
            END IF;
            IF TG_OP <> 'INSERT' THEN
                tracks_old := bucketry._admit(was);
            END IF;
            IF given IS DISTINCT FROM due THEN
                RAISE 'the row has bucket_id %, but its shard key belongs to bucket %', given, due
                    USING ERRCODE = 'check_violation', HINT = 'Leave bucket_id out, and it is filled in.';
            END IF;
            tracks_new := CASE WHEN TG_OP = 'DELETE' THEN false WHEN given = was THEN tracks_old
                ELSE bucketry._admit(given) END;
            IF tracks_old OR tracks_new THEN
                BEGIN
                    old_key := {old_key};
                    new_key := {new_key};
                EXCEPTION WHEN {OUTDATED} THEN
                    old_key := '{{}}';
                    new_key := '{{}}';
                END;
                INSERT INTO bucketry._changed
                SELECT was, {id}, old_key WHERE tracks_old
                UNION ALL SELECT given, {id}, new_key
                WHERE tracks_new AND (given, new_key) IS DISTINCT FROM (was, old_key);
            END IF;
            RETURN NULL;
        END"
    ))
}

/// The guard that an attached table lacks, or has in an outdated form.
pub struct PendingGuard {
    table: String,
    oid: u32,
    script: String,
    /// The table has a guard of this space, which admits buckets rightly.
    pub is_replacement: bool,
    is_published: bool,
    /// This says why the guard is not installed.
    fault: Mutex<Error>,
}

impl PendingGuard {
    pub fn of(
        table: &PgTable,
        description: &TableDescription,
        bucket_count: u32,
    ) -> Result<Option<Self>> {
        let (name, oid, function) = (&table.name, description.oid, function_name(&table.space));
        let named = description.named_as(&table.space);
        let source = attached_source(table, &named, bucket_count)?;
        let own = description
            .guard
            .as_ref()
            .filter(|own| description.published && own.function == function);
        match own {
            Some(own) if own.whole && own.source == source => return Ok(None),
            Some(_) => {}
            None => description.check_plain()?,
        }
        let (key, numbers) = column_numbers(table, &named);
        let mut script = format!(
            "SELECT bucketry._release('{function}', {oid}); {};
            CREATE OR REPLACE TRIGGER bucketry_guard AFTER INSERT OR UPDATE OR DELETE ON {name} FOR EACH ROW
            WHEN (current_setting('session_replication_role') <> 'replica'
                OR current_setting('bucketry.entered', true) IS DISTINCT FROM 'mover')
            EXECUTE FUNCTION {function}('{key}');
            CREATE OR REPLACE TRIGGER bucketry_fill BEFORE INSERT ON {name} FOR EACH ROW
            EXECUTE FUNCTION {function}('{numbers}');
            SELECT bucketry._repair({oid})",
            create_function(&table.space, &source),
        );
        if !description.published {
            script += &format!("; ALTER PUBLICATION bucketry ADD TABLE {name}");
        }
        let fault = Error::unavailable(format!("{name} is not under guard yet; try again")).into();
        let (is_replacement, is_published) = (own.is_some(), description.published);
        Ok(Some(Self { table: name.clone(), oid, script, is_replacement, is_published, fault }))
    }

    pub fn fault(&self) -> Error {
        self.fault.lock().clone()
    }

    pub fn set_fault(&self, fault: Error) {
        *self.fault.lock() = fault;
    }

    /// `Busy` means that the table is in use.
    pub async fn install(&self, connection: &Connection, term: i64) -> Result<()> {
        let Self { table, oid, script, .. } = self;
        // Only a wait longer than `deadlock_timeout` makes autovacuum give way, and the first lock
        // holds up no writer.
        let sql = format!(
            "BEGIN; SET LOCAL lock_timeout = '1500ms'; LOCK {table} IN SHARE UPDATE EXCLUSIVE MODE;
            SELECT bucketry._admit_new_partitions({oid}); SET LOCAL lock_timeout = '100ms'; {script}"
        );
        connection.script(&sql).await.map_err(|error| match error.kind() {
            ErrorKind::Busy => Error::of(
                ErrorKind::Busy,
                format!("{table} cannot be put under guard while a long transaction uses it; let that end"),
            ),
            _ => error.within(format!("cannot put {table} under guard")),
        })?;
        // A table that was guarded before may well hold buckets on their way in or out.
        let moving = ", 'receiving', 'sending', 'sent', 'garbage', 'stale'";
        if !self.is_replacement {
            let states = format!("'active'{}", if self.is_published { moving } else { "" });
            check_ownership(connection, table, &states).await?;
        }
        connection.commit(&format!("SELECT bucketry._lead({term}); COMMIT")).await
    }
}

/// Takes the guard off. An attached table keeps its rows.
pub fn release(space: &Arc<SpaceDef>) -> String {
    let function = function_name(space);
    let first = match space.table {
        None => format!("DROP TABLE IF EXISTS {}", PgTable::created(space.clone()).name),
        Some(_) => format!("SELECT bucketry._release('{function}', 0)"),
    };
    format!("{first}; DROP FUNCTION IF EXISTS {function} CASCADE")
}
