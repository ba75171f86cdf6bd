//! What all of the engine's own files are made of.
//!
//! ```text
//! file   = magic:8 version:u32 crc:u32  frame*
//! frame  = len:u32 body_crc:u32 crc:u32  body  0xA5
//! ```
//!
//! Numbers are big-endian, and each `crc` is the CRC-32C of the fields before it. The last byte of
//! a frame is not zero, which tells a damaged frame from one that was never written to its end.

use std::io::Write;
use std::path::Path;

use bucketry_core::{Result, limits, value};
use crc32c::crc32c;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::disk::{Dir, Fault, damaged_at, failed, optional};

pub const FILE_HEADER: usize = 16;
pub const FRAME_HEADER: usize = 12;
const TRAILER: u8 = 0xa5;

/// A kind of file, and the newest version of it that this release reads.
pub struct Format {
    pub magic: &'static [u8; 8],
    pub version: u32,
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

impl Format {
    pub fn header(&self) -> Vec<u8> {
        let mut header = [&self.magic[..], &self.version.to_be_bytes()].concat();
        header.extend_from_slice(&crc32c(&header).to_be_bytes());
        header
    }

    pub fn check(&self, path: &Path, file: &[u8]) -> Result<()> {
        match (word(file, 8), word(file, 12)) {
            (Some(version), Some(crc))
                if file.starts_with(self.magic) && crc == crc32c(&file[..12]) =>
            {
                limits::check_format(path.display(), version, self.version)
            }
            _ => Err(damaged_at(path, 0)),
        }
    }

    /// Replaces a file that holds one value.
    pub fn save(&self, dir: &Dir, name: &str, content: &impl Serialize) -> Result<()> {
        let (mut bytes, body) = (self.header(), value::encode(content)?);
        push(&mut bytes, &[&body]);
        dir.replace(name, Fault::Log, |file| file.write_all(&bytes))
    }

    pub fn load<T: DeserializeOwned>(&self, dir: &Dir, name: &str) -> Result<Option<T>> {
        let path = dir.path.join(name);
        let Some(bytes) = optional(std::fs::read(&path)).map_err(failed("read", &path))? else {
            return Ok(None);
        };
        self.check(&path, &bytes)?;
        let content = read(&bytes[FILE_HEADER..]).ok().and_then(|body| value::decode(body).ok());
        content.map(Some).ok_or_else(|| damaged_at(&path, FILE_HEADER as u64))
    }
}

/// Appends a frame whose body is `parts`, one after another.
pub fn push(out: &mut Vec<u8>, parts: &[&[u8]]) {
    let len: usize = parts.iter().map(|part| part.len()).sum();
    let body_crc = parts.iter().fold(0, |crc, part| crc32c::crc32c_append(crc, part));
    out.reserve(size(len));
    let start = out.len();
    out.extend_from_slice(&(len as u32).to_be_bytes());
    out.extend_from_slice(&body_crc.to_be_bytes());
    out.extend_from_slice(&crc32c(&out[start..]).to_be_bytes());
    parts.iter().for_each(|part| out.extend_from_slice(part));
    out.push(TRAILER);
}

/// The size of a frame with a body of `len` bytes.
pub fn size(len: usize) -> usize {
    len.saturating_add(FRAME_HEADER + 1)
}

/// The length of the body, if `bytes` starts with an intact frame header.
pub fn body_len(bytes: &[u8]) -> Option<usize> {
    let (len, crc) = (word(bytes, 0)?, word(bytes, 8)?);
    (crc == crc32c(&bytes[..8])).then_some(len as usize)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// The frame runs past the end of the file, or into zeros that last until there.
    Torn,
    Damaged,
}

/// The body of the frame at the start of `bytes`, which run to the end of their file.
pub fn read(bytes: &[u8]) -> Result<&[u8], Flaw> {
    let flaw = |end: usize| match bytes.iter().skip(end - 1).all(|byte| *byte == 0) {
        true => Flaw::Torn,
        false => Flaw::Damaged,
    };
    let end = size(body_len(bytes).ok_or_else(|| flaw(FRAME_HEADER))?);
    let body = &bytes.get(..end).ok_or(Flaw::Torn)?[FRAME_HEADER..end - 1];
    if word(bytes, 4) == Some(crc32c(body)) { Ok(body) } else { Err(flaw(end)) }
}
