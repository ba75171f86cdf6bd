//! The table behind a space.
//!
//! A created space keeps rows as they came, in `(bucket_id, key, row, index_0, ...)`. An attached
//! one maps its columns to fields, leaving out `bucket_id` and generated columns.

use std::borrow::Cow;
use std::error::Error as StdError;
use std::sync::Arc;

use bucketry_core::msgpack::{self, Reader, Token, Write};
use bucketry_core::space::{Engine, SpaceDef, marker_space};
use bucketry_core::{BucketId, Error, ErrorKind, Result, key};
use bytes::BytesMut;
use serde::Deserialize;
use tokio_postgres::types::{Format, FromSql, IsNull, ToSql, Type, to_sql_checked};

use super::keys::CATALOG;
use super::values::{Kind, text_of};

pub const BUCKET: &str = "bucket_id";

#[derive(Clone, Debug, Deserialize)]
pub struct Column {
    pub name: String,
    pub quoted: String,
    #[serde(rename = "type")]
    pub sql_type: String,
    /// The type without domains and modifiers, such as a length.
    pub base_type: String,
    pub domain: bool,
    /// Where the base type's comparisons are. Quoted.
    pub operator_schema: String,
    pub kind: Kind,
    /// Even the base type may round or cut a value that it reads.
    pub rounds: bool,
    /// The collation or the index by which texts of different bytes are equal.
    pub equated_by: Option<String>,
    /// The database's encoding puts characters in the order that UTF-8 does.
    pub sorts_as_utf8: bool,
    /// Its binary form means the same on another server.
    pub portable: bool,
    pub generated: bool,
    /// An identity that cannot be updated.
    pub fixed: bool,
    pub sequence: Option<String>,
}

impl Column {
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
            fixed: false,
            sequence: None,
        }
    }

    /// SQL for the value in table `t` as its type prints it. A cast to `text` may give something else.
    pub fn text(&self) -> String {
        match self.portable {
            true => {
                format!("CASE num_nulls(t.{0}) WHEN 0 THEN format('%s', t.{0}) END", self.quoted)
            }
            false => format!("bucketry._text(t.{})", self.quoted),
        }
    }
}

pub struct Table {
    pub space: Arc<SpaceDef>,
    /// Qualified and quoted.
    pub name: String,
    /// Those that a move carries, by name.
    pub columns: Vec<Column>,
    /// Those that the space's key stands for.
    pub key: Vec<Column>,
    /// The order in which a bucket is copied.
    pub order: Vec<Column>,
    /// An index gives that order.
    pub ordered: bool,
    pub attached: Option<Attached>,
}

pub struct Attached {
    pub oid: u32,
    /// Rises when a column is added.
    pub attributes: i16,
    pub shape: String,
    /// Changes with any DDL that touches the table.
    pub version: String,
    /// Changes when rows may have been written past the guard.
    pub storage: String,
    /// Those that a row shows.
    pub fields: Vec<Column>,
    pub generated: Vec<String>,
    /// Why its rows cannot move.
    pub obstacle: Option<Error>,
    /// The space under the new names of its table and key.
    pub renamed: Option<SpaceDef>,
}

/// The unquoted name of a created space's table, in the schema `bucketry`.
pub fn own_name(space: &SpaceDef) -> String {
    if space.is_local() { space.name.clone() } else { format!("_space_{}", space.id) }
}

/// A marker is also stored as JSON, for those who read the change log without Bucketry.
pub fn is_marker(space: &SpaceDef) -> bool {
    space.is_local() && space.name == marker_space(Engine::Postgres)
}

pub fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn list<T>(items: impl IntoIterator<Item = T>, each: impl FnMut(T) -> String) -> String {
    items.into_iter().map(each).collect::<Vec<_>>().join(", ")
}

pub fn names(columns: &[Column]) -> String {
    list(columns, |column| column.quoted.clone())
}

