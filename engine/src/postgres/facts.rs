//! What PostgreSQL's catalog says of an application's table, and what the table lacks.

use std::sync::Arc;

use bucketry_protocol::space::{Engine, Field, FieldType, Purpose, SpaceDef};
use bucketry_protocol::sql::Connection;
use bucketry_protocol::{Error, ErrorKind, Result};
use serde::Deserialize;

use super::table::{Attached, BUCKET, Column, Table, list, names, quote};
use super::values::Kind;

/// As `bucketry._inspect` gives them.
#[derive(Deserialize)]
pub struct Facts {
    pub name: String,
    oid: u32,
    plain: bool,
    owned: bool,
    user: String,
    attributes: i16,
    shape: String,
    pub published: bool,
    columns: Vec<Column>,
    /// The table, and its partitions.
    pub parts: Vec<Part>,
    indexes: Vec<Index>,
    references: Vec<Reference>,
}

#[derive(Deserialize)]
pub struct Part {
    pub name: String,
    identified: bool,
    /// The functions of Bucketry's enabled triggers.
    pub guards: Vec<String>,
}

#[derive(Deserialize)]
struct Index {
    name: String,
    columns: Vec<String>,
    primary: bool,
    unique: bool,
    whole: bool,
    constraint: Option<String>,
    definition: String,
}

#[derive(Deserialize)]
struct Reference {
    name: String,
    child: String,
    parent: String,
    child_columns: Vec<String>,
    parent_columns: Vec<String>,
    definition: String,
}

pub fn unfit(message: String) -> Error {
    Error::of(ErrorKind::SchemaMismatch, message)
}

fn has_bucket(columns: &[String]) -> bool {
    columns.iter().any(|name| name == BUCKET)
}

/// The SQL for the bucket of a row, whose columns are reached through `prefix`.
pub fn bucket_expression(shard_key: &[Column], prefix: &str) -> String {
    let parts = shard_key.iter().map(|column| format!("{prefix}{}", column.quoted));
    match parts.collect::<Vec<_>>().as_slice() {
        [only] => format!("bucketry.bucket_id({only})"),
        parts => {
            format!(
                "bucketry.bucket_id(bucketry.key_part({}))",
                parts.join(") || bucketry.key_part(")
            )
        }
    }
}

impl Facts {
    pub async fn of(connection: &Connection, table: &str) -> Result<Self> {
        let sql = "SELECT bucketry._inspect(to_regclass($1))";
        let json: Option<String> = connection.value(sql, &[&table]).await?;
        let json = json.ok_or_else(|| {
            let remedy = "create it on every replicaset, with the same columns";
            unfit(format!("this replicaset's database has no table {table}; {remedy}"))
        })?;
        serde_json::from_str(&json).map_err(|cause| Error::io(format!("inspect {table}"), cause))
    }

    fn column(&self, name: &str) -> Result<Column> {
        self.columns.iter().find(|column| column.name == name).cloned().ok_or_else(|| {
            let known = names(&self.columns);
            unfit(format!("table {} has no column {name:?}; its columns are {known}", self.name))
        })
    }

    fn columns<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Result<Vec<Column>> {
        names.into_iter().map(|name| self.column(name)).collect()
    }

    pub fn shard_key(&self, names: &[String]) -> Result<Vec<Column>> {
        let columns = self.columns(names)?;
        let unusable =
            |c: &&Column| c.kind.field_type().is_none() || c.generated || c.name == BUCKET;
        match columns.iter().find(unusable) {
            None if columns.is_empty() => Err(Error::invalid("name a column as the shard key")),
            None => super::keys::check_shard_key(&columns).map(|()| columns),
            Some(Column { name, sql_type, .. }) => Err(unfit(format!(
                "{name} ({sql_type}) cannot be a shard key; choose an ordinary integer, text, varchar, bytea, boolean or uuid column"
            ))),
        }
    }

    fn primary_key(&self) -> impl Iterator<Item = &String> {
        let primary = self.indexes.iter().filter(|index| index.primary);
        primary.flat_map(|index| &index.columns).filter(|name| *name != BUCKET)
    }

