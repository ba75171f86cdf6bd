//! Calls of `set_config`, and the values that they and `SET` are given.

use bucketry_core::value::Uuid;
use pgwire::messages::extendedquery::Bind;

use super::lexer::{Class, Lexer};
use crate::failure::{Failure, Outcome};

pub const BOOL: u32 = 16;
pub const TEXT: u32 = 25;
const INT8: u32 = 20;
const INT2: u32 = 21;
const INT4: u32 = 23;
const UUID: u32 = 2950;

/// The casts that a tenant's id may have.
const CASTS: [(&str, u32); 11] = [
    ("text", TEXT),
    ("varchar", 1043),
    ("bigint", INT8),
    ("int8", INT8),
    ("integer", INT4),
    ("int", INT4),
    ("int4", INT4),
    ("smallint", INT2),
    ("uuid", UUID),
    ("boolean", BOOL),
    ("bool", BOOL),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Argument {
    Text(Vec<u8>),
    /// `NULL` or `DEFAULT`.
    Null,
    /// A parameter's index from 0, and the type that it has unless the client declares one.
    Parameter(usize, u32),
    /// Only the database could tell its value.
    Computed,
}

impl Argument {
    /// Reads a constant or a parameter, with any casts.
    pub fn read(lexer: &mut Lexer<'_>, default_type: u32) -> Option<Self> {
        let is_cast = lexer.eat("cast (");
        let is_wrapped = is_cast || lexer.eat("(");
        let sign = lexer.eat_any(&["-", "+"]).filter(|sign| *sign == "-").unwrap_or_default();
        let token = lexer.next()?;
        let mut first_cast = None;
        let mut casts = |lexer: &mut Lexer<'_>, operator| {
            while lexer.eat(operator) {
                let found = CASTS.iter().find(|(name, _)| lexer.eat(name))?;
                first_cast.get_or_insert(found.1);
            }
            Some(())
        };
        casts(lexer, ": :")?;
        if is_cast {
            casts(lexer, "as")?;
        }
        if is_wrapped {
            lexer.eat(")").then_some(())?;
            casts(lexer, ": :")?;
        }
        match token.class {
            Class::Number => {
                Some(Self::Text(as_type(INT8, [sign.as_bytes(), token.text].concat())))
            }
            _ if !sign.is_empty() => None,
            Class::Parameter => {
                let number: u16 = str::from_utf8(&token.text[1..]).ok()?.parse().ok()?;
                let index = usize::from(number.checked_sub(1)?);
                Some(Self::Parameter(index, first_cast.unwrap_or(default_type)))
            }
            _ if token.is_any(&["null", "default"]) => Some(Self::Null),
            _ if token.is_any(&["true", "false"]) => {
                Some(Self::Text(token.text.to_ascii_lowercase()))
            }
            _ => token.string().map(|text| Self::Text(as_type(first_cast.unwrap_or(TEXT), text))),
        }
    }

    /// The value as text. `types` are those that the client has declared.
    pub fn value(&self, bind: &Bind, types: &[u32]) -> Outcome<Option<Vec<u8>>> {
        let (index, inferred) = match self {
            Self::Text(text) => return Ok(Some(text.clone())),
            Self::Null | Self::Computed => return Ok(None),
            Self::Parameter(index, inferred) => (*index, *inferred),
        };
        let missing = || Failure::new("42P02", format!("there is no parameter ${}", index + 1));
        let Some(value) = bind.parameters.get(index).ok_or_else(missing)? else { return Ok(None) };
        let format = match &bind.parameter_format_codes[..] {
            [all] => Some(all),
            each => each.get(index),
        };
        let declared = types.get(index).copied().filter(|oid| *oid != 0);
        let oid = declared.unwrap_or(inferred);
        let text = match (oid, &value[..]) {
            _ if format != Some(&1) => None,
            (BOOL, [byte]) => Some((*byte != 0).to_string()),
            (INT2, &[a, b]) => Some(i16::from_be_bytes([a, b]).to_string()),
            (INT4, &[a, b, c, d]) => Some(i32::from_be_bytes([a, b, c, d]).to_string()),
            (INT8, bytes) if let Ok(bytes) = bytes.try_into() => {
                Some(i64::from_be_bytes(bytes).to_string())
            }
            (UUID, bytes) if let Ok(bytes) = bytes.try_into() => {
                Some(Uuid::from_bytes(bytes).to_string())
            }
            // These are `name`, `text`, `unknown`, `character` and `varchar`.
            (19 | TEXT | 705 | 1042 | 1043, _) => None,
            _ => {
                let message = format!("the gateway cannot read parameter ${}", index + 1);
                return Err(Failure::new("22P03", message).hint("Send it as text."));
            }
        };
        Ok(Some(text.map_or_else(|| as_type(oid, value.to_vec()), String::into_bytes)))
    }
}

/// Spells a value as its type does, since `007` and `7` are different tenants where ids are text.
fn as_type(oid: u32, text: Vec<u8>) -> Vec<u8> {
    let spelled = str::from_utf8(&text).ok().and_then(|text| match oid {
        INT2 | INT4 | INT8 => Some(text.trim().parse::<i64>().ok()?.to_string()),
        UUID => Some(text.parse::<Uuid>().ok()?.to_string()),
        _ => None,
    });
    spelled.map_or(text, String::into_bytes)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SetConfig {
    pub name: Argument,
    pub value: Argument,
    pub is_local: Argument,
}

impl SetConfig {
    /// Reads the three arguments, with their parentheses.
    pub fn read(lexer: &mut Lexer<'_>) -> Option<Self> {
        lexer.eat("(").then_some(())?;
        let name = argument(lexer, TEXT, ",")?;
        let value = argument(lexer, TEXT, ",")?;
        Some(Self { name, value, is_local: argument(lexer, BOOL, ")")? })
    }

    pub fn arguments(&self) -> [&Argument; 3] {
        [&self.name, &self.value, &self.is_local]
    }

    pub fn is_surely_local(&self) -> bool {
        matches!(&self.is_local, Argument::Text(text) if is_true(text))
    }

    /// Whether its name is a constant that names one of Bucketry's settings.
    pub fn is_reserved(&self) -> bool {
        matches!(&self.name, Argument::Text(name) if is_reserved(name))
    }
}

fn argument(lexer: &mut Lexer<'_>, default_type: u32, end: &str) -> Option<Argument> {
    let mut ahead = lexer.clone();
    if let Some(known) = Argument::read(&mut ahead, default_type).filter(|_| ahead.eat(end)) {
        *lexer = ahead;
        return Some(known);
    }
    // The limit keeps nested calls from being read over and over.
    let mut depth = 0;
    for token in lexer.by_ref().take(256) {
        if depth == 0 && token.is(end) {
            break;
        }
        depth += i32::from(token.is("(")) - i32::from(token.is(")"));
    }
    Some(Argument::Computed)
}

pub fn is_reserved(name: &[u8]) -> bool {
    name.get(..9).is_some_and(|start| start.eq_ignore_ascii_case(b"bucketry."))
}

pub fn is_true(text: &[u8]) -> bool {
    let text = text.trim_ascii();
    matches!(text.first(), Some(b't' | b'T' | b'y' | b'Y' | b'1'))
        || text.eq_ignore_ascii_case(b"on")
}
