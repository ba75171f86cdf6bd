//! The change log.
//!
//! The leader reads one logical replication slot, turns what it gets into journal transactions, and
//! keeps them in `bucketry._log`. So any number of readers can start anywhere, a slow one holds
//! back no WAL, and none sees a commit that the synchronous standbys lack.
//!
//! A position is a commit's LSN and a part: one commit gives a transaction for each bucket.

mod assemble;
mod net;
mod old_rows;
mod pgoutput;
mod pump;
mod stream;
mod tables;

use std::time::Duration;

use bucketry_core::journal::{self, Origin, Position};
use bucketry_core::record::Record;
use bucketry_core::{BucketId, Error, Result};
use bucketry_engine::{Hold, LogFilter, LogPage, gap};
use bucketry_pg_client::{Connection, Row};
use bucketry_tasks::deadline_in;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

pub use self::pump::pump;
use super::alterations::{self, Alterations};
use super::leader::Term;
use super::records::Stored;

/// A read takes in at most about this much.
const READ_BYTES: usize = 8 << 20;
/// How long a reader counts as present after its last call.
const ATTENTION: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Retention {
    /// Bytes kept for readers without a hold.
    pub unheld: u64,
    /// Bytes kept at most, whatever the holds.
    pub limit: u64,
}

/// A logical message, which says of a transaction what its rows cannot.
#[derive(Clone, Copy)]
pub struct Label {
    pub origin: Origin,
    pub bucket: BucketId,
    /// The deletes that follow are a clean-up.
    pub clearing: bool,
}

impl Label {
    pub fn emit(self) -> String {
        let (origin, bucket, clearing) = (self.origin as u8, self.bucket, self.clearing);
        format!("SELECT pg_logical_emit_message(true, 'bucketry', '{origin} {bucket} {clearing}')")
    }

    fn parse(text: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(text).ok()?.split(' ');
        let origins = [Origin::User, Origin::View, Origin::Move, Origin::System];
        let origin = *origins.get(words.next()?.parse::<usize>().ok()?)?;
        Some(Self {
            origin,
            bucket: words.next()?.parse().ok()?,
            clearing: words.next()? == "true",
        })
    }
}

/// What readers and the pump know of each other.
#[derive(Default)]
pub struct Log {
    /// How far `bucketry._log` goes. `None` while the slot is being checked or made.
    through: watch::Sender<Option<Position>>,
    /// Until when a reader is taken to be waiting.
    wanted: Mutex<Option<Instant>>,
    pub alterations: Alterations,
}

impl Log {
    pub async fn ready(&self) {
        self.reach(Position::default()).await;
    }

    async fn reach(&self, position: Position) {
        self.through.subscribe().wait_for(|through| *through >= Some(position)).await.ok();
    }

    fn want(&self, wait: Duration) {
        let mut wanted = self.wanted.lock();
        *wanted = (*wanted).max(Some(deadline_in(wait.min(ATTENTION * 12) + ATTENTION)));
    }

    fn is_wanted(&self) -> bool {
        *self.wanted.lock() > Some(Instant::now())
    }
}

/// The position in two columns, from `at` on.
fn position(row: &Row, at: usize) -> Position {
    Position::new(row.get::<_, i64>(at).cast_unsigned(), row.get::<_, i64>(at + 1) as u32)
}

fn columns(position: Position) -> (i64, i64) {
    (position.entry().min(i64::MAX as u64).cast_signed(), position.transaction().into())
}

/// Opens a transaction in which no record and no setup can change, and gives its position.
async fn cut(connection: &Connection, term: i64) -> Result<(Position, Vec<Stored>)> {
    connection.script(&format!("BEGIN; SELECT bucketry._lead({term}), bucketry._tick()")).await?;
    let at = position(&connection.row("SELECT bucketry._position(), 0::bigint", &[]).await?, 0);
    Ok((at, Stored::load_all(connection).await?))
}

