//! The formats and both ends of the wire.

mod bucket_ids;
mod calls;
mod client;
mod formats;
mod leaders;
mod mock;
mod server;
mod sockets;
mod totals;
