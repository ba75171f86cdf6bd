//! One suite of promises, run on every engine.
//!
//! An engine joins with a module that implements [`suite::Lab`] and calls `crate::run_on!`.

mod embedded;
#[cfg(unix)]
pub mod postgres;
pub mod suite;
