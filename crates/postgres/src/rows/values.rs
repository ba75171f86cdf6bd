//! Converts between the text of a column's value and MessagePack. Neither direction loses anything.

use std::borrow::Cow;
use std::collections::BTreeSet;

use bucketry_core::msgpack::{self, EMPTY_CELL, Reader, Token, UUID_EXTENSION, Write};
use bucketry_core::space::FieldType;
use bucketry_core::value::{self, Uuid};
use bucketry_core::{Error, Result, limits};
use serde::Deserialize;

/// No array of PostgreSQL's has more, but a column may have become text since it was inspected.
const DIMENSIONS: u8 = 6;

/// How a column's values map to MessagePack, as `bucketry._field_kind` names it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "String")]
pub enum Kind {
    Bool,
    Int,
    Float,
    Bytes,
    Uuid,
    /// A value is nested, or stays text if nesting would not give the same JSON back.
    Json,
    /// This is like `Json`, but PostgreSQL keeps neither spaces nor the order of keys.
    Jsonb,
    /// The text comes back exactly as it went in.
    Text,
    /// The text may be altered, as `char(n)` pads it.
    Textual,
    /// Numerics, times, enums and the rest stay as PostgreSQL prints them.
    Other,
    Array(Box<Kind>),
}

impl From<String> for Kind {
    fn from(name: String) -> Self {
        match name.as_str() {
            "bool" => Self::Bool,
            "int" => Self::Int,
            "float" => Self::Float,
            "bytea" => Self::Bytes,
            "uuid" => Self::Uuid,
            "json" => Self::Json,
            "jsonb" => Self::Jsonb,
            "text" => Self::Text,
            "textual" => Self::Textual,
            _ => match name.strip_suffix("[]").map(|item| Self::from(item.to_owned())) {
                // An item that is itself a list could not be told from another dimension.
                Some(Self::Json | Self::Jsonb | Self::Array(_)) => {
                    Self::Array(Box::new(Self::Textual))
                }
                Some(item) => Self::Array(Box::new(item)),
                None => Self::Other,
            },
        }
    }
}

impl Kind {
    /// Returns the type of a key field that holds exactly the column's value.
    pub fn field_type(&self) -> Option<FieldType> {
        match self {
            Self::Bool => Some(FieldType::Bool),
            Self::Int => Some(FieldType::Int),
            Self::Bytes => Some(FieldType::Bytes),
            Self::Uuid => Some(FieldType::Uuid),
            Self::Text => Some(FieldType::String),
            _ => None,
        }
    }

    /// Says whether a setting can change how its values are printed or read.
    pub fn depends_on_settings(&self) -> bool {
        !matches!(self, Self::Bool | Self::Int | Self::Uuid | Self::Json | Self::Jsonb | Self::Text)
    }

    /// Appends a value. Text that is not of this kind stays a string.
    pub fn pack(&self, out: &mut Vec<u8>, text: &str) {
        let start = out.len();
        if self.try_pack(out, text).is_none() {
            out.truncate(start);
            out.str(text);
        }
    }

    fn try_pack(&self, out: &mut Vec<u8>, text: &str) -> Option<()> {
        match self {
            Self::Bool => out.bool(text == "t"),
            Self::Int => out.int(text.parse::<i64>().ok()?),
            Self::Float => out.token(Token::Float(text.parse().ok()?)),
            Self::Bytes => out.token(Token::Bin(&unhex(text)?)),
            Self::Uuid => {
                out.token(Token::Ext(UUID_EXTENSION, text.parse::<Uuid>().ok()?.as_bytes()))
            }
            Self::Json | Self::Jsonb => out.raw(&self.pack_json(text)?),
            Self::Array(item) => return item.pack_array(out, text, DIMENSIONS).map(drop),
            Self::Text | Self::Textual | Self::Other => return None,
        };
        Some(())
    }

    /// Returns `None` unless writing the nested values back would store the very same JSON.
    fn pack_json(&self, text: &str) -> Option<Vec<u8>> {
        let tree: rmpv::Value = serde_json::from_str(text).ok()?;
        if tree.is_nil() || tree.as_str().is_some_and(|s| s.is_empty() || is_json(s)) {
            return None;
        }
        let packed = value::encode(&tree).ok()?;
        msgpack::check(&packed, limits::NESTING - 1).ok()?;
        let is_exact = match self {
            Self::Jsonb => numbers_are_exact(text),
            _ => json(&mut Reader::new(&packed)).ok()? == text && !repeats_a_key(&tree),
        };
        is_exact.then_some(packed)
    }

