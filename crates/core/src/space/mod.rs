//! Spaces, and how a row yields its key, bucket and index entries.
//!
//! Rows stay encoded. Only key and index fields have declared types, so only those are read, checked
//! and brought into one canonical form. Routers and members both go through this module, which is
//! why they agree on a row's bucket.

mod canonical;
mod declaration;
mod index;
mod query;
mod shard_key;

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

pub use canonical::canonical_key;
pub use declaration::Space;
pub use index::{EXPIRY_INDEX, Index, IndexState};
pub use query::{Bounds, Query};
use serde::{Deserialize, Serialize};
pub use shard_key::{ShardKey, encode_shard_key};

use crate::hash::{BucketHash, Hasher};
use crate::msgpack::{self, Reader, Token, UUID_EXTENSION};
use crate::{BucketId, Error, Result, SHARED_BUCKET, SpaceId, key, limits};

/// The type of a key or index field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FieldType {
    /// Any integer from `i64::MIN` to `u64::MAX`.
    Int,
    /// Text, ordered by its bytes.
    String,
    /// Binary data, such as a `Vec<u8>`.
    Bytes,
    /// `false`, then `true`.
    Bool,
    /// A UUID, such as a `uuid::Uuid`. It is stored as MessagePack extension 2.
    Uuid,
}

impl fmt::Display for FieldType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for FieldType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let all = [Self::Int, Self::String, Self::Bytes, Self::Bool, Self::Uuid];
        all.into_iter().find(|kind| kind.to_string() == name).ok_or_else(|| {
            Error::invalid(format!(
                "{name:?} is not a field type; use string, int, bytes, bool or uuid"
            ))
        })
    }
}

/// Where a space keeps its rows. Displays as `memory`, `disk` or `postgres`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Engine {
    /// In memory, made durable by the log and checkpoints.
    Memory,
    /// In an LSM tree on disk, behind a cache.
    Disk,
    /// In a PostgreSQL table.
    Postgres,
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Memory => "memory",
            Self::Disk => "disk",
            Self::Postgres => "postgres",
        })
    }
}

/// The local space in which the built-in trigger marks an engine's move transactions.
pub fn marker_space(engine: Engine) -> &'static str {
    match engine {
        Engine::Memory => "_rebalancing_memory",
        Engine::Disk => "_rebalancing_disk",
        Engine::Postgres => "_rebalancing_postgres",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    pub kind: FieldType,
}

impl Field {
    pub fn new(name: impl Into<String>, kind: FieldType) -> Self {
        Self { name: name.into(), kind }
    }

    /// Checks a value against the field's type. Lua has no bytes, so a string passes for them.
    pub fn accept<'a>(&self, value: Token<'a>) -> Result<Token<'a>> {
        match (self.kind, value) {
            (FieldType::Int, Token::Int(_))
            | (FieldType::String, Token::Str(_))
            | (FieldType::Bool, Token::Bool(_)) => Ok(value),
            (FieldType::Bytes, Token::Bin(bytes) | Token::Str(bytes)) => Ok(Token::Bin(bytes)),
            (FieldType::Uuid, Token::Ext(UUID_EXTENSION, bytes)) if bytes.len() == 16 => Ok(value),
            _ => Err(Error::invalid(format!(
                "field {:?} holds {}, but is declared with type {}; give it such a value",
                self.name,
                value.type_name(),
                self.kind
            ))),
        }
    }

    fn in_row<'a>(&self, row: &'a [u8]) -> Result<Token<'a>> {
        msgpack::field(row, &self.name)?.map_or(Ok(Token::Nil), |value| Reader::new(value).token())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// A user's rows, in the buckets.
    Sharded,
    /// An application's table, which is whole on every database.
    Shared,
    /// Stays on its replicaset.
    Local,
    /// Lives in bucket 0.
    Catalog,
    /// One version of a view.
    View,
    /// Bucketry's own rows about a bucket, which move with it. Their keys do not tell the bucket.
    Internal,
    /// Stays on its replicaset, and follows a [shared](SpaceDef::shared) space.
    Copy,
}

/// The column in which a child table has its parent's shard key.
pub const PARENT_KEY: &str = "bucketry_key";
/// The last key field of a table that has no key. It is a digest of the row, and no row shows it.
pub const ROW_DIGEST: &str = "bucketry_row";

