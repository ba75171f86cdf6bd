//! The committed setup together with its tables, and how a new one is committed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bucketry_core::config::{PROVEN_IDENTITY, Setup};
use bucketry_core::space::SpaceDef;
use bucketry_core::{Error, ErrorKind, Result, SpaceId, value};
use bucketry_pg_client::Connection;

use super::facts::{Facts, no_table};
use super::guard::{self, PendingGuard};
use super::install;
use super::table::{Table, list};

#[derive(Default)]
pub struct Schema {
    /// Counts the setups committed so far.
    pub revision: i64,
    pub setup: Arc<Setup>,
    /// For an attached table that cannot be used, the reason.
    pub tables: BTreeMap<SpaceId, Result<Arc<Table>>>,
    /// What the leader has yet to install.
    pub pending: BTreeMap<SpaceId, PendingGuard>,
    /// Of the attached spaces' tables, in the setup's order.
    pub oids: Vec<u32>,
    versions: Vec<String>,
    /// By version, which names the table too.
    facts: BTreeMap<String, Arc<Facts>>,
}

pub fn spaces(setup: &Setup) -> impl Iterator<Item = &Arc<SpaceDef>> {
    setup.config.spaces.iter().chain(&setup.local_spaces)
}

pub fn decode_setup(stored: Option<&[u8]>) -> Result<Arc<Setup>> {
    let damaged = |error: Error| error.within("bucketry._setup").as_kind(ErrorKind::Corrupt);
    stored.map_or_else(|| Ok(Arc::default()), value::decode).map_err(damaged)
}

impl Schema {
    /// The schema as it is now. Only the tables whose versions have changed are inspected.
    pub async fn refresh(self: &Arc<Self>, connection: &Connection) -> Result<Arc<Self>> {
        let sql = "SELECT revision, CASE WHEN revision <> $1 THEN setup END FROM bucketry._setup";
        let row = connection.row(sql, &[&self.revision]).await?;
        let revision = row.get(0);
        let setup =
            if revision == self.revision { self.setup.clone() } else { decode_setup(row.get(1))? };
        let (oids, versions) = find_attached(connection, &setup).await?;
        if revision == self.revision && versions == self.versions {
            return Ok(self.clone());
        }
        let found = || oids.iter().copied().zip(&versions);
        let changed = found().filter(|(_, version)| !self.facts.contains_key(*version));
        let inspected = Facts::of_all(connection, &Vec::from_iter(changed.map(|it| it.0))).await?;
        let facts = found().filter_map(|(oid, version)| {
            Some((version.clone(), inspected.get(&oid).or(self.facts.get(version))?.clone()))
        });
        let (facts, tables, pending) = (facts.collect(), BTreeMap::new(), BTreeMap::new());
        let mut schema = Self { revision, setup, tables, pending, oids, versions, facts };
        schema.derive_tables(self);
        Ok(Arc::new(schema))
    }

    /// The table of a space that had no fault at this version.
    fn sound(&self, space: &SpaceDef, version: &str) -> Option<Arc<Table>> {
        let table = self.tables.get(&space.id)?.as_ref().ok()?;
        let attached = table.attached.as_ref()?;
        let is_same = attached.version == version && *table.space == *space;
        (is_same && attached.obstacle.is_none() && !self.pending.contains_key(&space.id))
            .then(|| table.clone())
    }

    fn derive_tables(&mut self, old: &Self) {
        let (oids, mut versions) = (BTreeSet::from_iter(self.oids.clone()), self.versions.iter());
        // A table that is no longer attached may tie the others down.
        let old = old.oids.iter().all(|oid| oids.contains(oid)).then_some(old);
        for space in spaces(&self.setup) {
            let mut attached = |name| {
                let found = versions.next().and_then(|version| self.facts.get_key_value(version));
                let (version, facts) = found.ok_or_else(|| no_table(name))?;
                if let Some(table) = old.and_then(|old| old.sound(space, version)) {
                    return Ok(table);
                }
                let table = Arc::new(facts.table(space, version, &oids)?);
                let count = self.setup.config.bucket_count;
                let Some(guard) = PendingGuard::of(&table, facts, count)? else { return Ok(table) };
                let usable = if guard.is_replacement { Ok(table) } else { Err(guard.fault()) };
                self.pending.insert(space.id, guard);
                usable
            };
            let table = match space.table.as_deref() {
                None => Ok(Arc::new(Table::created(space.clone()))),
                Some(name) => attached(name),
            };
            self.tables.insert(space.id, table);
        }
    }

