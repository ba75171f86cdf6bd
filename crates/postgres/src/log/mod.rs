//! The change log.
//!
//! The leader reads one logical replication slot, turns what it gets into journal transactions, and
//! keeps them in `bucketry._log`. So any number of readers can start anywhere, a slow one holds
//! back no WAL, and none sees a commit that the synchronous standbys lack. While nobody
//! reads, the newest wait in an unlogged spool, which spares the WAL a second copy of them.
//!
//! A position is a commit's LSN and a part: one commit gives a transaction for each bucket.

mod alterations;
mod assemble;
mod ingest;
mod label;
mod net_changes;
mod old_rows;
mod pgoutput;
mod relations;
pub mod slot;
mod store;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::journal::{self, Position};
use bucketry_core::record::Record;
use bucketry_core::{BucketId, Error, Result};
use bucketry_engine::{Hold, LogFilter, LogPage, gap};
use bucketry_pg_client::{Connection, Row};
use bucketry_tasks::deadline_in;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};

use self::alterations::Alterations;
pub use self::label::{EMIT_COPY, Label};
#[cfg(feature = "testing")]
pub use self::pgoutput::Message;
use crate::database::{Primary, StoredRecord};
use crate::schema::SchemaCache;

/// A read takes in at most about this much.
const READ_BYTES: usize = 8 << 20;
/// A reader counts as waiting for this long after its last call.
const READER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Retention {
    /// The log keeps this many bytes for readers without a hold.
    pub unheld: u64,
    /// The log keeps at most this many bytes, whatever the holds.
    pub limit: u64,
}

/// The change log during one term. It serves readers, and `ingest` fills it.
pub struct ChangeLog {
    primary: Arc<Primary>,
    schema: Arc<SchemaCache>,
    term: i64,
    retention: Retention,
    /// `bucketry._log` reaches this position. It is `None` while the slot is checked or made.
    through: watch::Sender<Option<Position>>,
    reader_until: Mutex<Option<Instant>>,
    reader_came: Notify,
    alterations: Alterations,
}

impl ChangeLog {
    pub fn new(
        primary: Arc<Primary>,
        schema: Arc<SchemaCache>,
        term: i64,
        retention: Retention,
    ) -> Self {
        let alterations = Alterations::new(primary.internal.clone(), schema.clone(), term);
        let (through, reader_until, reader_came) = Default::default();
        Self { primary, schema, term, retention, through, reader_until, reader_came, alterations }
    }

    pub async fn ready(&self) {
        self.reach(Position::default()).await;
    }

    async fn reach(&self, position: Position) {
        self.through.subscribe().wait_for(|through| *through >= Some(position)).await.ok();
    }

    fn expect_reader(&self, wait: Duration) {
        let mut reader_until = self.reader_until.lock();
        *reader_until =
            (*reader_until).max(Some(deadline_in(wait.min(READER_TIMEOUT * 12) + READER_TIMEOUT)));
        self.reader_came.notify_one();
    }

    fn has_reader(&self) -> bool {
        *self.reader_until.lock() > Some(Instant::now())
    }

    pub async fn end(&self) -> Result<(Position, Vec<(BucketId, Record)>)> {
        self.ready().await;
        self.alterations.record().await?;
        let connection = self.primary.internal.lease().await?;
        let (position, records) = lock_position(&connection, self.term).await?;
        let revision: i64 = connection.value("SELECT revision FROM bucketry._setup", &[]).await?;
        connection.commit("COMMIT").await?;
        connection.release();
        // A reader that starts here is not told of a setup just before, which may have renamed a key.
        if revision > self.schema.latest.load().revision {
            self.schema.refresh().await?;
        }
        Ok((position, records.iter().map(|stored| (stored.bucket, stored.record)).collect()))
    }

