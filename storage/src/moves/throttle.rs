//! Limits the bytes in flight, and the bytes per second, of all the moves of one source.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

/// Bounds memory, and how much moved data can stand in a log ahead of a caller's write.
const FULL_CHUNKS_IN_FLIGHT: usize = 4;
/// Room is counted in these parts of a full chunk.
const PARTS: usize = 1024;
/// A changed rate takes effect within this time.
const SLICE: Duration = Duration::from_millis(100);

pub(crate) struct Throttle {
    room: Arc<Semaphore>,
    free_at: Mutex<Option<Instant>>,
}

impl Default for Throttle {
    fn default() -> Self {
        Self {
            room: Arc::new(Semaphore::new(FULL_CHUNKS_IN_FLIGHT * PARTS)),
            free_at: Mutex::default(),
        }
    }
}

/// Chunks are smaller under a low rate, so that progress stays smooth.
pub(super) fn chunk_bytes(full: usize, bytes_per_second: u64) -> usize {
    match usize::try_from(bytes_per_second / 10) {
        Ok(tenth) if bytes_per_second > 0 => tenth.max(4 << 10).min(full),
        _ => full,
    }
}

/// The room that `bytes` take, where a full chunk has `full`.
pub(super) fn parts(bytes: usize, full: usize) -> usize {
    bytes.min(full) * PARTS / full
}

impl Throttle {
    /// Room for a chunk that has yet to be read.
    pub(super) async fn reserve(&self, parts: usize) -> Option<OwnedSemaphorePermit> {
        self.room.clone().acquire_many_owned(parts as u32).await.ok()
    }

    /// Waits until the rate, which is read afresh as it goes, allows `bytes`.
    pub(super) async fn pace(&self, bytes: usize, bytes_per_second: impl Fn() -> u64) {
        let mut left = bytes as f64;
        if bytes_per_second() == 0 {
            return;
        }
        let mut free_at = self.free_at.lock().await;
        while let rate @ 1.0.. = bytes_per_second() as f64
            && left > 0.0
        {
            let step = left.min(rate * SLICE.as_secs_f64());
            let now = Instant::now();
            let from = free_at.filter(|free_at| now < *free_at + SLICE).unwrap_or(now);
            let until = *free_at.insert(from + Duration::from_secs_f64(step / rate));
            tokio::time::sleep_until(until).await;
            left -= step;
        }
    }
}
