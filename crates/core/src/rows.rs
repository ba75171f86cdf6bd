//! The arguments and results of the built-in `select`, `update` and `batch`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::msgpack::{self, NIL, Reader, Write};
use crate::typed::{AsSpace, Encodes};
use crate::{Error, Result, Value, value};

/// The encoded items of an array or entries of a map, with their count. A builder cannot fail, so
/// the first error in encoding is kept for the call that takes the items.
#[derive(Clone, Debug)]
struct Items(Result<(usize, Vec<u8>)>);

impl Default for Items {
    fn default() -> Self {
        Self(Ok((0, Vec::new())))
    }
}

impl Items {
    fn push(&mut self, write: impl FnOnce(&mut Vec<u8>) -> Result<()>) {
        if let Ok((count, bytes)) = &mut self.0 {
            *count += 1;
            if let Err(error) = write(bytes) {
                self.0 = Err(error);
            }
        }
    }

    fn entry(&mut self, name: &str, value: impl Serialize) {
        self.push(|out| value::encode_into(out.str(name), &value));
    }

    fn write_map(&self, out: &mut Vec<u8>) -> Result<()> {
        let (count, bytes) = self.0.as_ref().map_err(Clone::clone)?;
        out.map(*count).raw(bytes);
        Ok(())
    }

    fn write_array(&self, out: &mut Vec<u8>) -> Result<()> {
        let (count, bytes) = self.0.as_ref().map_err(Clone::clone)?;
        out.array(*count).raw(bytes);
        Ok(())
    }
}

/// The encoded values in a map of options, by name. Nil stands for an absent map or value.
pub fn read_options<'a>(map: &'a [u8], known: &[&str]) -> Result<BTreeMap<&'a str, &'a [u8]>> {
    let mut by_name = BTreeMap::new();
    if map == [NIL] {
        return Ok(by_name);
    }
    for entry in msgpack::entries(map)? {
        let (name, value) = entry?;
        let name = Reader::new(name).str()?;
        if !known.contains(&name) {
            let known = known.join(", ");
            return Err(Error::invalid(format!("there is no option {name:?}; use {known}")));
        }
        by_name.insert(name, value);
    }
    by_name.retain(|_, value| *value != [NIL]);
    Ok(by_name)
}

/// Which rows to read, in the order of the key or of an index.
///
/// A bound is one value, or a tuple of the first few fields' values, and stands for all the rows
/// that start with it. Once the shard key is given, bounds leave out its fields. Setting an option
/// again replaces it.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Select(Items);

impl Select {
    /// Every row, in the order of the key. More than 64 MiB of them is `LimitExceeded`.
    pub fn new() -> Self {
        Self::default()
    }

    fn with(mut self, option: &str, value: impl Serialize) -> Self {
        self.0.entry(option, value);
        self
    }

    /// Orders and bounds the rows by a secondary index.
    pub fn index(self, name: &str) -> Self {
        self.with("index", name)
    }

    /// Only rows that start with `prefix`. In an index, `None` finds the rows that lack the field.
    pub fn eq(self, prefix: impl Serialize) -> Self {
        // A bare nil would mean that there is no bound.
        match value::encode(&prefix).as_deref() {
            Ok([NIL]) => self.with("eq", [prefix]),
            _ => self.with("eq", prefix),
        }
    }

    /// Only rows at or above `bound`.
    pub fn ge(self, bound: impl Serialize) -> Self {
        self.with("ge", bound)
    }

    /// Only rows above `bound`.
    pub fn gt(self, bound: impl Serialize) -> Self {
        self.with("gt", bound)
    }

    /// Only rows at or below `bound`.
    pub fn le(self, bound: impl Serialize) -> Self {
        self.with("le", bound)
    }

    /// Only rows below `bound`.
    pub fn lt(self, bound: impl Serialize) -> Self {
        self.with("lt", bound)
    }

    /// From the highest row down.
    pub fn descending(self) -> Self {
        self.with("descending", true)
    }

    /// A page of at most this many rows. One that a router asks for also ends once it holds 16 MiB.
    pub fn limit(self, rows: usize) -> Self {
        self.with("limit", rows)
    }

