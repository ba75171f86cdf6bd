//! Secondary indexes, and the index by which rows expire.
//!
//! An index's place in its space's list numbers its stored entries. So a dropped index keeps its
//! place, which a later one takes over once the entries are gone.

use serde::{Deserialize, Serialize};

use super::{Field, SpaceDef};
use crate::msgpack::{self, NIL, Reader, Token};
use crate::{Error, Result, key, limits};

/// The index that orders rows by the Unix time, in milliseconds, at which they expire.
pub const EXPIRY_INDEX: &str = "_expiry";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IndexState {
    /// Writes keep it up, and older rows may lack their entries.
    Building,
    #[default]
    Ready,
    /// Writes remove their rows' entries.
    Dropping,
    Dropped,
}

impl IndexState {
    fn is_ready(&self) -> bool {
        *self == Self::Ready
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Index {
    pub name: String,
    pub fields: Vec<Field>,
    /// No two rows of one shard key have the same values, unless one of those is null.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unique: bool,
    #[serde(default, skip_serializing_if = "IndexState::is_ready")]
    pub state: IndexState,
    /// Why its build was given up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
}

impl Index {
    pub fn new(name: impl Into<String>, fields: Vec<Field>) -> Self {
        Self { name: name.into(), fields, ..Self::default() }
    }

    pub fn is_live(&self) -> bool {
        matches!(self.state, IndexState::Building | IndexState::Ready)
    }

    /// Says whether the index is being built or dropped, which rewrites every row.
    pub fn is_changing(&self) -> bool {
        matches!(self.state, IndexState::Building | IndexState::Dropping)
    }

    pub fn is_expiry(&self) -> bool {
        self.name == EXPIRY_INDEX
    }

    pub fn same_shape(&self, other: &Self) -> bool {
        (&self.name, &self.fields, self.unique) == (&other.name, &other.fields, other.unique)
    }

    /// Appends a row's indexed values to `entry`. An absent field sorts first, as null.
    pub fn push_values(&self, entry: &mut Vec<u8>, row: &[u8]) -> Result<()> {
        for field in &self.fields {
            if self.is_expiry() {
                key::push(
                    entry,
                    expiry_ms(field, row)?.map_or(Token::Nil, |ms| Token::Int(ms.into())),
                );
                continue;
            }
            // A row that is older than the index has the value as its writer encoded it.
            let value = field.canonical(msgpack::field(row, &field.name)?.unwrap_or(&[NIL]));
            let value = Reader::new(&value).token()?;
            key::push(entry, if value == Token::Nil { value } else { field.accept(value)? });
        }
        Ok(())
    }

    pub fn check_row(&self, row: &[u8]) -> Result<()> {
        let mut values = Vec::new();
        self.push_values(&mut values, row)?;
        limits::check_size("index key", values.len(), limits::KEY_BYTES + 2 * self.fields.len())
    }

    /// Says whether no other row of the shard key may have this row's values.
    pub fn constrains(&self, row: &[u8]) -> bool {
        let has_value = |field: &Field| field.in_row(row).is_ok_and(|it| it != Token::Nil);
        self.unique && self.is_live() && self.fields.iter().all(has_value)
    }
}

fn expiry_ms(field: &Field, row: &[u8]) -> Result<Option<u64>> {
    match field.in_row(row)? {
        Token::Nil => Ok(None),
        Token::Int(seconds) => Ok(Some((seconds * 1000).clamp(0, u64::MAX.into()) as u64)),
        Token::Float(seconds) if !seconds.is_nan() => Ok(Some((seconds * 1000.0).ceil() as u64)),
        other => Err(Error::invalid(format!(
            "field {:?} holds {}, but says when the row expires; give it a Unix time in seconds, or null",
            field.name,
            other.type_name()
        ))),
    }
}

impl SpaceDef {
    /// The indexes that users have declared and not dropped.
    pub fn named_indexes(&self) -> impl Iterator<Item = &Index> {
        self.indexes.iter().filter(|index| index.is_live() && !index.is_expiry())
    }

    /// The index by which rows expire, and its place.
    pub fn expiry(&self) -> Option<(usize, &Index)> {
        self.indexes.iter().enumerate().find(|(_, index)| index.is_expiry())
    }

    pub fn expiry_field(&self) -> Option<&Field> {
        self.expiry()?.1.fields.first()
    }

    /// The Unix time, in milliseconds, from which on a checked row is gone.
    pub fn expires_at(&self, row: &[u8]) -> Option<u64> {
        expiry_ms(self.expiry_field()?, row).ok()?
    }

    pub fn has_expired(&self, row: &[u8], now_ms: impl FnOnce() -> u64) -> bool {
        self.expires_at(row).is_some_and(|at| at <= now_ms())
    }
}
