//! Stores a round of rows: each bucket's in the order of the file, and many buckets at once.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bucketry::{Batch, BucketId, Error, ErrorKind, Router, Value};
use futures::{StreamExt, stream};

const BUCKETS_AT_ONCE: usize = 256;
const BATCH_ROWS: usize = 2048;
const BATCH_BYTES: usize = 1 << 20;
/// Replacing a row twice is as good as once, so a batch whose answer is lost is sent again.
const ATTEMPTS: usize = 3;

pub struct Located {
    /// Its number in the file; a JSON array may have many rows on one line.
    pub order: u64,
    pub line: u64,
    pub bucket: BucketId,
    pub row: Value,
}

/// Where a round stopped. Every row above `line` is stored.
pub struct Stop {
    pub line: u64,
    pub error: Error,
    pub stored_above: u64,
    /// Rows below `line` that were on their way already, and the last line among them.
    pub stored_below: (u64, u64),
    /// Rows that were sent and never answered.
    pub in_doubt: u64,
}

struct Round<'a> {
    router: &'a Router,
    space: &'a str,
    /// No row from this place in the order on is sent any more.
    limit: AtomicU64,
}

#[derive(Default)]
struct Outcome {
    stored: usize,
    in_doubt: usize,
    error: Option<Error>,
}

pub async fn store(router: &Router, space: &str, mut rows: Vec<Located>) -> Result<(), Stop> {
    rows.sort_unstable_by_key(|row| (row.bucket, row.order));
    let round = Round { router, space, limit: AtomicU64::new(u64::MAX) };
    let buckets = rows.chunk_by(|a, b| a.bucket == b.bucket);
    let outcomes = buckets.map(async |rows| (rows, round.store_bucket(rows).await));
    let outcomes: Vec<_> = stream::iter(outcomes).buffer_unordered(BUCKETS_AT_ONCE).collect().await;
    stop_of(&outcomes).map_or(Ok(()), Err)
}

fn stop_of(outcomes: &[(&[Located], Outcome)]) -> Option<Stop> {
    let unstored =
        || outcomes.iter().filter_map(|(rows, done)| Some((rows.get(done.stored)?, done)));
    let (first, _) = unstored().min_by_key(|(row, _)| row.order)?;
    let errors = unstored().filter_map(|(row, done)| Some((row.order, done.error.as_ref()?)));
    let (_, error) = errors.min_by_key(|(order, _)| *order)?;
    let stored = outcomes.iter().flat_map(|(rows, done)| &rows[..done.stored]);
    let (above, below): (Vec<_>, Vec<_>) = stored.partition(|row| row.order < first.order);
    Some(Stop {
        line: first.line,
        error: error.clone(),
        stored_above: above.len() as u64,
        stored_below: (below.len() as u64, below.iter().map(|row| row.line).max().unwrap_or(0)),
        in_doubt: outcomes.iter().map(|(_, done)| done.in_doubt as u64).sum(),
    })
}

impl Round<'_> {
    async fn store_bucket(&self, rows: &[Located]) -> Outcome {
        let (mut stored, mut batch_rows) = (0, BATCH_ROWS);
        loop {
            let batch = next_batch(&rows[stored..], batch_rows, self.limit.load(Relaxed));
            let Some(first) = batch.first() else {
                return Outcome { stored, ..Outcome::default() };
            };
            match self.send(batch).await {
                Ok(()) => stored += batch.len(),
                // Halving finds the row that the member refuses.
                Err(error) if is_refusal(&error) && batch.len() > 1 => batch_rows = batch.len() / 2,
                Err(error) => {
                    self.limit.fetch_min(if is_refusal(&error) { first.order } else { 0 }, Relaxed);
                    let unknown = error.kind() == ErrorKind::UnknownOutcome;
                    let in_doubt = if unknown { batch.len() } else { 0 };
                    return Outcome { stored, in_doubt, error: Some(error) };
                }
            }
        }
    }

    async fn send(&self, rows: &[Located]) -> Result<(), Error> {
        let batch =
            rows.iter().fold(Batch::new(), |batch, row| batch.replace_value(self.space, &row.row));
        let mut unknown = None;
        for _ in 0..ATTEMPTS {
            match self.router.batch(rows[0].bucket, &batch).await {
                Err(error) if error.kind() == ErrorKind::UnknownOutcome => unknown = Some(error),
                Err(error) => return Err(unknown.unwrap_or(error)),
                Ok(_) => return Ok(()),
            }
        }
        unknown.map_or(Ok(()), Err)
    }
}

fn next_batch(rows: &[Located], most: usize, limit: u64) -> &[Located] {
    let mut bytes = 0;
    let fitting = rows.iter().take(most).take_while(|row| {
        let has_room = bytes < BATCH_BYTES;
        bytes += row.row.as_msgpack().len();
        has_room && row.order < limit
    });
    &rows[..fitting.count()]
}

/// Whether the rows are at fault, and not the cluster.
fn is_refusal(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), InvalidInput | LimitExceeded | AlreadyExists | SchemaMismatch | Aborted)
}
