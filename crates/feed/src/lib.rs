//! The cluster-wide change feed, views, local copies and backups.
//!
//! This crate is internal and may change in any release. Use the `bucketry` crate.

#![warn(missing_docs, missing_debug_implementations)]

mod backup;
mod bulk;
mod cursor;
mod event;
mod local;
mod merge;
mod source;
mod stream;
mod support;
mod view;

pub use backup::{Backup, Missing, RestoreBuilder, Restored};
pub use cursor::Cursor;
pub use event::{Change, ChangeKind, Event, Stamp};
pub use local::{LocalCopy, LocalCopyBuilder};
pub use stream::{Feed, FeedBuilder};
#[doc(hidden)]
pub use view::run_view_builders;
pub use view::{Verification, View, ViewFunction, ViewLag, ViewState, ViewStatus, Views};
