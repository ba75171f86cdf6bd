//! Converts between serde types and MessagePack bytes.

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use bytes::Bytes;
use rmp::Marker;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::msgpack::{self, NIL, Reader, Token, UUID_EXTENSION, Write, replace_tokens};
use crate::{Error, ErrorKind, Result, limits};

/// The depth leaves room for the arrays and maps that a call wraps around a row.
pub(crate) const DECODE_DEPTH: usize = limits::NESTING + 8;
/// serde supports tuples of up to this many values.
const MOST_ARGUMENTS: usize = 16;

pub fn encode_into<T: Serialize + ?Sized>(out: &mut Vec<u8>, value: &T) -> Result<()> {
    rmp_serde::encode::write_named(out, value)
        .map_err(|cause| Error::invalid(format!("cannot encode the value: {cause}")))
}

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>> {
    let mut out = Vec::with_capacity(128);
    encode_into(&mut out, value)?;
    Ok(out)
}

/// A `uuid::Uuid` reads only plain bytes, so a value that does not decode with its uuids as they
/// are stored gets a second try with them as bytes.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    decode_as_stored(bytes).or_else(|error| {
        let (plain, uuids) = uuids_to_bytes(bytes).ok_or(error)?;
        let _outer = PlainUuids(PLAIN_UUIDS.replace(uuids));
        decode_as_stored(&plain)
    })
}

thread_local! {
    /// The uuids that [`decode`] is giving as bytes, which a [`Value`] among them turns back.
    static PLAIN_UUIDS: RefCell<BTreeSet<[u8; 16]>> = const { RefCell::new(BTreeSet::new()) };
}

/// A guard that restores the outer call's `PLAIN_UUIDS`, also after a panic.
struct PlainUuids(BTreeSet<[u8; 16]>);

impl Drop for PlainUuids {
    fn drop(&mut self) {
        PLAIN_UUIDS.set(std::mem::take(&mut self.0));
    }
}

/// Returns `None` if the value holds no uuid.
fn uuids_to_bytes(encoded: &[u8]) -> Option<(Vec<u8>, BTreeSet<[u8; 16]>)> {
    let mut uuids = BTreeSet::new();
    let plain = replace_tokens(encoded, |token| {
        let Token::Ext(UUID_EXTENSION, bytes) = token else { return None };
        uuids.insert(bytes.try_into().ok()?);
        Some(Token::Bin(bytes))
    })?;
    Some((plain, uuids))
}

fn bytes_to_uuids(encoded: &[u8], uuids: &BTreeSet<[u8; 16]>) -> Option<Vec<u8>> {
    uuids.first()?;
    replace_tokens(encoded, |token| match token {
        Token::Bin(bytes) if uuids.contains(bytes) => Some(Token::Ext(UUID_EXTENSION, bytes)),
        _ => None,
    })
}

fn decode_as_stored<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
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

/// The bytes in an array of ints from 0 to 255, which is how serde writes a `Vec<u8>`.
pub fn byte_array(reader: &mut Reader<'_>) -> Option<Vec<u8>> {
    (0..reader.array().ok()?).map(|_| reader.uint().ok()).collect()
}

/// Encodes a procedure's arguments: a tuple, `()` for none, or a lone argument by itself.
pub fn encode_arguments<T: Serialize>(arguments: &T) -> Result<Vec<u8>> {
    let mut encoded = encode(arguments)?;
    match Reader::new(&encoded).token()? {
        Token::Nil => encoded[0] = Marker::FixArray(0).to_u8(),
        Token::Array(_) => {}
        _ => encoded.insert(0, Marker::FixArray(1).to_u8()),
    }
    Ok(encoded)
}

/// Decodes the array that [`encode_arguments`] writes, or says what the procedure takes.
///
/// Trailing arguments that are null may be absent or surplus, so a procedure can gain optional ones.
pub fn decode_arguments<T: DeserializeOwned>(procedure: &str, array: &[u8]) -> Result<T> {
    let error = match decode(array) {
        Err(error) if error.kind() == ErrorKind::InvalidInput => error,
        outcome => return outcome,
    };
    let given = msgpack::items(array)?.take(20).collect::<Result<Vec<_>>>()?;
    let taken = short_name::<T>();
    let needed = given.iter().rposition(|item| *item != [NIL]).map_or(0, |last| last + 1);
    let lone = match given[..] {
        [] => decode(&[NIL]).ok(),
        _ if taken == "()" && needed == 0 => decode(&[NIL]).ok(),
        [only, ..] if !taken.starts_with('(') && needed <= 1 => decode(only).ok(),
        _ => None,
    };

    let with_nulls = |count: usize| {
        let mut array = Vec::new();
        array.array(count);
        (0..count).for_each(|at| _ = array.raw(given.get(at).unwrap_or(&&[NIL][..])));
        decode(&array).ok()
    };
    let is_whole = taken.starts_with('(') && given.len() <= MOST_ARGUMENTS;
    if let Some(arguments) =
        lone.or_else(|| is_whole.then(|| (needed..=MOST_ARGUMENTS).find_map(with_nulls))?)
    {
        return Ok(arguments);
    }
    let type_of = |item: &&[u8]| Ok(Reader::new(item).token()?.type_name());
    let given = given.iter().map(type_of).collect::<Result<Vec<_>>>()?.join(", ");
    Err(Error::invalid(format!(
        "bad arguments: {procedure:?} takes {taken}, but was given ({given}): {error}"
    )))
}

/// The name of `T` without its paths, as code that imports its types writes it.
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
        let value = encode(&rmpv::Value::deserialize(deserializer)?).map_err(de::Error::custom)?;
        let restored = PLAIN_UUIDS.with_borrow(|uuids| bytes_to_uuids(&value, uuids));
        Ok(Self::trusted(restored.unwrap_or(value)))
    }
}

/// The value of a `uuid` field: MessagePack extension 2, as Tarantool sends and hashes it.
///
/// In JSON and other readable formats it is the usual hyphenated text.
///
/// A `uuid::Uuid` can read any uuid, and is stored as one in key fields, index fields and `uuid`
/// columns. This type is stored as one in any field.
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
            rmpv::Value::Ext(UUID_EXTENSION, bytes) | rmpv::Value::Binary(bytes) => {
                bytes.try_into().map(Self).map_err(|_| wrong())
            }
            rmpv::Value::String(text) => {
                text.as_str().ok_or_else(wrong)?.parse().map_err(de::Error::custom)
            }
            _ => Err(wrong()),
        }
    }
}

#[test]
fn a_value_keeps_its_exact_bytes() {
    let wide_seven = [0xcd, 0, 7];
    assert_eq!(decode_exact::<Value>(&wide_seven).unwrap().as_msgpack(), wide_seven);
    assert_eq!(decode_exact::<u8>(&wide_seven).unwrap(), 7);
}