impl Table {
    pub fn created(space: Arc<SpaceDef>) -> Self {
        let bytes = |name: String| Column::own(name, "bytea");
        let key = vec![bytes("key".into())];
        let mut columns = vec![Column::own(BUCKET.into(), "integer"), key[0].clone()];
        columns.push(bytes("row".into()));
        columns.extend((0..space.indexes.len()).map(|index| bytes(format!("index_{index}"))));
        columns.extend(is_marker(&space).then(|| Column::own("marker".into(), "text")));
        let name = format!("bucketry.{}", quote(&own_name(&space)));
        Self { space, name, columns, order: key.clone(), key, ordered: true, attached: None }
    }

    /// Picks one row of table `t` by `$1`, the bucket, and from `$2` on, the key.
    pub fn by_key(&self) -> String {
        let each = |(column, n): (&Column, _)| format!(" AND {}", column.equals(&format!("${n}")));
        format!(
            "t.{BUCKET} = $1::integer{}",
            self.key.iter().zip(2..).map(each).collect::<String>()
        )
    }

    /// The parameters for [`by_key`](Self::by_key).
    pub fn key_params(&self, bucket: BucketId, stored: &[u8]) -> Result<Vec<Param>> {
        Ok(std::iter::once(Param::text(bucket)).chain(self.key_parts(stored)?).collect())
    }

    /// A value for each key column; or, given a key's first parts, for the first few.
    pub fn key_parts(&self, stored: &[u8]) -> Result<Vec<Param>> {
        let mut parts = Vec::new();
        match self.attached {
            None => parts.push(Ok(Param::Binary(stored.to_vec()))),
            Some(_) => key::visit(stored, |part, _| parts.push(text_of(part).map(Param::Text)))?,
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

/// The stored key of an attached table's row, which plain SQL may have written past the limits.
pub fn key_of(space: &SpaceDef, row: &[u8]) -> Result<Vec<u8>> {
    let mut stored = Vec::with_capacity(16);
    for field in &space.key {
        let value = msgpack::field(row, &field.name)?;
        key::push(&mut stored, value.map_or(Ok(Token::Nil), |value| Reader::new(value).token())?);
    }
    Ok(stored)
}

/// A value of any type, which the server reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Param {
    Null,
    Text(String),
    Binary(Vec<u8>),
}

impl Param {
    pub fn text(value: impl ToString) -> Self {
        Self::Text(value.to_string())
    }
}

pub fn refs(params: &[Param]) -> Vec<&(dyn ToSql + Sync)> {
    params.iter().map(|param| param as _).collect()
}

type Failure = Box<dyn StdError + Sync + Send>;

impl ToSql for Param {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Failure> {
        out.extend_from_slice(match self {
            Self::Null => return Ok(IsNull::Yes),
            Self::Text(text) => text.as_bytes(),
            Self::Binary(bytes) => bytes,
        });
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        // A type without a binary form refuses even a null in that format.
        if matches!(self, Self::Binary(_)) { Format::Binary } else { Format::Text }
    }

    to_sql_checked!();
}

/// The binary form of a value of any type.
pub struct Raw<'a>(pub &'a [u8]);

impl<'a> FromSql<'a> for Raw<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, Failure> {
        Ok(Self(raw))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

/// Sizes the batches of a read that is limited in bytes, by the rows seen so far.
#[derive(Clone, Copy, Default)]
pub struct Gauge {
    rows: usize,
    bytes: usize,
}

impl Gauge {
    pub fn saw(&mut self, bytes: usize) {
        self.rows += 1;
        self.bytes += bytes;
    }

    pub fn row_bytes(&self) -> usize {
        self.bytes.checked_div(self.rows).unwrap_or(128).max(1)
    }

    pub fn rows_for(&self, bytes: usize) -> usize {
        let trusted = (self.rows * 64).clamp(64, 100_000);
        bytes.div_ceil(self.row_bytes()).clamp(1, trusted)
    }
}