    /// Packs the array that `text` starts with, and returns the rest.
    fn pack_array<'a>(&self, out: &mut Vec<u8>, text: &'a str, depth: u8) -> Option<&'a str> {
        let depth = depth.checked_sub(1)?;
        let (mut rest, mut items, mut count) = (text.strip_prefix('{')?, Vec::new(), 0);
        while !rest.starts_with('}') {
            rest = if count == 0 { rest } else { rest.strip_prefix(',')? };
            count += 1;
            if rest.starts_with('{') {
                rest = self.pack_array(&mut items, rest, depth)?;
                continue;
            }
            let (item, after) = take_item(rest, '}')?;
            match item.as_ref() {
                "NULL" if !rest.starts_with('"') => drop(items.nil()),
                text => self.pack(&mut items, text),
            }
            rest = after;
        }
        out.array(count).raw(&items);
        rest.get(1..)
    }

    /// Returns the text for a column. A string is read by PostgreSQL, whatever the column's type.
    /// An empty cell is null unless the column holds text.
    pub fn unpack(&self, reader: &mut Reader<'_>) -> Result<Option<String>> {
        if reader.rest().starts_with(EMPTY_CELL) && !matches!(self, Self::Text | Self::Textual) {
            return reader.token().map(|_| None);
        }
        Ok(Some(match (self, reader.peek()?) {
            (Self::Json | Self::Jsonb, Token::Array(_) | Token::Map(_) | Token::Float(_)) => {
                json(reader)?
            }
            (Self::Array(item), Token::Array(_)) => item.unpack_array(reader)?,
            // This is how serde writes a `Vec<u8>`.
            (Self::Bytes, array @ Token::Array(_)) => {
                text_of(value::byte_array(reader).as_deref().map_or(array, Token::Bin))?
            }
            _ => return self.unpack_scalar(reader.token()?),
        }))
    }

    fn unpack_scalar(&self, token: Token<'_>) -> Result<Option<String>> {
        Ok(Some(match (self, token) {
            (_, Token::Nil) => return Ok(None),
            // This is how serde writes a `uuid::Uuid`.
            (Self::Uuid, Token::Bin(bytes)) => text_of(Token::Ext(UUID_EXTENSION, bytes))?,
            (Self::Bytes, Token::Str(bytes)) if !bytes.starts_with(b"\\x") => {
                return text_of(Token::Bin(bytes)).map(Some);
            }
            (Self::Json | Self::Jsonb, Token::Str(_) | Token::Bin(_) | Token::Ext(..)) => {
                let text = text_of(token)?;
                if is_json(&text) { text } else { serde_json::Value::from(text).to_string() }
            }
            _ => text_of(token)?,
        }))
    }

    fn unpack_array(&self, reader: &mut Reader<'_>) -> Result<String> {
        let items = (0..reader.array()?).map(|_| match reader.peek()? {
            Token::Array(_) => self.unpack_array(reader),
            Token::Map(_) => json(reader).map(quote_item),
            _ => Ok(self.unpack_scalar(reader.token()?)?.map_or("NULL".into(), quote_item)),
        });
        Ok(format!("{{{}}}", items.collect::<Result<Vec<_>>>()?.join(",")))
    }
}

fn quote_item(text: String) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

pub fn unhex(text: &str) -> Option<Vec<u8>> {
    let digits = text.strip_prefix("\\x")?;
    let mut bytes = vec![0; digits.len() / 2];
    hex::decode_to_slice(digits, &mut bytes).ok().map(|()| bytes)
}

/// Returns what PostgreSQL reads as this value.
pub fn text_of(token: Token<'_>) -> Result<String> {
    let mismatch =
        || Error::invalid(format!("{} does not fit the column; give a string", token.type_name()));
    Ok(match token {
        Token::Bool(value) => value.to_string(),
        Token::Int(value) => value.to_string(),
        Token::Float(value) => value.to_string(),
        Token::Str(bytes) => String::from_utf8(bytes.to_vec()).map_err(|_| {
            Error::invalid("PostgreSQL takes only UTF-8 as text; use a bytea column")
        })?,
        Token::Bin(bytes) => format!("\\x{}", hex::encode(bytes)),
        Token::Ext(UUID_EXTENSION, bytes) => {
            Uuid::from_bytes(bytes.try_into().map_err(|_| mismatch())?).to_string()
        }
        _ => return Err(mismatch()),
    })
}

/// The caller has checked the nesting.
pub fn json(reader: &mut Reader<'_>) -> Result<String> {
    let string = |token| text_of(token).map(|text| serde_json::Value::from(text).to_string());
    let join = |items: Result<Vec<String>>| items.map(|items| items.join(","));
    Ok(match reader.token()? {
        Token::Nil => "null".into(),
        Token::Float(value) => format!("{value:?}"),
        token @ (Token::Bool(_) | Token::Int(_)) => text_of(token)?,
        Token::Array(len) => format!("[{}]", join((0..len).map(|_| json(reader)).collect())?),
        Token::Map(len) => {
            let entry = |_| Ok(format!("{}:{}", string(reader.token()?)?, json(reader)?));
            format!("{{{}}}", join((0..len).map(entry).collect())?)
        }
        token => string(token)?,
    })
}

fn is_json(text: &str) -> bool {
    serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
}

/// Most readers of a map would keep only one of the values.
fn repeats_a_key(tree: &rmpv::Value) -> bool {
    match tree {
        rmpv::Value::Array(items) => items.iter().any(repeats_a_key),
        rmpv::Value::Map(entries) => {
            let mut seen = BTreeSet::new();
            entries.iter().any(|(key, value)| !seen.insert(key.as_str()) || repeats_a_key(value))
        }
        _ => false,
    }
}

