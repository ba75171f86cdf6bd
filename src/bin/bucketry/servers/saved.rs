//! The small files in which servers remember their addresses and settings.

use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result};
use bucketry::Storage;
use bucketry_core::limits::check_format;
use bucketry_files::{make_private, private_file};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 2;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let name = path.display();
    let text = match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => text.with_context(|| format!("cannot read {name}"))?,
    };
    make_private(path).with_context(|| format!("cannot close {name} to other users"))?;
    let damaged = || format!("{name} is damaged; mend it or restore it");
    let Versioned::<serde_json::Value> { format, content } =
        serde_json::from_slice(&text).with_context(damaged)?;
    check_format(&name, format, FORMAT)?;
    serde_json::from_value(content).map(Some).with_context(damaged)
}

pub fn save(path: &Path, content: &impl Serialize) -> Result<()> {
    save_as(FORMAT, path, content)
}

/// Until its cluster is upgraded, a member may go back to release 0.1. That release reads only
/// format 1, and ignores the keys that were added since.
pub fn save_for(member: &Storage, path: &Path, content: &impl Serialize) -> Result<()> {
    save_as(if member.catalog_format() == 1 { 1 } else { FORMAT }, path, content)
}

/// Replaces the file in one step, so that a crash leaves the old one or the new.
fn save_as(format: u32, path: &Path, content: &impl Serialize) -> Result<()> {
    let text = serde_json::to_vec_pretty(&Versioned { format, content })?;
    // A restart must not need room on the disk.
    if std::fs::read(path).is_ok_and(|saved| saved == text) {
        return Ok(());
    }
    let write = || {
        let temporary = path.with_extension("new");
        // A temporary file that a crash left may be open to others.
        std::fs::remove_file(&temporary).ok();
        let mut file = private_file().create_new(true).open(&temporary)?;
        file.write_all(&text)?;
        file.sync_all()?;
        std::fs::rename(&temporary, path)?;
        path.parent().map_or(Ok(()), |dir| std::fs::File::open(dir)?.sync_all())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Port 0 stands for the port that was taken last time, under which the cluster knows the server.
pub fn address(asked: Option<String>, saved: Option<String>) -> Option<String> {
    match (asked, saved) {
        (Some(asked), Some(saved)) if asked.ends_with(":0") => Some(saved),
        (asked, saved) => asked.or(saved),
    }
}
