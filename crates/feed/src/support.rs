//! Small things that the feed's users share.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub(crate) use bucketry_core::value::decode_exact as decode;
use bucketry_core::{Error, ErrorKind, Result, Value, key, value};
use serde::Serialize;
use tokio::task::JoinError;

pub(crate) fn stopped() -> Error {
    Error::unavailable("the runtime is shutting down")
}

/// What a task returned.
pub(crate) fn outcome<T>(joined: Result<Option<Result<T>>, JoinError>) -> Result<T> {
    joined.ok().flatten().ok_or_else(stopped)?
}

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    outcome(tokio::task::spawn_blocking(work).await.map(Some))
}

/// A [`Value`] keeps its exact bytes.
pub(crate) fn encode<T: Serialize + 'static>(row: &T) -> Result<Vec<u8>> {
    let exact = (row as &dyn Any).downcast_ref::<Value>();
    exact.map_or_else(|| value::encode(row), |row| Ok(row.as_msgpack().to_vec()))
}

/// Runs an application's function, and turns its panic into an error.
pub(crate) fn guarded<T>(function: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(function)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Error::of(ErrorKind::Aborted, format!("the function panicked: {text}")))
    })
}

/// A stored key, for a message.
pub(crate) fn shown(stored_key: &[u8]) -> String {
    format!("{:?}", Value::trusted(key::to_msgpack(stored_key).unwrap_or_default()))
}