    /// The space that the table makes. Its key is the primary key, behind any shard key column
    /// that is not part of that.
    pub fn space(&self, name: &str, shard_key: &[String]) -> Result<SpaceDef> {
        let extra = shard_key.iter().filter(|name| self.primary_key().all(|key| key != *name));
        let columns = self.columns(extra.chain(self.primary_key()))?;
        let unusable = |c: &&Column| {
            c.generated || matches!(c.kind, Kind::Float | Kind::Json | Kind::Jsonb | Kind::Array(_))
        };
        if let Some(Column { name, .. }) = columns.iter().find(unusable) {
            return Err(unfit(format!(
                "the primary key of {} holds {name}, which is generated, or a float, JSON or an array; choose another key",
                self.name
            )));
        }
        let field =
            |c: &Column| Field::new(&c.name, c.kind.field_type().unwrap_or(FieldType::String));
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

    /// Fails with the SQL that would make the table fit. `misplaced` counts wrong bucket ids.
    pub fn check(&self, shard_key: &[Column], misplaced: u64) -> Result<()> {
        let name = &self.name;
        if !self.plain || name.starts_with("bucketry.") {
            return Err(unfit(format!(
                "{name} is a view, a partition, unlogged, inherited or Bucketry's own; attach an ordinary or partitioned table"
            )));
        }
        let mut sql = self.mend_column(shard_key, misplaced);
        sql.extend(self.mend_keys(shard_key));
        if !self.owned {
            sql.push(format!(
                "-- Bucketry's role must own the table\nALTER TABLE {name} OWNER TO {}",
                self.user
            ));
        }
        for part in self.parts.iter().filter(|part| !part.identified) {
            let why = "-- feeds need the old row of each change";
            sql.push(format!("{why}\nALTER TABLE {} REPLICA IDENTITY FULL", part.name));
        }
        if sql.is_empty() {
            return Ok(());
        }
        Err(unfit(format!(
            "table {name} is not ready to be sharded; run this SQL:\n{};",
            sql.join(";\n")
        )))
    }

    fn mend_column(&self, shard_key: &[Column], misplaced: u64) -> Vec<String> {
        let (name, bucket) = (&self.name, bucket_expression(shard_key, ""));
        let fill = format!(
            "UPDATE {name} SET bucket_id = {bucket} WHERE bucket_id IS DISTINCT FROM {bucket}"
        );
        let add =
            format!("-- each row needs its bucket, in a plain integer column\nALTER TABLE {name}");
        match self.column(BUCKET) {
            Err(_) => vec![format!("{add} ADD COLUMN bucket_id integer"), fill],
            Ok(column) if column.generated => {
                vec![format!("{add} ALTER bucket_id DROP EXPRESSION"), fill]
            }
            Ok(column) if column.kind != Kind::Int => {
                vec![format!("{add} ALTER bucket_id TYPE integer USING {bucket}")]
            }
            Ok(_) if misplaced > 0 => {
                vec![format!(
                    "-- {misplaced} rows have a wrong bucket_id, or a null shard key\n{fill}"
                )]
            }
            Ok(_) => Vec::new(),
        }
    }

    /// Foreign keys stand on unique keys, so they go first and come back last.
    fn mend_keys(&self, shard_key: &[Column]) -> Vec<String> {
        let name = &self.name;
        let loose = self.references.iter().filter(|reference| !reference.is_within_bucket());
        let mut sql: Vec<_> = loose.clone().flat_map(|reference| reference.undo(name)).collect();
        let why = "-- a unique key must hold bucket_id, and so must an ON CONFLICT that names it";
        let widened =
            self.indexes.iter().filter(|index| index.unique && !has_bucket(&index.columns));
        for Index { name: index, constraint, definition, .. } in widened.clone() {
            let (head, rest) = definition.split_at(definition.find(" USING ").unwrap_or(0));
            let added = if head == "EXCLUDE" { "(bucket_id WITH =, " } else { "(bucket_id, " };
            let definition =
                format!("{}{}", head.replace(" ON ONLY ", " ON "), rest.replacen('(', added, 1));
            sql.extend(
                (head == "EXCLUDE").then(|| "CREATE EXTENSION IF NOT EXISTS btree_gist".into()),
            );
            sql.push(match constraint {
                Some(key) => format!(
                    "{why}\nALTER TABLE {name} DROP CONSTRAINT {key}, ADD CONSTRAINT {key} {definition}"
                ),
                None => format!("{why}\nDROP INDEX {index};\n{definition}"),
            });
        }
        if widened.clone().any(|index| index.primary) {
            let key = list(self.primary_key(), |column| quote(column));
            sql.push(format!(
                "-- for statements that name no bucket\nCREATE INDEX ON {name} ({key})"
            ));
        }
        if !self.indexes.iter().any(|index| index.primary) {
            let why = "-- rows need a primary key; add the columns that make it unique";
            sql.push(format!(
                "{why}\nALTER TABLE {name} ADD PRIMARY KEY (bucket_id, {})",
                names(shard_key)
            ));
        } else if !{ widened }.any(|index| index.primary) && !self.has_index(&[]) {
            let key: String = self.primary_key().map(|name| format!(", {}", quote(name))).collect();
            sql.push(format!(
                "-- moves find rows by bucket\nCREATE INDEX ON {name} (bucket_id{key})"
            ));
        }
        sql.extend(loose.map(|reference| reference.redo(name)));
        sql
    }

    /// Whether an index starts with `bucket_id` and then these columns.
    fn has_index(&self, then: &[Column]) -> bool {
        let wanted =
            || std::iter::once(BUCKET).chain(then.iter().map(|column| column.name.as_str()));
        let mut whole = self.indexes.iter().filter(|index| index.whole);
        whole.any(|index| index.columns.iter().take(1 + then.len()).eq(wanted()))
    }

    /// `attached` names every attached table.
    pub fn table(&self, space: &Arc<SpaceDef>, attached: &[&str]) -> Result<Table> {
        if self.space(&space.name, &space.shard_key)?.key != space.key {
            let (name, key) = (&self.name, list(&space.key, |f| format!("{} {}", f.name, f.kind)));
            return Err(unfit(format!(
                "the key of {name} must be ({key}), as when it was attached"
            )));
        }
        let mut columns = self.columns.clone();
        columns.retain(|column| !column.generated);
        let fields = columns.iter().filter(|column| column.name != BUCKET).cloned().collect();
        columns.sort_by(|a, b| a.name.cmp(&b.name));
        let key = self.columns(space.key.iter().map(|field| &field.name))?;
        let order = Some(self.columns(self.primary_key())?).filter(|order| !order.is_empty());
        let mut linked = self.references.iter().flat_map(|link| [&link.child, &link.parent]);
        let tie = linked.find(|table| !attached.contains(&table.as_str())).map(|other| {
            unfit(format!(
                "a foreign key ties {} to {other}, which is not attached; attach it",
                self.name
            ))
        });
        let generated =
            self.columns.iter().filter(|c| c.generated).map(|c| c.name.clone()).collect();
        let (oid, attributes, shape) = (self.oid, self.attributes, self.shape.clone());
        Ok(Table {
            space: space.clone(),
            name: self.name.clone(),
            columns,
            ordered: order.as_ref().is_some_and(|order| self.has_index(order)),
            order: order.unwrap_or_else(|| key.clone()),
            key,
            attached: Some(Attached { oid, attributes, shape, fields, generated, tie }),
        })
    }
}

impl Reference {
    fn is_within_bucket(&self) -> bool {
        self.child_columns.iter().zip(&self.parent_columns).any(|(a, b)| a == BUCKET && b == BUCKET)
    }

