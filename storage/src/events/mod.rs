//! Bucket events, and the triggers that hear them.

mod event;
mod marker;
mod triggers;

pub use event::{BucketEvent, BucketEventKind};
pub(crate) use event::{Detail, Subject};
pub(crate) use marker::{marker_spaces, marker_trigger};
pub use triggers::Trigger;
pub(crate) use triggers::{Triggers, TxnEvent};
