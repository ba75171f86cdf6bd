//! The `watermark` file: how far the log had got, by which a lost tail is told from a torn one.
//!
//! It is overwritten in place after each sync of the log, and is smaller than a sector. It is not
//! synced itself, so after a power cut it may be behind the log, but never ahead of it.

use std::fs::{self, File, Metadata};
use std::io::{self, Seek, Write};
use std::time::SystemTime;

use bucketry_protocol::{Result, value};
use serde::{Deserialize, Serialize};

use crate::embedded::disk::{Dir, failed};
use crate::embedded::frame::{self, Format};

const NAME: &str = "watermark";
const FORMAT: Format = Format { magic: b"BKTRYWMK", version: 1 };

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Marks {
    /// How many entries are on disk. Any of them may have been acknowledged.
    pub synced: u64,
    /// How many entries are known to be committed. The log itself notes that one entry late.
    pub committed: u64,
    /// A comparison of checksums found this member's rows unlike the majority's.
    pub rows_differ: bool,
    /// This file as it was first written. A copy of the directory has another.
    file: Option<FileId>,
}

/// A file system may reuse an inode at once, so the time of creation counts too, where it is kept.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct FileId {
    inode: u64,
    created: Option<SystemTime>,
}

impl FileId {
    fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        let inode = std::os::unix::fs::MetadataExt::ino(metadata);
        #[cfg(not(unix))]
        let inode = 0;
        Self { inode, created: metadata.created().ok() }
    }
}

/// Its methods block.
#[derive(Default)]
pub struct Watermark {
    stored: Option<Marks>,
    file: Option<(File, FileId)>,
}

impl Watermark {
    /// A directory that release 0.1 wrote has none, until the log is next written.
    pub fn load(dir: &Dir) -> Result<Self> {
        Ok(Self { stored: FORMAT.load(dir, NAME)?, file: None })
    }

    pub fn marks(&self) -> Option<Marks> {
        self.stored
    }

    /// Whether the directory is a copy of the one that the file was written in.
    pub fn is_copy(&self, dir: &Dir) -> Result<bool> {
        let Some(first) = self.stored.and_then(|marks| marks.file) else { return Ok(false) };
        let path = dir.path.join(NAME);
        Ok(FileId::of(&fs::metadata(&path).map_err(failed("read", &path))?) != first)
    }

    /// Unless `stays_copy` is set, the directory passes for the original from now on.
    pub fn update(
        &mut self,
        dir: &Dir,
        stays_copy: bool,
        edit: impl FnOnce(&mut Marks),
    ) -> Result<()> {
        let old = match self.stored {
            Some(old) => old,
            None => FORMAT.save(dir, NAME, &Marks::default()).map(|()| Marks::default())?,
        };
        self.stored = Some(old);
        let write = || {
            let (file, id) = self.open(dir)?;
            let mut new = Marks { file: if stays_copy { old.file } else { Some(*id) }, ..old };
            edit(&mut new);
            if new == old {
                return Ok(());
            }
            let mut bytes = FORMAT.header();
            frame::push(&mut bytes, &[&value::encode(&new).map_err(io::Error::other)?]);
            file.rewind()?;
            file.write_all(&bytes)?;
            // A mark that is too high would refuse a sound log, so a lower one must last.
            if new.synced < old.synced || new.rows_differ != old.rows_differ {
                dir.disk.sync(file)?;
            }
            self.stored = Some(new);
            io::Result::Ok(())
        };
        write().map_err(|cause| failed("write", &dir.path.join(NAME))(cause))
    }

    fn open(&mut self, dir: &Dir) -> io::Result<&mut (File, FileId)> {
        let open = match self.file.take() {
            Some(open) => open,
            None => {
                let file = File::options().write(true).open(dir.path.join(NAME))?;
                let id = FileId::of(&file.metadata()?);
                (file, id)
            }
        };
        Ok(self.file.insert(open))
    }
}
