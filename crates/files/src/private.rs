//! Files and directories that only their owner can read. Everything that Bucketry stores is in one.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io;
use std::path::Path;

/// Options that open a file for writing, and create it for its owner alone.
pub fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.create(true).write(true);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}

/// Creates a directory if need be, and closes it to others, with every entry that `is_ours` picks.
///
/// A user may name a directory that has other uses, such as `/tmp`. So one that is sticky, or that
/// holds another's directories, keeps its mode, and so do the entries that are not ours.
pub fn private_dir(path: &Path, is_ours: impl Fn(&str) -> bool) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)?;
    let mut is_shared = false;
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        match entry.file_name().to_str().is_some_and(&is_ours) {
            true => make_private(&entry.path())?,
            false => is_shared |= entry.path().is_dir(),
        }
    }
    if is_shared { Ok(()) } else { restrict(path) }
}

/// Closes a file, or a directory with all that it holds, to others. A link is not entered.
pub fn make_private(path: &Path) -> io::Result<()> {
    let walk = || {
        restrict(path)?;
        if fs::symlink_metadata(path)?.is_dir() {
            fs::read_dir(path)?.try_for_each(|entry| make_private(&entry?.path()))?;
        }
        io::Result::Ok(())
    };
    // A store that is open deletes files at any time.
    walk()
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

#[cfg(unix)]
fn restrict(path: &Path) -> io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    const STICKY: u32 = 0o1000;
    const OTHERS: u32 = 0o077;

    let mode = fs::metadata(path)?.permissions().mode();
    if mode & OTHERS == 0 || mode & STICKY != 0 {
        return Ok(());
    }
    match fs::set_permissions(path, fs::Permissions::from_mode(mode & !OTHERS)) {
        // It is another user's, as a container's volume often is.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        outcome => outcome,
    }
}

#[cfg(not(unix))]
fn restrict(_: &Path) -> io::Result<()> {
    Ok(())
}
