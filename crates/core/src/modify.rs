//! Changes a stored row through a Rust type that may know only some of its fields.
//!
//! Encoding the changed value anew would erase the fields that a newer program has added. So the
//! value is encoded before and after the change, and only the difference is applied to the stored
//! bytes, as in a three-way merge. What the change did not touch keeps its bytes and its place.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;
use crate::msgpack::{self, Reader, Token, UUID_EXTENSION, Write};
use crate::value::{byte_array, decode_exact, encode};

/// How many items of an array are compared with a changed one. It keeps the merge linear.
const CANDIDATES: usize = 16;

/// What `change` does to the `stored` row, as the changes of the built-in `update`. `None` if it
/// leaves the row as it is.
pub fn changes<T>(stored: &[u8], change: impl FnOnce(&mut T)) -> Result<Option<Vec<u8>>>
where
    T: Serialize + DeserializeOwned + 'static,
{
    let mut row: T = decode_exact(stored)?;
    let before = encode(&row)?;
    change(&mut row);
    let merged = merge(stored, &before, &encode(&row)?)?;
    if merged == stored {
        return Ok(None);
    }
    // A field that was stored under a serde alias would now be there under both names.
    decode_exact::<T>(&merged).map_err(|error| error.within("the changed row would not read"))?;
    let (old, new) = (MapEntries::of(stored)?, MapEntries::of(&merged)?);
    let set = Vec::from_iter(new.all.iter().filter(|(name, value)| old.get(name) != Some(value)));
    let removed = Vec::from_iter(old.all.iter().filter(|(name, _)| new.get(name).is_none()));
    let mut out = Vec::new();
    out.map(2).str("set").map(set.len());
    set.iter().fold(&mut out, |out, (name, value)| out.raw(name).raw(value));
    out.str("remove").array(removed.len());
    removed.iter().fold(&mut out, |out, (name, _)| out.raw(name));
    Ok(Some(out))
}

/// The encoded entries of a map.
struct MapEntries<'a> {
    all: Vec<(&'a [u8], &'a [u8])>,
    by_name: BTreeMap<Vec<u8>, &'a [u8]>,
}

impl<'a> MapEntries<'a> {
    fn of(map: &'a [u8]) -> Result<Self> {
        let all = msgpack::entries(map)?.collect::<Result<Vec<_>>>()?;
        let by_name = all.iter().map(|&(name, value)| (comparable(name), value)).collect();
        Ok(Self { all, by_name })
    }

    fn get(&self, name: &[u8]) -> Option<&'a [u8]> {
        self.by_name.get(&comparable(name)).copied()
    }
}

/// One encoding for all the forms in which other programs and serde may write a scalar.
fn comparable(encoded: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    match Reader::new(encoded).token() {
        Ok(Token::Array(_) | Token::Map(_)) | Err(_) => out.raw(encoded),
        Ok(Token::Ext(UUID_EXTENSION, bytes) | Token::Bin(bytes)) => out.token(Token::Str(bytes)),
        Ok(scalar) => out.token(scalar),
    };
    out
}

fn merge(stored: &[u8], before: &[u8], after: &[u8]) -> Result<Vec<u8>> {
    use Token::{Array, Map};
    let token = |encoded| Reader::new(encoded).token();
    match (token(stored)?, token(before)?, token(after)?) {
        _ if before == after => Ok(stored.to_vec()),
        (Map(_), Map(_), Map(_)) => merge_maps(stored, before, after),
        (Array(_), Array(_), Array(_)) => merge_arrays(stored, before, after),
        _ => Ok(after.to_vec()),
    }
}

fn merge_maps(stored: &[u8], before: &[u8], after: &[u8]) -> Result<Vec<u8>> {
    let (stored, before, after) =
        (MapEntries::of(stored)?, MapEntries::of(before)?, MapEntries::of(after)?);
    let (mut fields, mut count) = (Vec::new(), 0);
    for (name, value) in &stored.all {
        match (before.get(name), after.get(name)) {
            (Some(_), None) => continue,
            (Some(old), Some(new)) => fields.raw(name).raw(&merge(value, old, new)?),
            (None, new) => fields.raw(name).raw(new.unwrap_or(value)),
        };
        count += 1;
    }
    // A field that serde filled in with its default stays absent unless it has changed.
    for (name, value) in &after.all {
        if stored.get(name).is_none() && before.get(name) != Some(value) {
            fields.raw(name).raw(value);
            count += 1;
        }
    }
    let mut out = Vec::new();
    out.map(count).raw(&fields);
    Ok(out)
}

