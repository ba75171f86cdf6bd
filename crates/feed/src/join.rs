//! The results of spawned work, with its cancellation as an error.

use bucketry_core::{Error, Result};
use tokio::task::JoinError;

/// The error for a task or channel that has gone, which happens when the runtime ends.
pub fn stopped() -> Error {
    Error::unavailable("the runtime is shutting down")
}

/// What a task of a `Tasks` group returned.
pub fn outcome<T>(joined: Result<Option<Result<T>>, JoinError>) -> Result<T> {
    joined.ok().flatten().ok_or_else(stopped)?
}

/// Runs `work` on a thread that may block.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    outcome(tokio::task::spawn_blocking(work).await.map(Some))
}
