//! One procedure on many buckets: a replicaset's share of a cluster-wide call.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bucketry_core::access::Role;
use bucketry_core::{Error, ErrorKind, Result, limits};
use bucketry_rpc::call::{Call, Extras, Mode, arguments_or_none};
use bucketry_rpc::messages::CallEach;
use bucketry_tasks::deadline_in;
use bytes::Bytes;
use futures::StreamExt;
use tokio::time::Instant;

use super::CallRunner;
use crate::logs::PAGE_BYTES;

const CALLS_AT_ONCE: usize = 64;

impl CallRunner {
    pub(crate) async fn call_each(&self, each: CallEach, role: Role) -> Result<Vec<Result<Bytes>>> {
        self.member.ready_setup()?;
        self.serving.records()?;
        limits::check_size("list of buckets", each.buckets.len(), limits::BUCKETS as usize)?;
        let arguments = arguments_or_none(&each.arguments)?;
        let deadline = deadline_in(Duration::from_millis(each.timeout_ms));
        let gathered = AtomicUsize::new(0);
        let (each, gathered) = (&each, &gathered);
        let full = || Error::of(ErrorKind::Busy, "the reply is full; ask again for the rest");
        let run = |bucket| async move {
            let timeout = deadline.saturating_duration_since(Instant::now());
            if gathered.load(Ordering::Relaxed) > PAGE_BYTES || timeout.is_zero() {
                return Err(full());
            }
            let extras = Extras {
                timeout: Some(timeout),
                version: each.version,
                leader: true,
                ..Extras::default()
            };
            let call =
                Call { bucket, mode: each.mode, procedure: &each.procedure, arguments, extras };
            let result = self.run_call(call, Some(role)).await?;
            // Calls that run at once can overfill the reply together. A read can be made again.
            let was_full = gathered.fetch_add(result.len(), Ordering::Relaxed) > PAGE_BYTES;
            if was_full && each.mode == Mode::Read { Err(full()) } else { Ok(result) }
        };
        let mut results = Vec::with_capacity(each.buckets.len());
        for batch in each.buckets.chunks(4 * CALLS_AT_ONCE) {
            tokio::task::yield_now().await;
            let calls = futures::stream::iter(batch.iter().copied()).map(run);
            results.extend(calls.buffered(CALLS_AT_ONCE).collect::<Vec<_>>().await);
        }
        Ok(results)
    }
}
