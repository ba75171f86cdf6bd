//! How many files the process may open, and how much room a disk has.

use bucketry_core::replica::DiskUse;

/// How many files, sockets included, this process may have open.
pub fn open_files() -> usize {
    #[cfg(unix)]
    if let Some(files) = rustix::process::getrlimit(rustix::process::Resource::Nofile).current {
        return files.try_into().unwrap_or(usize::MAX);
    }
    usize::MAX
}

/// The size of the disk of `path` and the room that is left on it, where they can be told.
pub fn disk_use(path: &std::path::Path) -> Option<DiskUse> {
    #[cfg(unix)]
    if let Ok(disk) = rustix::fs::statvfs(path) {
        let [total, free] =
            [disk.f_blocks, disk.f_bavail].map(|blocks| blocks.saturating_mul(disk.f_frsize));
        return Some(DiskUse::new(total, free));
    }
    None
}

/// Lifts the limit on open files as far as allowed. That affects the whole process, so only
/// binaries call it.
pub fn raise_open_files() {
    #[cfg(unix)]
    {
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
        let maximum = getrlimit(Resource::Nofile).maximum;
        if let Err(cause) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
            tracing::debug!(%cause, "the limit on open files stays as it is");
        }
    }
}