/// What the user has accepted for a table that is sharded as it is, with no column for its bucket.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Adopted {
    /// Rows with no tenant form one tenant.
    pub null_tenant: bool,
    /// These unique indexes hold within each database only.
    pub unique_per_database: BTreeSet<String>,
    /// Only the table that holds the tenants has this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenants: Option<Tenants>,
}

/// How an adoption has found the tenant in other tables, so that new ones are sorted alike.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenants {
    pub column: Option<String>,
}

/// A space as the catalog keeps it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpaceDef {
    /// 0 until the catalog has given one.
    pub id: SpaceId,
    pub name: String,
    pub engine: Engine,
    pub purpose: Purpose,
    pub key: Vec<Field>,
    /// Empty means every key field.
    pub shard_key: Vec<String>,
    pub indexes: Vec<Index>,
    pub rewritable: bool,
    /// The application's own table, if the space was attached and not created.
    pub table: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adopted: Option<Adopted>,
    /// All rows are in [`SHARED_BUCKET`], and every replicaset has a copy of them, in the space
    /// with the next id.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shared: bool,
}

impl SpaceDef {
    pub fn new(name: impl Into<String>, engine: Engine, purpose: Purpose) -> Self {
        Self {
            id: 0,
            name: name.into(),
            engine,
            purpose,
            key: Vec::new(),
            shard_key: Vec::new(),
            indexes: Vec::new(),
            rewritable: false,
            table: None,
            adopted: None,
            shared: false,
        }
    }

    pub fn is_local(&self) -> bool {
        matches!(self.purpose, Purpose::Local | Purpose::Copy)
    }

    pub fn is_shared_table(&self) -> bool {
        self.purpose == Purpose::Shared
    }

    /// Says whether every replicaset has all the rows, of a created space or of a table.
    pub fn is_shared(&self) -> bool {
        self.shared || self.is_shared_table()
    }

    /// Says whether it uses anything that catalog format 1 does not have.
    pub fn needs_format_2(&self) -> bool {
        self.shared || self.indexes.iter().any(|index| index.unique || index.is_expiry())
    }

    /// Says whether rows may be equal, and then share their key.
    pub fn is_keyless(&self) -> bool {
        self.adopted.is_some() && self.key.last().is_some_and(|field| field.name == ROW_DIGEST)
    }

    pub fn inherits_key(&self) -> bool {
        self.adopted.is_some() && self.shard_key == [PARENT_KEY]
    }

