//! Copies the replication slot's changes into the [`PageStore`].
//!
//! A page and its end position commit together, and only then is the slot told of them, so a crash
//! repeats changes and never skips one. If the slot is lost, the publication is altered or a change
//! cannot be read, the log restarts at the present and its readers get `Gap`.

use std::convert::Infallible;
use std::time::Duration;

use bucketry_core::alert::Alert;
use bucketry_core::{Error, ErrorKind, Result};
use bucketry_pg_client::Connection;
use bucketry_tasks::{Backoff, deadline_in};
use tokio::time::{Instant, sleep_until, timeout};

use super::assemble::Assembler;
use super::pgoutput::Message;
use super::relations::{Relation, RelationColumn};
use super::store::{IS_SAME_PUBLICATION, PageStore};
use super::stream::{ReplicationStream, StreamEvent};
use super::{ChangeLog, lock_position, slot};
use crate::database::encoding;

const PAGE_BYTES: usize = 512 << 10;
/// Changes gather into a page for this long, by whether a reader waits.
const DELAY_WITH_READER: Duration = Duration::from_millis(2);
const DELAY_WITHOUT_READER: Duration = Duration::from_millis(250);
/// Messages gather in the socket for this long, during a move or while nobody reads.
const READ_DELAY_IN_MOVE: Duration = Duration::from_millis(1);
const READ_DELAY_WITHOUT_READER: Duration = Duration::from_millis(20);
/// The log is trimmed, and an idle slot advanced, this often.
const TRIM_INTERVAL: Duration = Duration::from_secs(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// A log of format 1 may have no record of the publication yet.
const FIRST_PUBLICATION: &str = "
    INSERT INTO bucketry._publication SELECT true, version FROM bucketry._publication_version() version
    WHERE version IS NOT NULL ON CONFLICT DO NOTHING";

pub async fn run(log: &ChangeLog) -> Infallible {
    tokio::join!(keep_ingesting(log), log.alterations.watch()).0
}

async fn keep_ingesting(log: &ChangeLog) -> Infallible {
    let (pool, mut backoff) = (log.primary.dedicated_pool(), Backoff::from_millis(20, 2000));
    let (mut afresh, mut as_stored) = (false, false);
    loop {
        let started = Instant::now();
        let Err(error) = async {
            let connection = pool.lease().await?;
            let ingester = Ingester::start(log, &connection, afresh, as_stored).await?;
            afresh = false;
            log.primary.alerts.set("log", None);
            ingester.run().await
        }
        .await;
        afresh |= error.kind() == ErrorKind::Gap;
        as_stored |= encoding::is_fault(&error);
        tracing::warn!(%error, afresh, "restarting the change log");
        if started.elapsed() > CONNECT_TIMEOUT {
            backoff = Backoff::from_millis(20, 2000);
        }
        let pause = backoff.step();
        if pause > DELAY_WITHOUT_READER {
            let (cause, remedy) = (error.to_string(), "feeds and views wait until this is mended");
            log.primary.alerts.set("log", [Alert::new("postgres_log_stalled", cause, remedy)]);
        }
        tokio::time::sleep(pause).await;
    }
}

struct Ingester<'a> {
    log: &'a ChangeLog,
    connection: &'a Connection,
    stream: ReplicationStream,
    assembler: Assembler,
    store: PageStore<'a>,
    /// The server cannot get past text that has no UTF-8 form, so each change is converted alone.
    as_stored: bool,
}

impl<'a> Ingester<'a> {
    /// With `afresh`, or if the slot cannot go on where the log ends, the log restarts at the present.
    async fn start(
        log: &'a ChangeLog,
        connection: &'a Connection,
        afresh: bool,
        as_stored: bool,
    ) -> Result<Self> {
        slot::end_reader(connection).await?;
        // Should the log restart, it then does so after the alterations so far.
        log.alterations.record().await?;
        connection.execute(FIRST_PUBLICATION, &[]).await?;
        let is_whole = format!("SELECT {IS_SAME_PUBLICATION}");
        if afresh
            || !slot::continues_log(connection).await?
            || !connection.value(&is_whole, &[]).await?
        {
            log.through.send_replace(None);
            restart(connection, log.term).await?;
        }

        let (store, assembler) = PageStore::open(connection, log.retention).await?;
        // What was saved before this start may not have reached the standbys yet.
        connection.commit("SELECT bucketry._tick()").await?;
        log.through.send_replace(Some(store.saved));
        let open = async {
            let stream = ReplicationStream::connect(&log.primary.server, connection, as_stored);
            stream.await?.start(&slot::name(connection).await?, store.spooled.entry()).await
        };
        let silent = |_| Error::unavailable("the replication connection timed out");
        let stream = timeout(CONNECT_TIMEOUT, open).await.map_err(silent)??;
        Ok(Self { log, connection, stream, assembler, store, as_stored })
    }

