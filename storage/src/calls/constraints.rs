//! What a space's indexes say about its rows: that values are unique, and that rows have expired.

use std::ops::Bound;
use std::sync::Arc;

use bucketry_core::journal::now_ms;
use bucketry_core::msgpack::Token;
use bucketry_core::space::SpaceDef;
use bucketry_core::{Error, ErrorKind, Result, Value, key};
use bucketry_engine::{EngineTxn, Scan};

pub(crate) fn shown(stored_key: &[u8]) -> Value {
    Value::trusted(key::to_msgpack(stored_key).unwrap_or_default())
}

/// Refuses a row if the index at this place is unique, and another row has its values.
pub(crate) async fn check_unique(
    txn: &mut dyn EngineTxn,
    space: &Arc<SpaceDef>,
    place: usize,
    own_key: &[u8],
    row: &[u8],
) -> Result<()> {
    let index = &space.indexes[place];
    if !index.constrains(row) || space.has_expired(row, now_ms) {
        return Ok(());
    }
    let mut values = Vec::new();
    index.push_values(&mut values, row)?;
    // An index entry is the values and then the row's key. Adding the key's leading shard fields to
    // the prefix keeps other tenants' rows out of the scan.
    let is_sharded_by = |part: &usize| !space.shared && space.shard_parts().any(|it| it == *part);
    let rest = key::skip(own_key, (0..).take_while(is_sharded_by).count())?;
    let prefix = [&values, &own_key[..own_key.len() - rest.len()]].concat();
    let (mut scan, shard_key) =
        (Scan::prefixed(Some(place), &prefix, 64), space.shard_key_of_row(row)?);
    loop {
        let page = txn.scan(space, &scan).await?;
        for other in &page {
            let other_key = other.key.get(values.len()..).unwrap_or_default();
            if other_key != own_key
                && !space.has_expired(&other.row, now_ms)
                && (space.shared || space.shard_key_of_row(&other.row)? == shard_key)
            {
                return Err(Error::of(
                    ErrorKind::AlreadyExists,
                    format!(
                        "the rows {:?} and {:?} of space {:?} cannot both have {:?} in the unique index {:?}; change one of them",
                        shown(other_key),
                        shown(own_key),
                        space.name,
                        shown(&values),
                        index.name
                    ),
                ));
            }
        }
        let Some(last) = page.last() else { return Ok(()) };
        scan = scan.after(&last.key);
    }
}

/// Scans the rows that have expired by a Unix time in milliseconds, earliest first.
pub(crate) fn expired_rows(space: &SpaceDef, by_ms: u64, rows: usize) -> Option<Scan> {
    let upper = Bound::Included(key::of(&[Token::Int(by_ms.into())]));
    let never = key::of(&[Token::Nil]);
    Some(Scan { upper, ..Scan::prefixed(Some(space.expiry()?.0), &[], rows).after(&never) })
}
