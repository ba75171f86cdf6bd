//! Brings the values of declared fields into the form in which they are stored and hashed.
//!
//! serde writes a `uuid::Uuid` as 16 plain bytes and a `Vec<u8>` as an array of ints, so only a
//! field's declared type tells what they are. A language with one type of number may send an int as
//! a float. Whatever does not fit is left for the checks to refuse.

use std::borrow::{Borrow, Cow};

use rmp::Marker;

use super::{Field, FieldType, SpaceDef};
use crate::msgpack::{self, Reader, Token, UUID_EXTENSION, Write};
use crate::value::byte_array;

impl Field {
    /// The encoded value of this field, in its canonical form.
    pub fn canonical<'a>(&self, encoded: &'a [u8]) -> Cow<'a, [u8]> {
        self.converted(encoded).map_or(encoded.into(), Cow::Owned)
    }

    fn converted(&self, encoded: &[u8]) -> Option<Vec<u8>> {
        let mut out = Vec::new();
        match (self.kind, Reader::new(encoded).token().ok()?) {
            (FieldType::Uuid, Token::Bin(bytes)) if bytes.len() == 16 => {
                out.token(Token::Ext(UUID_EXTENSION, bytes))
            }
            (FieldType::Bytes, Token::Array(_)) => {
                out.token(Token::Bin(&byte_array(&mut Reader::new(encoded))?))
            }
            (FieldType::Int, Token::Float(n)) => out.int(msgpack::exact(n)?),
            _ => return None,
        };
        Some(out)
    }

    fn has_other_forms(&self) -> bool {
        matches!(self.kind, FieldType::Uuid | FieldType::Bytes | FieldType::Int)
    }
}

impl SpaceDef {
    /// The row with its key and index fields in canonical form, and all others as they came.
    pub fn canonical_row<'a>(&self, row: &'a [u8]) -> Cow<'a, [u8]> {
        let mut canonical = Cow::Borrowed(row);
        for field in self.typed_fields().filter(|field| field.has_other_forms()) {
            if let Some(changed) = with_converted(&canonical, field) {
                canonical = changed.into();
            }
        }
        canonical
    }
}

fn with_converted(row: &[u8], field: &Field) -> Option<Vec<u8>> {
    let mut reader = Reader::new(row);
    for _ in 0..reader.map().ok()? {
        let is_the_field = msgpack::is_str(reader.value().ok()?, &field.name);
        let before = &row[..row.len() - reader.rest().len()];
        let value = reader.value().ok()?;
        if is_the_field {
            return Some([before, &field.converted(value)?, reader.rest()].concat());
        }
    }
    None
}

/// The values of the first few `fields`, as [`read_key`](super::read_key) takes them, in canonical
/// form.
pub fn canonical_key<'a>(encoded: &'a [u8], fields: &[impl Borrow<Field>]) -> Cow<'a, [u8]> {
    let of_parts = || {
        let mut reader = Reader::new(encoded);
        let fields = fields.get(..reader.array().ok()? as usize)?;
        let mut out = Vec::new();
        out.array(fields.len());
        for field in fields {
            out.raw(&field.borrow().canonical(reader.value().ok()?));
        }
        Some(out)
    };
    // Most keys are ints as they should be, and are spared a copy.
    let is_float = |byte: &u8| matches!(Marker::from_u8(*byte), Marker::F32 | Marker::F64);
    let may_differ = |field: &Field| match field.kind {
        FieldType::Int => encoded.iter().any(is_float),
        _ => field.has_other_forms(),
    };
    if !fields.iter().any(|field| may_differ(field.borrow())) {
        return encoded.into();
    }
    // A part for a bytes field is never an int, so an array of ints is the field's bare value.
    fields[0].borrow().converted(encoded).or_else(of_parts).map_or(encoded.into(), Cow::Owned)
}
