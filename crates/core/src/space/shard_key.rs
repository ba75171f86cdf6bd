//! A shard key that is given without a space to declare its types.

use rmp_serde::Serializer;
use rmp_serde::config::BytesMode;
use serde::Serialize;

use crate::msgpack::{self, Reader, Token, UUID_EXTENSION, Write};
use crate::value::{Uuid, byte_array};
use crate::{Error, Result};

/// Encodes a shard key as its row stores it, going by its Rust type.
pub fn encode_shard_key<K: Serialize + ?Sized>(key: &K) -> Result<Vec<u8>> {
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
