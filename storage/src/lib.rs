//! A member, with its procedures, triggers, moves, catalog and rebalancer.
//!
//! This crate is internal and may change in any release. Use the `bucketry` crate.