pub async fn end(term: &Term) -> Result<(Position, Vec<(BucketId, Record)>)> {
    term.log.ready().await;
    alterations::record(term).await?;
    let connection = term.session.chores.lease().await?;
    let (position, records) = cut(&connection, term.number).await?;
    connection.commit("COMMIT").await?;
    connection.release();
    Ok((position, records.iter().map(|stored| (stored.bucket, stored.record)).collect()))
}

pub async fn read(
    term: &Term,
    after: Option<Position>,
    bytes: usize,
    wait: Duration,
    filter: LogFilter,
) -> Result<LogPage> {
    let (log, pool, deadline) = (&term.log, &term.session.chores, deadline_in(wait));
    log.want(wait);
    if let Some(after) = after.filter(|after| *log.through.borrow() <= Some(*after)) {
        if *log.through.borrow() < Some(after) {
            let end = pool.query("SELECT bucketry._position(), 0::bigint", &[]).await?;
            if end.iter().any(|end| position(end, 0) < after) {
                return Err(gap(after, "is not this server's, or a promotion undid it"));
            }
        }
        let next = Position::new(after.entry(), after.transaction().saturating_add(1));
        if timeout_at(deadline, log.reach(next)).await.is_err() {
            return Ok(LogPage { page: Vec::new(), through: after });
        }
    }
    let starting = |_| Error::unavailable("the change log is starting; try again");
    timeout_at(deadline + ATTENTION, log.ready()).await.map_err(starting)?;

    let sql = "
        SELECT floor_lsn, floor_part, s.lsn, s.part, l.lsn, l.part, l.offset_after = s.offset_after, page
        FROM bucketry._log_state s LEFT JOIN (
            SELECT *, min(offset_after) OVER () AS start FROM (
                SELECT * FROM bucketry._log WHERE (lsn, part) > ($1, $2) ORDER BY lsn, part LIMIT 1000
            ) following
        ) l ON offset_before < start + $3 ORDER BY l.lsn, l.part";
    let (lsn, part) = columns(after.unwrap_or_default());
    let rows = pool.query(sql, &[&lsn, &part, &(bytes.min(READ_BYTES) as i64)]).await?;
    sift(&rows, after, bytes, &filter)
}

fn sift(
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

pub async fn advance_hold(term: &Term, reader: &str, to: Position) -> Result<()> {
    let sql = "
        UPDATE bucketry._hold SET lsn = reached, part = $3
        FROM (SELECT least($2, bucketry._position()) AS reached) log
        WHERE reader = $1 AND (lsn, part) < (reached, $3)";
    let (lsn, part) = columns(to);
    term.session.chores.query(sql, &[&reader, &lsn, &part]).await.map(drop)
}

pub async fn holds(term: &Term) -> Result<Vec<Hold>> {
    let sql = "
        SELECT reader, h.lsn, h.part, coalesce((h.lsn, h.part) < (floor_lsn, floor_part), false),
            coalesce(s.offset_after - (
                SELECT offset_before FROM bucketry._log l WHERE (l.lsn, l.part) > (h.lsn, h.part)
                ORDER BY l.lsn, l.part LIMIT 1), 0)
        FROM bucketry._hold h LEFT JOIN bucketry._log_state s ON true ORDER BY reader";
    let hold = |row: &Row| Hold {
        reader: row.get(0),
        position: position(row, 1),
        limit_bytes: term.session.member.retention.limit,
        lost: row.get(3),
        unread_bytes: row.get::<_, i64>(4).cast_unsigned(),
    };
    Ok(term.session.chores.query(sql, &[]).await?.iter().map(hold).collect())
}

pub async fn handed_over(term: &Term) -> Result<Position> {
    term.log.want(Duration::ZERO);
    term.log.reach(end(term).await?.0).await;
    let sql = "SELECT sent_lsn, sent_part FROM bucketry._log_state";
    let rows = term.session.chores.query(sql, &[]).await?;
    Ok(rows.first().map(|row| position(row, 0)).unwrap_or_default())
}
