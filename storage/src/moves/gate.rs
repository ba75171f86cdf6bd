//! Keeps hand-overs apart from the holds of vshard's cluster-wide calls.
//!
//! Each side shares the gate among itself, and the two take turns in the order they came.

use std::collections::BTreeMap;
use std::time::Duration;

use bucketry_core::BucketId;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

/// How long a target keeps the gate for a hand-over that does not come.
const EXPECTATION: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(crate) enum Side {
    HandOver,
    Hold,
}

#[derive(Default)]
pub(crate) struct Gate {
    turnstile: tokio::sync::Mutex<()>,
    inside: watch::Sender<[usize; 2]>,
    expected: Mutex<BTreeMap<BucketId, (Instant, Pass)>>,
}

pub(crate) struct Pass(watch::Sender<[usize; 2]>, Side);

impl Drop for Pass {
    fn drop(&mut self) {
        self.0.send_modify(|inside| inside[self.1 as usize] -= 1);
    }
}

impl Gate {
    /// Those who come later wait behind this one, so the caller bounds the wait.
    pub(crate) async fn enter(&self, side: Side) -> Pass {
        let _turn = self.turnstile.lock().await;
        let mut inside = self.inside.subscribe();
        inside.wait_for(|inside| inside[1 - side as usize] == 0).await.ok();
        self.inside.send_modify(|inside| inside[side as usize] += 1);
        Pass(self.inside.clone(), side)
    }

    /// Keeps a target's pass until the bucket arrives.
    pub(super) fn expect(&self, bucket: BucketId, pass: Pass) {
        self.expected.lock().insert(bucket, (Instant::now() + EXPECTATION, pass));
    }

    pub(super) fn stop_expecting(&self, bucket: BucketId) {
        self.expected.lock().remove(&bucket);
    }

    pub(super) fn expire(&self) {
        self.expected.lock().retain(|_, (until, _)| Instant::now() < *until);
    }
}
