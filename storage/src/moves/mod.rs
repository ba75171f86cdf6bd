//! Moving buckets between replicasets. `docs/moves.md` has the protocol.

mod board;
mod copy;
mod courtesy;
mod gate;
mod janitor;
mod messages;
mod orders;
mod receive;
pub(crate) mod rules;
mod send;
mod throttle;

pub(crate) use courtesy::Courtesy;
pub(crate) use gate::{Pass, Side};
pub(crate) use messages::*;

/// What a leader keeps in memory about moves. The records hold all that must survive it.
#[derive(Default)]
pub(crate) struct Moves {
    pub board: board::Board,
    pub gate: gate::Gate,
    pub janitor: janitor::Janitor,
    throttle: throttle::Throttle,
}
