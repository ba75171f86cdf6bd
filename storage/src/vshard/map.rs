//! The map of `map_callrw`. A procedure is of one bucket, so it runs on each bucket of a ref.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bucketry_core::access::Role;
use bucketry_core::msgpack::{self, Reader, Write};
use bucketry_core::{BucketId, Error, ErrorKind, Result, Value, limits};
use bucketry_rpc::call::{Call, Extras, Mode};
use futures::StreamExt;
use tokio::time::Instant;

use super::VshardFunctions;
use super::refs::Ref;

/// Enough for their commits to share a sync of the log.
const CALLS_AT_ONCE: usize = 64;

impl VshardFunctions<'_> {
    /// Answers `[true, {bucket: result}]`. After a failure, no further bucket is started.
    pub(super) async fn map(
        &self,
        held: &Ref,
        procedure: &str,
        arguments: &[u8],
        role: Role,
    ) -> Result<Vec<u8>> {
        let mode = if role >= Role::Write { Mode::Write } else { Mode::Read };
        let split = if held.partial { Split::of(arguments, &held.buckets) } else { None };
        let (split, failed) = (split.as_ref(), &AtomicBool::new(false));
        let run = |bucket| async move {
            let timeout = Some(held.until.saturating_duration_since(Instant::now()));
            let extras = Extras { timeout, leader: true, ..Extras::default() };
            let own = split.map(|split| split.arguments(bucket));
            let arguments = own.as_deref().unwrap_or(arguments);
            let call = Call { bucket, mode, procedure, arguments, extras };
            (bucket, self.calls.run_call(call, Some(role)).await)
        };
        let buckets = held.buckets.iter().copied().take_while(|_| !failed.load(Relaxed));
        let mut outcomes = futures::stream::iter(buckets).map(run).buffered(CALLS_AT_ONCE);
        let (mut out, mut done, mut failure) = (Vec::new(), Vec::new(), None);
        out.array(2).bool(true).map(held.buckets.len());
        while let Some((bucket, outcome)) = outcomes.next().await {
            done.extend(outcome.is_ok().then_some(bucket));
            let kept = outcome.and_then(|result| {
                limits::check_size("result", out.len() + result.len(), limits::FRAME_BYTES / 2)?;
                out.int(bucket).raw(&result);
                Ok(())
            });
            if let Err(error) = kept {
                // An earlier bucket's plain failure must not hide that this one may have committed.
                if failure.is_none() || error.kind() == ErrorKind::UnknownOutcome {
                    failure = Some(error.within(format_args!("bucket {bucket}")));
                }
                failed.store(true, Relaxed);
            }
            tokio::task::coop::consume_budget().await;
        }
        match failure {
            None => Ok(out),
            Some(error) if done.is_empty() || mode == Mode::Read => Err(error),
            Some(error) => Err(partly_done(&error, &done)),
        }
    }
}

/// The kind is `UnknownOutcome`, since any other tells the caller that nothing has changed.
fn partly_done(cause: &Error, done: &[BucketId]) -> Error {
    let message = format!("{cause}; {} buckets of this replicaset have committed", done.len());
    let payload = Value::new(&BTreeMap::from([("done", done)])).ok();
    Error::of(ErrorKind::UnknownOutcome, message).carrying(payload)
}

/// Arguments whose last maps exactly the ref's buckets to a value for each.
struct Split<'a> {
    shared: &'a [u8],
    own: BTreeMap<BucketId, &'a [u8]>,
}

impl<'a> Split<'a> {
    fn of(arguments: &'a [u8], buckets: &[BucketId]) -> Option<Self> {
        let last = msgpack::items(arguments).ok()?.last()?.ok()?;
        let entries = msgpack::entries(last).ok()?.take(buckets.len() + 1).map(|entry| {
            let (bucket, value) = entry.ok()?;
            Some((Reader::new(bucket).uint().ok()?, value))
        });
        let own: BTreeMap<_, _> = entries.collect::<Option<_>>()?;
        let shared = arguments.strip_suffix(last)?;
        own.keys().eq(buckets).then_some(Self { shared, own })
    }

    fn arguments(&self, bucket: BucketId) -> Vec<u8> {
        [self.shared, self.own.get(&bucket).copied().unwrap_or(&[msgpack::NIL])].concat()
    }
}