    async fn run(mut self) -> Result<Infallible> {
        let (mut next_trim, mut page_began) = (deadline_in(TRIM_INTERVAL), None);
        let mut timer = std::pin::pin!(sleep_until(next_trim));
        loop {
            let has_reader = self.log.has_reader();
            self.stream.read_delay = match has_reader {
                true => self.assembler.is_in_move().then_some(READ_DELAY_IN_MOVE),
                false => Some(READ_DELAY_WITHOUT_READER),
            };
            let output = &self.assembler.output;
            if output.ticked || !output.page.is_empty() {
                let pause = if output.ticked || has_reader {
                    DELAY_WITH_READER
                } else {
                    DELAY_WITHOUT_READER
                };
                let due = *page_began.get_or_insert_with(Instant::now) + pause;
                if due < timer.deadline() {
                    timer.as_mut().reset(due);
                }
            }
            if output.page.len() < PAGE_BYTES {
                if self.assembler.is_finishing() {
                    self.assembler.finish()?;
                    continue;
                }
                tokio::select! {
                    biased;
                    () = &mut timer => {}
                    event = self.stream.next() => {
                        self.take(event?).await?;
                        continue;
                    }
                    () = self.log.reader_came.notified(), if self.store.has_spool() => {}
                }
            }
            self.save().await?;
            if Instant::now() >= next_trim {
                self.settle(false).await?;
                self.store.trim().await?;
                next_trim = deadline_in(TRIM_INTERVAL);
            }
            page_began = None;
            timer.as_mut().reset(next_trim);
        }
    }

    /// This runs for each row, so its rare waits are boxed to keep its future cheap to move.
    async fn take(&mut self, event: StreamEvent) -> Result<()> {
        let data = match event {
            StreamEvent::Data(data) => data,
            StreamEvent::Keepalive { lsn, wants_reply } => {
                self.assembler.pass(lsn);
                return if wants_reply {
                    self.stream.confirm(self.store.saved.entry()).await
                } else {
                    Ok(())
                };
            }
        };
        let unreadable = |error: Error| error.as_kind(ErrorKind::Gap);
        let converted =
            if self.as_stored { Box::pin(self.convert(&data)).await? } else { Vec::new() };
        let (as_stored, mut converted) = (self.as_stored, converted.iter());
        let message = Message::parse(&data, &mut |text| match as_stored && !text.is_ascii() {
            true => converted.next().map(String::as_str),
            false => str::from_utf8(text).ok(),
        });
        let contents = &self.log.alterations.contents;
        match message.map_err(unreadable)? {
            Message::Relation { oid, schema, name, columns } => {
                let relation = Box::pin(self.relation(oid, schema, name, &columns)).await?;
                if !self.assembler.relations.describe(relation) {
                    Box::pin(self.log.alterations.record()).await?;
                    self.assembler.relations.set_contents(contents.load_full());
                }
                return Ok(());
            }
            message @ Message::Begin { .. } => {
                self.assembler.relations.set_contents(contents.load_full());
                self.assembler.take(message)
            }
            // What follows an alteration must be read by the columns that it left.
            message @ Message::Commit { .. } if self.assembler.is_in_alteration() => {
                Box::pin(self.log.alterations.record()).await?;
                self.assembler.take(message)
            }
            message => self.assembler.take(message),
        }
        .map_err(unreadable)
    }

