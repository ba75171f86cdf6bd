//! The real members, routers, feeds and views in one thread, on virtual time, under faults.
//!
//! `docs/guarantees.md` says what is checked, and how to run more seeds or replay one.

mod regressions;
mod rules;
mod runtime;
mod scenario;
mod seeded;
mod simulation;
mod steps;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
