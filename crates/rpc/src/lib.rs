//! How routers and members call each other.
//!
//! Stock Tarantool connectors and vshard routers must be able to call a member, so [`wire`] speaks
//! Tarantool's binary protocol and [`call`] follows vshard's convention for procedures. Bucketry's
//! own requests are the typed [`messages`]. Throughout, a transient error means that the request
//! had no effect, and a request that was sent and never answered is an `UnknownOutcome`.
//!
//! This crate is internal and may change in any release. Use the `bucketry` crate.

pub mod call;
pub mod messages;
pub mod reentry;
pub mod survey;
pub mod wire;
