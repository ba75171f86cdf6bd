//! From the options of `select` to a scan, and from its entries to a page.

use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Included, Unbounded};

use bucketry_engine::{Entry, Scan};
use bucketry_protocol::config::not_found;
use bucketry_protocol::msgpack::{self, NIL, Reader, Token};
use bucketry_protocol::rows::Page;
use bucketry_protocol::space::{Field, SpaceDef};
use bucketry_protocol::{Error, ErrorKind, Result, key, limits};
use bytes::Bytes;

const OPTIONS: [&str; 9] = ["index", "eq", "ge", "gt", "le", "lt", "descending", "limit", "after"];
const DEFAULT_ROWS: usize = 1000;

/// The scan asks for one row more than the limit, to learn whether another page follows.
pub(super) fn plan(space: &SpaceDef, options: &[u8]) -> Result<Scan> {
    let options = named(options)?;
    let option = |name| options.get(name).map(|value| Reader::new(value));
    let index = option("index").map(|mut name| find_index(space, name.str()?)).transpose()?;
    let indexed = index.map_or(&[][..], |index| &space.indexes[index].fields);
    let descending = option("descending")
        .is_some_and(|mut value| value.token().is_ok_and(|value| value == Token::Bool(true)));
    let rows = option("limit").map_or(Ok(DEFAULT_ROWS), |mut limit| limit.uint())?;
    if rows == 0 {
        return Err(Error::invalid("the limit of a select is at least 1"));
    }
    let prefix = |name| option(name).map(|bound| prefix(bound, indexed, &space.key)).transpose();
    let after = option("after").map(|mut after| resume(after.str()?)).transpose()?;
    let (behind, ahead) = if descending { (None, after) } else { (after, None) };
    let eq = prefix("eq")?.map(Included);
    let lower = [eq.clone(), prefix("ge")?.map(Included), prefix("gt")?.map(Excluded)];
    let upper = [eq, prefix("le")?.map(Included), prefix("lt")?.map(Excluded)];
    let lower = lower.into_iter().flatten().chain(behind.map(Excluded));
    let upper = upper.into_iter().flatten().chain(ahead.map(Excluded));
    Ok(Scan {
        index,
        lower: lower.max_by_key(|bound| edge(bound, false)).unwrap_or(Unbounded),
        upper: upper.min_by_key(|bound| edge(bound, true)).unwrap_or(Unbounded),
        descending,
        rows: rows.saturating_add(1),
        bytes: limits::ROW_BYTES,
    })
}

pub(super) fn page(scan: &Scan, mut entries: Vec<Entry>) -> Page<Bytes> {
    let bytes: usize = entries.iter().map(|entry| entry.key.len() + entry.row.len()).sum();
    let more = entries.len() == scan.rows || bytes >= scan.bytes;
    entries.truncate(scan.rows - 1);
    // Text, because Lua cannot send bytes back.
    let hex = |last: &Entry| last.key.iter().map(|byte| format!("{byte:02x}")).collect();
    let next = entries.last().filter(|_| more).map(hex);
    Page::new(entries.into_iter().map(|entry| entry.row).collect(), next)
}

fn named(options: &[u8]) -> Result<BTreeMap<&str, &[u8]>> {
    let mut by_name = BTreeMap::new();
    if options == [NIL] {
        return Ok(by_name);
    }
    for entry in msgpack::entries(options).map_err(|error| error.within("select's options"))? {
        let (name, value) = entry?;
        let name = Reader::new(name).str()?;
        if !OPTIONS.contains(&name) {
            let known = OPTIONS.join(", ");
            return Err(Error::invalid(format!("select has no option {name:?}; use {known}")));
        }
        if value != [NIL] {
            by_name.insert(name, value);
        }
    }
    Ok(by_name)
}

fn find_index(space: &SpaceDef, name: &str) -> Result<usize> {
    let names = || space.indexes.iter().map(|index| index.name.as_str());
    let missing = || not_found("index", name, names()).as_kind(ErrorKind::InvalidInput);
    names().position(|known| known == name).ok_or_else(missing)
}

fn prefix(mut bound: Reader<'_>, indexed: &[Field], key: &[Field]) -> Result<Vec<u8>> {
    let parts = if matches!(bound.peek()?, Token::Array(_)) { bound.array()? } else { 1 };
    let mut fields = indexed.iter().chain(key);
    let mut stored = Vec::new();
    for part in 0..parts as usize {
        let surplus = || Error::invalid("a bound has more parts than there are fields; drop some");
        let field = fields.next().ok_or_else(surplus)?;
        match bound.token()? {
            Token::Nil if part < indexed.len() => key::push(&mut stored, Token::Nil),
            value => key::push(&mut stored, field.accept(value)?),
        }
    }
    limits::check_size("bound", stored.len(), 16 * limits::KEY_BYTES).map(|()| stored)
}

fn resume(continuation: &str) -> Result<Vec<u8>> {
    limits::check_size("continuation", continuation.len(), 32 * limits::KEY_BYTES)?;
    let byte = |pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
    let stored: Option<Vec<u8>> = continuation.as_bytes().chunks(2).map(byte).collect();
    let stored = stored.unwrap_or_else(|| vec![key::AFTER]);
    key::visit(&stored, |_, _| {}).map(|()| stored)
}

/// Where a bound cuts the order of stored keys.
fn edge(bound: &Bound<Vec<u8>>, upper: bool) -> Vec<u8> {
    match (bound, upper) {
        (Included(prefix), true) | (Excluded(prefix), false) => {
            [prefix, &[key::AFTER][..]].concat()
        }
        (Included(prefix) | Excluded(prefix), _) => prefix.clone(),
        (Unbounded, _) => Vec::new(),
    }
}