fn numbers_are_exact(mut json: &str) -> bool {
    while let Some(start) = json.find(|c: char| c == '"' || c == '-' || c.is_ascii_digit()) {
        json = &json[start..];
        if let Some(string) = json.strip_prefix('"') {
            let mut escaped = false;
            let end = string.find(|c| {
                let ends = c == '"' && !escaped;
                escaped = c == '\\' && !escaped;
                ends
            });
            json = end.map_or("", |end| &string[end + 1..]);
            continue;
        }
        let end = json.find(|c: char| !c.is_ascii_digit() && !"+-.eE".contains(c));
        let (number, rest) = json.split_at(end.unwrap_or(json.len()));
        let exact = match number.contains(['.', 'e', 'E']) {
            true => number.parse::<f64>().is_ok_and(|n| {
                // `jsonb` keeps zeros at the end of a fraction, and prints 1e-7 as 0.0000001.
                format!("{n:?}") == number || n.to_string() == number
            }),
            false => number.parse::<i64>().is_ok() || number.parse::<u64>().is_ok(),
        };
        if !exact {
            return false;
        }
        json = rest;
    }
    true
}

/// Splits one item, quoted or not, off the text of an array or a row.
fn take_item(text: &str, close: char) -> Option<(Cow<'_, str>, &str)> {
    let Some(mut rest) = text.strip_prefix('"') else {
        let (item, rest) = text.split_at(text.find([',', close])?);
        return Some((item.into(), rest));
    };
    let mut item = String::new();
    loop {
        let (plain, special) = rest.split_at(rest.find(['"', '\\'])?);
        item.push_str(plain);
        if special.starts_with('"') && !special.starts_with("\"\"") {
            return Some((item.into(), &special[1..]));
        }
        let mut escaped = special[1..].chars();
        item.push(escaped.next()?);
        rest = escaped.as_str();
    }
}

/// Returns the columns in the text of a row.
pub fn split_row(row: &str) -> impl Iterator<Item = Option<Cow<'_, str>>> {
    let mut rest = row;
    std::iter::from_fn(move || {
        let start = rest.strip_prefix(['(', ','])?;
        let (item, after) = take_item(start, ')')?;
        rest = after;
        Some((after.len() < start.len()).then_some(item))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn there_and_back(kind: &str, text: &str) -> (String, Option<String>) {
        let (kind, mut packed) = (Kind::from(kind.to_owned()), Vec::new());
        kind.pack(&mut packed, text);
        let shown = json(&mut Reader::new(&packed)).unwrap();
        (shown, kind.unpack(&mut Reader::new(&packed)).unwrap())
    }

    #[test]
    fn a_value_survives_the_way_there_and_back() {
        for (kind, text, shown, back) in [
            ("int[]", "{{1,NULL},{3,4}}", "[[1,null],[3,4]]", r#"{{"1",NULL},{"3","4"}}"#),
            ("int[]", "[0:1]={1,2}", r#""[0:1]={1,2}""#, "[0:1]={1,2}"),
            ("text[]", r#"{"NULL","","a\"}"}"#, r#"["NULL","","a\"}"]"#, r#"{"NULL","","a\"}"}"#),
            ("text[]", "{}", "[]", "{}"),
            ("text[]", "{{{{{{{}}}}}}}", r#""{{{{{{{}}}}}}}""#, "{{{{{{{}}}}}}}"),
            ("jsonb", r#"{"b": 1.5, "a": "9e999\""}"#, r#"{"b":1.5,"a":"9e999\""}"#, ""),
            ("jsonb", "[7.50]", r#""[7.50]""#, "[7.50]"),
            ("jsonb", "[1.0, 0.0000001]", "[1.0,1e-7]", ""),
            ("json", r#"{"b":1,"a":[2.5]}"#, r#"{"b":1,"a":[2.5]}"#, ""),
            ("json", "[1, 2]", r#""[1, 2]""#, "[1, 2]"),
            (
                "json",
                "[0.12345678901234567890]",
                r#""[0.12345678901234567890]""#,
                "[0.12345678901234567890]",
            ),
            ("json", r#""12""#, r#""\"12\"""#, r#""12""#),
            ("json", r#""word""#, r#""word""#, ""),
            ("json", "null", r#""null""#, "null"),
            ("bytea", "\\x", r#""\\x""#, "\\x"),
            ("other", "1.10", r#""1.10""#, "1.10"),
        ] {
            let back = if back.is_empty() { shown } else { back };
            assert_eq!(there_and_back(kind, text), (shown.into(), Some(back.into())));
        }
    }

    #[test]
    fn a_row_tells_null_from_empty() {
        let columns: Vec<_> = split_row(r#"(1,,"","a""b\\,)",)"#).collect();
        let expected = [Some("1"), None, Some(""), Some(r#"a"b\,)"#), None];
        assert_eq!(columns.iter().map(|c| c.as_deref()).collect::<Vec<_>>(), expected);
    }
}
