//! The committed setup together with its tables.
//!
//! The application may alter an attached table at any time. Each table therefore has a version,
//! computed from PostgreSQL's catalog, and is inspected again when that changes. No bucket moves
//! while any table has a fault or lacks a current guard.

mod cache;
mod commit;
mod description;
pub mod guard;
pub mod index;
pub mod locks;
pub mod risks;
pub mod sequences;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bucketry_core::config::Setup;
use bucketry_core::space::SpaceDef;
use bucketry_core::{Error, ErrorKind, Result, SpaceId, value};
use bucketry_pg_client::Connection;

pub use self::cache::{SchemaCache, UNDEFINED_TABLE};
pub use self::commit::commit_setup;
pub use self::description::{ForeignKey, TableDescription, no_table};
use self::guard::PendingGuard;
use crate::rows::PgTable;

#[derive(Default)]
pub struct PgSchema {
    /// The revision counts the setups committed so far.
    pub revision: i64,
    pub setup: Arc<Setup>,
    /// An attached table that cannot be used has the reason in its place.
    pub tables: BTreeMap<SpaceId, Result<Arc<PgTable>>>,
    /// The leader has yet to install these guards.
    pub pending: BTreeMap<SpaceId, PendingGuard>,
    /// These are the attached spaces' tables, in the setup's order.
    pub oids: Vec<u32>,
    versions: Vec<String>,
    /// The keys are versions, each of which also identifies its table.
    descriptions: BTreeMap<String, Arc<TableDescription>>,
}

pub fn spaces(setup: &Setup) -> impl Iterator<Item = &Arc<SpaceDef>> {
    setup.config.spaces.iter().chain(&setup.local_spaces)
}

/// Returns the spaces of the application's tables, in the order of [`PgSchema::oids`].
pub fn attached_spaces(setup: &Setup) -> impl Iterator<Item = &Arc<SpaceDef>> {
    spaces(setup).filter(|space| space.table.is_some())
}

pub fn decode_setup(stored: Option<&[u8]>) -> Result<Arc<Setup>> {
    let damaged = |error: Error| error.within("bucketry._setup").as_kind(ErrorKind::Corrupt);
    stored.map_or_else(|| Ok(Arc::default()), value::decode).map_err(damaged)
}

impl PgSchema {
    /// Returns the schema as it is now. Only the tables whose versions have changed are inspected.
    pub async fn refresh(self: &Arc<Self>, connection: &Connection) -> Result<Arc<Self>> {
        let sql = "SELECT revision, CASE WHEN revision <> $1 THEN setup END FROM bucketry._setup";
        let row = connection.row(sql, &[&self.revision]).await?;
        let revision = row.get(0);
        let setup =
            if revision == self.revision { self.setup.clone() } else { decode_setup(row.get(1))? };
        self.inspect(connection, revision, setup).await
    }

    /// Returns the schema as it would be under another setup.
    pub async fn under(
        self: &Arc<Self>,
        connection: &Connection,
        setup: Arc<Setup>,
    ) -> Result<Arc<Self>> {
        self.inspect(connection, self.revision + 1, setup).await
    }

    async fn inspect(
        self: &Arc<Self>,
        connection: &Connection,
        revision: i64,
        setup: Arc<Setup>,
    ) -> Result<Arc<Self>> {
        let (oids, versions) = find_attached(connection, &setup).await?;
        if revision == self.revision && versions == self.versions {
            return Ok(self.clone());
        }
        let found = || oids.iter().copied().zip(&versions);
        let changed = found().filter(|(_, version)| !self.descriptions.contains_key(*version));
        let inspected =
            TableDescription::of_all(connection, &Vec::from_iter(changed.map(|it| it.0))).await?;
        let kept = found().filter_map(|(oid, version)| {
            Some((version.clone(), inspected.get(&oid).or(self.descriptions.get(version))?.clone()))
        });
        let (descriptions, tables, pending) = (kept.collect(), BTreeMap::new(), BTreeMap::new());
        let mut schema = Self { revision, setup, tables, pending, oids, versions, descriptions };
        schema.derive_tables(self);
        Ok(Arc::new(schema))
    }

