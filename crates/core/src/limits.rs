//! The limits on sizes and names. An error names the limit that was passed.

use crate::{Error, ErrorKind, Result};

pub const KEY_BYTES: usize = 1 << 10;
pub const ROW_BYTES: usize = 16 << 20;
pub const TRANSACTION_BYTES: usize = 64 << 20;
pub const FRAME_BYTES: usize = 64 << 20;
/// The frame limit of a connection that has yet to log in.
pub const LOGIN_FRAME_BYTES: usize = 4 << 10;
pub const NESTING: usize = 64;
pub const BUCKETS: u32 = 1_000_000;
pub const NAME_BYTES: usize = 63;
pub const INDEXES: usize = 64;
pub const REQUEST_ID_BYTES: usize = 256;
/// The rows of all shared spaces together, which a new replicaset gets in one transaction.
pub const SHARED_BYTES: usize = 24 << 20;
/// The messages that one bucket has sent, and that have yet to arrive.
pub const WAITING_MESSAGES: u64 = 100_000;

pub fn check_size(what: &str, size: usize, limit: usize) -> Result<()> {
    if size <= limit {
        return Ok(());
    }
    let limit = match limit {
        _ if limit >= 1 << 20 => format!("{} MiB", limit >> 20),
        _ => format!("{} KiB", limit >> 10),
    };
    let message =
        format!("the {what} is {size} bytes, over the {what} limit of {limit}; make it smaller");
    Err(Error::of(ErrorKind::LimitExceeded, message))
}

pub fn too_deep() -> Error {
    let message =
        format!("a value is nested deeper than the nesting limit of {NESTING}; flatten it");
    Error::of(ErrorKind::LimitExceeded, message)
}

/// Names of spaces, indexes, views, feeds, users and replicasets share one form.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    let allowed = |c: char| c.is_alphanumeric() || "_-.".contains(c);
    if name.starts_with('_') {
        return Err(Error::invalid(format!(
            "{what} name {name:?} begins with `_`, which is reserved for the system; choose another"
        )));
    }
    if name.is_empty() || name.len() > NAME_BYTES || !name.chars().all(allowed) {
        return Err(Error::invalid(format!(
            "{what} name {name:?} is not valid; use 1 to {NAME_BYTES} bytes of letters, digits, `_`, `-` and `.`"
        )));
    }
    Ok(())
}

/// An attached table's space may take the table's name, which can have a schema and blanks.
pub fn check_table_space(name: &str) -> Result<()> {
    let most = 2 * NAME_BYTES + 1;
    if (1..=most).contains(&name.len())
        && !name.starts_with('_')
        && !name.contains(char::is_control)
    {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "space name {name:?} is not valid; use 1 to {most} bytes that do not begin with `_`"
    )))
}

/// The form of an address that can be dialled.
pub fn check_address(address: &str) -> Result<()> {
    let is_host = |host: &str| (1..256).contains(&host.len()) && !host.contains(['/', ',', ' ']);
    match address.rsplit_once(':') {
        Some((host, port)) if is_host(host) && port.parse::<std::num::NonZeroU16>().is_ok() => {
            Ok(())
        }
        _ => Err(Error::invalid(format!("{address:?} is not an address; write it as HOST:PORT"))),
    }
}

/// Refuses stored data that a later release wrote.
pub fn check_format(what: impl std::fmt::Display, found: u32, supported: u32) -> Result<()> {
    if found <= supported {
        return Ok(());
    }
    Err(Error::of(
        ErrorKind::UnsupportedVersion,
        format!(
            "{what} has format version {found}, and this release reads up to {supported}; upgrade Bucketry"
        ),
    ))
}
