//! Changes in Debezium's envelope, with values as its JSON has them.

use std::io::Write;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bucketry::{Change, ChangeKind, Uuid, Value};
use bucketry_core::decimal::{self, Decimal};
use bucketry_core::journal::now_ms;
use bucketry_core::limits::NESTING;
use bucketry_core::msgpack::{NIL, Reader, Token, UUID_EXTENSION};
use bucketry_formats::to_json::{deeper, field_names, list, plain};
use chrono::{DateTime, SecondsFormat};
use serde_json::json;

use super::put;

const DATETIME_EXTENSION: i8 = 4;

pub fn change(change: &Change, out: &mut Vec<u8>) -> Result<()> {
    let op = match change.kind() {
        ChangeKind::Snapshot => 'r',
        ChangeKind::Insert => 'c',
        ChangeKind::Delete => 'd',
        _ => 'u',
    };
    let value = |value: Option<&Value>, out: &mut Vec<u8>| {
        write(&mut Reader::new(value.map_or(&[NIL], Value::as_msgpack)), NESTING, out)
    };
    value(change.before(), put(out, "{\"before\":"))?;
    value(change.after(), put(out, ",\"after\":"))?;
    plain(change.space(), put(out, ",\"source\":{\"connector\":\"bucketry\",\"table\":"))?;
    value(Some(&change.key()?), put(out, ",\"key\":"))?;
    plain(&change.stamp(), put(out, ",\"stamp\":"))?;
    let (bucket, snapshot) = (change.bucket(), op == 'r');
    let committed = change.time().duration_since(std::time::UNIX_EPOCH)?.as_millis();
    write!(out, ",\"bucket\":{bucket},\"snapshot\":\"{snapshot}\",\"ts_ms\":{committed}}}")?;
    Ok(write!(out, ",\"op\":\"{op}\",\"ts_ms\":{}}}", now_ms())?)
}

/// Debezium's word for "all rows are gone" is a truncation.
pub fn dropped_space(name: &str, out: &mut Vec<u8>) -> Result<()> {
    let now = now_ms();
    let source = json!({"connector": "bucketry", "table": name, "ts_ms": now});
    plain(&json!({"before": null, "after": null, "source": source, "op": "t", "ts_ms": now}), out)
}

/// Debezium has no word for it, so it goes as a message, which changes no row of a sink.
pub fn altered_space(name: &str, out: &mut Vec<u8>) -> Result<()> {
    let now = now_ms();
    let source = json!({"connector": "bucketry", "table": name, "ts_ms": now});
    let message = json!({"prefix": "alter_space", "content": BASE64_STANDARD.encode(name)});
    plain(&json!({"message": message, "source": source, "op": "m", "ts_ms": now}), out)
}

fn write(reader: &mut Reader<'_>, depth: usize, out: &mut Vec<u8>) -> Result<()> {
    match reader.token()? {
        Token::Nil => plain(&(), out),
        Token::Bool(value) => plain(&value, out),
        Token::Int(value) => plain(&value, out),
        Token::Float(value) if value.is_finite() => plain(&value, out),
        Token::Float(value) => plain(&value.to_string().replace("inf", "Infinity"), out),
        Token::Str(bytes) => match str::from_utf8(bytes) {
            Ok(text) => plain(text, out),
            Err(_) => plain(&BASE64_STANDARD.encode(bytes), out),
        },
        Token::Bin(bytes) => plain(&BASE64_STANDARD.encode(bytes), out),
        Token::Ext(kind, bytes) => {
            plain(&extension(kind, bytes).unwrap_or_else(|| BASE64_STANDARD.encode(bytes)), out)
        }
        Token::Array(len) => list(*b"[]", len, out, |_, out| write(reader, deeper(depth)?, out)),
        Token::Map(len) if field_names(*reader, len)?.is_some() => {
            list(*b"{}", len, out, |_, out| {
                plain(reader.str()?, out)?;
                write(reader, deeper(depth)?, put(out, ":"))
            })
        }
        // Kafka Connect writes a map with other keys than strings as a list of pairs.
        Token::Map(len) => list(*b"[]", len, out, |_, out| {
            list(*b"[]", 2, out, |_, out| write(reader, deeper(depth)?, out))
        }),
    }
}

fn extension(kind: i8, bytes: &[u8]) -> Option<String> {
    match kind {
        UUID_EXTENSION => Some(Uuid::from_bytes(bytes.try_into().ok()?).to_string()),
        decimal::EXTENSION => Some(Decimal::from_extension(bytes)?.to_string()),
        DATETIME_EXTENSION => {
            let (seconds, rest) = bytes.split_first_chunk()?;
            let nanoseconds = rest.first_chunk().map_or(0, |part| u32::from_le_bytes(*part));
            let time = DateTime::from_timestamp(i64::from_le_bytes(*seconds), nanoseconds)?;
            Some(time.to_rfc3339_opts(SecondsFormat::AutoSi, true))
        }
        _ => None,
    }
}
