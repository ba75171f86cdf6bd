//! Copies a bucket that is still being written.
//!
//! Each chunk is read in a snapshot of its own: first the rows in key order, then the current rows
//! of the keys that the guard has recorded as changed. A target that stores the chunks in order
//! equals the source once the bucket is frozen and no key is left. DDL on a table, or a read that
//! is interrupted, fails the move, since either could lose a changed key.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bucketry_core::journal::{Chunk, Op, OpWriter};
use bucketry_core::record::{BucketState, Record};
use bucketry_core::space::Engine;
use bucketry_core::{BucketId, Error, Result, SpaceId, limits};
use bucketry_engine::Outgoing;
use bucketry_pg_client::{Connection, Lease, Row, ToSql};
use futures::TryStreamExt;
use rustc_hash::FxHashSet;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use super::chunk::{self, KeyTexts, Section};
use crate::database::{LockWait, Primary, RecordCache, StoredRecord, settings};
use crate::rows::{
    Param, PgColumn, PgTable, Raw, RowSizes, TABLES_AT_ONCE, list, mismatch, occupied, unhex,
};
use crate::schema::{PgSchema, SchemaCache};

const KEYS_AT_ONCE: i64 = 10_000;
const BEGIN: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL row_security = off";
const READ_STATE: &str = "
    SELECT bucketry._check_term($1), revision, (SELECT b::text FROM bucketry._bucket b WHERE bucket = $2)
    FROM bucketry._setup";

pub struct PgOutgoing {
    primary: Arc<Primary>,
    schema: Arc<SchemaCache>,
    records: RecordCache,
    term: i64,
    bucket: BucketId,
    sending: Record,
    tables: BTreeMap<SpaceId, TableCopy>,
    /// These keys were taken from `bucketry._changed`, and have yet to be sent.
    changed: BTreeMap<SpaceId, BTreeSet<KeyTexts>>,
    row_sizes: RowSizes,
    copied: bool,
    /// A read failed or was dropped, and what it had taken is lost.
    broken: bool,
    /// The permit limits how many copies run at once.
    permit: Option<OwnedSemaphorePermit>,
}

#[derive(Clone)]
struct TableCopy {
    /// An attached table had this shape and storage when the copy began.
    form: Option<(String, String)>,
    /// The copy resumes after the row with these values in the table's order.
    after: Vec<Param>,
    done: bool,
    row_sizes: RowSizes,
}

struct SectionBuilder<'a> {
    table: &'a PgTable,
    section: Section,
    data: Vec<u8>,
    ops: OpWriter,
    rows: u32,
    /// The chunk has room for this many more bytes.
    room: usize,
    /// The chunk has no row yet, so any row fits.
    first: bool,
}

impl<'a> SectionBuilder<'a> {
    fn new(table: &'a PgTable, room: usize, first: bool) -> Self {
        let shape = table.attached.as_ref().map(|attached| attached.shape.clone());
        let binary = table.columns.iter().all(|column| column.portable);
        let columns = Some(table.columns.len());
        let section =
            Section { space: table.space.id, shape, binary, columns, ..Section::default() };
        Self { table, section, data: Vec::new(), ops: OpWriter::default(), rows: 0, room, first }
    }

    fn select(&self) -> String {
        list(&self.table.columns, |column| match self.section.binary {
            true => column.of("t."),
            false => column.text(),
        })
    }

    /// Counts a row of this size in, if it fits. One that `repeats` the last row's key always does,
    /// since the target takes all the rows of a key at once.
    fn admit(&mut self, size: usize, repeats: bool) -> Result<bool> {
        if size > self.room && !self.first && !repeats {
            self.room = 0;
            return Ok(false);
        }
        // Plain SQL is not held to the row limit, so whatever fits a frame moves.
        let size_of_key = if repeats { size + self.data.len() } else { size };
        limits::check_size("moved row", size_of_key, limits::FRAME_BYTES - (1 << 20))
            .map_err(|error| error.within(&self.table.name))?;
        (self.room, self.rows, self.first) = (self.room.saturating_sub(size), self.rows + 1, false);
        Ok(true)
    }

