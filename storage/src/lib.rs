//! A member of a replicaset: procedures, triggers, moves, clean-up, the catalog and the rebalancer.
//!
//! To follow a call, start in `calls`; to follow a move, in `moves::send`. Nothing here knows which
//! engine it runs on.
//!
//! This crate is internal and may change in any release. Use the `bucketry` crate.

mod bulk;
mod calls;
mod catalog;
mod counters;
mod door;
mod events;
mod logs;
mod member;
mod moves;
mod neighbours;
mod node;
mod rebalancer;
mod report;
mod rollback;
mod sequences;
mod service;
mod term;
mod vshard;

pub use calls::{Abort, Handler, Txn};
pub use events::{BucketEvent, BucketEventKind, Trigger};
pub use node::{Node, OpenEngine, Options};
pub use rebalancer::planner;
