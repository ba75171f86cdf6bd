//! Bounds the memory that a server's requests take, from their first bytes until their calls end.
//!
//! A large frame reserves its whole length before it is read, and must keep arriving while memory
//! is short. Each connection keeps a small allowance, so large requests cannot shut out small ones.

use std::time::Duration;

use super::budget::{Budget, Share};

pub const REQUEST_BYTES: usize = 128 << 20;
/// What each connection may have in flight although large requests have taken all the room.
const ALLOWANCE_BYTES: usize = 64 << 10;
/// How long a large request waits for room.
const ROOM_TIME: Duration = Duration::from_secs(10);
/// While room is short, a request that holds some must bring this much more in each [`PACE_TIME`].
pub const PACE_BYTES: usize = 256 << 10;
pub const PACE_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct RequestMemory {
    bytes: Budget,
    waiters: Budget,
}

impl RequestMemory {
    /// Takes room for a large frame before the rest of it is read. It leaves some for smaller ones.
    pub async fn reserve(&self, length: usize) -> Option<Share> {
        let limit = REQUEST_BYTES - length / 4;
        if let Some(share) = self.bytes.take_within(length, limit) {
            return Some(share);
        }
        let _waiting = self.waiters.take(1);
        tokio::time::timeout(ROOM_TIME, self.bytes.wait_within(length, limit)).await.ok()
    }

    /// Whether a connection with this many bytes in flight may begin another small call.
    pub fn has_room(&self, in_flight: usize) -> bool {
        let taken = self.bytes.taken();
        in_flight < 2 * REQUEST_BYTES.saturating_sub(taken)
            || (in_flight < ALLOWANCE_BYTES && taken < REQUEST_BYTES + REQUEST_BYTES / 2)
    }

    pub fn count(&self, bytes: usize) -> Share {
        self.bytes.take(bytes)
    }

    pub fn is_short(&self) -> bool {
        self.waiters.taken() > 0 || self.bytes.taken() > REQUEST_BYTES - REQUEST_BYTES / 4
    }
}
