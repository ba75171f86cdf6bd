//! Errors that name the file at fault.

use std::io;
use std::path::Path;

use bucketry_core::{Error, ErrorKind, Result};
use bucketry_files::FileFormat;

pub fn failed<E>(doing: &str, path: &Path) -> impl FnOnce(E) -> Error
where
    E: Into<Box<dyn std::error::Error + Send + Sync>>,
{
    move |cause| Error::io(format_args!("{doing} {}", path.display()), cause)
}

/// Turns a missing file into `None`.
pub fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn corrupt(path: &Path, what: impl std::fmt::Display) -> Error {
    let remedy = "put back an intact copy, or restore a backup; or empty the directory, so that the member copies the rest of its replicaset, which first needs `bucketry replicaset recover` if it is no majority";
    Error::of(ErrorKind::Corrupt, format!("{} {what}; {remedy}", path.display()))
}

pub fn check_header(format: &FileFormat, path: &Path, file: &[u8]) -> Result<()> {
    format.check_header(path.display(), file, || damaged_at(path, 0))
}

pub fn damaged_at(path: &Path, offset: u64) -> Error {
    corrupt(path, format_args!("is damaged at offset {offset}"))
}
