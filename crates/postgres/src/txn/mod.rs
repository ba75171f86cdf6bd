//! A transaction on one bucket, as one PostgreSQL transaction.
//!
//! It reads the bucket's record in its own snapshot. A writer also holds the bucket's advisory lock
//! shared until it ends, so a freeze or a change of owner waits for it.

mod write_locks;

use std::sync::Arc;

use async_trait::async_trait;
use bucketry_core::journal::{Chunk, Origin, Position};
use bucketry_core::record::{BucketState, Record};
use bucketry_core::space::SpaceDef;
use bucketry_core::{BucketId, Error, ErrorKind, LOCAL_BUCKET, Result, SHARED_BUCKET, SpaceId};
use bucketry_engine::{Access, EngineTxn, Entry, KeyRange, Scan};
use bucketry_pg_client::{Sql, Transaction};
use bytes::Bytes;

pub use self::write_locks::{WriteGuard, WriteLocks};
use crate::database::{LockWait, Primary, RecordCache, StoredRecord, encoding, records};
use crate::log::Label;
use crate::moves::chunk;
use crate::rows::{BucketRows, PgTable, TABLES_AT_ONCE, occupied};
use crate::schema::{PgSchema, SchemaCache, UNDEFINED_TABLE};

const READ: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
/// Moved rows fire no trigger, cascade or foreign key check, and none is hidden.
const AS_MOVER: &str = "SET LOCAL session_replication_role = replica; SET LOCAL row_security = off";
const ENTER: &str = "
    SELECT CASE WHEN bucket IS NOT NULL THEN b::text END, bucketry._check_term($4),
        set_config('bucketry.named', $3, true), set_config('bucketry.routed', 'on', true)
    FROM bucketry._enter($1, $2) b";
const READ_RECORD: &str =
    "SELECT (SELECT b::text FROM bucketry._bucket b WHERE bucket = $1), bucketry._check_term($2)";
const CLEARED_AT_ONCE: u64 = 10_000;
const LOCKED_BY_A_READ: usize = 16;

/// Begins transactions on one primary.
pub struct Transactions {
    pub primary: Arc<Primary>,
    pub schema: Arc<SchemaCache>,
    pub records: RecordCache,
}

pub struct PgTxn {
    sql: Transaction,
    shared: Arc<Transactions>,
    bucket: BucketId,
    access: Access,
    record: Option<Record>,
    position: Position,
    /// A lookup has yet to check this term and its record, and has begun no transaction.
    unchecked_term: Option<i64>,
    /// The log cannot tell its bucket or origin from its rows.
    needs_label: bool,
    /// The bucket will have this record once the transaction commits.
    updated: Option<StoredRecord>,
    /// The spaces that a read has scanned, and on whose tables it keeps locks.
    scanned: Vec<SpaceId>,
    _guard: Option<WriteGuard>,
}

impl Transactions {
    pub async fn read_stale(self: Arc<Self>, bucket: BucketId) -> Result<PgTxn> {
        let sql = Transaction::new(self.primary.calls.lease().await?);
        let row = sql.script(&format!("{READ}; SELECT {}", records::select(bucket))).await?;
        PgTxn::new(sql, self, bucket, Access::Read, &row)
    }

