//! How cursors and backup files are stored: four bytes of magic, a format version, a MessagePack
//! body, and a CRC-32C of all that. Numbers are big-endian.

use std::fmt::Display;

use bucketry_core::{Error, Result, limits, value};
use serde::Serialize;

/// A kind of content, and the newest version of it that this release reads.
pub(crate) struct Envelope {
    pub magic: [u8; 4],
    pub version: u32,
}

impl Envelope {
    /// Returns the stored form, and its checksum.
    pub fn seal(&self, body: &impl Serialize) -> Result<(Vec<u8>, u32)> {
        let mut bytes = [self.magic, self.version.to_be_bytes()].concat();
        value::encode_into(&mut bytes, body)?;
        let checksum = crc32c::crc32c(&bytes);
        bytes.extend_from_slice(&checksum.to_be_bytes());
        Ok((bytes, checksum))
    }

    /// Returns the encoded body, and the checksum.
    pub fn open<'a>(
        &self,
        what: impl Display,
        bytes: &'a [u8],
        damaged: impl Fn() -> Error,
    ) -> Result<(&'a [u8], u32)> {
        let (content, checksum) = bytes.split_last_chunk().ok_or_else(&damaged)?;
        let rest = content.strip_prefix(&self.magic).ok_or_else(&damaged)?;
        let (version, body) = rest.split_first_chunk().ok_or_else(&damaged)?;
        // First, since a newer version may be checked in another way.
        limits::check_format(what, u32::from_be_bytes(*version), self.version)?;
        let checksum = u32::from_be_bytes(*checksum);
        (crc32c::crc32c(content) == checksum).then_some((body, checksum)).ok_or_else(damaged)
    }
}