    /// Returns the table of a space that had no fault at this version.
    fn unchanged(&self, space: &SpaceDef, version: &str) -> Option<Arc<PgTable>> {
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
                let found =
                    versions.next().and_then(|version| self.descriptions.get_key_value(version));
                let (version, description) = found.ok_or_else(|| no_table(name))?;
                if let Some(table) = old.and_then(|old| old.unchanged(space, version)) {
                    return Ok(table);
                }
                let count = self.setup.config.bucket_count;
                let table = Arc::new(description.table(space, count, version, &oids)?);
                let Some(guard) = PendingGuard::of(&table, description, count)? else {
                    return Ok(table);
                };
                let usable = if guard.is_replacement { Ok(table) } else { Err(guard.fault()) };
                self.pending.insert(space.id, guard);
                usable
            };
            let table = match space.table.as_deref() {
                None => Ok(Arc::new(PgTable::created(space.clone()))),
                Some(name) => attached(name),
            };
            self.tables.insert(space.id, table);
        }
    }

    pub fn table(&self, space: &SpaceDef) -> Result<Arc<PgTable>> {
        self.tables.get(&space.id).cloned().unwrap_or_else(|| {
            Err(Error::of(
                ErrorKind::NoSuchSpace,
                format!("space {:?} has been dropped", space.name),
            ))
        })
    }

    /// Returns the usable tables that hold buckets' rows.
    pub fn sharded(&self) -> impl Iterator<Item = &Arc<PgTable>> {
        self.tables
            .values()
            .flatten()
            .filter(|it| !it.space.is_local() && !it.space.is_shared_table())
    }

    /// Returns the attached spaces whose tables exist and are sharded.
    pub fn described(&self) -> impl Iterator<Item = (&Arc<SpaceDef>, &Arc<TableDescription>)> {
        self.with_tables().filter(|(space, _)| !space.is_shared_table())
    }

    pub fn description(&self, oid: u32) -> Option<&Arc<TableDescription>> {
        self.with_tables().map(|(_, table)| table).find(|table| table.oid == oid)
    }

    pub fn shared_space_of(&self, oid: u32) -> Option<&Arc<SpaceDef>> {
        self.with_tables()
            .find(|(space, table)| space.is_shared_table() && table.oid == oid)
            .map(|it| it.0)
    }

    fn with_tables(&self) -> impl Iterator<Item = (&Arc<SpaceDef>, &Arc<TableDescription>)> {
        attached_spaces(&self.setup)
            .zip(&self.versions)
            .filter_map(|(space, it)| Some((space, self.descriptions.get(it)?)))
    }

    /// Returns the attached space whose table this is.
    pub fn space_of(&self, oid: u32) -> Option<&Arc<SpaceDef>> {
        self.described().find(|(_, table)| table.oid == oid).map(|(space, _)| space)
    }

    /// Returns why a space's table is not under a guard that is up to date.
    pub fn unguarded(&self, space: SpaceId) -> Option<Error> {
        let unusable = || self.tables.get(&space)?.clone().err();
        self.pending.get(&space).map(PendingGuard::fault).or_else(unusable)
    }

    /// Returns what is wrong with the shared tables, or else with the others.
    pub fn faults(&self, of_shared: bool) -> impl Iterator<Item = Error> {
        self.tables_of(of_shared).filter_map(|(space, table)| {
            let obstacle = || table.as_ref().ok()?.attached.as_ref()?.obstacle.clone();
            self.unguarded(*space).or_else(obstacle)
        })
    }

    fn tables_of(&self, shared: bool) -> impl Iterator<Item = (&SpaceId, &Result<Arc<PgTable>>)> {
        let is_shared = |id| self.setup.space(id).is_some_and(|space| space.is_shared_table());
        self.tables.iter().filter(move |(id, _)| is_shared(**id) == shared)
    }

    /// Fails if any sharded table cannot be used, for work that must leave none out.
    pub fn check_usable(&self) -> Result<()> {
        self.tables_of(false).try_for_each(|(_, table)| table.clone().map(drop))
    }

    /// Returns the members that the catalog lists for this replicaset.
    pub fn listed_members(&self) -> Option<Vec<String>> {
        self.setup.config.replicaset(self.setup.replicaset).map(|own| own.members.clone())
    }

    pub fn check_movable(&self) -> Result<()> {
        self.faults(false).next().map_or(Ok(()), Err)
    }
}

/// Returns the oid and the version of each attached space's table. A missing one has oid 0.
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
