//! The merge of all replicasets' logs and a snapshot into one stream: a pure state machine.
//!
//! A bucket's changes of one epoch lie in one log, so order within a log is all but enough. What
//! remains is the hand-over: the target's log is held at `receiving → active(g)` until the
//! source's `sent(g)` has been read. Each bucket has a floor, the epoch that the merge has reached
//! for it. Reading `sent(g)` raises it to `g`, a hold lasts while `g` is above it, and changes
//! below it, which were made before the feed began, are dropped.
//!
//! A driver calls [`Merge::next`] until that has nothing, and then fetches what the merge asks for.

mod filter;
mod input;
mod logs;
mod machine;
mod schema;
mod snapshot;
mod state;
#[cfg(test)]
mod tests;

pub(crate) use filter::Filter;
pub(crate) use logs::GAP_REMEDY;
pub use machine::LogActivity;
pub(crate) use machine::Merge;
pub(crate) use snapshot::{PageRequest, Scanning};
pub(crate) use state::State;
pub use state::{Positions, replicasets_with_logs};
