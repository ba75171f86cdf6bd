//! The cluster-wide change feed, views, local copies and backups.
//!
//! This crate is internal and may change in any release. Use the `bucketry` crate.
