//! Tarantool's binary protocol: both ends of a connection.

mod service;

pub use service::{Caller, Request, Service};
