//! The directory, and the rules for working in it: no tokio worker blocks, a replaced file is whole
//! or unchanged, and a write that fails is retried under an alert.

mod dir;
mod disk;
mod error;
mod retry;
#[cfg(feature = "testing")]
mod testing;

pub use dir::{Dir, HISTORY_PREFIX, LOCK_WAIT, TREE_PREFIX};
#[cfg(not(feature = "testing"))]
pub use disk::Disk;
pub use error::{check_header, corrupt, damaged_at, failed, optional};
pub use retry::Retrier;
#[cfg(feature = "testing")]
pub use testing::{Fault, TestDisk as Disk};
