//! The one harness of the tests and benchmarks.
//!
//! A test runs against a `Lab`, a cluster inside its own process, on sockets or on the simulated
//! `net`; against a `ProcessCluster` of real binaries; or against mocks on a `MemoryNetwork`. The
//! first two take either engine. One engine alone has the fixture of `bucketry-conformance`.
//!
//! Whatever needs the `bucketry` crate is behind the feature `cluster`, so that the tests of a low
//! crate do not compile the crates above it.

#[cfg(unix)]
pub mod files;
pub mod installed;
#[cfg(feature = "cluster")]
mod lab;
pub mod memory;
#[cfg(feature = "cluster")]
pub mod net;
#[cfg(feature = "cluster")]
pub mod parsers;
#[cfg(unix)]
pub mod postgres;
#[cfg(unix)]
pub mod processes;
#[cfg(feature = "cluster")]
mod rows;
#[cfg(feature = "cluster")]
mod sink;
mod wait;

pub use wait::{TIME_LIMIT, eventually, wait_for, within};
#[cfg(feature = "cluster")]
pub use {
    lab::{Lab, LabBuilder},
    rows::{Row, Writers},
    sink::{Consumer, Sink},
};

include!(concat!(env!("OUT_DIR"), "/ignore_unless.rs"));

/// A loopback host of the caller's own, so that nobody takes the port of a stopped member.
pub fn own_host() -> String {
    match cfg!(target_os = "linux") {
        true => {
            format!("127.{}.{}.{}", fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255))
        }
        false => "127.0.0.1".to_owned(),
    }
}

/// Port 0 on [such a host](own_host).
pub fn free_address() -> String {
    own_host() + ":0"
}
