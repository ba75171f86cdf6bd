//! Bytes that say what they are, and that show whether they are intact.
//!
//! ```text
//! sealed = magic version:u32 body crc:u32
//! ```
//!
//! Numbers are big-endian, and `crc` is the CRC-32C of all that precedes it. A cursor or a backup's
//! file is one sealed MessagePack body. A file that is written or read piece by piece starts with a
//! *header*, which is an empty body that is sealed, and goes on with [frames](crate::frame).

use std::fmt::Display;

use bucketry_core::{Error, Result, limits, value};
use crc32c::crc32c;
use serde::Serialize;

/// A kind of content, and the newest version of it that this release reads.
pub struct FileFormat {
    pub magic: &'static [u8],
    pub version: u32,
}

impl FileFormat {
    /// The size of a header whose magic has 8 bytes, as that of every file with frames has.
    pub const HEADER_BYTES: usize = 16;

    /// Returns the stored form of `body`, and its checksum.
    pub fn seal(&self, body: &impl Serialize) -> Result<(Vec<u8>, u32)> {
        let mut bytes = self.prefix();
        value::encode_into(&mut bytes, body)?;
        Ok(append_checksum(bytes))
    }

    /// Returns the encoded body of sealed bytes, and their checksum.
    pub fn open<'a>(
        &self,
        what: impl Display,
        bytes: &'a [u8],
        damaged: impl Fn() -> Error,
    ) -> Result<(&'a [u8], u32)> {
        let (version, body, checksum) = self.split(bytes).ok_or_else(&damaged)?;
        // The version comes first, since a newer one may be checksummed in another way.
        limits::check_format(what, version, self.version)?;
        Ok((body, checksum.ok_or_else(damaged)?))
    }

    pub fn header(&self) -> Vec<u8> {
        append_checksum(self.prefix()).0
    }

    /// Every version has the same header, so one that fails its checksum is damaged, not newer.
    pub fn check_header(
        &self,
        what: impl Display,
        file: &[u8],
        damaged: impl FnOnce() -> Error,
    ) -> Result<()> {
        match file.get(..Self::HEADER_BYTES).and_then(|header| self.split(header)) {
            Some((version, _, Some(_))) => limits::check_format(what, version, self.version),
            _ => Err(damaged()),
        }
    }

    fn prefix(&self) -> Vec<u8> {
        [self.magic, &self.version.to_be_bytes()].concat()
    }

    /// Returns the version, the body, and the checksum if it is right.
    fn split<'a>(&self, bytes: &'a [u8]) -> Option<(u32, &'a [u8], Option<u32>)> {
        let (content, stored) = bytes.split_last_chunk()?;
        let (version, body) = content.strip_prefix(self.magic)?.split_first_chunk()?;
        let checksum = Some(crc32c(content)).filter(|crc| crc.to_be_bytes() == *stored);
        Some((u32::from_be_bytes(*version), body, checksum))
    }
}

fn append_checksum(mut bytes: Vec<u8>) -> (Vec<u8>, u32) {
    let checksum = crc32c(&bytes);
    bytes.extend_from_slice(&checksum.to_be_bytes());
    (bytes, checksum)
}
