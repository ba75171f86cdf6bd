//! Writes many rows to many buckets, for views, restores and `bucketry import`.
//!
//! A transaction covers one bucket, and a later write to a key must not overtake an earlier one.
//! So [`write_buckets`] sends each bucket's transactions one at a time and in order, and gets its
//! speed from writing many buckets at once. A transaction that is refused is tried again in
//! smaller ones, if that can help. Otherwise its bucket stops there, so that what a bucket has
//! stored is always a prefix of its writes.
//!
//! The caller's [`BucketWrites`] says how a transaction is cut and sent. [`WriteBuffer`] does so
//! for rows whose stored keys are known; the import sends batches, as any application may.
//!
//! This crate is internal and may change in any release. Use the `bucketry` crate.

#![warn(missing_docs)]

mod buffer;
mod write;

pub use buffer::{BucketTransactions, WriteBuffer};
pub use write::{BUCKETS_AT_ONCE, BucketWrites, write_buckets};
