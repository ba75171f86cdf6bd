//! The library's promises, tried through its public API on clusters inside the test's process.

#[path = "../support/mod.rs"]
pub mod support;

mod catalog;
mod events;
mod moves;
mod procedures;
