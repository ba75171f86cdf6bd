//! Copies of a space or a view inside the application's process, for reads without the network.
//!
//! A background task, the `updater`, applies a feed with a snapshot to a `store`. One filling of a
//! store is a build. Readers get a build only once it has caught up, so they never see a part of a
//! snapshot. When a build cannot go on, as after a gap in a log, a new one is filled beside it and
//! then takes its place.
//!
//! With the feature `disk`, a store can be an LSM tree. Its cursor is written in one batch with
//! its rows, so after a restart the feed resumes exactly where the rows end.
//!
//! This crate is internal and may change in any release. Use the `bucketry` crate.

#![warn(missing_docs, missing_debug_implementations)]

mod builder;
mod contents;
mod copy;
#[cfg(feature = "disk")]
mod disk;
mod store;
mod updater;

pub use builder::LocalCopyBuilder;
pub use copy::LocalCopy;