    fn push(&mut self, row: &Row) {
        if self.table.space.rewritable {
            return self.push_op(row.get(1), Some(row.get(2)));
        }
        let columns = (0..self.table.columns.len()).map(|at| raw(row, at));
        chunk::push_row(&mut self.data, self.section.binary, columns);
    }

    fn push_op(&mut self, key: &[u8], after: Option<&[u8]>) {
        let op = Op::Row { key, before: None, after };
        self.ops.push(&mut self.data, self.table.space.as_ref().into(), op);
    }

    fn sort_key(&self, row: &Row) -> Vec<Param> {
        let value = |column: &PgColumn| {
            let columns = &self.table.columns;
            // A digest follows the columns. No table that has one travels as text.
            let at =
                columns.iter().position(|own| own.name == column.name).unwrap_or(columns.len());
            // Text that is not UTF-8 is its own binary form.
            raw(row, at).map(|bytes| match str::from_utf8(bytes) {
                Ok(text) if !self.section.binary => Param::text(text),
                _ => Param::Binary(bytes.to_vec()),
            })
        };
        self.table.order.iter().map(|column| value(column).unwrap_or(Param::Null)).collect()
    }
}

fn raw(row: &Row, at: usize) -> Option<&[u8]> {
    row.get::<_, Option<Raw>>(at).map(|raw| raw.0)
}

fn altered(table: &PgTable) -> Error {
    mismatch(format!("{} was altered during the move; move the bucket again", table.name))
}

impl PgOutgoing {
    pub fn new(
        primary: Arc<Primary>,
        schema: Arc<SchemaCache>,
        records: RecordCache,
        term: i64,
        bucket: BucketId,
        sending: Record,
        permit: Option<OwnedSemaphorePermit>,
    ) -> Self {
        Self {
            primary,
            schema,
            records,
            term,
            bucket,
            sending,
            tables: BTreeMap::new(),
            changed: BTreeMap::new(),
            row_sizes: RowSizes::default(),
            copied: false,
            broken: false,
            permit,
        }
    }

    fn check(&self, row: Option<&str>) -> Result<StoredRecord> {
        let stored =
            row.map(StoredRecord::parse).transpose()?.filter(|StoredRecord { record, .. }| {
                (record.state, record.generation) == (BucketState::Sending, self.sending.generation)
            });
        stored
            .ok_or_else(|| Error::blocked(format!("the move of bucket {} has ended", self.bucket)))
    }

    /// Checks that the tables are as they were, and opens one snapshot in which the move is still on.
    ///
    /// It locks no table. DDL that spoils a read is found by the next one, and the last read of a
    /// move finds no row.
    async fn begin(&mut self) -> Result<(Lease, Arc<PgSchema>)> {
        loop {
            let mut schema = self.schema.refresh().await?;
            if schema.check_movable().is_err() {
                schema = self.schema.reload(Some(self.term)).await?;
                schema.check_movable()?;
            }
            let connection = self.primary.moves.lease().await?;
            let bucket = self.bucket.cast_signed();
            let (_, row, ()) = tokio::try_join!(
                biased;
                connection.script(BEGIN),
                async { connection.row(READ_STATE, &[&self.term, &bucket]).await },
                settings::fix(&connection),
            )?;
            self.check(row.get(2))?;
            if row.get::<_, i64>(1) == schema.revision {
                self.track_tables(&connection, &schema).await?;
                return Ok((connection, schema));
            }
        }
    }

    async fn track_tables(&mut self, connection: &Connection, schema: &PgSchema) -> Result<()> {
        let mut new = Vec::new();
        for table in schema.sharded() {
            let form = table.attached.as_ref().map(|it| (it.shape.clone(), it.storage.clone()));
            let progress = self.tables.entry(table.space.id).or_insert_with(|| {
                new.push(table);
                TableCopy {
                    form: form.clone(),
                    after: Vec::new(),
                    done: true,
                    row_sizes: RowSizes::default(),
                }
            });
            if progress.form != form {
                return Err(altered(table));
            }
        }
        // Whatever comes to the other tables from now on comes as a changed key.
        for table in occupied(connection, new, self.bucket, usize::MAX).await? {
            self.tables.entry(table.space.id).and_modify(|progress| progress.done = false);
        }
        self.changed.retain(|space, _| schema.tables.contains_key(space));
        Ok(())
    }

