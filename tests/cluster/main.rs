//! The library's promises, tried through its public API on clusters inside the test's process.

#[path = "../support/mod.rs"]
pub mod support;

mod access;
mod catalog;
mod events;
mod limits;
mod moves;
mod procedures;
mod roles;
