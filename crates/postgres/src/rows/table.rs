//! The table behind a space.
//!
//! A created space keeps rows as they came, in `(bucket_id, key, row, index_0, ...)`. An attached
//! one maps its columns to fields, leaving out generated columns, and `bucket_id` if that is ours.

use std::borrow::Cow;
use std::sync::Arc;

use bucketry_core::msgpack::{self, Reader, Token, Write};
use bucketry_core::space::{
    Engine, FieldType, PARENT_KEY, Purpose, ROW_DIGEST, SpaceDef, marker_space,
};
use bucketry_core::{BucketId, Error, ErrorKind, Result, key, limits};
use serde::Deserialize;

use super::bucket::BucketExpression;
use super::params::Param;
use super::values::{Kind, text_of};

pub const BUCKET: &str = "bucket_id";
pub const CATALOG: &str = "pg_catalog";

#[derive(Clone, Debug, Deserialize)]
pub struct PgColumn {
    pub name: String,
    pub quoted: String,
    #[serde(rename = "type")]
    pub sql_type: String,
    /// The type without domains and modifiers, such as a length.
    pub base_type: String,
    pub domain: bool,
    /// The base type's comparisons are in this schema, whose name is quoted.
    pub operator_schema: String,
    pub kind: Kind,
    /// Even the base type may round or cut a value that it reads.
    pub rounds: bool,
    /// This collation or index takes texts of different bytes as equal.
    pub equated_by: Option<String>,
    /// The database's encoding puts characters in the order that UTF-8 does.
    pub sorts_as_utf8: bool,
    /// Its binary form means the same on another server.
    pub portable: bool,
    pub generated: bool,
    pub nullable: bool,
    /// Its default is a number from a sequence or a new uuid, which no two databases give out.
    pub is_drawn: bool,
    /// The column is an identity that cannot be updated.
    pub fixed: bool,
    pub sequence: Option<String>,
    /// This is no column, but the digest of a table of this shape and with these columns.
    #[serde(skip)]
    pub digest: Option<(u32, Vec<String>)>,
}

impl PgColumn {
    fn own(name: String, sql_type: &str) -> Self {
        Self {
            quoted: format!("\"{name}\""),
            name,
            sql_type: sql_type.into(),
            base_type: sql_type.into(),
            domain: false,
            operator_schema: CATALOG.into(),
            kind: sql_type.to_owned().into(),
            rounds: false,
            equated_by: None,
            sorts_as_utf8: true,
            portable: true,
            generated: false,
            nullable: false,
            is_drawn: false,
            fixed: false,
            sequence: None,
            digest: None,
        }
    }

    pub fn digest(shape: u32, columns: Vec<String>) -> Self {
        Self { digest: Some((shape, columns)), ..Self::own(ROW_DIGEST.into(), "bytea") }
    }

    /// Makes the column that a child gets for its parent's shard key.
    pub fn parent_key(kind: FieldType) -> Self {
        let (sql_type, kind) = match kind {
            FieldType::Int => ("bigint", Kind::Int),
            FieldType::Uuid => ("uuid", Kind::Uuid),
            FieldType::Bytes => ("bytea", Kind::Bytes),
            FieldType::Bool => ("boolean", Kind::Bool),
            _ => ("text", Kind::Text),
        };
        Self { kind, nullable: true, ..Self::own(PARENT_KEY.into(), sql_type) }
    }

    /// Returns SQL for the column's value. `row` is a prefix, such as `t.`.
    pub fn of(&self, row: &str) -> String {
        match &self.digest {
            None => format!("{row}{}", self.quoted),
            Some((shape, columns)) => {
                format!(
                    "bucketry._digest({shape}, ROW({}))",
                    list(columns, |it| format!("{row}{it}"))
                )
            }
        }
    }

    /// Returns SQL for the value in table `t` as its type prints it. A cast to `text` may give
    /// something else.
    pub fn text(&self) -> String {
        match self.portable {
            true => {
                format!("CASE num_nulls(t.{0}) WHEN 0 THEN format('%s', t.{0}) END", self.quoted)
            }
            false => format!("bucketry._text(t.{})", self.quoted),
        }
    }
}

pub struct PgTable {
    pub space: Arc<SpaceDef>,
    /// The name is qualified and quoted.
    pub name: String,
    /// A move carries these columns, which are sorted by name.
    pub columns: Vec<PgColumn>,
    /// The space's key stands for these columns.
    pub key: Vec<PgColumn>,
    /// A bucket is copied in the order of these columns.
    pub order: Vec<PgColumn>,
    /// An index gives that order.
    pub ordered: bool,
    pub attached: Option<Attached>,
}

pub struct Attached {
    pub oid: u32,
    pub is_partitioned: bool,
    /// This count rises when a column is added.
    pub attributes: i16,
    pub shape: String,
    /// The version changes with any DDL that touches the table.
    pub version: String,
    /// This text changes when rows may have been written past the guard.
    pub storage: String,
    /// A row shows these columns as its fields.
    pub fields: Vec<PgColumn>,
    pub generated: Vec<String>,
    /// This says why the table's rows cannot move.
    pub obstacle: Option<Error>,
    /// After a rename, this is the space under the new names of its table and key.
    pub renamed: Option<SpaceDef>,
    /// A table with the column `bucket_id` has none.
    pub expression: Option<BucketExpression>,
    pub missing_index: Option<IndexDefinition>,
}

