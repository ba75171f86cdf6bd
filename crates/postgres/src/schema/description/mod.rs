//! What PostgreSQL's catalog says of an application's table, and what the table lacks.

mod preparation;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bucketry_core::space::{Engine, Field, FieldType, Purpose, SpaceDef};
use bucketry_core::{Error, Result};
use bucketry_pg_client::Connection;
use serde::Deserialize;

use crate::rows::{Attached, BUCKET, Kind, PgColumn, PgTable, keys, list, mismatch, no_column};

#[derive(Clone, Deserialize)]
pub struct TableDescription {
    pub name: String,
    pub oid: u32,
    plain: bool,
    owned: bool,
    user: String,
    attributes: i16,
    shape: String,
    storage: String,
    pub published: bool,
    columns: Vec<PgColumn>,
    numbers: BTreeMap<String, i16>,
    /// These are the table and those of its partitions that do not log old rows.
    unidentified: Vec<String>,
    obstacles: Vec<String>,
    pub guard: Option<InstalledGuard>,
    indexes: Vec<IndexDescription>,
    references: Vec<ForeignKey>,
}

#[derive(Clone, Deserialize)]
pub struct InstalledGuard {
    pub function: String,
    pub source: String,
    /// The key's columns had these numbers when the guard was installed.
    key: Option<Vec<i16>>,
    /// Every partition has its triggers and its replica identity.
    pub whole: bool,
}

#[derive(Clone, Deserialize)]
struct IndexDescription {
    name: String,
    columns: Vec<String>,
    primary: bool,
    unique: bool,
    whole: bool,
    constraint: Option<String>,
    definition: String,
}

#[derive(Clone, Deserialize)]
struct ForeignKey {
    name: String,
    child: String,
    parent: String,
    /// These are the two tables, with a partition's root in its place.
    roots: [u32; 2],
    on_partition: bool,
    child_columns: Vec<String>,
    parent_columns: Vec<String>,
    definition: String,
}

pub fn no_table(table: &str) -> Error {
    let remedy = "create it on every replicaset, with the same columns";
    mismatch(format!("this replicaset's database has no table {table}; {remedy}"))
}

impl TableDescription {
    pub async fn of(connection: &Connection, table: &str) -> Result<Self> {
        let sql = "SELECT bucketry._describe(to_regclass($1))";
        let json: Option<String> = connection.value(sql, &[&table]).await?;
        Self::parse(&json.ok_or_else(|| no_table(table))?)
    }

