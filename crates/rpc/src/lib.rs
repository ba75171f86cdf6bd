//! The wire between routers and members: its messages, and both ends of a connection.
//!
//! This crate is internal and may change in any release. Use the `bucketry` crate.

pub mod call;
pub mod messages;
pub mod reentry;
pub mod survey;
pub mod wire;