    /// Returns a row's value for a key field. An adopted table's tenant and digest may be missing.
    fn key_part<'a>(&self, field: &Field, row: &'a [u8]) -> Result<Token<'a>> {
        let is_optional = || field.name == ROW_DIGEST || self.shard_key.contains(&field.name);
        match field.in_row(row)? {
            Token::Nil if self.adopted.is_some() && is_optional() => Ok(Token::Nil),
            Token::Nil => Err(Error::invalid(format!(
                "the row has no value for key field {:?} of space {:?}; add one",
                field.name, self.name
            ))),
            value => field.accept(value),
        }
    }

    /// Checks a user's declaration.
    pub fn validate(&self) -> Result<()> {
        if self.table.is_some() {
            limits::check_table_space(&self.name)?;
        } else if !(self.is_local() && self.name == marker_space(self.engine)) {
            limits::check_name("space", &self.name)?;
        }
        let refuse = |why: String| Err(Error::invalid(format!("space {:?} {why}", self.name)));
        if self.key.is_empty() {
            return refuse("has no key; give it at least one key field".into());
        }
        if let Some(name) =
            self.shard_key.iter().find(|name| self.key.iter().all(|f| f.name != **name))
        {
            return refuse(format!(
                "is sharded by {name:?}, which is not a key field; add it to the key"
            ));
        }
        if self.indexes.len() > limits::INDEXES {
            return refuse(format!("has more than {} indexes; drop some", limits::INDEXES));
        }
        let repeated = first_repeat(self.key.iter().map(|field| &field.name))
            .or_else(|| first_repeat(self.shard_key.iter()))
            .or_else(|| first_repeat(self.named_indexes().map(|index| &index.name)));
        if let Some(name) = repeated {
            return refuse(format!("names {name:?} twice; name it once"));
        }
        if self.is_local() && self.needs_format_2() {
            return refuse(
                "is local, so it cannot be shared, expire rows or have a unique index".into(),
            );
        }
        if self.shared && (self.rewritable || !self.shard_key.is_empty()) {
            return refuse(
                "is shared, so it takes neither a shard key nor rewrites; leave them out".into(),
            );
        }
        if self.expiry().is_some_and(|(_, index)| index.fields.iter().any(|it| it.name.is_empty()))
        {
            return refuse("needs a name for the field by which its rows expire".into());
        }
        for index in self.named_indexes() {
            limits::check_name("index", &index.name)?;
            if index.unique && self.rewritable {
                return refuse(format!(
                    "is rewritable, and a rewrite could break the unique index {:?}; leave one out",
                    index.name
                ));
            }
            if index.unique && !self.shared && self.shard_parts().count() == self.key.len() {
                return refuse(format!(
                    "has one row for each shard key, so {:?}, being unique within a shard key, would refuse nothing; shard the space by a part of its key, or keep the values as the keys of a space of their own",
                    index.name
                ));
            }
            if index.fields.is_empty() {
                return refuse(format!("has no field in index {:?}; give it one", index.name));
            }
        }
        match self
            .typed_fields()
            .find(|f| f.name.is_empty() || self.type_of(&f.name) != Some(f.kind))
        {
            Some(field) => refuse(format!("needs a name and one type for field {:?}", field.name)),
            None => Ok(()),
        }
    }

    /// False for views and internal spaces, whose rows Bucketry writes itself.
    pub fn has_own_rows(&self) -> bool {
        !matches!(self.purpose, Purpose::View | Purpose::Internal)
    }

    /// Whether two declarations mean the same space.
    pub fn same_shape(&self, other: &Self) -> bool {
        self.same_but_for_indexes(other)
            && self.named_indexes().count() == other.named_indexes().count()
            && self.named_indexes().all(|own| other.named_indexes().any(|it| it.same_shape(own)))
    }

    /// Whether two declarations agree in all that cannot change.
    pub fn same_but_for_indexes(&self, other: &Self) -> bool {
        let shape = |s: &Self| (s.engine, s.purpose, s.rewritable, s.shared);
        shape(self) == shape(other)
            && self.key == other.key
            && self.expiry_field() == other.expiry_field()
            && self.shard_parts().eq(other.shard_parts())
    }

    fn typed_fields(&self) -> impl Iterator<Item = &Field> {
        self.key.iter().chain(self.named_indexes().flat_map(|index| &index.fields))
    }

    /// The declared type of a key or index field.
    pub fn type_of(&self, field: &str) -> Option<FieldType> {
        self.typed_fields().find(|known| known.name == field).map(|known| known.kind)
    }

    /// The places in the key of the shard key's fields, in the order that they are hashed.
    pub fn shard_parts(&self) -> impl Iterator<Item = usize> {
        let all = if self.shard_key.is_empty() { 0..self.key.len() } else { 0..0 };
        all.chain(
            self.shard_key.iter().filter_map(|name| self.key.iter().position(|f| f.name == *name)),
        )
    }

    pub fn shard_fields(&self) -> impl Iterator<Item = &Field> {
        self.shard_parts().filter_map(|part| self.key.get(part))
    }

    /// The rest of the key is not checked, since plain SQL can write a key beyond the limit.
    pub fn shard_key_of_row<'a>(&self, row: &'a [u8]) -> Result<Vec<Token<'a>>> {
        self.shard_fields().map(|field| self.key_part(field, row)).collect()
    }

    pub fn bucket_of_row(&self, row: &[u8], bucket_count: u32) -> Result<BucketId> {
        self.bucket_of(self.shard_key_of_row(row)?.into_iter(), bucket_count)
    }

    pub fn bucket_of_stored_key(&self, stored: &[u8], bucket_count: u32) -> Result<BucketId> {
        let array = key::to_msgpack(stored)?;
        let parts = msgpack::items(&array)?.map(|part| Reader::new(part?).token());
        let parts: Vec<_> = parts.collect::<Result<_>>()?;
        self.bucket_of(self.shard_parts().filter_map(|at| parts.get(at).copied()), bucket_count)
    }

    /// Rows with no tenant have the bucket of the empty string.
    fn bucket_of<'a>(
        &self,
        shard_key: impl Iterator<Item = Token<'a>>,
        bucket_count: u32,
    ) -> Result<BucketId> {
        if self.is_shared() {
            return Ok(SHARED_BUCKET);
        }
        let mut hasher = Hasher::new(BucketHash::Mpcrc32);
        shard_key
            .filter(|part| !matches!(part, Token::Nil))
            .try_for_each(|part| hasher.add(part))?;
        Ok(hasher.bucket(bucket_count))
    }

    /// Checks a whole row, and returns its key.
    pub fn check_row<'a>(&'a self, row: &'a [u8]) -> Result<Key<'a>> {
        // A view's row is wrapped in a map that holds its keys.
        let wrapped = usize::from(self.purpose == Purpose::View);
        limits::check_size("row", row.len(), limits::ROW_BYTES + wrapped * 8 * limits::KEY_BYTES)?;
        msgpack::check(row, limits::NESTING + wrapped)?;
        self.indexes.iter().filter(|index| index.is_live()).try_for_each(|it| it.check_row(row))?;
        self.key_of_row(row)
    }

    pub fn key_of_row<'a>(&'a self, row: &'a [u8]) -> Result<Key<'a>> {
        let found = Reader::new(row).token()?;
        if !matches!(found, Token::Map(_) | Token::Array(0)) {
            return Err(Error::invalid(format!(
                "a row is a map with named fields, not {}",
                found.type_name()
            )));
        }
        let mut parts = Vec::with_capacity(self.key.len());
        for field in &self.key {
            parts.push(self.key_part(field, row)?);
        }
        self.key_from(parts)
    }

    pub fn key_of_argument<'a>(&'a self, argument: &'a [u8]) -> Result<Key<'a>> {
        let what = || format!("the key of space {:?}", self.name);
        self.key_from(read_key(argument, &self.key, self.key.len(), what)?)
    }

    fn key_from<'a>(&'a self, parts: Vec<Token<'a>>) -> Result<Key<'a>> {
        let size = |part: &Token| match part {
            Token::Str(bytes) | Token::Bin(bytes) | Token::Ext(_, bytes) => bytes.len(),
            _ => 8,
        };
        // A view's key holds its own key and the stored key of its base row.
        let keys = if self.purpose == Purpose::View { 4 } else { 1 };
        limits::check_size("key", parts.iter().map(size).sum(), keys * limits::KEY_BYTES)?;
        Ok(Key { space: self, parts })
    }
}

