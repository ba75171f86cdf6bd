//! A shard key that is given without a space to declare its types.

use std::borrow::Cow;
use std::rc::Rc;
use std::sync::Arc;

use rmp_serde::Serializer;
use rmp_serde::config::BytesMode;
use serde::Serialize;

use crate::msgpack::{self, Reader, Token, UUID_EXTENSION, Write};
use crate::value::{Uuid, byte_array};
use crate::{Error, Result, Value};

/// A value that decides a bucket: an integer, a string, bytes, a bool, a uuid, or a tuple of those.
///
/// A key is hashed as it serializes, which is how its rows store it. So a newtype around one needs
/// only an empty `impl ShardKey for TenantId {}`, and has the bucket of the value that it wraps.
/// The exception is one around a tuple of only `u8`s, which serde cannot tell from bytes.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a shard key",
    note = "use an integer, a string, bytes, a bool, a uuid or a tuple of those",
    note = "for a newtype of yours, write `impl ShardKey for {Self} {{}}`"
)]
pub trait ShardKey: Serialize {}

macro_rules! impl_shard_key {
    (<$inner:ident> $($holder:ty),*) => {
        $(impl<$inner: ShardKey + ?Sized> ShardKey for $holder {})*
    };
    ($($key:ty),*) => { $(impl ShardKey for $key {})* };
}
impl_shard_key!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, bool, char, str, String);
impl_shard_key!(bytes::Bytes, Uuid, uuid::Uuid, Value, serde_json::Value);
impl_shard_key!(<K> &K, &mut K, Box<K>, Rc<K>, Arc<K>);

impl<K: ShardKey + ToOwned + ?Sized> ShardKey for Cow<'_, K> {}
impl<K: ShardKey> ShardKey for [K] {}
impl<K: ShardKey> ShardKey for Vec<K> {}
impl<K: ShardKey, const N: usize> ShardKey for [K; N] where Self: Serialize {}

/// Encodes a shard key as its row stores it, going by its Rust type.
pub fn encode_shard_key<K: ShardKey + ?Sized>(key: &K) -> Result<Vec<u8>> {
    // serde tells a `[u8; 2]`, which is bytes, from a `(u8, u8)` by nothing but the type's name.
    let is_tuple = std::any::type_name::<K>().contains('(');
    let bytes_mode = if is_tuple { BytesMode::ForceIterables } else { BytesMode::ForceAll };
    let encode = |is_readable| {
        let mut out = Vec::new();
        let mut compact = Serializer::new(&mut out).with_struct_map().with_bytes(bytes_mode);
        let encoded = match is_readable {
            true => key.serialize(&mut compact.with_human_readable()),
            false => key.serialize(&mut compact),
        };
        encoded.map_err(|cause| Error::invalid(format!("cannot encode the key: {cause}")))?;
        Ok::<_, Error>(out)
    };
    // A `uuid::Uuid` is 16 bytes that a readable format gets as the text of the same uuid.
    let is_uuid = |place: usize, bytes: &[u8]| {
        let readable = encode(true).ok()?;
        let text = Reader::new(parts(&readable).ok()?.get(place)?).str().ok()?;
        Some(text.parse::<Uuid>().ok()?.as_bytes() == bytes)
    };
    let (compact, mut out) = (encode(false)?, Vec::new());
    let given = parts(&compact)?;
    out.array(given.len());
    for (place, part) in given.into_iter().enumerate() {
        match Reader::new(part).token()? {
            Token::Bin(bytes) if bytes.len() == 16 && is_uuid(place, bytes) == Some(true) => {
                out.token(Token::Ext(UUID_EXTENSION, bytes))
            }
            Token::Array(_) if let Some(bytes) = byte_array(&mut Reader::new(part)) => {
                out.token(Token::Bin(&bytes))
            }
            _ => out.raw(part),
        };
    }
    Ok(out)
}

fn parts(key: &[u8]) -> Result<Vec<&[u8]>> {
    match Reader::new(key).token()? {
        Token::Array(_) => msgpack::items(key)?.collect(),
        _ => Ok(vec![key]),
    }
}
