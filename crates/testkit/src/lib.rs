//! The one harness of the tests and benchmarks.
//!
//! Whatever needs the `bucketry` crate is behind the feature `cluster`, so that the tests of a low
//! crate do not compile the crates above it.

#[cfg(feature = "cluster")]
mod lab;
#[cfg(unix)]
pub mod modes;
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

use std::io::Write;
use std::time::Duration;

#[cfg(feature = "cluster")]
pub use {
    lab::{Lab, LabBuilder},
    rows::{Row, Writers},
    sink::{Consumer, Sink},
};

/// Far beyond what anything takes, so it only turns a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `probe` gives a value.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let polling = async {
        loop {
            match probe().await {
                Some(value) => return value,
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    };
    within(what, polling).await
}

pub async fn within<T>(what: &str, work: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(PATIENCE, work).await;
    outcome.unwrap_or_else(|_| panic!("gave up waiting for: {what}"))
}

/// A loopback address of the caller's own, so that nobody takes the port of a stopped member.
pub fn own_host() -> String {
    match cfg!(target_os = "linux") {
        true => {
            format!("127.{}.{}.{}", fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255))
        }
        false => "127.0.0.1".to_owned(),
    }
}

/// Says what a test could not try, past the capture of its output.
pub fn leave_out(needs: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    let line = format!("left out {test}: it needs {needs}\n");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}
