//! Reads a cell or an argument as a value of some type.

use bucketry_core::msgpack::{Token, UUID_EXTENSION, Write};
use bucketry_core::space::FieldType;
use bucketry_core::value::Uuid;
use clap::ValueEnum;

use super::{excerpt, from_json};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum CellType {
    Int,
    Float,
    Bool,
    #[default]
    String,
    Bytes,
    Uuid,
}

impl From<FieldType> for CellType {
    fn from(kind: FieldType) -> Self {
        match kind {
            FieldType::Int => Self::Int,
            FieldType::Bool => Self::Bool,
            FieldType::Bytes => Self::Bytes,
            FieldType::Uuid => Self::Uuid,
            _ => Self::String,
        }
    }
}

impl CellType {
    /// Strings and bytes stay exactly as written; other types may have spaces around them.
    pub fn write(self, text: &str, decimal_comma: bool, out: &mut Vec<u8>) -> Result<(), String> {
        let misfit = |why| format!("{} {why}", excerpt(text));
        match self {
            Self::String => out.str(text),
            Self::Bytes => out.token(Token::Bin(text.as_bytes())),
            Self::Int => out.int(int(text.trim(), decimal_comma).map_err(misfit)?),
            Self::Float => {
                out.token(Token::Float(float(text.trim(), decimal_comma).map_err(misfit)?))
            }
            Self::Bool => out.bool(boolean(text.trim()).map_err(misfit)?),
            Self::Uuid => {
                let why = "is not a uuid; write 32 hex digits, grouped 8-4-4-4-12";
                let uuid: Uuid = text.trim().parse().map_err(|_| misfit(why))?;
                out.token(Token::Ext(UUID_EXTENSION, uuid.as_bytes()))
            }
        };
        Ok(())
    }
}

/// Reads a key as typed on the command line, where bytes may be `{"$bytes": base64}`.
pub fn key(arguments: &[String], fields: &[(String, FieldType)]) -> Result<Vec<u8>, String> {
    let mut key = Vec::new();
    key.array(arguments.len());
    for (text, (name, kind)) in arguments.iter().zip(fields) {
        if *kind == FieldType::Bytes && text.starts_with("{\"$bytes\"") {
            key.raw(&from_json::value(text)?);
        } else {
            let written = CellType::from(*kind).write(text, false, &mut key);
            written.map_err(|misfit| format!("key field {name:?}: {misfit}"))?;
        }
    }
    Ok(key)
}

/// A fraction of zeros is allowed, since pandas writes `3.0` in a column that has gaps.
fn int(text: &str, decimal_comma: bool) -> Result<i128, &'static str> {
    let text = match text.split_once(if decimal_comma { ',' } else { '.' }) {
        Some((whole, "000"))
            if !decimal_comma && matches!(whole.parse::<i16>(), Ok(-999..=-1 | 1..=999)) =>
        {
            return Err("may have a thousands separator; write a whole number in plain digits");
        }
        Some((whole, fraction)) if fraction.bytes().all(|digit| digit == b'0') => whole,
        _ => text,
    };
    let digits = text.strip_prefix(['-', '+']).unwrap_or(text);
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(match text.contains(',') {
            true => {
                "is not an int; take out a thousands separator, or for a decimal comma read the \
                 column with --type NAME=float and --decimal-comma"
            }
            false => "is not an int; write a whole number in plain digits",
        });
    }
    let fits = |n: &i128| (i128::from(i64::MIN)..=i128::from(u64::MAX)).contains(n);
    text.parse().ok().filter(fits).ok_or("does not fit in 64 bits; store it as a string")
}

fn float(text: &str, decimal_comma: bool) -> Result<f64, &'static str> {
    let parsed = match (decimal_comma, text.contains(','), text.contains('.')) {
        (_, true, true) => return Err("has a thousands separator; take it out"),
        (false, true, _) => {
            return Err("has a comma; pass --decimal-comma if it is the decimal mark");
        }
        (true, _, true) => {
            return Err("has a point; take it out, or drop --decimal-comma if it is the mark");
        }
        (true, true, _) => text.replace(',', ".").parse::<f64>(),
        _ => text.parse(),
    };
    match parsed {
        // Whoever asks for a float accepts that a fraction is rounded, but no more than that.
        Ok(n) if (n == 0.0 || n.abs() >= 2f64.powi(53)) && !keeps_digits(n, text) => {
            Err("is too large or too small for a float to keep its digits; store it as a string")
        }
        Ok(n) => Ok(n),
        Err(_) => Err("is not a float; write a number such as 1.5 or 2e-3"),
    }
}

/// Whether the float, printed at its shortest or to as many digits, gives the text's digits.
fn keeps_digits(n: f64, text: &str) -> bool {
    let digits = |text: &str| {
        let mantissa = text.chars().take_while(|c| !matches!(c, 'e' | 'E'));
        String::from_iter(mantissa.filter(char::is_ascii_digit)).trim_matches('0').to_owned()
    };
    let written = digits(text);
    // No float has more digits than this, and `format!` refuses a precision beyond 16 bits.
    let precision = written.len().clamp(1, 800) - 1;
    serde_json::to_string(&n).is_ok_and(|shortest| digits(&shortest) == written)
        || digits(&format!("{n:.precision$e}")) == written
}

fn boolean(text: &str) -> Result<bool, &'static str> {
    let among = |words: [&str; 4]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    match (among(["true", "t", "yes", "1"]), among(["false", "f", "no", "0"])) {
        (false, false) => Err("is not a bool; write true or false"),
        (truth, _) => Ok(truth),
    }
}

/// Reads a JSON number. Unlike a float cell, it is refused if it would be rounded.
pub fn json_number(text: &str, out: &mut Vec<u8>) -> Result<(), String> {
    let token = match text.contains(['.', 'e', 'E']) {
        true => float(text, false).and_then(|n| match keeps_digits(n, text) {
            true => Ok(Token::Float(n)),
            false => {
                Err("would be rounded; allow that with --type F=float, or store it as a string")
            }
        }),
        false => int(text, false).map(Token::Int),
    };
    out.token(token.map_err(|why| format!("the number {} {why}, in quotes", excerpt(text)))?);
    Ok(())
}
