//! Sets, removes and adds to the fields of an encoded row.

use std::collections::BTreeMap;

use bucketry_protocol::msgpack::{self, Reader, Token, Write};
use bucketry_protocol::{Error, Result};

enum Change<'a> {
    Set(&'a [u8]),
    Add(Token<'a>),
    Remove,
}

/// Fields keep their order, and new ones follow by name.
pub(super) fn apply(row: &[u8], changes: &[u8]) -> Result<Vec<u8>> {
    let mut changes = parse(changes).map_err(|error| {
        error.within("changes are {set: {field: value}, add: {field: number}, remove: [field]}")
    })?;
    let (mut fields, mut count) = (Vec::with_capacity(row.len()), 0);
    for entry in msgpack::entries(row)? {
        let (encoded_name, old) = entry?;
        match Reader::new(encoded_name).str().ok().and_then(|name| changes.remove_entry(name)) {
            Some((name, change)) => count += write(&mut fields, name, change, old)?,
            None => {
                fields.raw(encoded_name).raw(old);
                count += 1;
            }
        }
    }
    for (name, change) in changes {
        count += write(&mut fields, name, change, &[msgpack::NIL])?;
    }
    let mut new = Vec::with_capacity(fields.len() + 5);
    new.map(count).raw(&fields);
    Ok(new)
}

fn parse(changes: &[u8]) -> Result<BTreeMap<&str, Change<'_>>> {
    let mut by_field = BTreeMap::new();
    let mut reader = Reader::new(changes);
    for _ in 0..reader.map()? {
        let verb = reader.str()?;
        let count = match verb {
            "set" | "add" => reader.map()?,
            "remove" => reader.array()?,
            _ => return Err(Error::invalid(format!("{verb:?} is none of these"))),
        };
        for _ in 0..count {
            let field = reader.str()?;
            let change = match verb {
                "set" => Change::Set(reader.value()?),
                "add" => Change::Add(Reader::new(reader.value()?).token()?),
                _ => Change::Remove,
            };
            if by_field.insert(field, change).is_some() {
                return Err(Error::invalid(format!("field {field:?} is named twice")));
            }
        }
    }
    Ok(by_field)
}

/// Returns how many fields it wrote.
fn write(out: &mut Vec<u8>, name: &str, change: Change<'_>, old: &[u8]) -> Result<usize> {
    match change {
        Change::Set(value) => out.str(name).raw(value),
        Change::Add(amount) => out.str(name).token(sum(name, Reader::new(old).token()?, amount)?),
        Change::Remove => return Ok(0),
    };
    Ok(1)
}

fn sum(name: &str, old: Token<'_>, amount: Token<'_>) -> Result<Token<'static>> {
    use Token::{Float, Int, Nil};
    match (if old == Nil { Int(0) } else { old }, amount) {
        (Int(a), Int(b)) if (i64::MIN.into()..=u64::MAX.into()).contains(&(a + b)) => {
            Ok(Int(a + b))
        }
        (Int(a), Int(b)) => Err(Error::invalid(format!(
            "adding {b} to {a} in field {name:?} does not fit in 64 bits; add less"
        ))),
        (Float(a), Float(b)) => Ok(Float(a + b)),
        (Float(a), Int(b)) | (Int(b), Float(a)) => Ok(Float(a + b as f64)),
        _ => Err(Error::invalid(format!(
            "cannot add {} to field {name:?}, which holds {}; both must be numbers",
            amount.type_name(),
            old.type_name()
        ))),
    }
}
