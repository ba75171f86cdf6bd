//! Tarantool's binary protocol: both ends of a connection.

mod admission;
mod budget;
mod call_16;
mod connection;
mod dialer;
mod frame;
mod inbox;
mod lane;
mod local;
mod message;
mod network;
mod outbox;
mod replicaset;
mod replies;
mod requests;
mod server;
mod service;
mod session;
pub mod tls;

pub use admission::{Admission, Admitted, OVERFLOW_TIME, Usage};
pub use dialer::{Credentials, Dialer, Peer};
pub use message::parse_frames;
pub use network::{Acceptor, Link, Network, ReadHalf, Socket, WriteHalf};
pub use replicaset::ReplicasetClient;
pub use server::{Limits, Listener, Server};
pub use service::{Caller, Request, Service};
pub use tls::Tls;