    /// Converts a message's non-ASCII texts to UTF-8. Returns none if any has no such form.
    async fn convert(&self, message: &[u8]) -> Result<Vec<String>> {
        let mut stored = Vec::new();
        let parsed = Message::parse(message, &mut |text| {
            stored.extend((!text.is_ascii()).then_some(text));
            None
        });
        parsed.map_err(|error| error.as_kind(ErrorKind::Gap))?;
        if stored.is_empty() {
            return Ok(Vec::new());
        }
        let sql = "SELECT ARRAY(SELECT convert_from(text, getdatabaseencoding()) FROM unnest($1::bytea[]) text)";
        match self.connection.value(sql, &[&stored]).await {
            Err(error) if encoding::is_fault(&error) => Ok(Vec::new()),
            converted => converted,
        }
    }

    async fn relation(
        &self,
        oid: u32,
        schema: &str,
        name: &str,
        columns: &[(&str, u32, bool)],
    ) -> Result<Relation> {
        let types = Vec::from_iter(columns.iter().map(|column| column.1));
        let sql = "SELECT format('%I.%I', $1::text, $2::text),
            ARRAY(SELECT bucketry._field_kind(type) FROM unnest($3::oid[]) type)";
        let row = self.connection.row(sql, &[&schema, &name, &types]).await?;
        let columns = columns.iter().zip(row.get::<_, Vec<String>>(1));
        let columns = columns.map(|(&(name, type_oid, identifies), kind)| RelationColumn {
            name: name.to_owned(),
            type_oid,
            kind: kind.into(),
            identifies,
        });
        let own = schema == "bucketry";
        let name = if own { name.to_owned() } else { row.get(0) };
        Ok(Relation { oid, name, own, columns: columns.collect() })
    }

    async fn save(&mut self) -> Result<()> {
        let through = self.assembler.through;
        let output = std::mem::take(&mut self.assembler.output);
        // The rows of a dropped space might not be decoded a second time.
        let is_wanted = self.log.has_reader() || self.assembler.has_holds() || output.drops_table;
        if is_wanted {
            self.settle(true).await?;
        }
        if through == self.store.spooled {
            return Ok(());
        }
        if self.store.has_spool() || !(is_wanted || output.page.is_empty()) {
            self.store.spool(&output, through).await?;
        } else {
            self.store.save(&output, through).await?;
        }
        self.confirm().await
    }

    /// Takes the pages that are due out of the spool. With `wanted`, all are.
    async fn settle(&mut self, wanted: bool) -> Result<()> {
        let mut more_due = true;
        while more_due && self.store.has_spool() {
            more_due = self.store.settle(self.assembler.through, wanted).await?;
            self.confirm().await?;
        }
        Ok(())
    }

    /// The slot is told only of what `bucketry._log` has, so a crash repeats and never skips.
    async fn confirm(&mut self) -> Result<()> {
        self.log.through.send_replace(Some(self.store.saved));
        self.stream.confirm(self.store.saved.entry()).await
    }
}

/// Makes a new slot, and an empty log that starts at the present. Every reader then meets a gap,
/// unless the replicaset is new.
async fn restart(connection: &Connection, term: i64) -> Result<()> {
    connection.script("SELECT bucketry._restore_publication()").await?;
    let version: String =
        connection.value("SELECT bucketry._publication_version()::text", &[]).await?;
    slot::replace(connection).await?;

    let (start, records) = lock_position(connection, term).await?;
    let lsn = start.entry();
    let reset = format!(
        "DELETE FROM bucketry._log; DELETE FROM bucketry._log_epoch; DELETE FROM bucketry._log_state;
        DELETE FROM bucketry._spool;
        INSERT INTO bucketry._log_state SELECT true, floor, 0, {lsn}, 0, 0, floor, 0, setup
        FROM (SELECT setup, CASE WHEN revision = 0 THEN 0 ELSE {lsn} END FROM bucketry._setup) s (setup, floor);
        DELETE FROM bucketry._publication; INSERT INTO bucketry._publication VALUES (true, '{version}');
        UPDATE bucketry._hold SET lsn = {lsn} - 1 WHERE lsn >= {lsn}"
    );
    connection.script(&reset).await?;
    let (buckets, epochs): (Vec<_>, Vec<_>) =
        records.iter().map(|stored| (stored.bucket as i32, stored.record.epoch() as i64)).unzip();
    let sql = "INSERT INTO bucketry._log_epoch SELECT * FROM unnest($1::int[], $2::bigint[])";
    connection.execute(sql, &[&buckets, &epochs]).await?;
    connection.commit("COMMIT").await
}