    pub async fn begin(
        self: &Arc<Self>,
        term: i64,
        locks: &WriteLocks,
        bucket: BucketId,
        access: Access,
    ) -> Result<PgTxn> {
        let Access::Write(origin) = access else {
            return self.begin_read(term, bucket, access).await;
        };
        // Moves all update one small table, where serializable ones would see conflicts everywhere.
        let mover = origin == Origin::Move;
        // A restore would see such conflicts too, as it fills empty tables. Calls are refused meanwhile.
        let restores = origin == Origin::User
            && self.schema.setup.borrow().config.check_not_restoring().is_err();
        let level = if mover || restores { "REPEATABLE READ" } else { "SERIALIZABLE" };
        let pool = match self.records.get(bucket).map(|record| record.state) {
            _ if !mover => &self.primary.calls,
            Some(BucketState::Garbage) => &self.primary.clean_ups,
            _ => &self.primary.moves,
        };
        let named = if mover { "all".into() } else { format!("{{{bucket}}}") };
        let (begin, number) = (format!("BEGIN ISOLATION LEVEL {level}"), bucket.cast_signed());
        let guard = locks.take(bucket, mover).await;
        loop {
            if !mover {
                self.records.unfrozen(bucket).await;
            }
            let sql = Transaction::new(pool.lease().await?);
            match sql.begin_with(&begin, ENTER, &[&number, &mover, &named, &term]).await {
                Err(error) if error.kind() == ErrorKind::Busy => {}
                row => {
                    let open = PgTxn::new(sql, self.clone(), bucket, access, &[row?.get(0)])?;
                    return Ok(PgTxn {
                        _guard: Some(guard),
                        needs_label: origin != Origin::User,
                        ..open
                    });
                }
            }
        }
    }

    async fn begin_read(
        self: &Arc<Self>,
        term: i64,
        bucket: BucketId,
        access: Access,
    ) -> Result<PgTxn> {
        if access == Access::Snapshot {
            let select = format!(
                "{READ}; SELECT {}, bucketry._position(), bucketry._check_term({term})",
                records::select(bucket)
            );
            let (sql, row) = self.between_writers(bucket, &select).await?;
            return PgTxn::new(sql, self.clone(), bucket, access, &row);
        }
        let sql = Transaction::new(self.primary.calls.lease().await?);
        let mut txn = PgTxn::new(sql, self.clone(), bucket, access, &[])?;
        match self.records.get(bucket).filter(|known| access == Access::Lookup && known.is_owned())
        {
            Some(known) => (txn.record, txn.unchecked_term) = (Some(known), Some(term)),
            None => txn.record = txn.begin_read(term).await?,
        }
        Ok(txn)
    }

    /// Runs `begin` at a moment when no writer of the bucket is between its first write and the end
    /// of its commit.
    async fn between_writers(
        &self,
        bucket: BucketId,
        begin: &str,
    ) -> Result<(Transaction, Vec<Option<String>>)> {
        let mut lock_wait = LockWait::new(&self.primary, bucket);
        loop {
            let lease = self.primary.calls.lease().await?;
            let lock = "SELECT bucketry._exclude($1, $2, true)";
            if lease.value(lock, &[&bucket.cast_signed(), &lock_wait.wait_ms]).await? {
                let row = lease
                    .script(&format!("{begin}, pg_advisory_unlock(1651862388, {bucket})"))
                    .await;
                return Ok((Transaction::new(lease), row?));
            }
            // PostgreSQL can grant a session lock and still report the timeout; this lets go of it.
            drop(lease);
            lock_wait.await_writers(None).await?;
        }
    }
}

impl PgTxn {
    /// `row` has the record and then, perhaps, the position.
    fn new(
        sql: Transaction,
        shared: Arc<Transactions>,
        bucket: BucketId,
        access: Access,
        row: &[Option<String>],
    ) -> Result<Self> {
        let column = |at: usize| row.get(at).and_then(Option::as_deref);
        let stored = column(0).map(StoredRecord::parse).transpose()?;
        let position = Position::new(column(1).and_then(|lsn| lsn.parse().ok()).unwrap_or(0), 0);
        let (record, needs_label) = (stored.map(|stored| stored.record), false);
        let (updated, scanned, _guard) = (None, Vec::new(), None);
        Ok(Self {
            sql,
            shared,
            bucket,
            access,
            record,
            position,
            unchecked_term: None,
            needs_label,
            updated,
            scanned,
            _guard,
        })
    }

    /// Returns the record, as of the snapshot that it opens.
    async fn begin_read(&self, term: i64) -> Result<Option<Record>> {
        let row =
            self.sql.begin_with(READ, READ_RECORD, &[&self.bucket.cast_signed(), &term]).await?;
        Ok(row.get::<_, Option<_>>(0).map(StoredRecord::parse).transpose()?.map(|it| it.record))
    }