    /// An SQL condition which holds while the setup and the attached tables are as they are here.
    pub fn is_current(&self) -> String {
        let same = format!("(SELECT revision FROM bucketry._setup) = {}", self.revision);
        if self.oids.is_empty() {
            return same;
        }
        let (oids, versions) = (list(&self.oids, u32::to_string), self.versions.join(","));
        format!("{same} AND bucketry._versions('{{{oids}}}') = '{{{versions}}}'")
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

    /// Why a space's table is not under a guard that is up to date.
    pub fn unguarded(&self, space: SpaceId) -> Option<Error> {
        let unusable = || self.tables.get(&space)?.clone().err();
        self.pending.get(&space).map(PendingGuard::fault).or_else(unusable)
    }

    /// Why rows cannot move.
    pub fn faults(&self) -> impl Iterator<Item = Error> {
        self.tables.iter().filter_map(|(space, table)| {
            let obstacle = || table.as_ref().ok()?.attached.as_ref()?.obstacle.clone();
            self.unguarded(*space).or_else(obstacle)
        })
    }

    pub fn check_movable(&self) -> Result<()> {
        self.faults().next().map_or(Ok(()), Err)
    }
}

/// The oid and the version of each attached space's table. A missing one has oid 0.
async fn find_attached(connection: &Connection, setup: &Setup) -> Result<(Vec<u32>, Vec<String>)> {
    let (names, guards): (Vec<_>, Vec<_>) = spaces(setup)
        .filter_map(|space| Some((space.table.as_deref()?, guard::function_name(space))))
        .unzip();
    if names.is_empty() {
        return Ok(Default::default());
    }
    let sql = "SELECT oids, bucketry._versions(oids) FROM bucketry._find_tables($1, $2) oids";
    let row = connection.row(sql, &[&names, &guards]).await?;
    Ok((row.get(0), row.get(1)))
}

/// Creates and drops tables and holds, and stores the setup, in one transaction. `Busy` means
/// that a table was in use.
pub async fn commit(connection: &Connection, term: i64, new: &Setup) -> Result<()> {
    connection.script("BEGIN; SET LOCAL lock_timeout = '100ms'").await?;
    let row = connection.row("SELECT setup FROM bucketry._setup FOR UPDATE", &[]).await?;
    let old = decode_setup(row.get(0))?;
    for space in spaces(&old).filter(|space| new.space(space.id).is_none()) {
        connection.script(&guard::release(space)).await?;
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
    if new.config.format >= PROVEN_IDENTITY {
        let sql = "UPDATE bucketry._member SET format = $1 WHERE format < $1";
        connection.execute(sql, &[&install::FORMAT.cast_signed()]).await?;
    }
    let sql = "INSERT INTO bucketry._topology VALUES (true, $1) ON CONFLICT (one)
        DO UPDATE SET has_peers = $1 WHERE _topology.has_peers <> $1";
    connection.execute(sql, &[&has_peers(new)]).await?;
    super::sequences::store_place(connection, new).await?;
    connection.commit("COMMIT").await
}

/// Members of an older release do not name their buckets, so the guard cannot ask for that yet.
fn has_peers(setup: &Setup) -> bool {
    let mut replicasets = setup.config.replicasets.iter();
    setup.config.format >= PROVEN_IDENTITY && replicasets.any(|other| other.id != setup.replicaset)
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
        format!(
            "CREATE TRIGGER bucketry_truncate BEFORE TRUNCATE ON {name}
            EXECUTE FUNCTION bucketry._refuse_truncate()"
        ),
    ];
    let index = |n| format!("CREATE INDEX _index_{id}_{n} ON {name} (bucket_id, index_{n})");
    sql.extend((0..table.space.indexes.len()).map(index));
    sql.extend((!table.space.is_local()).then(|| guard::for_created(table)));
    sql.join(";\n")
}
