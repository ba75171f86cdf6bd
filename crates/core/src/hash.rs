//! Bucket ids, as vshard computes them.

use crate::msgpack::{Reader, Token, UUID_EXTENSION, Write, whole};
use crate::value::Uuid;
use crate::{BucketId, Error, Result};

/// How a shard key becomes a bucket id. Bucketry's own clusters always use `Mpcrc32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BucketHash {
    /// vshard's `bucket_id_mpcrc32`.
    #[default]
    Mpcrc32,
    /// vshard's older `bucket_id_strcrc32`.
    Strcrc32,
}

/// CRC-32C over the parts of a shard key, joined with nothing between.
pub struct Hasher {
    hash: BucketHash,
    crc: u32,
}

impl Hasher {
    pub fn new(hash: BucketHash) -> Self {
        Self { hash, crc: 0 }
    }

    /// Hashes an encoded shard key: one value, or an array of its parts.
    pub fn of_key(hash: BucketHash, key: &[u8]) -> Result<Self> {
        let mut hasher = Self::new(hash);
        let mut reader = Reader::new(key);
        match reader.token()? {
            Token::Array(parts) => (0..parts).try_for_each(|_| hasher.add(reader.token()?))?,
            part => hasher.add(part)?,
        }
        Ok(hasher)
    }

    pub fn add(&mut self, part: Token<'_>) -> Result<()> {
        match (part, self.hash) {
            (Token::Str(bytes) | Token::Bin(bytes), _) => self.append(bytes),
            (Token::Nil | Token::Array(_) | Token::Map(_), _) => return Err(unfit(part)),
            (Token::Ext(tag, bytes), _) if tag != UUID_EXTENSION || bytes.len() != 16 => {
                return Err(unfit(part));
            }
            (Token::Float(n), BucketHash::Mpcrc32) if let Some(n) = whole(n) => {
                self.add(Token::Int(n))?
            }
            (Token::Int(n @ 0..), BucketHash::Mpcrc32) => {
                let mut encoded = std::io::Cursor::new([0; 9]);
                drop(rmp::encode::write_uint(&mut encoded, n as u64));
                self.append(&encoded.get_ref()[..encoded.position() as usize]);
            }
            (_, BucketHash::Mpcrc32) => self.append(Vec::with_capacity(18).token(part)),
            (_, BucketHash::Strcrc32) => self.append(lua_text(part)?.as_bytes()),
        }
        Ok(())
    }

    fn append(&mut self, bytes: &[u8]) {
        self.crc = crc32c::crc32c_append(self.crc, bytes);
    }

    /// Tarantool leaves out the final inversion.
    pub fn checksum(&self) -> u32 {
        !self.crc
    }

    pub fn bucket(&self, bucket_count: u32) -> BucketId {
        self.checksum() % bucket_count.max(1) + 1
    }
}

fn unfit(part: Token<'_>) -> Error {
    Error::invalid(format!(
        "{} cannot be part of a shard key; use ints, strings, bytes, bools or uuids",
        part.type_name()
    ))
}

/// What Lua's `tostring` gives.
fn lua_text(part: Token<'_>) -> Result<String> {
    Ok(match part {
        Token::Bool(value) => value.to_string(),
        Token::Int(n) if n.abs() < 10i128.pow(14) => n.to_string(),
        Token::Int(n) => {
            return Err(Error::invalid(format!(
                "strcrc32 of {n} depends on its Lua type, as for every int from 10^14 up; pass its text instead"
            )));
        }
        Token::Float(n) => fourteen_digits(n),
        Token::Ext(_, bytes) => {
            Uuid::from_bytes(bytes.try_into().map_err(|_| unfit(part))?).to_string()
        }
        _ => return Err(unfit(part)),
    })
}

/// C's `%.14g`.
fn fourteen_digits(n: f64) -> String {
    fn trim(digits: &str) -> &str {
        if digits.contains('.') {
            digits.trim_end_matches('0').trim_end_matches('.')
        } else {
            digits
        }
    }
    let scientific = format!("{n:.13e}");
    let Some((mantissa, Ok(exponent))) =
        scientific.split_once('e').map(|(m, e)| (m, e.parse::<i32>()))
    else {
        return scientific.to_lowercase();
    };
    if (-4..14).contains(&exponent) {
        trim(&format!("{n:.*}", (13 - exponent) as usize)).to_owned()
    } else {
        format!("{}e{exponent:+03}", trim(mantissa))
    }
}