fn merge_arrays(stored: &[u8], before: &[u8], after: &[u8]) -> Result<Vec<u8>> {
    let (stored, before, after) = (items(stored)?, items(before)?, items(after)?);
    let mut out = Vec::new();
    out.array(after.len());
    for (new, origin) in after.iter().zip(origins(&before, &after)) {
        // A set reads its items in an order of its own, so a place alone proves nothing.
        match origin.and_then(|at| Some((*stored.get(at)?, before[at]))) {
            Some((item, old)) if reads_as(item, old)? => out.raw(&merge(item, old, new)?),
            _ => out.raw(new),
        };
    }
    Ok(out)
}

fn items(array: &[u8]) -> Result<Vec<&[u8]>> {
    msgpack::items(array)?.collect()
}

/// For each item of `after`, the place in `before` that it came from, unless it is new.
fn origins(before: &[&[u8]], after: &[&[u8]]) -> Vec<Option<usize>> {
    let has_stayed = |at: usize| before.get(at) == after.get(at);
    let mut places = BTreeMap::<_, VecDeque<_>>::new();
    for at in (0..before.len()).filter(|at| !has_stayed(*at)) {
        places.entry(before[at]).or_default().push_back(at);
    }
    let of_equal =
        |at| if has_stayed(at) { Some(at) } else { places.get_mut(after[at])?.pop_front() };
    let mut origins = Vec::from_iter((0..after.len()).map(of_equal));
    // The rest was edited or is new. The most alike of the items that have gone is its origin.
    let mut gone = BTreeSet::from_iter(places.into_values().flatten());
    let mut next = 0;
    for (at, origin) in origins.iter_mut().enumerate() {
        if origin.is_none() {
            let is_in_place = |old| old == at && before.len() == after.len();
            let likeness = |old: usize| (equal_fields(before[old], after[at]), is_in_place(old));
            let candidates = gone.range(next..).take(CANDIDATES).map(|&old| (likeness(old), old));
            let best = candidates.min_by_key(|(likeness, _)| Reverse(*likeness));
            *origin = best.filter(|(likeness, _)| *likeness > (0, false)).map(|(_, old)| old);
        }
        if let Some(old) = *origin {
            gone.remove(&old);
            next = old + 1;
        }
    }
    origins
}

fn equal_fields(a: &[u8], b: &[u8]) -> usize {
    let (Ok(a), Ok(b)) = (MapEntries::of(a), MapEntries::of(b)) else { return 0 };
    a.all.iter().filter(|(name, value)| b.get(name) == Some(value)).count()
}

/// Whether `known` is what a type that ignores some fields would make of `stored`.
fn reads_as(stored: &[u8], known: &[u8]) -> Result<bool> {
    let pairs = match (Reader::new(stored).token()?, Reader::new(known).token()?) {
        (Token::Map(_), Token::Map(_)) => {
            let (stored, known) = (MapEntries::of(stored)?, MapEntries::of(known)?);
            let pair = |&(name, value)| Some((stored.get(name)?, value));
            let pairs = Vec::from_iter(known.all.iter().filter_map(pair));
            // Two variants of an enum have no field in common.
            if pairs.is_empty() && !known.all.is_empty() {
                return Ok(false);
            }
            pairs
        }
        (Token::Array(a), Token::Array(b)) if a == b => {
            items(stored)?.into_iter().zip(items(known)?).collect()
        }
        (Token::Float(a), Token::Float(b)) => return Ok(a as f32 == b as f32 || stored == known),
        (Token::Int(a), Token::Float(b)) => return Ok(a as f32 == b as f32),
        (Token::Bin(a), Token::Array(_)) => {
            return Ok(byte_array(&mut Reader::new(known)).is_some_and(|b| a == b));
        }
        _ => return Ok(comparable(stored) == comparable(known)),
    };
    pairs.into_iter().try_fold(true, |all, (stored, known)| Ok(all && reads_as(stored, known)?))
}
