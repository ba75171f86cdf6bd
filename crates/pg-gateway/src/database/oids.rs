//! Gives each type one OID, whichever database a client's statement runs on.
//!
//! A built-in type has the same OID everywhere. Any other has a *public* OID, which is a hash of
//! its name. So every gateway gives the same answer, with nothing stored, and any database may
//! leave the cluster. Public OIDs have ten digits, which tells them from the other numbers in a
//! query of the catalog.
//!
//! PostgreSQL ignores the OIDs inside a binary array or record that it is sent, unless they are
//! built in. So only those that it sends back are translated.

use std::borrow::Cow;

use bytes::{Buf, Bytes, BytesMut};
use rustc_hash::FxHashMap;

use crate::sql::OidUse;
use crate::wire::{Frame, put_row, take_string, values};

const FIRST_USER_OID: u32 = 16384;
/// Public OIDs are below twice this, since some drivers read OIDs as signed.
const FIRST_PUBLIC: u32 = 1 << 30;
const MOST_NESTING: u8 = 32;

const INT8: u32 = 20;
const INT4: u32 = 23;
const TEXT: u32 = 25;
const OID: u32 = 26;
const OID_VECTOR: u32 = 30;
const OID_ARRAY: u32 = 1028;
const REGTYPE: u32 = 2206;
const REGTYPE_ARRAY: u32 = 2211;
const RECORD: u32 = 2249;
const RECORD_ARRAY: u32 = 2287;

/// Where the binary form of a type's values has OIDs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Plain,
    Array,
    Record,
    Domain(u32),
    Range(u32),
    /// It is made of ranges of this type.
    Multirange(u32),
    /// The value is an OID itself.
    Oid,
}

/// One database's types that are not built in.
#[derive(Default)]
pub struct Types {
    by_local: FxHashMap<u32, (u32, Shape)>,
    by_public: FxHashMap<u32, u32>,
}

/// A column's type on its database, and whether it comes in binary.
#[derive(Clone, Copy)]
pub struct Column {
    pub oid: u32,
    pub is_binary: bool,
    /// This is where the type stands in the description.
    at: usize,
}

/// Reads a `RowDescription` or a `ParameterDescription`.
pub fn columns(description: &Frame) -> Vec<Column> {
    let body = description.body();
    let mut rest = body.get(2..).unwrap_or_default();
    let is_row = description.tag() == b'T';
    let next = || {
        if is_row {
            take_string(&mut rest)?;
            rest.split_off(..6)?;
        }
        let (at, oid) = (body.len() - rest.len(), rest.try_get_u32().ok()?);
        Some(Column { oid, at, is_binary: is_row && rest.split_off(..8)?[7] == 1 })
    };
    std::iter::from_fn(next).collect()
}

impl Types {
    /// Takes each type's OID, the hash of its name, and its shape.
    pub fn new(types: impl Iterator<Item = (u32, u64, Shape)>) -> Self {
        let (mut all, mut this) = (Vec::from_iter(types), Self::default());
        all.sort_by_key(|(_, hash, _)| *hash);
        for (local, hash, shape) in all {
            let mut public = hash as u32 % FIRST_PUBLIC + FIRST_PUBLIC;
            while this.by_public.contains_key(&public) {
                public = (public + 1) % FIRST_PUBLIC + FIRST_PUBLIC;
            }
            this.by_public.insert(public, local);
            this.by_local.insert(local, (public, shape));
        }
        this
    }

    pub fn public(&self, local: u32) -> u32 {
        self.by_local.get(&local).map_or(local, |found| found.0)
    }

    pub fn local(&self, public: u32) -> u32 {
        self.by_public.get(&public).copied().unwrap_or(public)
    }

    pub fn knows_local(&self, oid: u32) -> bool {
        oid < FIRST_USER_OID || self.by_local.contains_key(&oid)
    }

    pub fn knows_public(&self, oid: u32) -> bool {
        oid < FIRST_PUBLIC || self.by_public.contains_key(&oid)
    }

    pub fn publish_description(&self, description: &mut Frame, columns: &[Column]) {
        for column in columns {
            self.publish_oid(&mut description.body_mut()[column.at..column.at + 4]);
        }
    }

    /// Whether the column's values may have OIDs in them.
    pub fn changes(&self, column: Column, usage: OidUse) -> bool {
        is_text_of_oids(column, usage)
            || column.is_binary && self.shape(column.oid, usage) != Shape::Plain
    }

    pub fn publish_row(&self, row: &Frame, columns: &[Column], usage: OidUse, out: &mut BytesMut) {
        let changed = values(row.body()).zip(columns).map(|(value, column)| {
            let mut value = Cow::Borrowed(value?);
            if is_text_of_oids(*column, usage) {
                value = replace_numbers(&value, |oid| self.public(oid)).into();
            } else if self.changes(*column, usage) {
                self.publish_value(column.oid, value.to_mut(), usage, MOST_NESTING);
            }
            Some(value)
        });
        put_row(out, &Vec::from_iter(changed));
    }

    /// Translates the constants in a query of the catalog.
    pub fn localize_text(&self, text: &[u8]) -> Vec<u8> {
        replace_numbers(text, |oid| self.local(oid))
    }