    /// Says whether a scan of this space may keep its locks. A backup or a check reads every table
    /// in one snapshot, and locks on a thousand would use up the server's slots.
    fn keeps_locks(&mut self, space: SpaceId) -> bool {
        let is_known = matches!(self.access, Access::Write(_)) || self.scanned.contains(&space);
        let has_room = self.scanned.len() < LOCKED_BY_A_READ;
        self.scanned.extend((!is_known && has_room).then_some(space));
        is_known || has_room
    }

    /// Rolling back to a savepoint gives up the scan's locks, and keeps the snapshot.
    async fn run_scan(
        &self,
        table: &PgTable,
        keeps_locks: bool,
        scan: impl Future<Output = Result<Vec<Entry>>>,
    ) -> Result<Vec<Entry>> {
        if keeps_locks {
            return self.check_outcome(table, scan.await).await;
        }
        self.sql.script("SAVEPOINT scan").await.map_err(|error| self.explain(error))?;
        let entries = self.check_outcome(table, scan.await).await?;
        let released = self.sql.script("ROLLBACK TO scan; RELEASE scan").await;
        released.map(|_| entries).map_err(|error| self.explain(error))
    }

    /// Reloads on failure, since a table that could not be used may have been corrected.
    async fn table(&self, space: &SpaceDef) -> Result<Arc<PgTable>> {
        let known = self.shared.schema.latest.load().table(space);
        match known {
            Ok(table) => Ok(table),
            Err(_) => self.shared.schema.reload(None).await?.table(space),
        }
    }

    fn explain(&self, error: Error) -> Error {
        self.shared.primary.explain(error)
    }

    fn rows<'a>(&'a self, table: &'a PgTable) -> BucketRows<'a> {
        let bucket = match self.bucket {
            _ if table.space.is_shared_table() => SHARED_BUCKET,
            _ if table.space.is_local() => LOCAL_BUCKET,
            own => own,
        };
        BucketRows { connection: &self.sql, table, bucket }
    }

    /// Turns a failure into `Busy` if it came of columns that have changed.
    async fn check_outcome<T>(&self, table: &PgTable, outcome: Result<T>) -> Result<T> {
        let error = match outcome {
            Ok(value) => return self.sql.check_nothing_hidden(&table.name).await.map(|()| value),
            Err(error) if encoding::is_fault(&error) => encoding::explain(error, &table.name),
            Err(error) => self.explain(error),
        };
        let Some(old) = &table.attached else {
            if error.sql_state() == Some(UNDEFINED_TABLE) {
                self.shared.schema.reload(None).await?.table(&table.space)?;
            }
            return Err(error);
        };
        // `PgTable::changed` is the only `Busy` that does not come from the server.
        let is_changed = error.kind() == ErrorKind::Busy && error.sql_state().is_none();
        if is_changed || error.kind() == ErrorKind::SchemaMismatch {
            let now = self.shared.schema.reload(None).await?.table(&table.space)?;
            if now.attached.as_ref().is_some_and(|now| now.shape != old.shape) {
                return Err(table.changed());
            }
        }
        Err(error)
    }

    /// Turns a failure into `Busy` if it came of a space that has been dropped meanwhile.
    async fn explain_in(&self, schema: &PgSchema, error: Error) -> Error {
        match self.shared.schema.lost_a_space(schema, &error).await {
            true => Error::of(ErrorKind::Busy, "a space has just been dropped; try again"),
            false => self.explain(error),
        }
    }

