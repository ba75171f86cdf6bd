//! The `watermark` file: how far the log had got, by which a lost tail is told from a torn one.
//!
//! It is overwritten in place after each sync of the log, and is smaller than a sector. A raised
//! count is not synced, so after a power cut the file may count too few entries, but never too many.

use std::fs::File;
use std::io::{Seek, Write};
use std::time::SystemTime;
use std::{fs, io};

use bucketry_core::{Result, value};
use bucketry_files::{FileFormat, frame};
use serde::{Deserialize, Serialize};

use crate::files::{Dir, failed};

const NAME: &str = "watermark";
const FORMAT: FileFormat = FileFormat { magic: b"BKTRYWMK", version: 1 };
/// The file has this size from the start, since a power cut could keep new bytes and an old size.
const FILE_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Marks {
    /// How many entries are on disk. Any of them may have been acknowledged.
    pub synced: u64,
    /// How many entries are known to be committed. The log itself notes that one entry late.
    pub committed: u64,
    /// A comparison of checksums found this member's rows unlike the majority's.
    pub rows_differ: bool,
    /// Identifies the directory that this file was written in.
    file: Option<FileId>,
}

/// No tool can carry these attributes over to a copy of the directory, so they reveal one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct FileId {
    inode: u64,
    /// A file system may reuse an inode at once.
    created: Option<SystemTime>,
    /// Only a copy over the old files changes the `lock`, which is never written.
    lock_changed: (i64, i64),
}

impl FileId {
    fn of(dir: &Dir) -> io::Result<Self> {
        let own = fs::metadata(dir.path.join(NAME))?;
        #[cfg(unix)]
        let (inode, lock_changed) = {
            use std::os::unix::fs::MetadataExt;
            let lock = fs::metadata(dir.path.join("lock"))?;
            (own.ino(), (lock.ctime(), lock.ctime_nsec()))
        };
        #[cfg(not(unix))]
        let (inode, lock_changed) = (0, (0, 0));
        Ok(Self { inode, created: own.created().ok(), lock_changed })
    }
}

fn encode(marks: &Marks) -> io::Result<Vec<u8>> {
    let mut bytes = FORMAT.header();
    frame::push(&mut bytes, &[&value::encode(marks).map_err(io::Error::other)?]);
    bytes.resize(FILE_BYTES.max(bytes.len()), 0);
    Ok(bytes)
}

/// Its methods block.
pub struct Watermark {
    stored: Option<Marks>,
    file: Option<(File, FileId)>,
}

impl Watermark {
    /// A directory that release 0.1 wrote has none, until the log is next written.
    pub fn load(dir: &Dir) -> Result<Self> {
        Ok(Self { stored: dir.load(&FORMAT, NAME)?, file: None })
    }

    pub fn marks(&self) -> Marks {
        self.stored.unwrap_or_default()
    }

    /// Whether the directory is a copy of the one that the file was written in.
    pub fn is_copy(&self, dir: &Dir) -> Result<bool> {
        let Some(first) = self.marks().file else { return Ok(false) };
        Ok(FileId::of(dir).map_err(failed("inspect", &dir.path))? != first)
    }

    /// Whether an update only copies bytes into the page cache.
    pub fn is_open(&self) -> bool {
        self.file.is_some()
    }

    /// Unless `stays_copy` is set, the directory passes for the original from now on.
    pub fn update(
        &mut self,
        dir: &Dir,
        stays_copy: bool,
        edit: impl FnOnce(&mut Marks),
    ) -> Result<()> {
        let old = self.marks();
        if self.stored.is_none() {
            dir.replace(NAME, |file| file.write_all(&encode(&old)?))?;
        }
        self.stored = Some(old);
        let write = || {
            let (file, id) = self.open(dir)?;
            let mut new = Marks { file: if stays_copy { old.file } else { Some(*id) }, ..old };
            edit(&mut new);
            if new == old {
                return Ok(());
            }
            file.rewind()?;
            file.write_all(&encode(&new)?)?;
            // A mark that is too high would refuse a sound log, so a lowered one is synced.
            if new.synced < old.synced
                || new.committed < old.committed
                || new.rows_differ != old.rows_differ
            {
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
            None => (File::options().write(true).open(dir.path.join(NAME))?, FileId::of(dir)?),
        };
        Ok(self.file.insert(open))
    }
}
