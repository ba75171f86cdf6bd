//! The cluster-wide change feed, views, local copies and backups.
//!
//! This crate is internal and may change in any release. Use the `bucketry` crate.

mod cursor;
mod event;
mod merge;
mod stream;

pub use cursor::Cursor;
pub use event::{Change, ChangeKind, Event, Stamp};
pub use stream::{Feed, FeedBuilder};
