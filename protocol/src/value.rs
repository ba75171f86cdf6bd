//! Between serde types and MessagePack bytes.

use std::any::{Any, TypeId};
use std::fmt;
use std::str::FromStr;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::msgpack::{self, NIL, Reader, Token, UUID_EXTENSION};
use crate::{Error, ErrorKind, Result, limits};

/// Room for the arrays and maps that a call wraps around a row.
const DECODE_DEPTH: usize = limits::NESTING + 8;

pub fn encode_into<T: Serialize + ?Sized>(out: &mut Vec<u8>, value: &T) -> Result<()> {
    rmp_serde::encode::write_named(out, value)
        .map_err(|cause| Error::invalid(format!("cannot encode the value: {cause}")))
}

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>> {
    let mut out = Vec::with_capacity(128);
    encode_into(&mut out, value)?;
    Ok(out)
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes);
    decoder.set_max_depth(DECODE_DEPTH);
    T::deserialize(&mut decoder).map_err(|cause| {
        let cause = match cause {
            rmp_serde::decode::Error::DepthLimitExceeded => return limits::too_deep(),
            rmp_serde::decode::Error::TypeMismatch(found) => {
                // With zeros behind it, any marker reads as a token of its type.
                let sample = [&[found.to_u8()][..], &[0; 32]].concat();
                let found = Reader::new(&sample).token().map_or("a value", |it| it.type_name());
                format!("{found} stands where another type belongs")
            }
            cause => cause.to_string(),
        };
        Error::invalid(format!("cannot read the value as {}: {cause}", short_name::<T>()))
    })
}

/// Like [`decode`], but a [`Value`] gets the exact bytes, and `()` stands for anything. The bytes
/// are copied, since a slice would keep a whole receive buffer alive.
pub fn decode_exact<T: DeserializeOwned + 'static>(encoded: &[u8]) -> Result<T> {
    let mut decoded: Option<T> = None;
    if let Some(decoded) = (&mut decoded as &mut dyn Any).downcast_mut::<Option<Value>>() {
        *decoded = Some(Value::trusted(encoded.to_vec()));
    }
    let is_discarded = TypeId::of::<T>() == TypeId::of::<()>();
    decoded.map_or_else(|| decode(if is_discarded { &[NIL] } else { encoded }), Ok)
}

/// Encodes a procedure's arguments: a tuple, or `()` for none.
pub fn encode_arguments<T: Serialize>(arguments: &T) -> Result<Vec<u8>> {
    let encoded = encode(arguments)?;
    match Reader::new(&encoded).token()? {
        Token::Nil => Ok(vec![0x90]),
        Token::Array(_) => Ok(encoded),
        other => Err(Error::invalid(format!(
            "arguments are a tuple, not {}; write one argument as `(x,)`",
            other.type_name()
        ))),
    }
}

pub fn decode_arguments<T: DeserializeOwned>(procedure: &str, array: &[u8]) -> Result<T> {
    let error = match decode(array) {
        Ok(arguments) => return Ok(arguments),
        Err(error) if error.kind() == ErrorKind::InvalidInput => error,
        Err(error) => return Err(error),
    };
    let type_of = |item: Result<&[u8]>| Ok(Reader::new(item?).token()?.type_name());
    let given = msgpack::items(array)?.take(20).map(type_of).collect::<Result<Vec<_>>>()?;
    if given.is_empty()
        && let Ok(none) = decode(&[NIL])
    {
        return Ok(none);
    }
    let taken = short_name::<T>();
    let hint = match taken.starts_with('(') {
        true => String::new(),
        false => format!("; for one argument, declare a tuple, such as `(x,): ({taken},)`"),
    };
    let given = given.join(", ");
    Err(Error::invalid(format!(
        "bad arguments: {procedure:?} takes {taken}, but was given ({given}): {error}{hint}"
    )))
}

/// As it is written in code that imports its types.
fn short_name<T>() -> String {
    let words = std::any::type_name::<T>().split_inclusive(['(', '<', '[', ',', ' ']);
    words.filter_map(|word| word.rsplit("::").next()).collect()
}

/// A row, key or other value, kept as the MessagePack bytes that it is stored as.
///
/// Use it where the shape is not known in advance, or to pass a value on unchanged.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Value(Bytes);

impl Value {
    /// Encodes `value`; structs become maps with named fields.
    pub fn new<T: Serialize + ?Sized>(value: &T) -> Result<Self> {
        encode(value).map(Self::trusted)
    }

    /// Takes bytes that must hold exactly one MessagePack value.
    pub fn from_msgpack(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        let bytes = bytes.into();
        msgpack::check(&bytes, limits::NESTING)?;
        Ok(Self::trusted(bytes))
    }

    /// Decodes the value as a `T`.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        decode(&self.0)
    }

    /// The MessagePack bytes.
    pub fn as_msgpack(&self) -> &[u8] {
        &self.0
    }

    #[doc(hidden)]
    pub fn trusted(bytes: impl Into<Bytes>) -> Self {
        Self(bytes.into())
    }

    fn tree(&self) -> Result<rmpv::Value> {
        msgpack::check(&self.0, DECODE_DEPTH)?;
        rmpv::decode::read_value(&mut self.as_msgpack())
            .map_err(|cause| Error::invalid(cause.to_string()))
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.tree() {
            Ok(tree) => write!(f, "{tree}"),
            Err(_) => write!(f, "{:?}", self.0),
        }
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.tree().map_err(ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(&rmpv::Value::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

/// The value of a `uuid` field: MessagePack extension 2, as Tarantool sends and hashes it.
///
/// In JSON and other readable formats it is the usual hyphenated text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Uuid([u8; 16]);

/// rmp-serde writes a newtype of this name as an extension value.
#[derive(Serialize, Deserialize)]
#[serde(rename = "_ExtStruct")]
struct Extension((i8, Bytes));

impl Uuid {
    /// Takes the 16 bytes in network order.
    pub const fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    /// The 16 bytes in network order.
    pub const fn as_bytes(&self) -> &[u8; 16] {
        &self.0
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        uuid::Uuid::from_bytes(self.0).fmt(f)
    }
}

impl FromStr for Uuid {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        uuid::Uuid::try_parse(text).map(|id| Self(id.into_bytes())).map_err(|_| {
            Error::invalid(format!(
                "{text:?} is not a uuid; write 32 hex digits, grouped 8-4-4-4-12"
            ))
        })
    }
}

impl Serialize for Uuid {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            return serializer.collect_str(self);
        }
        Extension((UUID_EXTENSION, Bytes::copy_from_slice(&self.0))).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Uuid {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let wrong = || de::Error::custom("expected a uuid");
        match rmpv::Value::deserialize(deserializer)? {
            rmpv::Value::Ext(UUID_EXTENSION, bytes) => {
                bytes.try_into().map(Self).map_err(|_| wrong())
            }
            rmpv::Value::String(text) => {
                text.as_str().ok_or_else(wrong)?.parse().map_err(de::Error::custom)
            }
            _ => Err(wrong()),
        }
    }
}