    async fn read_chunk(&mut self, bytes: usize) -> Result<Option<Chunk>> {
        let (connection, schema) = self.begin().await?;
        let mut builders = Vec::new();
        if schema.sharded().any(|table| self.is_unread(table)) {
            self.fill(&connection, &schema, bytes, &mut builders, false).await?;
        }
        self.copied |= !schema.sharded().any(|table| self.is_unread(table));
        while builders.is_empty() && self.take_changed(&connection, &schema).await? {
            self.fill(&connection, &schema, bytes, &mut builders, true).await?;
        }
        connection.script("COMMIT").await?;
        connection.release();

        let spaces = builders.iter().map(|builder| builder.table.space.id).collect();
        let rows = builders.iter().map(|builder| builder.rows).sum();
        let data = match builders.as_mut_slice() {
            [] => return Ok(None),
            [only] if only.table.space.rewritable => std::mem::take(&mut only.data),
            _ => chunk::encode(&Vec::from_iter(
                builders
                    .into_iter()
                    .map(|builder| Section { rows: builder.data.into(), ..builder.section }),
            ))?,
        };
        Ok(Some(Chunk { engine: Engine::Postgres, spaces, rows, data: data.into() }))
    }

    fn is_unread(&self, table: &PgTable) -> bool {
        self.tables.get(&table.space.id).is_some_and(|progress| !progress.done)
    }

