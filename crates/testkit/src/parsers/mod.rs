//! What each parser must do with any bytes. The fuzzers and the seeded tests share it.

mod files;
mod messages;

pub use files::{BACKUP, CHECKPOINT, CURSOR, SEGMENT};
pub use messages::{FRAMES, JOURNAL, ROWS};

pub struct Parser {
    pub name: &'static str,
    /// Sound inputs. Random bytes rarely get past a parser's first check; damaged sound ones do.
    pub samples: fn() -> Vec<Vec<u8>>,
    /// Panics if a promise is broken, and otherwise says whether the input was accepted.
    pub accepts: fn(&[u8]) -> bool,
}