/// Reads the values of at least the first `least` of `fields`, as callers give them: an array, or
/// the bare value when there is one.
pub fn read_key<'a>(
    encoded: &'a [u8],
    fields: &[impl Borrow<Field>],
    least: usize,
    what: impl FnOnce() -> String,
) -> Result<Vec<Token<'a>>> {
    let mut reader = Reader::new(encoded);
    let given =
        if matches!(reader.peek()?, Token::Array(_)) { reader.array()? as usize } else { 1 };
    if !(least..=fields.len()).contains(&given) {
        let names: Vec<_> = fields.iter().map(|field| field.borrow().name.as_str()).collect();
        let remedy = match least < fields.len() {
            true => format!("give the first {least} or more"),
            false => "give one for each field".to_owned(),
        };
        return Err(Error::invalid(format!(
            "{} is ({}), but {given} parts were given; {remedy}",
            what(),
            names.join(", ")
        )));
    }
    let mut parts = Vec::with_capacity(given);
    for field in &fields[..given] {
        parts.push(field.borrow().accept(reader.token()?)?);
    }
    Ok(parts)
}

fn first_repeat<'a>(mut names: impl Iterator<Item = &'a String>) -> Option<&'a String> {
    let mut seen = BTreeSet::new();
    names.find(|name| !seen.insert(*name))
}

/// A key whose parts have the types and the size that its space allows.
pub struct Key<'a> {
    space: &'a SpaceDef,
    parts: Vec<Token<'a>>,
}

impl Key<'_> {
    pub fn stored(&self) -> Vec<u8> {
        key::of(&self.parts)
    }

    pub fn bucket(&self, bucket_count: u32) -> Result<BucketId> {
        self.space.bucket_of(self.space.shard_parts().map(|part| self.parts[part]), bucket_count)
    }
}
