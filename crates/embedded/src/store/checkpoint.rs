//! The checkpoint file: a frame that names the LSM tree it goes with, then a frame for each block
//! of an [image](crate::state::image) without the rows of disk spaces.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use bucketry_core::{Result, value};
use bucketry_files::{FileFormat, frame};
use serde::{Deserialize, Serialize};

use crate::files::{Dir, check_header, damaged_at, failed, optional};
use crate::state::image::{Dump, Loader, StateImage};

pub const NAME: &str = "checkpoint";
pub const FORMAT: FileFormat = FileFormat { magic: b"BKTRYCKP", version: 1 };
/// Syncing as it goes keeps the log's own syncs from queueing behind one huge one.
const SYNC_BYTES: u64 = 8 << 20;

/// Which LSM tree holds the rows of disk spaces.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LsmRef {
    #[serde(rename = "generation")]
    pub tree_id: u64,
    /// It reflects at least this many log entries. With 0, it need not exist.
    pub entries: u64,
}

#[derive(Default)]
pub struct Checkpoint {
    pub tables: LsmRef,
    pub image: StateImage,
    pub bytes: u64,
}

/// Returns the file's size. It blocks.
pub fn write(dir: &Dir, tables: LsmRef, image: StateImage) -> Result<u64> {
    let (mut out, mut dump) = (FORMAT.header(), Dump::new(image, false));
    frame::push(&mut out, &[&value::encode(&tables)?]);
    let (mut bytes, mut synced) = (0, 0);
    dir.replace(NAME, |file| {
        while let Some(block) = dump.next_block().map_err(io::Error::other)? {
            dir.check_open().map_err(io::Error::other)?;
            frame::push(&mut out, &[&block]);
            file.write_all(&out)?;
            bytes += out.len() as u64;
            out.clear();
            if bytes >= synced + SYNC_BYTES {
                dir.disk.sync(file)?;
                synced = bytes;
            }
        }
        Ok(())
    })?;
    Ok(bytes)
}

/// It blocks.
pub fn read(dir: &Dir) -> Result<Option<Checkpoint>> {
    let path = dir.path.join(NAME);
    let file = optional(File::open(&path)).map_err(failed("read", &path))?;
    file.map(|file| parse(&path, file)).transpose()
}

pub fn parse(path: &Path, file: impl Read) -> Result<Checkpoint> {
    let mut frames = Frames { path, file, buffer: Vec::new(), offset: 0 };
    frames.fill(FileFormat::HEADER_BYTES)?;
    check_header(&FORMAT, path, &frames.buffer)?;
    let tables = frames.next(value::decode)?;
    let mut loader = Loader::default();
    while !loader.is_done() {
        frames.next(|block| loader.load(block, |_, _, _| ()))?;
    }
    let image = loader.finish().map_err(|_| damaged_at(path, frames.offset))?;
    Ok(Checkpoint { tables, image, bytes: frames.offset + frames.buffer.len() as u64 })
}

struct Frames<'a, R> {
    path: &'a Path,
    file: R,
    /// What has been read from `offset` on.
    buffer: Vec<u8>,
    offset: u64,
}

impl<R: Read> Frames<'_, R> {
    /// Reads up to the end of the file, so a false length allocates nothing.
    fn fill(&mut self, len: usize) -> Result<()> {
        let missing = len.saturating_sub(self.buffer.len()) as u64;
        let read = self.file.by_ref().take(missing).read_to_end(&mut self.buffer);
        read.map(drop).map_err(failed("read", self.path))
    }

    fn next<T>(&mut self, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        self.offset += self.buffer.len() as u64;
        self.buffer.clear();
        self.fill(frame::HEADER_BYTES)?;
        self.fill(frame::body_len(&self.buffer).map_or(0, frame::size))?;
        let parsed = frame::read(&self.buffer).ok().and_then(|body| parse(body).ok());
        parsed.ok_or_else(|| damaged_at(self.path, self.offset))
    }
}
