//! MessagePack to JSON text. What JSON cannot hold becomes an object with one of the [`TAGS`].

use std::io::Write;

use anyhow::{Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bucketry_core::limits::NESTING;
use bucketry_core::msgpack::{Reader, Token, UUID_EXTENSION};
use bucketry_core::space::FieldType;
use bucketry_core::value::Uuid;
use serde::Serialize;

use super::{Schema, first_repeat};

pub const TAGS: [&str; 5] = ["$bytes", "$uuid", "$ext", "$float", "$map"];

/// Appends a row, with its declared fields as plain text where that is clear.
pub fn row(msgpack: &[u8], schema: &Schema, out: &mut Vec<u8>) -> Result<()> {
    let mut reader = Reader::new(msgpack);
    match reader.peek()? {
        Token::Map(_) => write_map(&mut reader, Some(schema), NESTING, out),
        _ => write(&mut reader, None, NESTING, out),
    }
}

/// Appends a key, which is an array of its fields' values.
pub fn key(msgpack: &[u8], schema: &Schema, out: &mut Vec<u8>) -> Result<()> {
    let mut reader = Reader::new(msgpack);
    list(*b"[]", reader.array()?, out, |at, out| {
        write(&mut reader, schema.key.get(at).map(|(_, kind)| *kind), NESTING, out)
    })
}

pub fn plain(value: &(impl Serialize + ?Sized), out: &mut Vec<u8>) -> Result<()> {
    Ok(serde_json::to_writer(out, value)?)
}

fn tagged(tag: &str, content: &impl Serialize, out: &mut Vec<u8>) -> Result<()> {
    write!(out, "{{\"{tag}\":")?;
    plain(content, out)?;
    out.push(b'}');
    Ok(())
}

pub fn list(
    [open, close]: [u8; 2],
    len: u32,
    out: &mut Vec<u8>,
    mut item: impl FnMut(usize, &mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    out.push(open);
    for at in 0..len as usize {
        if at > 0 {
            out.push(b',');
        }
        item(at, out)?;
    }
    out.push(close);
    Ok(())
}

pub fn deeper(depth: usize) -> Result<usize> {
    ensure!(depth > 0, "a stored value is nested deeper than the nesting limit of {NESTING}");
    Ok(depth - 1)
}

fn write(
    reader: &mut Reader<'_>,
    declared: Option<FieldType>,
    depth: usize,
    out: &mut Vec<u8>,
) -> Result<()> {
    let start = *reader;
    match reader.token()? {
        Token::Nil => plain(&(), out),
        Token::Bool(value) => plain(&value, out),
        Token::Int(value) => plain(&value, out),
        Token::Float(value) if value.is_finite() => plain(&value, out),
        Token::Float(value) => tagged("$float", &value.to_string(), out),
        token @ (Token::Str(bytes) | Token::Bin(bytes)) => {
            let is_text = matches!(token, Token::Str(_)) || declared == Some(FieldType::Bytes);
            match str::from_utf8(bytes) {
                Ok(text) if is_text => plain(text, out),
                _ => tagged("$bytes", &BASE64_STANDARD.encode(bytes), out),
            }
        }
        Token::Ext(kind, bytes) => match (kind, bytes.try_into().map(Uuid::from_bytes)) {
            (UUID_EXTENSION, Ok(uuid)) if declared == Some(FieldType::Uuid) => plain(&uuid, out),
            (UUID_EXTENSION, Ok(uuid)) => tagged("$uuid", &uuid, out),
            _ => tagged("$ext", &(kind, BASE64_STANDARD.encode(bytes)), out),
        },
        Token::Array(len) => {
            let depth = deeper(depth)?;
            list(*b"[]", len, out, |_, out| write(reader, None, depth, out))
        }
        Token::Map(_) => {
            *reader = start;
            write_map(reader, None, depth, out)
        }
    }
}

/// The names of a map's fields, if a JSON object can stand for the map.
pub fn field_names<'a>(mut reader: Reader<'a>, len: u32) -> Result<Option<Vec<&'a str>>> {
    let mut names = Vec::new();
    for _ in 0..len {
        let Token::Str(name) = reader.token()? else { return Ok(None) };
        let Ok(name) = str::from_utf8(name) else { return Ok(None) };
        names.push(name);
        reader.value()?;
    }
    Ok(first_repeat(names.iter()).is_none().then_some(names))
}

fn write_map(
    reader: &mut Reader<'_>,
    schema: Option<&Schema>,
    depth: usize,
    out: &mut Vec<u8>,
) -> Result<()> {
    let (len, depth) = (reader.map()?, deeper(depth)?);
    let looks_tagged = |names: &[&str]| matches!(names, [name] if TAGS.contains(name));
    let Some(names) = field_names(*reader, len)?.filter(|names| !looks_tagged(names)) else {
        out.extend_from_slice(b"{\"$map\":");
        list(*b"[]", len, out, |_, out| {
            list(*b"[]", 2, out, |_, out| write(reader, None, depth, out))
        })?;
        out.push(b'}');
        return Ok(());
    };
    list(*b"{}", len, out, |at, out| {
        reader.token()?;
        plain(names[at], out)?;
        out.push(b':');
        write(reader, schema.and_then(|schema| schema.type_of(names[at])), depth, out)
    })
}
