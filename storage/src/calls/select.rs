//! From the options of `select` to a scan, and from its entries to a page.

use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::sync::Arc;

use bucketry_engine::{Entry, Scan, Txn};
use bucketry_protocol::config::not_found;
use bucketry_protocol::msgpack::{self, NIL, Reader, Token};
use bucketry_protocol::rows::Page;
use bucketry_protocol::space::{Field, SpaceDef};
use bucketry_protocol::{Error, ErrorKind, Result, key, limits};
use bytes::Bytes;

const OPTIONS: [&str; 10] =
    ["index", "eq", "ge", "gt", "le", "lt", "descending", "limit", "after", "shard_key"];
const DEFAULT_ROWS: usize = 1000;
const BOUND_BYTES: usize = 16 * limits::KEY_BYTES;

pub(super) struct Plan<'a> {
    /// It asks for one row more than the limit, to learn whether another page follows.
    pub scan: Scan,
    /// Of the only rows that are wanted, where the scan's bounds cannot say so.
    shard_key: Option<Vec<Token<'a>>>,
}

pub(super) fn plan<'a>(space: &SpaceDef, options: &'a [u8]) -> Result<Plan<'a>> {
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
    let shard_key = options.get("shard_key").map(|key| space.read_shard_key(key)).transpose()?;
    let own = shard_key.as_deref().and_then(|values| own_prefix(space, indexed, values));
    limits::check_size("shard key", own.as_ref().map_or(0, Vec::len), BOUND_BYTES)?;
    let (shard_key, own) = (shard_key.filter(|_| own.is_none()), own.map(Included));
    let lower = [own.clone(), eq.clone(), prefix("ge")?.map(Included), prefix("gt")?.map(Excluded)];
    let upper = [own, eq, prefix("le")?.map(Included), prefix("lt")?.map(Excluded)];
    let lower = lower.into_iter().flatten().chain(behind.map(Excluded));
    let upper = upper.into_iter().flatten().chain(ahead.map(Excluded));
    let scan = Scan {
        index,
        lower: lower.max_by_key(|bound| edge(bound, false)).unwrap_or(Unbounded),
        upper: upper.min_by_key(|bound| edge(bound, true)).unwrap_or(Unbounded),
        descending,
        rows: rows.saturating_add(1),
        bytes: limits::ROW_BYTES,
    };
    Ok(Plan { scan, shard_key })
}

/// What the rows of a shard key begin with, if its fields come first in the scan's order.
fn own_prefix(space: &SpaceDef, indexed: &[Field], values: &[Token]) -> Option<Vec<u8>> {
    let named = || space.shard_fields().zip(values);
    let first = indexed.iter().chain(&space.key).take(values.len());
    let value_of = |field: &Field| named().find(|(own, _)| own.name == field.name).map(|it| *it.1);
    let covers = named().all(|(own, _)| first.clone().any(|field| field.name == own.name));
    first.map(value_of).collect::<Option<Vec<_>>>().filter(|_| covers).map(|parts| key::of(&parts))
}

impl Plan<'_> {
    pub async fn run(self, txn: &mut dyn Txn, space: &Arc<SpaceDef>) -> Result<Page<Bytes>> {
        let Self { scan, shard_key } = self;
        let Some(shard_key) = shard_key else {
            return Ok(page(&scan, txn.scan(space, &scan).await?));
        };
        let mut rest = Scan { rows: scan.rows.max(DEFAULT_ROWS), ..scan.clone() };
        let (mut own, mut bytes) = (Vec::new(), 0);
        loop {
            let entries = txn.scan(space, &rest).await?;
            let Some(last) = entries.last() else { return Ok(page(&scan, own)) };
            *if rest.descending { &mut rest.upper } else { &mut rest.lower } =
                Excluded(last.key.to_vec());
            for entry in entries {
                if space.shard_key_of_row(&entry.row)? == shard_key {
                    bytes += size(own.push_mut(entry));
                    if own.len() == scan.rows || bytes >= scan.bytes {
                        return Ok(page(&scan, own));
                    }
                }
            }
            // Others may have any number of rows in the bucket.
            tokio::task::yield_now().await;
        }
    }
}

fn size(entry: &Entry) -> usize {
    entry.key.len() + entry.row.len()
}

fn page(scan: &Scan, mut entries: Vec<Entry>) -> Page<Bytes> {
    let bytes: usize = entries.iter().map(size).sum();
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
    let missing = || match space.indexes.is_empty() {
        true => Error::invalid(format!(
            "space {:?} has no index, and cannot gain one; look rows up through a view",
            space.name
        )),
        false => not_found("index", name, names()).as_kind(ErrorKind::InvalidInput),
    };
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
    limits::check_size("bound", stored.len(), BOUND_BYTES).map(|()| stored)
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