    /// Returns, by oid, those of the tables that exist.
    pub async fn of_all(connection: &Connection, oids: &[u32]) -> Result<BTreeMap<u32, Arc<Self>>> {
        // As bytes, so that a name which is not UTF-8 affects its own table alone.
        let sql = "SELECT convert_to(bucketry._describe(relation),
                CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END::name)
            FROM unnest($1::oid[]) relation";
        let rows = connection.query(sql, &[&oids]).await?;
        let found = rows.iter().filter_map(|row| row.get::<_, Option<&[u8]>>(0));
        let parsed = found.map(|json| Self::parse(&String::from_utf8_lossy(json)));
        parsed
            .map(|description| {
                description.map(|description| (description.oid, Arc::new(description)))
            })
            .collect()
    }

    fn parse(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(|cause| Error::io("inspect a table", cause))
    }

    fn column(&self, name: &str) -> Result<PgColumn> {
        let found = self.columns.iter().find(|column| column.name == name);
        found.cloned().ok_or_else(|| no_column(&self.name, name, &self.columns))
    }

    fn columns<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Result<Vec<PgColumn>> {
        names.into_iter().map(|name| self.column(name)).collect()
    }

    pub fn shard_key(&self, names: &[String]) -> Result<Vec<PgColumn>> {
        let columns = self.columns(names)?;
        let unusable =
            |c: &&PgColumn| c.kind.field_type().is_none() || c.generated || c.name == BUCKET;
        match columns.iter().find(unusable) {
            None if columns.is_empty() => Err(Error::invalid("name a column as the shard key")),
            None => keys::check_shard_key(&columns).map(|()| columns),
            Some(PgColumn { name, sql_type, .. }) => Err(mismatch(format!(
                "{name} ({sql_type}) cannot be a shard key; choose an ordinary integer, text, varchar, bytea, boolean or uuid column"
            ))),
        }
    }

    fn primary_key(&self) -> impl Iterator<Item = &String> {
        let primary = self.indexes.iter().filter(|index| index.primary);
        primary.flat_map(|index| &index.columns).filter(|name| *name != BUCKET)
    }

    /// Returns the space that the table makes. Its key is the primary key, behind any shard key
    /// column that is not part of that.
    pub fn space(&self, name: &str, shard_key: &[String]) -> Result<SpaceDef> {
        let extra = shard_key.iter().filter(|name| self.primary_key().all(|key| key != *name));
        let columns = self.columns(extra.chain(self.primary_key()))?;
        let unusable = |c: &&PgColumn| {
            c.generated || matches!(c.kind, Kind::Float | Kind::Json | Kind::Jsonb | Kind::Array(_))
        };
        if let Some(PgColumn { name, .. }) = columns.iter().find(unusable) {
            return Err(mismatch(format!(
                "the primary key of {} holds {name}, which is generated, or a float, JSON or an array; choose another key",
                self.name
            )));
        }
        let field =
            |c: &PgColumn| Field::new(&c.name, c.kind.field_type().unwrap_or(FieldType::String));
        Ok(SpaceDef {
            key: columns.iter().map(field).collect(),
            shard_key: shard_key.to_vec(),
            table: Some(self.name.clone()),
            ..SpaceDef::new(name, Engine::Postgres, Purpose::Sharded)
        })
    }

    pub fn has_bucket_column(&self) -> bool {
        self.column(BUCKET).is_ok_and(|column| column.kind == Kind::Int && !column.generated)
    }

    pub fn check_plain(&self) -> Result<()> {
        if self.plain && !self.name.starts_with("bucketry.") {
            return Ok(());
        }
        Err(mismatch(format!(
            "{} is a view, a partition, unlogged, inherited or Bucketry's own; attach an ordinary or partitioned table",
            self.name
        )))
    }

    pub fn check_obstacles(&self) -> Result<()> {
        self.check_plain()?;
        self.obstacles.first().map_or(Ok(()), |obstacle| Err(mismatch(obstacle.clone())))
    }

    /// Fails unless the rows could move. `misplaced` counts wrong bucket ids.
    pub fn check(&self, shard_key: &[PgColumn], misplaced: u64) -> Result<()> {
        self.check_obstacles()?;
        let mut crossing = self.references.iter().filter(|key| !key.is_within_bucket());
        if let Some(ForeignKey { name, child, parent, .. }) = crossing.find(|key| key.on_partition)
        {
            return Err(mismatch(format!(
                "foreign key {name} of {child} could refer to a row of {parent} on another database; add bucket_id to it on both sides, or drop it"
            )));
        }
        self.check_prepared(shard_key, misplaced)
    }

    /// Fails if a move would leave one end of a foreign key behind.
    fn check_references(&self, attached: &BTreeSet<u32>) -> Result<()> {
        for ForeignKey { name, child, parent, roots, .. } in &self.references {
            let mut ends = [child, parent].into_iter().zip(roots);
            if let Some((other, _)) = ends.find(|(_, root)| !attached.contains(root)) {
                return Err(mismatch(format!(
                    "foreign key {name} ties {} to {other}, which is not attached; attach it",
                    self.name
                )));
            }
        }
        Ok(())
    }

    /// Says whether an index starts with `bucket_id` and then these columns.
    fn has_index(&self, then: &[PgColumn]) -> bool {
        let wanted =
            || std::iter::once(BUCKET).chain(then.iter().map(|column| column.name.as_str()));
        let mut whole = self.indexes.iter().filter(|index| index.whole);
        whole.any(|index| index.columns.iter().take(1 + then.len()).eq(wanted()))
    }

    /// Returns the same table, with each renamed key column under the name that the space has for
    /// it.
    pub fn named_as(&self, space: &SpaceDef) -> Self {
        let mut named = self.clone();
        let guarded = self.guard.iter().filter_map(|guard| guard.key.as_ref()).flatten();
        for (field, number) in space.key.iter().zip(guarded) {
            let Some((now, _)) = self.numbers.iter().find(|(_, own)| *own == number) else {
                continue;
            };
            if !self.numbers.contains_key(&field.name) {
                let indexed = named.indexes.iter_mut().flat_map(|index| &mut index.columns);
                let names = named.columns.iter_mut().map(|column| &mut column.name).chain(indexed);
                names.filter(|name| *name == now).for_each(|name| name.clone_from(&field.name));
                named.numbers.remove(now);
                named.numbers.insert(field.name.clone(), *number);
            }
        }
        named
    }

    /// Returns the numbers that PostgreSQL has for these columns, as an array. A rename keeps them.
    pub fn numbers_of<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> String {
        let numbers = names.into_iter().filter_map(|name| self.numbers.get(name));
        format!("{{{}}}", list(numbers, i16::to_string))
    }

    /// Returns the space under the names that the table and its key have now, where those are new.
    fn renamed(&self, space: &SpaceDef, named: &Self) -> Option<SpaceDef> {
        let mut renamed = SpaceDef { table: Some(self.name.clone()), ..space.clone() };
        let fields = renamed.key.iter_mut().map(|field| &mut field.name);
        for name in fields.chain(&mut renamed.shard_key) {
            let place = named.columns.iter().position(|column| column.name == *name)?;
            name.clone_from(&self.columns[place].name);
        }
        (renamed != *space).then_some(renamed)
    }

    /// Fails if calls could not use the table. `attached` has every attached table.
    pub fn table(
        &self,
        space: &Arc<SpaceDef>,
        version: &str,
        attached: &BTreeSet<u32>,
    ) -> Result<PgTable> {
        let named = self.named_as(space);
        let shard_key = named.shard_key(&space.shard_key)?;
        let obstacle = named.check(&shard_key, 0).and_then(|()| self.check_references(attached));
        if !self.has_bucket_column() || named.space(&space.name, &space.shard_key)?.key != space.key
        {
            obstacle?;
            let (name, key) = (&self.name, list(&space.key, |f| format!("{} {}", f.name, f.kind)));
            return Err(mismatch(format!(
                "the key of {name} must be ({key}), as when it was attached; change it back, or drop the space and attach the table again"
            )));
        }
        let stored = || self.columns.iter().zip(&named.columns).filter(|(own, _)| !own.generated);
        let fields = stored().map(|(_, column)| column).filter(|column| column.name != BUCKET);
        // Both ends of a move have the same columns, whatever their spaces call them.
        let by_name =
            BTreeMap::from_iter(stored().map(|(own, column)| (&own.name, column.clone())));
        let key = named.columns(space.key.iter().map(|field| &field.name))?;
        let order = Some(named.columns(named.primary_key())?).filter(|order| !order.is_empty());
        let generated = self.columns.iter().filter(|c| c.generated).map(|c| c.name.clone());
        Ok(PgTable {
            space: space.clone(),
            name: self.name.clone(),
            columns: by_name.into_values().collect(),
            ordered: order.as_ref().is_some_and(|order| named.has_index(order)),
            order: order.unwrap_or_else(|| key.clone()),
            key,
            attached: Some(Attached {
                oid: self.oid,
                attributes: self.attributes,
                shape: self.shape.clone(),
                version: version.to_owned(),
                storage: self.storage.clone(),
                fields: fields.cloned().collect(),
                generated: generated.collect(),
                renamed: self.renamed(space, &named),
                obstacle: obstacle.err(),
            }),
        })
    }
}

impl ForeignKey {
    fn is_within_bucket(&self) -> bool {
        self.child_columns.iter().zip(&self.parent_columns).any(|(a, b)| a == BUCKET && b == BUCKET)
    }
}
