//! Sets, removes and adds to the fields of an encoded row.

use std::collections::BTreeMap;

use bucketry_core::decimal::{self, Decimal};
use bucketry_core::msgpack::{self, Reader, Token, Write};
use bucketry_core::{Error, Result};

enum FieldChange<'a> {
    Set(&'a [u8]),
    Add(&'a [u8]),
    Remove,
}

/// The new row, and the fields that the changes name. Fields keep their order, and new ones follow
/// by name.
pub(super) fn apply<'a>(row: &[u8], changes: &'a [u8]) -> Result<(Vec<u8>, Vec<&'a str>)> {
    let mut changes = parse(changes).map_err(|error| {
        error.within("changes are {set: {field: value}, add: {field: number}, remove: [field]}")
    })?;
    let named = changes.keys().copied().collect();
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
        if let FieldChange::Add(_) = change {
            return Err(Error::invalid(format!(
                "the row has no field {name:?} to add to; correct the name, or set the field first"
            )));
        }
        count += write(&mut fields, name, change, &[msgpack::NIL])?;
    }
    let mut new = Vec::with_capacity(fields.len() + 5);
    new.map(count).raw(&fields);
    Ok((new, named))
}

fn parse(changes: &[u8]) -> Result<BTreeMap<&str, FieldChange<'_>>> {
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
                "set" => FieldChange::Set(reader.value()?),
                "add" => FieldChange::Add(reader.value()?),
                _ => FieldChange::Remove,
            };
            if by_field.insert(field, change).is_some() {
                return Err(Error::invalid(format!("field {field:?} is named twice")));
            }
        }
    }
    Ok(by_field)
}

/// Returns how many fields it wrote.
fn write(out: &mut Vec<u8>, name: &str, change: FieldChange<'_>, old: &[u8]) -> Result<usize> {
    match change {
        FieldChange::Set(value) => out.str(name).raw(value),
        FieldChange::Add(amount) => {
            let sum = sum(old, amount);
            out.str(name)
                .raw(&sum.map_err(|it| it.within(format!("cannot add to field {name:?}")))?)
        }
        FieldChange::Remove => return Ok(0),
    };
    Ok(1)
}

/// The encoded sum, which is of the type of `old`, or of `amount` if that is null.
fn sum(old: &[u8], amount: &[u8]) -> Result<Vec<u8>> {
    use Token::{Ext, Float, Int, Nil, Str};
    let (held, given) = (Reader::new(old).token()?, Reader::new(amount).token()?);
    let not_numbers = || {
        let (held, given, digits) = (held.type_name(), given.type_name(), decimal::DIGITS);
        Error::invalid(format!(
            "it holds {held}, and the amount is {given}; both must be numbers, of at most \
             {digits} digits"
        ))
    };
    let exact = |encoded| to_decimal(encoded).ok_or_else(not_numbers);
    let decimal_sum = || {
        let digits = decimal::DIGITS;
        let too_long = || Error::invalid(format!("the sum has over {digits} digits; add less"));
        exact(old)?.checked_add(exact(amount)?).ok_or_else(too_long)
    };
    let mut out = Vec::new();
    match (held, given) {
        (Nil, Int(b)) => out.int(int_sum(0, b)?),
        (Nil, Float(b)) => out.token(float_sum(0.0, b)?),
        (Nil, _) => exact(amount).map(|_| out.raw(amount))?,
        (Int(_) | Float(_), Str(_)) => return Err(not_numbers()),
        (Int(a), _) => {
            let b = exact(amount)?;
            let fraction = || Error::invalid(format!("it is an int; add a whole number, not {b}"));
            out.int(int_sum(a, b.to_int().ok_or_else(fraction)?)?)
        }
        (Float(a), Float(b)) => out.token(float_sum(a, b)?),
        (Float(a), _) => out.token(float_sum(a, exact(amount)?.to_float())?),
        (Str(_), _) => out.str(&decimal_sum()?.to_string()),
        _ => out.token(Ext(decimal::EXTENSION, &decimal_sum()?.to_extension())),
    };
    Ok(out)
}

/// Only a field that is beyond an `i64` already is known to be read as a `u64`.
fn int_sum(old: i128, amount: i128) -> Result<i128> {
    let most = if old > i64::MAX.into() { u64::MAX.into() } else { i64::MAX.into() };
    Some(old + amount).filter(|sum| (i64::MIN.into()..=most).contains(sum)).ok_or_else(|| {
        Error::invalid(format!("{old} plus {amount} does not fit in 64 bits; add less"))
    })
}

fn float_sum(old: f64, amount: f64) -> Result<Token<'static>> {
    let infinite = || Error::invalid(format!("{old:?} plus {amount:?} is not finite; add less"));
    (old + amount).is_finite().then_some(Token::Float(old + amount)).ok_or_else(infinite)
}

/// A float counts as its shortest text, which is what its sender wrote.
fn to_decimal(encoded: &[u8]) -> Option<Decimal> {
    match Reader::new(encoded).token().ok()? {
        Token::Int(n) => Decimal::new(n, 0),
        // This pattern also matches -0.0, whose text is no decimal.
        Token::Float(0.0) => Decimal::new(0, 0),
        Token::Float(n) if encoded.len() == 1 + size_of::<f32>() => {
            Decimal::from_text(&(n as f32).to_string())
        }
        Token::Float(n) => Decimal::from_text(&n.to_string()),
        Token::Str(text) => Decimal::from_text(str::from_utf8(text).ok()?),
        Token::Ext(decimal::EXTENSION, bytes) => Decimal::from_extension(bytes),
        _ => None,
    }
}