    async fn clear_tables(&self, spaces: &[Arc<SpaceDef>]) -> Result<()> {
        let label = Label { origin: Origin::Move, bucket: self.bucket, clearing: true };
        self.sql
            .script(&format!("{AS_MOVER}; SET LOCAL enable_bitmapscan = off; {}", label.emit()))
            .await?;
        let mut left = CLEARED_AT_ONCE;
        for space in spaces {
            let table = self.table(space).await?;
            // A ctid repeats across partitions. The `+ 0` keeps the planner off the bucket's index.
            let (name, is_own) = match table.is_partitioned() {
                true => (table.name.clone(), format!("{} + 0 = $1::integer", table.bucket())),
                false => (format!("ONLY {}", table.name), "true".into()),
            };
            let sql = format!(
                "DELETE FROM {name} t WHERE {is_own} AND ctid = ANY (ARRAY(
                    SELECT ctid FROM {name} t WHERE {} LIMIT $2))",
                table.in_bucket(),
            );
            let params = (self.bucket.cast_signed(), left.cast_signed());
            let deleted = self.sql.execute(&sql, &[&params.0, &params.1]).await?;
            // A child table's rows never moved, so they must stay, and the clean-up cannot end.
            if deleted == 0 && !occupied(&self.sql, [&table], self.bucket, 1).await?.is_empty() {
                let name = &table.name;
                return Err(Error::blocked(format!(
                    "a table that inherits from {name} has rows of the bucket; run ALTER TABLE ... NO INHERIT {name} on it"
                )));
            }
            left = left.saturating_sub(deleted);
            if left == 0 {
                break;
            }
        }
        Ok(())
    }

    async fn store_chunk(&mut self, schema: &PgSchema, chunk: Chunk, number: u64) -> Result<()> {
        let advance = format!(
            "UPDATE bucketry._bucket b SET last_chunk = {}, version = version + 1
            WHERE bucket = {} RETURNING b::text",
            number.cast_signed(),
            self.bucket
        );
        // The log must know a move before its first row, and other readers must see the marker first.
        let label = Label { origin: Origin::Move, bucket: self.bucket, clearing: false };
        self.sql.script(&format!("{AS_MOVER}; {}", label.emit())).await?;
        chunk::store(&self.sql, schema, self.bucket, &chunk).await?;
        let row = self.sql.script(&advance).await?;
        self.updated =
            row.first().and_then(Option::as_deref).map(StoredRecord::parse).transpose()?;
        Ok(())
    }
}

#[async_trait]
impl EngineTxn for PgTxn {
    fn record(&self) -> Option<Record> {
        self.record
    }

    fn position(&self) -> Position {
        self.position
    }

    fn sql(&self) -> Option<Sql> {
        Some(self.sql.sql())
    }

    async fn silence_triggers(&mut self) -> Result<()> {
        // The trigger that records a created space's changed keys would be silent too.
        if self.record.is_some_and(|record| record.state == BucketState::Sending) {
            return Err(Error::unavailable(format!("bucket {} is moving; try again", self.bucket)));
        }
        self.sql.script(AS_MOVER).await.map(drop).map_err(|error| self.explain(error))
    }

    async fn get(&mut self, space: &Arc<SpaceDef>, key: &[u8]) -> Result<Option<Bytes>> {
        let table = self.table(space).await?;
        if let Some(term) = self.unchecked_term {
            let found = self.rows(&table).get_if_served(key, term).await;
            if let Some(row) = self.check_outcome(&table, found).await? {
                return Ok(row);
            }
            self.unchecked_term = None;
            if self.begin_read(term).await.map_err(|error| self.explain(error))? != self.record {
                return Err(Error::of(ErrorKind::Busy, "the bucket has just moved; try again"));
            }
        }
        self.check_outcome(&table, self.rows(&table).get(key).await).await
    }

    async fn write(
        &mut self,
        space: &Arc<SpaceDef>,
        key: Vec<u8>,
        row: Option<Bytes>,
    ) -> Result<()> {
        let table = self.table(space).await?;
        self.needs_label |= space.is_local();
        // Only a restore gets here with a shared table.
        if space.is_shared_table() {
            self.sql
                .script("SELECT bucketry.mend_shared()")
                .await
                .map_err(|error| self.explain(error))?;
        }
        self.check_outcome(&table, self.rows(&table).write(&key, row.as_deref()).await).await
    }