    async fn fill<'a>(
        &mut self,
        connection: &Connection,
        schema: &'a PgSchema,
        bytes: usize,
        builders: &mut Vec<SectionBuilder<'a>>,
        changes: bool,
    ) -> Result<()> {
        let mut room = bytes.max(1);
        for table in schema.sharded() {
            let alone = table.space.rewritable;
            if alone && !builders.is_empty() {
                continue;
            }
            let mut builder = SectionBuilder::new(table, room, builders.is_empty());
            match changes {
                true => self.read_changed(connection, &mut builder).await?,
                false => self.read_stored(connection, &mut builder).await?,
            }
            room = if alone && builder.rows > 0 { 0 } else { builder.room };
            if builder.rows > 0 {
                builder.section.sequences = sequences(connection, table).await?;
                builders.push(builder);
            }
            if room == 0 || builders.len() == TABLES_AT_ONCE {
                break;
            }
        }
        Ok(())
    }

    async fn read_stored(
        &mut self,
        connection: &Connection,
        builder: &mut SectionBuilder<'_>,
    ) -> Result<()> {
        let (table, failed) = (builder.table, |cause| connection.failed(cause));
        let Some(progress) = self.tables.get_mut(&table.space.id) else { return Ok(()) };
        let order = table.order_by(table.order.iter().map(|column| column.of("t.")), false);
        let digest = table.order.iter().find(|column| column.digest.is_some());
        if let Some(path) = table.operator_path().filter(|_| !progress.done) {
            connection.execute("SELECT set_config('search_path', $1, true)", &[&path]).await?;
        }
        while !progress.done && builder.room > 0 {
            let sides = table.order.iter().zip(3..);
            let sides =
                Vec::from_iter(sides.map(|(c, n)| (c.operand(), format!("${n}::{}", c.base_type))));
            let after = progress.after.first();
            let after =
                after.map(|first| table.compare(self.bucket, &sides, ">", *first == Param::Null));
            let sql = format!(
                "SELECT {}, {} FROM {} t WHERE {} AND {} ORDER BY {order} FETCH FIRST ($2::bigint) ROWS WITH TIES",
                builder.select(),
                digest.map_or("NULL".into(), |digest| digest.of("t.")),
                table.name,
                table.in_bucket(),
                after.as_deref().unwrap_or("true"),
            );
            let (statement, limit) =
                (connection.prepare(&sql).await?, progress.row_sizes.rows_for(builder.room));
            let mut params = vec![Param::text(self.bucket), Param::text(limit)];
            params.extend(progress.after.iter().cloned());
            // Stale statistics could make the planner sort the whole bucket for each chunk.
            let plan = format!("SET LOCAL enable_sort = {}", !table.ordered);
            let (_, rows) = tokio::try_join!(biased; connection.script(&plan), async {
                connection.client().query_raw(&statement, params).await.map_err(failed)
            })?;
            let (mut rows, mut last, mut seen) = (pin!(rows), None::<Row>, 0);
            let exhausted = loop {
                let Some(row) = rows.try_next().await.map_err(failed)? else { break seen < limit };
                progress.row_sizes.add(row.raw_size_bytes());
                self.row_sizes.add(row.raw_size_bytes());
                let place = table.columns.len();
                let repeats = digest.is_some()
                    && last.as_ref().is_some_and(|it| raw(it, place) == raw(&row, place));
                if !builder.admit(row.raw_size_bytes(), repeats)? {
                    break false;
                }
                builder.push(&row);
                (last, seen) = (Some(row), seen + 1);
            };
            progress.done = exhausted;
            if let Some(last) = last {
                progress.after = builder.sort_key(&last);
            }
        }
        Ok(())
    }

    /// Says whether any key waits to be sent.
    async fn take_changed(&mut self, connection: &Connection, schema: &PgSchema) -> Result<bool> {
        self.changed.retain(|_, keys| !keys.is_empty());
        while self.changed.is_empty() {
            let sql = "DELETE FROM bucketry._changed WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM bucketry._changed WHERE bucket = $1 LIMIT $2)) RETURNING space, key";
            let taken = connection.query(sql, &[&self.bucket.cast_signed(), &KEYS_AT_ONCE]).await?;
            if taken.is_empty() {
                return Ok(false);
            }
            for row in taken {
                let space = row.get::<_, i64>(0) as SpaceId;
                if let Some(Ok(table)) = schema.tables.get(&space) {
                    let key: KeyTexts = row.try_get(1).map_err(|cause| connection.failed(cause))?;
                    // A guard that DDL has outdated cannot tell the key.
                    if key.is_empty() {
                        return Err(altered(table));
                    }
                    self.changed.entry(space).or_default().insert(key);
                }
            }
        }
        Ok(true)
    }

    async fn read_changed(
        &mut self,
        connection: &Connection,
        builder: &mut SectionBuilder<'_>,
    ) -> Result<()> {
        let (table, failed) = (builder.table, |cause| connection.failed(cause));
        let Some(keys) = self.changed.get_mut(&table.space.id) else { return Ok(()) };
        let parts = || table.key.iter().enumerate();
        let sql = format!(
            "SELECT {}, t.ctid, t.tableoid, k.n FROM unnest({}) WITH ORDINALITY k ({}, n)
            LEFT JOIN LATERAL (SELECT *, ctid, tableoid FROM {} t WHERE {} OFFSET 0) t ON true ORDER BY k.n",
            builder.select(),
            list(parts(), |(at, _)| format!("${}::text[]", at + 2)),
            list(parts(), |(at, _)| format!("part_{at}")),
            table.name,
            table.by_key_in(self.bucket, |at| format!("k.part_{at}")),
        );
        let wanted = || keys.iter().take(self.row_sizes.rows_for(builder.room));
        let columns: Vec<Vec<_>> = parts()
            .map(|(at, _)| wanted().map(|key| key.get(at).cloned().flatten()).collect())
            .collect();
        let bucket = self.bucket.cast_signed();
        let mut params: Vec<&(dyn ToSql + Sync)> = vec![&bucket];
        params.extend(columns.iter().map(|column| column as &(dyn ToSql + Sync)));
        let statement = connection.prepare(&sql).await?;
        let mut rows =
            pin!(connection.client().query_raw(&statement, params).await.map_err(failed)?);
        // Two texts can name one row, as 1.0 and 1.00 do.
        let (mut sent, place) = (FxHashSet::default(), table.columns.len());
        let mut last = 0i64;
        while let Some(row) = rows.try_next().await.map_err(failed)? {
            self.row_sizes.add(row.raw_size_bytes());
            let repeats = std::mem::replace(&mut last, row.get(place + 2)) == last;
            if !builder.admit(row.raw_size_bytes(), repeats)? {
                break;
            }
            let key = if repeats { None } else { keys.pop_first() };
            match raw(&row, place).map(|ctid| (ctid.to_vec(), row.get::<_, u32>(place + 1))) {
                Some(found) if sent.insert(found.clone()) => builder.push(&row),
                None if table.space.rewritable => {
                    let stored = key.iter().flatten().flatten().find_map(|key| unhex(key));
                    builder.push_op(&stored.unwrap_or_default(), None);
                }
                _ => {}
            }
            builder.section.changed.extend(key);
        }
        Ok(())
    }
}

