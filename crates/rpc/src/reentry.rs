//! Refuses a call that could only wait for the procedure that makes it.
//!
//! A bucket's write calls take turns, so a writing procedure that awaits a write to its own bucket
//! would wait until its deadline. The member notes the bucket in the procedure's task, and a router
//! looks there before it writes. Reads run on a snapshot and take no turn, so neither a read call
//! nor a procedure that runs as one is affected. A task that the procedure spawns is not seen.

use std::sync::Arc;

use bucketry_core::config::Config;
use bucketry_core::{BucketId, Error, Result};

tokio::task_local! {
    static WRITER: Option<Writer>;
}

/// A procedure that has the turn to write to a bucket.
pub struct Writer {
    /// The config names the cluster, since a process may use several.
    pub config: Arc<Config>,
    pub bucket: BucketId,
}

/// Runs a procedure. `writer` is `None` in a read call.
pub fn run<F: Future>(writer: Option<Writer>, procedure: F) -> impl Future<Output = F::Output> {
    WRITER.scope(writer, procedure)
}

/// Fails inside a procedure that writes to `bucket`, or to any bucket if that is `None`. `config`
/// is called only inside a procedure, so that other calls do not pay for it.
pub fn check_write(config: impl FnOnce() -> Arc<Config>, bucket: Option<BucketId>) -> Result<()> {
    let is_own = |own: BucketId| bucket.is_none_or(|bucket| bucket == own);
    let check = |writer: &Option<Writer>| match writer {
        Some(writer) if is_own(writer.bucket) && writer.config.cluster == config().cluster => {
            let own = writer.bucket;
            Err(Error::invalid(format!(
                "a procedure cannot write to its own bucket ({own}) through a router, since that \
                 call would wait for the procedure to end; use its transaction (`Txn`) instead"
            )))
        }
        _ => Ok(()),
    };
    WRITER.try_with(check).unwrap_or(Ok(()))
}