    async fn scan(&mut self, space: &Arc<SpaceDef>, scan: &Scan) -> Result<Vec<Entry>> {
        let (keeps_locks, table) = (self.keeps_locks(space.id), self.table(space).await?);
        self.run_scan(&table, keeps_locks, self.rows(&table).scan(scan)).await
    }

    async fn update(
        &mut self,
        space: &Arc<SpaceDef>,
        key: Vec<u8>,
        row: Bytes,
        named: &[&str],
    ) -> Result<()> {
        let table = self.table(space).await?;
        self.needs_label |= space.is_local();
        self.check_outcome(&table, self.rows(&table).update(&key, &row, named).await).await
    }

    async fn select(
        &mut self,
        space: &Arc<SpaceDef>,
        scan: &Scan,
        ranges: &[KeyRange],
    ) -> Result<Vec<Entry>> {
        let (keeps_locks, table) = (self.keeps_locks(space.id), self.table(space).await?);
        self.run_scan(&table, keeps_locks, self.rows(&table).select(scan, ranges)).await
    }

    async fn count(&mut self, space: &Arc<SpaceDef>) -> Result<u64> {
        let table = self.table(space).await?;
        self.check_outcome(&table, self.rows(&table).count().await).await
    }

    async fn store(&mut self, chunk: Chunk, number: u64) -> Result<()> {
        let schema = self.shared.schema.latest.load_full();
        let Err(error) = self.store_chunk(&schema, chunk, number).await else { return Ok(()) };
        // The source may have seen a migration before this member has.
        if error.kind() == ErrorKind::SchemaMismatch
            && error.sql_state().is_none()
            && self.shared.schema.reload(None).await.is_ok_and(|now| !Arc::ptr_eq(&now, &schema))
        {
            return Err(error.as_kind(ErrorKind::Busy));
        }
        Err(self.explain_in(&schema, error).await)
    }

    /// Fails while a table cannot be used, since `gone` must mean that no row is left.
    async fn occupied(&mut self) -> Result<Vec<Arc<SpaceDef>>> {
        let schema = self.shared.schema.latest.load_full();
        schema.check_usable()?;
        match occupied(&self.sql, schema.sharded(), self.bucket, TABLES_AT_ONCE).await {
            Ok(found) => Ok(found.into_iter().map(|table| table.space.clone()).collect()),
            Err(error) => Err(self.explain_in(&schema, error).await),
        }
    }

    async fn clear(&mut self, spaces: &[Arc<SpaceDef>]) -> Result<()> {
        let schema = self.shared.schema.latest.load_full();
        let Err(error) = self.clear_tables(spaces).await else { return Ok(()) };
        Err(self.explain_in(&schema, error).await)
    }

    async fn commit(self: Box<Self>) -> Result<()> {
        if self.unchecked_term.is_some() {
            self.sql.release();
            return Ok(());
        }
        let Self { sql, shared, bucket, access, needs_label, updated, _guard, .. } = *self;
        let label = |origin| Label { origin, bucket, clearing: false }.emit();
        let committed = match access {
            Access::Read | Access::Lookup => sql.commit("", "").await.map_err(Error::repeatable),
            // The position counts only once the standbys have it.
            Access::Snapshot => {
                sql.commit("", "SELECT bucketry._tick()").await.map_err(Error::repeatable)
            }
            Access::Write(Origin::Move) => {
                let before = format!("{}; SELECT bucketry._take_origin()", label(Origin::Move));
                sql.commit(&before, "SELECT bucketry._release_origin()").await
            }
            Access::Write(origin) if needs_label => sql.commit(&label(origin), "").await,
            Access::Write(_) => sql.commit("", "").await,
        };
        committed.map_err(|error| shared.primary.explain(error))?;
        shared.records.update(updated);
        Ok(())
    }

    async fn rollback(self: Box<Self>) -> Result<()> {
        if self.unchecked_term.is_some() {
            return self.commit().await;
        }
        self.sql.rollback().await.map_err(|error| self.shared.primary.explain(error))
    }
}
