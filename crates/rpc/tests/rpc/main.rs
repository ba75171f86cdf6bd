//! The formats and both ends of the wire.

mod bucket_ids;
mod calls;
mod client;
mod formats;
mod lab;
mod leaders;
mod server;
mod sockets;
mod totals;