    /// A table that refers to `table` takes its bucket ids from it.
    fn undo(&self, table: &str) -> Vec<String> {
        let Self { name, child, parent, .. } = self;
        let why = "-- a foreign key must hold bucket_id on both sides";
        let mut sql = vec![format!("{why}\nALTER TABLE {child} DROP CONSTRAINT {name}")];
        if child != table {
            let own = list(&self.child_columns, |name| format!("c.{}", quote(name)));
            let theirs = list(&self.parent_columns, |name| format!("p.{}", quote(name)));
            sql.push(format!("ALTER TABLE {child} ADD COLUMN IF NOT EXISTS bucket_id integer"));
            sql.push(format!(
                "UPDATE {child} c SET bucket_id = p.bucket_id FROM {parent} p WHERE ({own}) = ({theirs})"
            ));
        }
        sql
    }

    fn redo(&self, table: &str) -> String {
        let Self { name, child, parent, definition, .. } = self;
        let cleared = list(&self.child_columns, |name| quote(name));
        let definition = (definition.replacen('(', "(bucket_id, ", 1))
            .replacen(&format!("{parent}("), &format!("{parent}(bucket_id, "), 1)
            .replace("ON DELETE SET NULL", &format!("ON DELETE SET NULL ({cleared})"));
        let note = match parent == table {
            true => String::new(),
            false => format!(
                "-- prepare {parent} first; if it is not to be sharded, leave this key out\n"
            ),
        };
        format!("{note}ALTER TABLE {child} ADD CONSTRAINT {name} {definition}")
    }
}
