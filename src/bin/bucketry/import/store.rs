//! Stores a round of rows: each bucket's in the order of the file, and many buckets at once.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bucketry::{Batch, BucketId, Error, ErrorKind, Router, Value};
use bucketry_bulk::{BUCKETS_AT_ONCE, BucketWrites, write_buckets};
use futures::StreamExt;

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
pub struct FailedRound {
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

pub async fn store(
    router: &Router,
    space: &str,
    mut rows: Vec<Located>,
) -> Result<(), FailedRound> {
    rows.sort_unstable_by_key(|row| (row.bucket, row.order));
    let round = Round { router, space, limit: AtomicU64::new(u64::MAX) };
    let buckets = rows.chunk_by(|a, b| a.bucket == b.bucket);
    let buckets = buckets.map(|rows| BucketBatch::new(&round, rows)).collect();
    let outcomes: Vec<_> = write_buckets(buckets, BUCKETS_AT_ONCE).collect().await;
    stop_of(&outcomes).map_or(Ok(()), Err)
}

fn stop_of(outcomes: &[(BucketBatch, Result<(), Error>)]) -> Option<FailedRound> {
    let unstored =
        || outcomes.iter().filter_map(|(it, written)| Some((it.rows.get(it.stored)?, written)));
    let (first, _) = unstored().min_by_key(|(row, _)| row.order)?;
    let errors = unstored().filter_map(|(row, written)| Some((row.order, written.as_ref().err()?)));
    let (_, error) = errors.min_by_key(|(order, _)| *order)?;
    let stored = outcomes.iter().flat_map(|(it, _)| &it.rows[..it.stored]);
    let (above, below): (Vec<_>, Vec<_>) = stored.partition(|row| row.order < first.order);
    let is_unknown = |error: &Error| error.kind() == ErrorKind::UnknownOutcome;
    let in_doubt = outcomes.iter().filter(|(_, written)| written.as_ref().is_err_and(is_unknown));
    Some(FailedRound {
        line: first.line,
        error: error.clone(),
        stored_above: above.len() as u64,
        stored_below: (below.len() as u64, below.iter().map(|row| row.line).max().unwrap_or(0)),
        in_doubt: in_doubt.map(|(it, _)| it.last_batch.len() as u64).sum(),
    })
}

/// One bucket's share of a round.
struct BucketBatch<'a> {
    round: &'a Round<'a>,
    rows: &'a [Located],
    stored: usize,
    batch_rows: usize,
    last_batch: &'a [Located],
}

impl<'a> BucketBatch<'a> {
    fn new(round: &'a Round<'a>, rows: &'a [Located]) -> Self {
        Self { round, rows, stored: 0, batch_rows: BATCH_ROWS, last_batch: &[] }
    }
}

impl BucketWrites for BucketBatch<'_> {
    async fn send_next(&mut self) -> Result<bool, Error> {
        let limit = self.round.limit.load(Relaxed);
        self.last_batch = next_batch(&self.rows[self.stored..], self.batch_rows, limit);
        if self.last_batch.is_empty() {
            return Ok(false);
        }
        self.round.send(self.last_batch).await?;
        self.stored += self.last_batch.len();
        Ok(true)
    }

    /// Halving finds the row that the member refuses, and the other buckets stop before that row.
    /// Any other failure stops them at once.
    fn split(&mut self, error: &Error) -> Result<bool, Error> {
        let limit = match (is_refusal(error), self.last_batch) {
            (false, _) => 0,
            (true, [refused]) => refused.order,
            (true, batch) => {
                self.batch_rows = batch.len() / 2;
                return Ok(true);
            }
        };
        self.round.limit.fetch_min(limit, Relaxed);
        Ok(false)
    }
}

impl Round<'_> {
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
