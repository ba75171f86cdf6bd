//! Passes rows from the thread that reads to the task that stores.
//!
//! The task takes whatever has gathered while it was busy, so a slow pipe's rows are stored at
//! once and a file's in large batches.

use std::sync::Arc;

use bucketry::{BucketId, Value};
use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

const ROUND_BYTES: usize = 32 << 20;
/// What a row costs in memory besides its bytes.
const ROW_OVERHEAD: usize = 96;

pub struct Located {
    /// Its number in the file; a JSON array may have many rows on one line.
    pub order: u64,
    pub line: u64,
    pub bucket: BucketId,
    pub row: Value,
}

#[derive(Default)]
struct Gathered {
    rows: Vec<Located>,
    bytes: usize,
    closed: bool,
}

#[derive(Default)]
struct Shared {
    gathered: Mutex<Gathered>,
    has_room: Condvar,
    has_rows: Notify,
}

/// One end of the passage. Dropping either closes it.
pub struct Rounds(Arc<Shared>);

impl Rounds {
    pub fn ends() -> (Self, Self) {
        let shared = Arc::<Shared>::default();
        (Self(shared.clone()), Self(shared))
    }

    /// Blocks while the round is full. Returns false once the other end is gone.
    pub fn push(&self, row: Located) -> bool {
        let mut gathered = self.0.gathered.lock();
        self.0.has_room.wait_while(&mut gathered, |g| g.bytes >= ROUND_BYTES && !g.closed);
        gathered.bytes += row.row.as_msgpack().len() + ROW_OVERHEAD;
        gathered.rows.push(row);
        if gathered.rows.len() == 1 {
            self.0.has_rows.notify_one();
        }
        !gathered.closed
    }

    /// The next rows in the order of the file, or `None` at its end.
    pub async fn take(&self) -> Option<Vec<Located>> {
        loop {
            {
                let mut gathered = self.0.gathered.lock();
                if !gathered.rows.is_empty() {
                    gathered.bytes = 0;
                    self.0.has_room.notify_one();
                    return Some(std::mem::take(&mut gathered.rows));
                }
                if gathered.closed {
                    return None;
                }
            }
            self.0.has_rows.notified().await;
        }
    }
}

impl Drop for Rounds {
    fn drop(&mut self) {
        self.0.gathered.lock().closed = true;
        self.0.has_room.notify_one();
        self.0.has_rows.notify_one();
    }
}
