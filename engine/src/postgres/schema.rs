//! The committed setup together with its tables, and how a new one is committed.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketry_protocol::config::Setup;
use bucketry_protocol::space::SpaceDef;
use bucketry_protocol::sql::Connection;
use bucketry_protocol::{Error, ErrorKind, Result, SpaceId, value};

use super::attach;
use super::table::{Table, list};

#[derive(Default)]
pub struct Schema {
    /// Counts the setups committed so far.
    pub revision: i64,
    pub setup: Arc<Setup>,
    /// For an attached table that cannot be used, the reason.
    pub tables: BTreeMap<SpaceId, Result<Arc<Table>>>,
}

pub fn spaces(setup: &Setup) -> impl Iterator<Item = &Arc<SpaceDef>> {
    setup.config.spaces.iter().chain(&setup.local_spaces)
}

pub fn decode_setup(stored: Option<&[u8]>) -> Result<Arc<Setup>> {
    let damaged = |error: Error| error.within("bucketry._setup").as_kind(ErrorKind::Corrupt);
    stored.map_or_else(|| Ok(Arc::default()), value::decode).map_err(damaged)
}

impl Schema {
    /// With `term`, attached tables are put under guard if they are not.
    pub async fn load(connection: &Connection, term: Option<i64>) -> Result<Self> {
        let row = connection.row("SELECT revision, setup FROM bucketry._setup", &[]).await?;
        let setup = decode_setup(row.get(1))?;
        let attached: Vec<_> = spaces(&setup).filter_map(|space| space.table.as_deref()).collect();
        let mut tables = BTreeMap::new();
        for space in spaces(&setup) {
            let table = match space.table {
                None => Ok(Table::created(space.clone())),
                Some(_) => attach::adopt(connection, space, &attached, term).await,
            };
            tables.insert(space.id, table.map(Arc::new));
        }
        // A failed link must not pass for a fault of the tables.
        connection.script("").await?;
        Ok(Self { revision: row.get(0), setup, tables })
    }

    pub fn table(&self, space: &SpaceDef) -> Result<Arc<Table>> {
        self.tables.get(&space.id).cloned().unwrap_or_else(|| {
            Err(Error::of(
                ErrorKind::NoSuchSpace,
                format!("space {:?} has been dropped", space.name),
            ))
        })
    }

    /// The usable tables that hold buckets' rows.
    pub fn sharded(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.tables.values().flatten().filter(|table| !table.space.is_local())
    }

    /// Why rows cannot move.
    pub fn faults(&self) -> impl Iterator<Item = &Error> {
        self.tables.values().filter_map(|table| match table {
            Ok(table) => table.attached.as_ref()?.tie.as_ref(),
            Err(fault) => Some(fault),
        })
    }

    pub fn check_movable(&self) -> Result<()> {
        self.faults().next().cloned().map_or(Ok(()), Err)
    }
}

/// Creates and drops tables and holds, and stores the setup, in one transaction. `Busy` means
/// that a table was in use.
pub async fn commit(connection: &Connection, term: i64, new: &Setup) -> Result<()> {
    connection.script("BEGIN; SET LOCAL lock_timeout = '100ms'").await?;
    let row = connection.row("SELECT setup FROM bucketry._setup FOR UPDATE", &[]).await?;
    let old = decode_setup(row.get(0))?;
    for space in spaces(&old).filter(|space| new.space(space.id).is_none()) {
        connection.script(&attach::release(connection, space).await?).await?;
    }
    for space in spaces(new).filter(|space| old.space(space.id).is_none() && space.table.is_none())
    {
        connection.script(&create(&Table::created(space.clone()))).await?;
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
            INSERT INTO bucketry._hold SELECT reader, bucketry._position(), 0 FROM unnest($3::text[]) reader
            ON CONFLICT DO NOTHING";
        let count = new.config.bucket_count.cast_signed();
        connection.execute(sql, &[&value::encode(new)?, &count, &new.config.feeds]).await?;
    }
    connection.commit("COMMIT").await
}

fn create(table: &Table) -> String {
    let (name, id) = (&table.name, table.space.id);
    let columns = list(&table.columns, |c| format!("{} {} NOT NULL", c.quoted, c.sql_type));
    let mut sql = vec![
        format!(
            "CREATE TABLE {name} ({columns}, CONSTRAINT _key_{id} PRIMARY KEY (bucket_id, key))"
        ),
        format!("ALTER TABLE {name} REPLICA IDENTITY FULL"),
        format!("ALTER PUBLICATION bucketry ADD TABLE {name}"),
        attach::refuse_truncate(name),
    ];
    let index = |n| format!("CREATE INDEX _index_{id}_{n} ON {name} (bucket_id, index_{n})");
    sql.extend((0..table.space.indexes.len()).map(index));
    sql.extend((!table.space.is_local()).then(|| attach::guard(table, &[])));
    sql.join(";\n")
}