    pub async fn read(
        &self,
        after: Option<Position>,
        bytes: usize,
        wait: Duration,
        filter: LogFilter,
    ) -> Result<LogPage> {
        let (pool, deadline) = (&self.primary.internal, deadline_in(wait));
        self.expect_reader(wait);
        if let Some(after) = after.filter(|after| *self.through.borrow() <= Some(*after)) {
            if *self.through.borrow() < Some(after) {
                let end = pool.query("SELECT bucketry._position(), 0::bigint", &[]).await?;
                if end.iter().any(|end| position(end, 0) < after) {
                    return Err(gap(after, "is not this server's, or a promotion undid it"));
                }
            }
            let next = Position::new(after.entry(), after.transaction().saturating_add(1));
            if timeout_at(deadline, self.reach(next)).await.is_err() {
                return Ok(LogPage { page: Vec::new(), through: after });
            }
        }
        let starting = |_| Error::unavailable("the change log is starting; try again");
        timeout_at(deadline + READER_TIMEOUT, self.ready()).await.map_err(starting)?;

        let sql = "
            SELECT floor_lsn, floor_part, s.lsn, s.part, l.lsn, l.part, l.offset_after = s.offset_after, page
            FROM bucketry._log_state s LEFT JOIN (
                SELECT *, min(offset_after) OVER () AS start FROM (
                    SELECT * FROM bucketry._log WHERE (lsn, part) > ($1, $2) ORDER BY lsn, part LIMIT 1000
                ) following
            ) l ON offset_before < start + $3 ORDER BY l.lsn, l.part";
        let (lsn, part) = columns(after.unwrap_or_default());
        let rows = pool.query(sql, &[&lsn, &part, &(bytes.min(READ_BYTES) as i64)]).await?;
        filter_page(&rows, after, bytes, &filter)
    }

    pub async fn advance_hold(&self, reader: &str, to: Position) -> Result<()> {
        let sql = "
            UPDATE bucketry._hold SET lsn = reached, part = $3
            FROM (SELECT least($2, bucketry._position()) AS reached) log
            WHERE reader = $1 AND (lsn, part) < (reached, $3)";
        let (lsn, part) = columns(to);
        self.primary.internal.query(sql, &[&reader, &lsn, &part]).await.map(drop)
    }

    pub async fn holds(&self) -> Result<Vec<Hold>> {
        let sql = "
            SELECT reader, h.lsn, h.part, coalesce((h.lsn, h.part) < (floor_lsn, floor_part), false),
                coalesce(s.offset_after - (
                    SELECT offset_before FROM bucketry._log l WHERE (l.lsn, l.part) > (h.lsn, h.part)
                    ORDER BY l.lsn, l.part LIMIT 1), 0)
            FROM bucketry._hold h LEFT JOIN bucketry._log_state s ON true ORDER BY reader";
        let hold = |row: &Row| Hold {
            reader: row.get(0),
            position: position(row, 1),
            limit_bytes: self.retention.limit,
            lost: row.get(3),
            unread_bytes: row.get::<_, i64>(4).cast_unsigned(),
        };
        Ok(self.primary.internal.query(sql, &[]).await?.iter().map(hold).collect())
    }

    pub async fn handed_over(&self) -> Result<Position> {
        self.expect_reader(Duration::ZERO);
        self.reach(self.end().await?.0).await;
        let sql = "SELECT sent_lsn, sent_part FROM bucketry._log_state";
        let rows = self.primary.internal.query(sql, &[]).await?;
        Ok(rows.first().map(|row| position(row, 0)).unwrap_or_default())
    }
}

/// Returns the position in two columns, from `at` on.
fn position(row: &Row, at: usize) -> Position {
    Position::new(row.get::<_, i64>(at).cast_unsigned(), row.get::<_, i64>(at + 1) as u32)
}

fn columns(position: Position) -> (i64, i64) {
    (position.entry().min(i64::MAX as u64).cast_signed(), position.transaction().into())
}

/// Opens a transaction in which no record and no setup can change, and gives its position.
async fn lock_position(
    connection: &Connection,
    term: i64,
) -> Result<(Position, Vec<StoredRecord>)> {
    connection.script(&format!("BEGIN; SELECT bucketry._lead({term}), bucketry._tick()")).await?;
    let at = position(&connection.row("SELECT bucketry._position(), 0::bigint", &[]).await?, 0);
    Ok((at, StoredRecord::load_all(connection).await?))
}

fn filter_page(
    rows: &[Row],
    after: Option<Position>,
    bytes: usize,
    filter: &LogFilter,
) -> Result<LogPage> {
    let mut out = LogPage { page: Vec::new(), through: after.unwrap_or_default() };
    for row in rows {
        if let Some(after) = after.filter(|after| *after < position(row, 0)) {
            return Err(gap(
                after,
                "is gone: it was trimmed, or PostgreSQL lost the replication slot",
            ));
        }
        for txn in journal::read_page(row.get::<_, Option<_>>(7).unwrap_or_default()) {
            let (position, txn) = txn?;
            if position > out.through {
                filter(&mut out.page, position, txn)?;
                out.through = position;
                if out.page.len() >= bytes {
                    return Ok(out);
                }
            }
        }
        let is_last = row.get::<_, Option<bool>>(6).unwrap_or(true);
        out.through = out.through.max(position(row, if is_last { 2 } else { 4 }));
    }
    Ok(out)
}
