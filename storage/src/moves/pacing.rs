//! Keeps moves from adding to the latency of calls. While calls come in, a source's moves take
//! small steps, one at a time, with pauses between them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Moves are paced for this long after they have noticed a call.
const BUSY_FOR: Duration = Duration::from_millis(20);
// Starting a move costs several commits on each side, and a chunk only one.
pub(super) const START_PAUSE: Duration = Duration::from_millis(2);
pub(super) const CHUNK_PAUSE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) struct Pacer {
    was_called: AtomicBool,
    noticed: Mutex<Option<Instant>>,
    last_step: tokio::sync::Mutex<Option<Instant>>,
}

impl Pacer {
    pub(crate) fn note_call(&self) {
        // Most calls only read it, so cores do not pass its cache line back and forth.
        if !self.was_called.load(Relaxed) {
            self.was_called.store(true, Relaxed);
        }
    }

    fn has_callers(&self) -> bool {
        let mut noticed = self.noticed.lock();
        if self.was_called.swap(false, Relaxed) {
            *noticed = Some(Instant::now());
        }
        noticed.is_some_and(|noticed| noticed.elapsed() < BUSY_FOR)
    }

    pub(super) fn chunk_bytes(&self, full: usize) -> usize {
        if self.has_callers() { full / 4 } else { full }
    }

    pub(super) async fn pace(&self, pause: Duration) {
        let mut last_step = self.last_step.lock().await;
        if self.has_callers() {
            let now = Instant::now();
            let next = last_step.map_or(now, |last| now.max(last + pause));
            tokio::time::sleep_until(*last_step.insert(next)).await;
        }
    }
}
