//! The stored form of keys: bytes that sort as the values do, and that name their own types.
//!
//! A key is its parts in a row. Each part is a tag and then, for an int, its significant bytes
//! (the tag carries sign and length); for a string or bytes, the content with `00` written as
//! `00 ff`, ended by `00`; for a uuid, 16 bytes.

use std::borrow::Cow;

use crate::msgpack::{Reader, Token, UUID_EXTENSION, Write};
use crate::{Error, Result};

const NULL: u8 = 0x01;
const FALSE: u8 = 0x02;
const TRUE: u8 = 0x03;
/// An int of `n` bytes has the tag `ZERO + n`, or `ZERO - n` if it is negative.
const ZERO: u8 = 0x18;
const STRING: u8 = 0x30;
const BYTES: u8 = 0x31;
const UUID: u8 = 0x32;

/// Sorts after every part, so `prefix + AFTER` ends the keys that start with `prefix`.
pub const AFTER: u8 = 0xfe;
/// A key that no row of a user has, since key fields are never null.
pub const RESERVED: &[u8] = &[NULL];

/// Appends one part. The caller has checked its type; any other sorts as null.
pub fn push(key: &mut Vec<u8>, part: Token<'_>) {
    match part {
        Token::Bool(value) => key.push(if value { TRUE } else { FALSE }),
        Token::Int(n) => {
            let magnitude = n.unsigned_abs() as u64;
            let len = 8 - magnitude.leading_zeros() as usize / 8;
            let (tag, bits) =
                if n < 0 { (ZERO - len as u8, !magnitude) } else { (ZERO + len as u8, magnitude) };
            key.push(tag);
            key.extend_from_slice(&bits.to_be_bytes()[8 - len..]);
        }
        Token::Str(bytes) => push_escaped(key, STRING, bytes),
        Token::Bin(bytes) => push_escaped(key, BYTES, bytes),
        Token::Ext(UUID_EXTENSION, bytes) if bytes.len() == 16 => {
            key.push(UUID);
            key.extend_from_slice(bytes);
        }
        _ => key.push(NULL),
    }
}

pub fn of(parts: &[Token<'_>]) -> Vec<u8> {
    let mut key = Vec::new();
    parts.iter().for_each(|part| push(&mut key, *part));
    key
}

fn push_escaped(key: &mut Vec<u8>, tag: u8, bytes: &[u8]) {
    key.push(tag);
    for piece in bytes.split_inclusive(|byte| *byte == 0) {
        key.extend_from_slice(piece);
        if piece.ends_with(&[0]) {
            key.push(0xff);
        }
    }
    key.push(0);
}

fn malformed() -> Error {
    Error::invalid(
        "a stored key or a continuation is malformed; pass it back exactly as it was given",
    )
}

fn take_escaped<'a>(reader: &mut Reader<'a>) -> Result<Cow<'a, [u8]>> {
    let mut content = Cow::Borrowed(&[][..]);
    loop {
        let end = reader.rest().iter().position(|byte| *byte == 0).ok_or_else(malformed)?;
        let piece = reader.take(end + 1)?;
        if reader.rest().first() == Some(&0xff) {
            reader.u8()?;
            content.to_mut().extend_from_slice(piece);
        } else if content.is_empty() {
            return Ok(Cow::Borrowed(&piece[..end]));
        } else {
            content.to_mut().extend_from_slice(&piece[..end]);
            return Ok(content);
        }
    }
}

/// Calls `visit` with each part of a stored key, and the bytes of the key that follow the part.
pub fn visit<'a>(key: &'a [u8], mut visit: impl FnMut(Token<'_>, &'a [u8])) -> Result<()> {
    let mut reader = Reader::new(key);
    while let Ok(tag) = reader.u8() {
        let content;
        let part = match tag {
            NULL => Token::Nil,
            FALSE | TRUE => Token::Bool(tag == TRUE),
            STRING | BYTES => {
                content = take_escaped(&mut reader)?;
                if tag == STRING { Token::Str(&content) } else { Token::Bin(&content) }
            }
            UUID => Token::Ext(UUID_EXTENSION, reader.take(16)?),
            _ if tag.abs_diff(ZERO) <= 8 => {
                let negative = tag < ZERO;
                let digits = reader.take(tag.abs_diff(ZERO).into())?.iter();
                let magnitude = digits.fold(0, |sum, digit| {
                    sum << 8 | i128::from(if negative { !digit } else { *digit })
                });
                Token::Int(if negative { -magnitude } else { magnitude })
            }
            _ => return Err(malformed()),
        };
        visit(part, reader.rest());
    }
    Ok(())
}

/// A stored key as a MessagePack array.
pub fn to_msgpack(key: &[u8]) -> Result<Vec<u8>> {
    let (mut parts, mut count) = (Vec::with_capacity(key.len() + 8), 0);
    visit(key, |part, _| {
        parts.token(part);
        count += 1;
    })?;
    let mut array = Vec::with_capacity(parts.len() + 3);
    array.array(count).raw(&parts);
    Ok(array)
}

/// What is left of `key` behind its first `parts` parts.
pub fn skip(key: &[u8], parts: usize) -> Result<&[u8]> {
    let (mut left, mut seen) = (key, 0);
    visit(key, |_, rest| {
        seen += 1;
        if seen <= parts {
            left = rest;
        }
    })?;
    Ok(left)
}
