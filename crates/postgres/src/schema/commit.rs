//! Commits a new setup, with the tables and holds that it creates and drops, in one transaction.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::{PROVEN_IDENTITY, Setup};
use bucketry_core::{ErrorKind, Result, value};
use bucketry_pg_client::{Connection, Pool};
use bucketry_tasks::{Backoff, deadline_in};

use super::{decode_setup, guard, index, sequences, spaces};
use crate::database::install;
use crate::rows::{PgTable, list};

/// A change of schema tries this long for the locks of tables that are in use.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn commit_setup(pool: &Arc<Pool>, term: i64, setup: &Setup) -> Result<()> {
    let (deadline, mut backoff) = (deadline_in(LOCK_TIMEOUT), Backoff::from_millis(20, 500));
    loop {
        let connection = pool.lease().await?;
        let Err(error) = attempt(&connection, term, setup).await else {
            connection.release();
            return Ok(());
        };
        drop(connection);
        if error.kind() != ErrorKind::Busy {
            return Err(error);
        }
        if !backoff.pause_before(deadline).await {
            return Err(error.within("a table to be altered, dropped or released is in use"));
        }
    }
}

/// `Busy` means that a table was in use.
async fn attempt(connection: &Connection, term: i64, new: &Setup) -> Result<()> {
    connection.script("BEGIN; SET LOCAL lock_timeout = '100ms'").await?;
    let row = connection.row("SELECT setup FROM bucketry._setup FOR UPDATE", &[]).await?;
    let old = decode_setup(row.get(0))?;
    for space in spaces(&old).filter(|space| new.space(space.id).is_none()) {
        connection.script(&guard::release(space)).await?;
    }
    if old.config.attached_tables().count() > 0 && new.config.attached_tables().count() == 0 {
        connection.script("DELETE FROM bucketry._skipped").await?;
    }
    for space in spaces(new).filter(|space| old.space(space.id).is_none() && space.table.is_none())
    {
        connection.script(&create(&PgTable::created(space.clone()))).await?;
    }
    for space in spaces(new) {
        let known = old.space(space.id).map_or(usize::MAX, |old| old.indexes.len());
        for n in known..space.indexes.len() {
            let table = PgTable::created(space.clone()).name;
            let add = format!("ALTER TABLE {table} ADD index_{n} bytea NOT NULL DEFAULT ''");
            connection.script(&format!("SET LOCAL lock_timeout = '20ms'; {add}")).await?;
        }
    }
    connection
        .script(&format!("SET LOCAL lock_timeout = 0; SELECT bucketry._lead({term})"))
        .await?;
    if *old != *new {
        let sql = "
            WITH stored AS (UPDATE bucketry._setup SET revision = revision + 1, setup = $1),
            counted AS (UPDATE bucketry._member SET bucket_count = nullif($2, 0)
                WHERE bucket_count IS DISTINCT FROM nullif($2, 0)),
            freed AS (DELETE FROM bucketry._hold WHERE reader <> ALL ($3))
            INSERT INTO bucketry._hold SELECT reader, CASE WHEN $4 THEN 0 ELSE bucketry._position() END, 0
            FROM unnest($3::text[]) reader ON CONFLICT DO NOTHING";
        let count = new.config.bucket_count.cast_signed();
        let (feeds, from_start) = (&new.config.feeds, old.is_unknown_to_feeds());
        connection.execute(sql, &[&value::encode(new)?, &count, feeds, &from_start]).await?;
    }
    if new.config.format >= PROVEN_IDENTITY {
        let sql = "UPDATE bucketry._member SET format = $1 WHERE format < $1";
        connection.execute(sql, &[&install::FORMAT.cast_signed()]).await?;
    }
    let sql = "INSERT INTO bucketry._topology VALUES (true, $1, $2) ON CONFLICT (one)
        DO UPDATE SET (has_peers, key_type) = ($1, $2) WHERE (_topology.has_peers, _topology.key_type) IS DISTINCT FROM ($1, $2)";
    connection.execute(sql, &[&has_peers(new), &key_type(new)]).await?;
    sequences::store_place(connection, new).await?;
    connection.commit("COMMIT").await
}

/// Members of an older release do not name their buckets, so the guard cannot ask for that yet.
fn has_peers(setup: &Setup) -> bool {
    let mut replicasets = setup.config.replicasets.iter();
    setup.config.format >= PROVEN_IDENTITY && replicasets.any(|other| other.id != setup.replicaset)
}

fn key_type(setup: &Setup) -> Option<String> {
    let attached = setup.config.user_spaces().filter(|space| space.table.is_some());
    let mut types =
        attached.map(|space| list(space.shard_fields(), |field| field.kind.to_string()));
    types.next().filter(|first| types.all(|other| other == *first))
}

fn create(table: &PgTable) -> String {
    let (name, id) = (&table.name, table.space.id);
    let columns = list(&table.columns, |c| format!("{} {} NOT NULL", c.quoted, c.sql_type));
    let mut sql = vec![
        format!(
            "CREATE TABLE {name} ({columns}, CONSTRAINT _key_{id} PRIMARY KEY (bucket_id, key))"
        ),
        format!("ALTER TABLE {name} REPLICA IDENTITY FULL"),
        format!("ALTER PUBLICATION bucketry ADD TABLE {name}"),
        format!(
            "CREATE TRIGGER bucketry_truncate BEFORE TRUNCATE ON {name}
            EXECUTE FUNCTION bucketry._refuse_truncate()"
        ),
    ];
    for (n, index) in table.space.indexes.iter().enumerate() {
        // Rows may come from a source that has yet to learn of the index.
        sql.push(format!("ALTER TABLE {name} ALTER index_{n} SET DEFAULT ''"));
        sql.extend(
            index.is_live().then(|| format!("CREATE INDEX {}", index::of_created(table, n))),
        );
    }
    sql.extend((!table.space.is_local()).then(|| guard::for_created(table)));
    sql.join(";\n")
}
