//! The client's side. Each module builds on the one before it: `connection` and `local` reach one
//! server, `dialer` keeps a connection for each address, and `replicaset` finds the leader.

mod connection;
mod dialer;
mod local;
mod replicaset;

pub use dialer::{Dialer, Peer};
pub use replicaset::ReplicasetClient;