    /// Goes on behind an earlier page of the same space, shard key, index and direction, given its
    /// [`next`](Page::next).
    pub fn after(self, continuation: &str) -> Self {
        self.with("after", continuation)
    }

    /// In a procedure, only the rows with this shard key.
    pub fn shard_key(self, key: impl Serialize) -> Self {
        self.with("shard_key", key)
    }

    /// In a procedure, the rows of all the shard keys in its bucket.
    pub fn whole_bucket(self) -> Self {
        self.with("whole_bucket", true)
    }

    #[doc(hidden)]
    pub fn write(&self, out: &mut Vec<u8>) -> Result<()> {
        self.0.write_map(out)
    }
}

/// Rows in order, and where to go on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Page<T> {
    /// The rows.
    pub rows: Vec<T>,
    /// An opaque continuation. `None` on the last page.
    pub next: Option<String>,
}

impl<T> Page<T> {
    #[doc(hidden)]
    pub fn new(rows: Vec<T>, next: Option<String>) -> Self {
        Self { rows, next }
    }
}

/// Changes to some fields of a row. Each field may be named once, and no key field may change.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Update {
    set: Items,
    add: Items,
    remove: Items,
}

impl Update {
    /// No change yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives a field a value.
    pub fn set(mut self, field: &str, value: impl Serialize) -> Self {
        self.set.entry(field, value);
        self
    }

    /// Adds to an int, a float or a decimal, which keeps its type. A decimal may be text, such as
    /// `"10.50"`, and null counts as 0. It fails if the row lacks the field, or the sum does not fit.
    pub fn add(mut self, field: &str, amount: impl Serialize) -> Self {
        self.add.entry(field, amount);
        self
    }

    /// Takes a field out of the row, if it is there.
    pub fn remove(mut self, field: &str) -> Self {
        self.remove.push(|out| value::encode_into(out, field));
        self
    }

    #[doc(hidden)]
    pub fn write(&self, out: &mut Vec<u8>) -> Result<()> {
        self.set.write_map(out.map(3).str("set"))?;
        self.add.write_map(out.str("add"))?;
        self.remove.write_array(out.str("remove"))
    }
}

/// Writes to rows of one bucket that commit together, or not at all.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Batch(Items);

impl Batch {
    /// No write yet.
    pub fn new() -> Self {
        Self::default()
    }

    fn with(mut self, op: &str, space: &str, argument: impl Serialize) -> Self {
        self.0.push(|out| value::encode_into(out.array(3).str(op).str(space), &argument));
        self
    }

    /// Adds a row; the batch fails if its key is taken.
    pub fn insert<S: AsSpace>(self, space: S, row: impl Encodes<S::Row>) -> Self {
        self.with("insert", space.space_name(), row)
    }

    /// Adds a row, or replaces the one with its key.
    pub fn replace<S: AsSpace>(self, space: S, row: impl Encodes<S::Row>) -> Self {
        self.with("replace", space.space_name(), row)
    }

    /// Like [`replace`](Self::replace), but passes the row's bytes on without encoding them again.
    #[doc(hidden)]
    pub fn replace_value(mut self, space: &str, row: &Value) -> Self {
        self.0.push(|out| {
            out.array(3).str("replace").str(space).raw(row.as_msgpack());
            Ok(())
        });
        self
    }

    /// Changes a row; the batch fails if there is none.
    pub fn update<S: AsSpace>(
        mut self,
        space: S,
        key: impl Encodes<S::Key>,
        changes: &Update,
    ) -> Self {
        self.0.push(|out| {
            value::encode_into(out.array(4).str("update").str(space.space_name()), &key)?;
            changes.write(out)
        });
        self
    }

    /// Removes a row, if it is there.
    pub fn delete<S: AsSpace>(self, space: S, key: impl Encodes<S::Key>) -> Self {
        self.with("delete", space.space_name(), key)
    }

    #[doc(hidden)]
    pub fn write(&self, out: &mut Vec<u8>) -> Result<()> {
        self.0.write_array(out)
    }
}
