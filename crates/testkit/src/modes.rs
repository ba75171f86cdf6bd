//! Who can read what is stored.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// A directory and everything below it, in order.
pub fn tree(root: &Path) -> Vec<PathBuf> {
    let entries = root.read_dir().into_iter().flatten().flatten();
    let mut all: Vec<_> = entries.flat_map(|entry| tree(&entry.path())).collect();
    all.push(root.to_owned());
    all.sort();
    all
}

/// The paths, from `root`, on which a group or others have any right.
pub fn open_to_others(root: &Path) -> Vec<String> {
    assert!(root.is_dir(), "{root:?}");
    let is_open =
        |path: &PathBuf| path.metadata().is_ok_and(|it| it.permissions().mode() & 0o77 != 0);
    let name = |path: PathBuf| path.strip_prefix(root).unwrap().display().to_string();
    tree(root).into_iter().filter(is_open).map(name).collect()
}