pub struct IndexDefinition {
    /// The index's name ends with this.
    pub suffix: String,
    /// This follows the table's name in `CREATE INDEX`.
    pub sql: String,
}

/// Returns the unquoted name of a created space's table, in the schema `bucketry`.
pub fn own_name(space: &SpaceDef) -> String {
    if space.purpose == Purpose::Local {
        space.name.clone()
    } else {
        format!("_space_{}", space.id)
    }
}

/// A marker is also stored as JSON, for those who read the change log without Bucketry.
pub fn is_marker(space: &SpaceDef) -> bool {
    space.is_local() && space.name == marker_space(Engine::Postgres)
}

pub fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Returns a string constant that no setting reads otherwise.
pub fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

pub fn list<T>(items: impl IntoIterator<Item = T>, each: impl FnMut(T) -> String) -> String {
    items.into_iter().map(each).collect::<Vec<_>>().join(", ")
}

pub fn names(columns: &[PgColumn]) -> String {
    list(columns, |column| column.quoted.clone())
}

pub fn mismatch(message: String) -> Error {
    Error::of(ErrorKind::SchemaMismatch, message)
}

pub fn no_column(table: &str, name: &str, columns: &[PgColumn]) -> Error {
    mismatch(format!("table {table} has no column {name:?}; its columns are {}", names(columns)))
}

impl PgTable {
    pub fn created(space: Arc<SpaceDef>) -> Self {
        let bytes = |name: String| PgColumn::own(name, "bytea");
        let key = vec![bytes("key".into())];
        let mut columns = vec![PgColumn::own(BUCKET.into(), "integer"), key[0].clone()];
        columns.push(bytes("row".into()));
        columns.extend((0..space.indexes.len()).map(|index| bytes(format!("index_{index}"))));
        columns.extend(is_marker(&space).then(|| PgColumn::own("marker".into(), "text")));
        let name = format!("bucketry.{}", quote(&own_name(&space)));
        Self { space, name, columns, order: key.clone(), key, ordered: true, attached: None }
    }

    pub fn is_partitioned(&self) -> bool {
        self.attached.as_ref().is_some_and(|attached| attached.is_partitioned)
    }

    /// Picks a row of table `t` by `$1`, the bucket, and from `$2` on, the key.
    pub fn by_key(&self, bucket: BucketId) -> String {
        self.by_key_in(bucket, |part| format!("${}", part + 2))
    }

    /// `value` gives SQL for each part of the key.
    pub fn by_key_in(&self, bucket: BucketId, value: impl Fn(usize) -> String) -> String {
        let each = |(part, column): (usize, &PgColumn)| match (value(part), part) {
            (value, 0) if self.has_null_keys(bucket) => {
                format!(
                    " AND ({} OR num_nulls({}, {value}) = 2)",
                    column.equals(&value),
                    column.of("t.")
                )
            }
            (value, _) => format!(" AND {}", column.equals(&value)),
        };
        self.in_bucket() + &String::from_iter(self.key.iter().enumerate().map(each))
    }

    /// Returns the parameters for [`by_key`](Self::by_key).
    pub fn key_params(&self, bucket: BucketId, stored: &[u8]) -> Result<Vec<Param>> {
        Ok(std::iter::once(Param::text(bucket)).chain(self.key_parts(stored)?).collect())
    }

    /// Returns a value for each key column, or for as many as a key's prefix has.
    pub fn key_parts(&self, stored: &[u8]) -> Result<Vec<Param>> {
        let mut parts = Vec::new();
        match self.attached {
            None => parts.push(Ok(Param::Binary(stored.to_vec()))),
            Some(_) => key::visit(stored, |part, _| {
                parts.push(if part == Token::Nil {
                    Ok(Param::Null)
                } else {
                    text_of(part).map(Param::Text)
                })
            })?,
        }
        parts.into_iter().collect()
    }

    pub fn changed(&self) -> Error {
        Error::of(ErrorKind::Busy, format!("the columns of {} have changed; try again", self.name))
    }
}

/// Builds a row from each column's name, kind and text.
pub fn pack_row<'a>(
    fields: impl ExactSizeIterator<Item = (&'a str, &'a Kind, Option<Cow<'a, str>>)>,
) -> Vec<u8> {
    let mut row = Vec::with_capacity(256);
    row.map(fields.len());
    for (name, kind, text) in fields {
        row.str(name);
        match text {
            Some(text) => kind.pack(&mut row, &text),
            None => drop(row.nil()),
        }
    }
    row
}

/// Returns the stored key of an attached table's row, which plain SQL may have written past the
/// limits. A table with no key needs the row's digest.
pub fn key_of(space: &SpaceDef, row: &[u8], digest: Option<&[u8]>) -> Result<Vec<u8>> {
    let mut stored = Vec::with_capacity(16);
    for field in &space.key[..space.key.len() - usize::from(digest.is_some())] {
        let value = msgpack::field(row, &field.name)?;
        key::push(&mut stored, value.map_or(Ok(Token::Nil), |value| Reader::new(value).token())?);
    }
    digest.into_iter().for_each(|digest| key::push(&mut stored, Token::Bin(digest)));
    // PostgreSQL compresses index entries, so plain SQL can store a key that no page can carry.
    limits::check_size("key", stored.len(), u16::MAX.into())
        .map_err(|it| it.within(&space.name))?;
    Ok(stored)
}