async fn sequences(connection: &Connection, table: &PgTable) -> Result<Vec<(String, i64)>> {
    let mut taken = Vec::new();
    for column in table.columns.iter().filter(|column| column.sequence.is_some()) {
        let sql = "SELECT pg_sequence_last_value($1::text::regclass)";
        let last: Option<i64> = connection.value(sql, &[&column.sequence]).await?;
        taken.extend(last.map(|last| (column.name.clone(), last)));
    }
    Ok(taken)
}

#[async_trait]
impl Outgoing for PgOutgoing {
    async fn next(&mut self, bytes: usize) -> Result<Option<Chunk>> {
        if std::mem::replace(&mut self.broken, true) {
            return Err(Error::blocked("the copy was interrupted; move the bucket again"));
        }
        let chunk = loop {
            let schema = self.schema.latest.load_full();
            let progress = (self.tables.clone(), self.changed.clone(), self.copied);
            match self.read_chunk(bytes).await {
                // The rollback has put back the keys that the read took.
                Err(error) if self.schema.lost_a_space(&schema, &error).await => {
                    (self.tables, self.changed, self.copied) = progress;
                }
                chunk => break chunk.map_err(|error| self.primary.explain(error))?,
            }
        };
        self.broken = false;
        Ok(chunk)
    }

    fn is_copied(&self) -> bool {
        self.copied
    }

    fn chunk_bytes(&self) -> usize {
        2 << 20
    }

    /// The target runs a statement for each changed key, however small its row.
    fn small_backlog(&self) -> usize {
        (100 * self.row_sizes.row_bytes()).min(256 << 10)
    }

    async fn backlog(&mut self) -> Result<usize> {
        let sql = "SELECT count(*) FROM (SELECT FROM bucketry._changed WHERE bucket = $1 LIMIT 1000000) c";
        let rows = self.primary.moves.query(sql, &[&self.bucket.cast_signed()]).await;
        let recorded =
            rows.map_err(|e| self.primary.explain(e))?.first().map_or(0i64, |row| row.get(0));
        let keys = recorded as usize + self.changed.values().map(BTreeSet::len).sum::<usize>();
        Ok(keys * self.row_sizes.row_bytes())
    }

    async fn slow_writers(&mut self, pause: Duration) -> Result<()> {
        let sql = "
            INSERT INTO bucketry._slowed SELECT bucket, $3 FROM bucketry._bucket
            WHERE bucket = $1 AND generation = $2 AND state = 'sending' FOR SHARE
            ON CONFLICT (bucket) DO UPDATE SET seconds = $3";
        let (bucket, generation) =
            (self.bucket.cast_signed(), self.sending.generation.cast_signed());
        let slowed =
            self.primary.internal.query(sql, &[&bucket, &generation, &pause.as_secs_f64()]).await;
        slowed.map(drop).map_err(|error| self.primary.explain(error))
    }

    async fn freeze(&mut self, by: Instant) -> Result<()> {
        let (primary, mut lock_wait) = (&self.primary, LockWait::new(&self.primary, self.bucket));
        let (bucket, generation) =
            (self.bucket.cast_signed(), self.sending.generation.cast_signed());
        loop {
            let sql = "SELECT bucketry._freeze($1, $2, $3, $4)";
            let rows = primary
                .internal
                .query(sql, &[&self.term, &bucket, &generation, &lock_wait.wait_ms])
                .await;
            let rows = rows.map_err(|error| primary.explain(error))?;
            if let Some(row) = rows.first().and_then(|row| row.get(0)) {
                self.records.update([self.check(Some(row))?]);
                return Ok(());
            }
            if let Err(late) = lock_wait.await_writers(Some(by)).await {
                // A long transaction must not hold up other buckets' moves.
                self.permit = None;
                return Err(primary.explain(late));
            }
        }
    }
}
