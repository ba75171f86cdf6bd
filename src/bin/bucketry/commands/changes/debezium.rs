//! Changes in Debezium's envelope, with values as its JSON has them.

use std::io::Write;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bucketry::{Change, ChangeKind, Value};
use bucketry_core::journal::now_ms;
use bucketry_core::msgpack::NIL;
use bucketry_formats::to_json::plain;
use bucketry_formats::to_plain_json;
use serde_json::json;

use super::put;

pub fn change(change: &Change, out: &mut Vec<u8>) -> Result<()> {
    let op = match change.kind() {
        ChangeKind::Snapshot => 'r',
        ChangeKind::Insert => 'c',
        ChangeKind::Delete => 'd',
        _ => 'u',
    };
    let value = |value: Option<&Value>, out: &mut Vec<u8>| {
        to_plain_json::value(value.map_or(&[NIL], Value::as_msgpack), out)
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

/// Debezium has no operation for an alteration, so it goes as a message, which changes no row.
pub fn altered_space(name: &str, out: &mut Vec<u8>) -> Result<()> {
    let now = now_ms();
    let source = json!({"connector": "bucketry", "table": name, "ts_ms": now});
    let message = json!({"prefix": "alter_space", "content": BASE64_STANDARD.encode(name)});
    plain(&json!({"message": message, "source": source, "op": "m", "ts_ms": now}), out)
}
