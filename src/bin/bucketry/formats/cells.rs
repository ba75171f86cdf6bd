//! Reads a cell or an argument as a value of some type.

use std::fmt;

use bucketry::{FieldType, Uuid};
use bucketry_protocol::msgpack::{Token, UUID_EXTENSION, Write};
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

/// A text that is not a value of the wanted type.
pub struct Misfit {
    text: String,
    why: &'static str,
}

impl Misfit {
    /// A text without digits may be the file's word for a missing value.
    pub fn null_hint(&self) -> &'static str {
        match self.text.contains(|c: char| c.is_ascii_digit()) {
            true => "",
            false => ", or pass it to --null if it stands for no value",
        }
    }
}

impl fmt::Display for Misfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.text, self.why)
    }
}

impl CellType {
    /// Strings and bytes stay exactly as written; other types may have spaces around them.
    pub fn write(self, text: &str, decimal_comma: bool, out: &mut Vec<u8>) -> Result<(), Misfit> {
        let misfit = |why| Misfit { text: excerpt(text), why };
        match self {
            Self::String => out.str(text),
            Self::Bytes => out.token(Token::Bin(text.as_bytes())),
            Self::Int => out.int(int(text.trim()).map_err(misfit)?),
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

fn int(text: &str) -> Result<i128, &'static str> {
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
        Ok(n) if n.is_infinite() && text.contains(|c: char| c.is_ascii_digit()) => {
            Err("is too large for a float; store it as a string")
        }
        Ok(n) => Ok(n),
        Err(_) => Err("is not a float; write a number such as 1.5 or 2e-3"),
    }
}

fn boolean(text: &str) -> Result<bool, &'static str> {
    let among = |words: [&str; 4]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    match (among(["true", "t", "yes", "1"]), among(["false", "f", "no", "0"])) {
        (false, false) => Err("is not a bool; write true or false"),
        (truth, _) => Ok(truth),
    }
}

/// The remedy differs in JSON, where quotes make a string.
pub fn json_number(text: &str, out: &mut Vec<u8>) -> Result<(), String> {
    let token = match text.contains(['.', 'e', 'E']) {
        true => float(text, false).map(Token::Float),
        false => int(text).map(Token::Int),
    };
    out.token(token.map_err(|why| format!("the number {} {why}, in quotes", excerpt(text)))?);
    Ok(())
}