    /// Translates a parameter of a query of the catalog, whose type the client may have left open.
    pub fn localize_parameter(&self, value: &[u8], is_binary: bool) -> Bytes {
        if !is_binary {
            return self.localize_text(value).into();
        }
        let mut value = value.to_vec();
        for word in value.as_chunks_mut::<4>().0 {
            *word = self.local(u32::from_be_bytes(*word)).to_be_bytes();
        }
        value.into()
    }

    fn shape(&self, oid: u32, usage: OidUse) -> Shape {
        match oid {
            RECORD => Shape::Record,
            RECORD_ARRAY | REGTYPE_ARRAY => Shape::Array,
            REGTYPE => Shape::Oid,
            OID if usage.gives => Shape::Oid,
            INT4 | INT8 if usage.gives && usage.casts => Shape::Oid,
            OID_ARRAY | OID_VECTOR if usage.gives => Shape::Array,
            ..FIRST_USER_OID => Shape::Plain,
            _ => self.by_local.get(&oid).map_or(Shape::Plain, |found| found.1),
        }
    }

    /// Translates four bytes, and returns what they were.
    fn publish_oid(&self, bytes: &mut [u8]) -> Option<u32> {
        let local = u32::from_be_bytes((&*bytes).try_into().ok()?);
        bytes.copy_from_slice(&self.public(local).to_be_bytes());
        Some(local)
    }

    fn publish_value(
        &self,
        oid: u32,
        mut value: &mut [u8],
        usage: OidUse,
        depth: u8,
    ) -> Option<()> {
        let (rest, depth) = (&mut value, depth.checked_sub(1)?);
        let item = |oid, rest: &mut &mut [u8]| match usize::try_from(take_i32(rest)?) {
            Ok(length) => self.publish_value(oid, rest.split_off_mut(..length)?, usage, depth),
            Err(_) => Some(()),
        };
        let element = match self.shape(oid, usage) {
            Shape::Plain => return Some(()),
            Shape::Domain(base) => return self.publish_value(base, rest, usage, depth),
            Shape::Oid => return self.publish_oid(rest.last_chunk_mut::<4>()?).map(drop),
            Shape::Record => {
                for _ in 0..take_i32(rest)? {
                    item(self.publish_oid(rest.split_off_mut(..4)?)?, rest)?;
                }
                return Some(());
            }
            Shape::Array => {
                let dimensions = usize::try_from(take_i32(rest)?).ok()?;
                let element = self.publish_oid(&mut rest.split_off_mut(..8)?[4..])?;
                rest.split_off_mut(..dimensions.checked_mul(8)?).map(|_| element)?
            }
            Shape::Range(bound) => rest.split_off_mut(..1).map(|_| bound)?,
            Shape::Multirange(range) => take_i32(rest).map(|_| range)?,
        };
        while !rest.is_empty() && self.shape(element, usage) != Shape::Plain {
            item(element, rest)?;
        }
        Some(())
    }
}

fn take_i32(rest: &mut &mut [u8]) -> Option<i32> {
    Some(i32::from_be_bytes((&*rest.split_off_mut(..4)?).try_into().ok()?))
}

fn is_text_of_oids(column: Column, usage: OidUse) -> bool {
    match column.oid {
        _ if !usage.gives => false,
        TEXT => usage.casts,
        INT4 | INT8 => usage.casts && !column.is_binary,
        OID | OID_ARRAY | OID_VECTOR | RECORD | RECORD_ARRAY => !column.is_binary,
        _ => false,
    }
}

/// Replaces each whole number that is not part of a word.
fn replace_numbers(text: &[u8], replace: impl Fn(u32) -> u32) -> Vec<u8> {
    let in_word =
        |byte: &u8| byte.is_ascii_alphanumeric() || b"_$.".contains(byte) || *byte >= 0x80;
    let mut out = Vec::with_capacity(text.len());
    for part in text.chunk_by(|a, b| in_word(a) == in_word(b)) {
        match str::from_utf8(part).ok().and_then(|part| part.parse().ok()) {
            Some(number) if replace(number) != number => {
                out.extend(replace(number).to_string().bytes())
            }
            _ => out.extend(part),
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(words: &[u32]) -> Vec<u8> {
        words.iter().flat_map(|word| word.to_be_bytes()).collect()
    }

    #[test]
    fn names_whose_hashes_collide_get_the_same_oids_on_every_database() {
        let plain = |oid, hash| (oid, hash, Shape::Plain);
        let first = Types::new([plain(20000, 7), plain(20001, 7 + (1 << 40))].into_iter());
        let second = Types::new([plain(30000, 7 + (1 << 40)), plain(30001, 7)].into_iter());
        assert_ne!(first.public(20000), first.public(20001));
        assert_eq!([20000, 20001].map(|oid| second.local(first.public(oid))), [30001, 30000]);
    }

    #[test]
    fn the_oids_in_an_array_of_records_are_translated_and_its_data_is_not() {
        let (mood, pair, pairs) = (20000, 20001, 20002);
        let shapes = [(mood, 1, Shape::Plain), (pair, 2, Shape::Record), (pairs, 3, Shape::Array)];
        let types = Types::new(shapes.into_iter());
        let array = |pair, mood_type| {
            words(&[1, 1, pair, 2, 1, u32::MAX, 28, 2, mood_type, 4, mood, OID, 4, mood])
        };
        let mut value = array(pair, mood);
        types.publish_value(pairs, &mut value, OidUse::default(), MOST_NESTING).unwrap();
        assert_eq!(value, array(types.public(pair), types.public(mood)));
    }
}
