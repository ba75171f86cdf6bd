//! The order and the concurrency of a bulk write.

use bucketry_core::{Error, Result};
use futures::{Stream, StreamExt, stream};

/// How many buckets to write at a time, unless their transactions are slow.
pub const BUCKETS_AT_ONCE: usize = 256;

/// The writes that one bucket has yet to get.
pub trait BucketWrites: Send {
    /// Commits the next transaction, or returns false if there is none.
    fn send_next(&mut self) -> impl Future<Output = Result<bool>> + Send;

    /// Divides the transaction that has just failed, or returns false if that cannot help.
    fn split(&mut self, error: &Error) -> Result<bool>;
}

/// Writes `at_once` buckets at a time, and yields each as it ends. Dropping the stream abandons the
/// transactions in flight, which may still commit.
pub fn write_buckets<W: BucketWrites>(
    buckets: Vec<W>,
    at_once: usize,
) -> impl Stream<Item = (W, Result<()>)> + Send {
    let write = |mut bucket: W| async move {
        let written = write_bucket(&mut bucket).await;
        (bucket, written)
    };
    stream::iter(buckets).map(write).buffer_unordered(at_once)
}

async fn write_bucket(bucket: &mut impl BucketWrites) -> Result<()> {
    loop {
        match bucket.send_next().await {
            Ok(true) => {}
            Ok(false) => return Ok(()),
            Err(error) if bucket.split(&error)? => {}
            Err(error) => return Err(error),
        }
    }
}
