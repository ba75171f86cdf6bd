//! What each parser must do with any bytes. The fuzzers and the seeded tests share it.

mod files;
mod import;
mod messages;
mod postgres;

pub use files::{BACKUP, CHECKPOINT, CURSOR, SEGMENT};
pub use import::IMPORT;
pub use messages::{DECIMAL, FRAMES, JOURNAL, ROWS};
pub use postgres::{COLUMN, MIGRATION, PG_MESSAGES, PGOUTPUT, SQL, URL};

#[rustfmt::skip]
pub const ALL: &[Parser] = &[
    BACKUP, CHECKPOINT, COLUMN, CURSOR, DECIMAL, FRAMES, IMPORT, JOURNAL, MIGRATION, PG_MESSAGES, PGOUTPUT,
    ROWS, SEGMENT, SQL, URL,
];

pub struct Parser {
    pub name: &'static str,
    /// Sound inputs. Random bytes rarely get past a parser's first check; damaged sound ones do.
    pub samples: fn() -> Vec<Vec<u8>>,
    /// Panics if a promise is broken, and otherwise says whether the input was accepted.
    pub accepts: fn(&[u8]) -> bool,
}
