//! Transactions and the change log of one replicaset, behind traits that every engine implements.
//!
//! An engine owns guards, changed keys, freezing, chunk encoding, positions and retention. It does
//! not know which transitions are legal, nor what a trigger is.
//!
//! This crate is internal and may change in any release. Use the `bucketry` crate.

#[cfg(feature = "embedded")]
pub mod embedded;
mod leader;
mod member;
#[cfg(feature = "postgres")]
pub mod postgres;
mod safeguards;
mod txn;

pub use leader::{BucketSize, Change, Hold, Leader, LogPage, Outgoing, Sieve};
pub use member::{Engine, Enrolment, Peers, Role};
pub use safeguards::Safeguards;
pub use txn::{Access, Entry, KeyRange, Scan, Txn};
