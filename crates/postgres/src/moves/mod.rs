//! The engine's share of moving a bucket. `storage` decides what to move, and when.

pub mod chunk;
mod outgoing;
pub mod sizes;
mod standbys;
mod transitions;

pub use self::outgoing::PgOutgoing;
pub use self::standbys::Standbys;
pub use self::transitions::Transitions;
