//! The greeting, and the envelope of every message: a length, a header and a body.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bucketry_core::msgpack::{Reader, Write};
use bucketry_core::{Error, Result};
use bytes::{Buf, Bytes};

pub const GREETING_BYTES: usize = 128;
/// The sync of the close notice: a server's last frame, whose error holds for every request that it
/// left unanswered.
pub const CLOSE_NOTICE: u64 = 0;

const KIND: u64 = 0;
const SYNC: u64 = 1;
const SCHEMA_VERSION: u64 = 5;

/// The UUID is all zeros, which a stock router takes for whichever instance it expects.
pub fn greeting(salt: &[u8]) -> Vec<u8> {
    let version = format!("Tarantool 2.10.0 (Binary) {}", uuid::Uuid::nil());
    format!("{version:63}\n{:63}\n", BASE64_STANDARD.encode(salt)).into_bytes()
}

pub fn salt_of(greeting: &[u8; GREETING_BYTES]) -> Option<Vec<u8>> {
    let (version, salt) = greeting.split_at(GREETING_BYTES / 2);
    version.starts_with(b"Tarantool ").then(|| BASE64_STANDARD.decode(salt.trim_ascii()).ok())?
}

pub struct Frame {
    pub kind: u32,
    pub sync: u64,
    pub body: Bytes,
}

impl Frame {
    /// Takes the bytes that follow the length.
    pub fn parse(mut bytes: Bytes) -> Result<Self> {
        let mut reader = Reader::new(&bytes);
        let (kind, sync) = header(&mut reader).map_err(malformed)?;
        let header_bytes = bytes.len() - reader.rest().len();
        bytes.advance(header_bytes);
        Ok(Self { kind, sync, body: bytes })
    }
}

fn header(reader: &mut Reader<'_>) -> Result<(u32, u64)> {
    let (mut kind, mut sync) = (0, 0);
    for _ in 0..reader.map()? {
        match reader.uint()? {
            KIND => kind = reader.uint()?,
            SYNC => sync = reader.uint()?,
            _ => drop(reader.value()?),
        }
    }
    Ok((kind, sync))
}

/// The sync in the first bytes of a frame, if the whole header is there.
pub fn sync_of(start: &[u8]) -> Option<u64> {
    header(&mut Reader::new(start)).ok().map(|(_, sync)| sync)
}

/// The size of a frame's length, and that length; `None` until it has arrived.
pub fn length(bytes: &[u8]) -> Result<Option<(usize, usize)>> {
    let width = match bytes.first() {
        None => return Ok(None),
        Some(0..=0x7f) => 1,
        Some(marker @ 0xcc..=0xcf) => 1 + (1 << (marker - 0xcc)),
        Some(_) => return Err(malformed(Error::invalid("it does not begin with its length"))),
    };
    let Some(encoded) = bytes.get(..width) else { return Ok(None) };
    Ok(Some((width, Reader::new(encoded).uint().unwrap_or(usize::MAX))))
}

#[cold]
fn malformed(cause: Error) -> Error {
    Error::protocol(format!("a frame is malformed: {cause}; speak Tarantool's binary protocol"))
}

pub fn write_request(out: &mut Vec<u8>, kind: u32, sync: u64, body: impl FnOnce(&mut Vec<u8>)) {
    with_length(out, |out| body(out.map(2).int(KIND).int(kind).int(SYNC).int(sync)));
}

/// net.box drops a link whose replies lack a schema version.
pub fn write_reply(out: &mut Vec<u8>, kind: u32, sync: u64, body: impl FnOnce(&mut Vec<u8>)) {
    with_length(out, |out| {
        body(out.map(3).int(KIND).int(kind).int(SYNC).int(sync).int(SCHEMA_VERSION).int(1));
    });
}

/// Stock clients expect a length of exactly five bytes.
fn with_length(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    out.extend_from_slice(&[0xce, 0, 0, 0, 0]);
    let start = out.len();
    write(out);
    let length = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&length.to_be_bytes());
}
