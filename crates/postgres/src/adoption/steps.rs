//! Carries out a plan, one table and one step at a time.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::space::{PARENT_KEY, SpaceDef};
use bucketry_core::{Error, Result};
use bucketry_pg_client::Connection;
use bucketry_rpc::messages::Backfill;
use bucketry_tasks::{Backoff, deadline_in};
use tokio::time::Instant;

use super::tenants::Tenants;
use crate::rows::{PgColumn, PgTable, mismatch};
use crate::schema::{PgSchema, TableDescription, index, locks};

/// A batch of keys keeps its rows locked for about this long.
const BATCH_TIME: Duration = Duration::from_millis(25);
const REQUEST_TIME: Duration = Duration::from_secs(1);
const MOST_PAGES: u32 = 256;
/// Each round fills in at least one more level of rows that refer to their own table.
const MOST_ROUNDS: usize = 1000;

/// The application's triggers must not see a backfill, which is no change of theirs.
const AS_BACKFILL: &str = "SET session_replication_role = replica; SET synchronous_commit = off";

const LEAVES: &str = "
    SELECT oid, oid::regclass::text, (pg_relation_size(oid) / current_setting('block_size')::bigint)::oid,
        bucketry._parents_key(oid)
    FROM pg_class WHERE oid = ANY (bucketry._parts($1)) AND relkind = 'r' ORDER BY 1";

/// Returns the statement that adds `bucketry_key`, if the space takes its shard key from a parent.
pub fn add_key_column(table: &str, space: &SpaceDef) -> Option<String> {
    let field = space.shard_fields().next().filter(|_| space.inherits_key())?;
    let kind = PgColumn::parent_key(field.kind).sql_type;
    Some(format!("ALTER TABLE {table} ADD IF NOT EXISTS {PARENT_KEY} {kind}"))
}

pub struct Steps {
    pub connection: Connection,
    pub bucket_count: u32,
    pub max_wait: Duration,
}

impl Steps {
    async fn describe(&self, space: &SpaceDef) -> Result<TableDescription> {
        TableDescription::of(&self.connection, space.table.as_deref().unwrap_or_default()).await
    }

    fn table(&self, description: &TableDescription, space: &SpaceDef) -> Result<PgTable> {
        description.table(&Arc::new(space.clone()), self.bucket_count, "", &BTreeSet::new())
    }

    async fn alter(&self, table: &str, mode: &str, ddl: &str) -> Result<()> {
        locks::alter(&self.connection, table, mode, ddl, self.max_wait).await
    }

    async fn set_shared(&self, table: &TableDescription, is_shared: bool) -> Result<()> {
        let (mode, function) = match (table.is_shared, is_shared) {
            (false, true) => ("SHARE ROW EXCLUSIVE", "_share"),
            (true, false) => ("ACCESS EXCLUSIVE", "_unshare"),
            _ => return Ok(()),
        };
        self.alter(&table.name, mode, &format!("SELECT bucketry.{function}({})", table.oid)).await
    }

    /// An adoption with other flags may have begun to shard the table.
    pub async fn share(&self, table: &str, is_shared: bool, schema: &PgSchema) -> Result<()> {
        let table = TableDescription::of(&self.connection, table).await?;
        let sql = "SELECT bucketry._bucket_columns($1) IS NOT NULL";
        if table.guard.is_none() && self.connection.value(sql, &[&table.oid]).await? {
            let unguard = format!("SELECT bucketry._unguard({})", table.oid);
            self.alter(&table.name, "ACCESS EXCLUSIVE", &unguard).await?;
            self.remove_leftovers(schema).await?;
        }
        self.set_shared(&table, is_shared).await
    }

    pub async fn skip(&self, tables: &[String]) -> Result<()> {
        let sql = "WITH earlier AS (DELETE FROM bucketry._skipped)
            INSERT INTO bucketry._skipped SELECT to_regclass(name) FROM unnest($1::text[] || NULL::text) name";
        self.connection.execute(sql, &[&tables]).await.map(drop)
    }

    pub async fn remove_leftovers(&self, schema: &PgSchema) -> Result<()> {
        let sql = "SELECT locked::text, removal FROM bucketry._leftovers($1)";
        for row in self.connection.query(sql, &[&schema.oids]).await? {
            self.alter(row.get(0), "ACCESS EXCLUSIVE", row.get(1)).await?;
        }
        Ok(())
    }

    pub async fn prepare(&self, space: &SpaceDef) -> Result<()> {
        let table = self.describe(space).await?;
        let (name, oid) = (&table.name, table.oid);
        if table.guard.is_some() {
            return Ok(());
        }
        self.set_shared(&table, false).await?;
        self.connection.execute("SELECT bucketry._keep_original($1)", &[&oid]).await?;
        if let Some(add) = add_key_column(name, space) {
            self.alter(name, "ACCESS EXCLUSIVE", &add).await?;
        }
        // Until the guard takes over, this trigger fills in new rows, and tells children the shard key.
        let numbers = self.describe(space).await?.bucket_numbers(space);
        let fill = format!("SELECT bucketry._set_fill({oid}, 'bucketry._fill_key', '{numbers}')");
        self.alter(name, "SHARE ROW EXCLUSIVE", &fill).await?;
        // With one partition at a time, no lock lasts long however many there are.
        let sql = "SELECT relation::text, string_agg(repair, '; ') FROM bucketry._repairs($1::oid) GROUP BY relation";
        // The second round enables the triggers that the first has made.
        for _ in 0..2 {
            for row in self.connection.query(sql, &[&oid]).await? {
                self.alter(row.get(0), "ACCESS EXCLUSIVE", row.get(1)).await?;
            }
        }
        Ok(())
    }

    pub async fn backfill(&self, space: &SpaceDef, from: Backfill) -> Result<Option<Backfill>> {
        let table = self.describe(space).await?;
        if table.guard.is_none() {
            // Our own trigger would look each key up again, far more slowly.
            self.connection.script("SET bucketry.entered = mover").await?;
        }
        self.fill_keys(table.oid, from, REQUEST_TIME).await.map(|it| it.0)
    }

    /// Gives rows their parents' keys, page by page. Rows that are written meanwhile get theirs from
    /// the trigger. Returns where to go on, and whether any row has changed.
    async fn fill_keys(
        &self,
        table: u32,
        from: Backfill,
        time: Duration,
    ) -> Result<(Option<Backfill>, bool)> {
        self.connection.script(AS_BACKFILL).await?;
        let (leaves, until) = (self.connection.query(LEAVES, &[&table]).await?, deadline_in(time));
        let total: u64 = leaves.iter().map(|leaf| u64::from(leaf.get::<_, u32>(2))).sum();
        let (mut passed, mut has_changed) = (0, false);
        for leaf in &leaves {
            let (partition, pages): (u32, u32) = (leaf.get(0), leaf.get(2));
            let mut page = match partition.cmp(&from.partition) {
                std::cmp::Ordering::Less => pages,
                std::cmp::Ordering::Equal => from.page,
                std::cmp::Ordering::Greater => 0,
            };
            let mut batch = 1;
            while page < pages {
                if Instant::now() >= until {
                    let percent = ((passed + u64::from(page)) * 100 / total) as u8;
                    return Ok((Some(Backfill { partition, page, percent }), has_changed));
                }
                let (started, end) = (Instant::now(), page.saturating_add(batch));
                let changed = self.fill_pages(leaf.get(1), leaf.get(3), page..end).await?;
                let is_quick = started.elapsed() < BATCH_TIME / 2;
                // Pages that need nothing say nothing of how long the next ones will take.
                batch = match (is_quick, changed) {
                    (true, true) => (batch * 2).min(MOST_PAGES),
                    (true, false) => (batch * 2).min(16),
                    (false, _) => batch.div_ceil(2),
                };
                (page, has_changed) = (end, has_changed || changed);
            }
            passed += u64::from(pages);
        }
        Ok((None, has_changed))
    }

    /// It waits for no row lock, and so never takes part in a deadlock with the application.
    async fn fill_pages(
        &self,
        table: &str,
        key: &str,
        pages: std::ops::Range<u32>,
    ) -> Result<bool> {
        let sql = format!(
            "WITH stale AS (
                SELECT ctid FROM {table} new WHERE ctid >= format('(%s,0)', $1::oid)::tid AND ctid < format('(%s,0)', $2::oid)::tid
                    AND {PARENT_KEY} IS DISTINCT FROM {key}),
            filled AS (
                UPDATE {table} new SET {PARENT_KEY} = {key} WHERE ctid = ANY (ARRAY(
                    SELECT ctid FROM {table} WHERE ctid = ANY (ARRAY(TABLE stale)) FOR NO KEY UPDATE SKIP LOCKED))
                RETURNING 1)
            SELECT (SELECT count(*) FROM stale), (SELECT count(*) FROM filled)"
        );
        let (deadline, mut backoff) = (deadline_in(self.max_wait), Backoff::from_millis(5, 200));
        let mut has_changed = false;
        loop {
            let row = self.connection.row(&sql, &[&pages.start, &pages.end]).await?;
            let (stale, filled): (i64, i64) = (row.get(0), row.get(1));
            has_changed |= filled > 0;
            if stale == filled {
                return Ok(has_changed);
            }
            if !backoff.pause_before(deadline).await {
                return Err(Error::blocked(format!(
                    "a long transaction has locked rows of {table}; let it end"
                )));
            }
        }
    }

    pub async fn index(&self, space: &SpaceDef) -> Result<()> {
        let table = self.table(&self.describe(space).await?, space)?;
        index::build(&self.connection, &table, self.max_wait).await
    }

    pub async fn check(&self, spaces: &[SpaceDef]) -> Result<()> {
        for space in spaces {
            let description = self.describe(space).await?;
            if space.table.as_ref() != Some(&description.name) {
                return Err(mismatch(format!(
                    "{} has been renamed; adopt it again",
                    description.name
                )));
            }
            self.table(&description, space)?;
        }
        Ok(())
    }

    /// On one database the guard lets a row change or lack its tenant, and only marks the table. So
    /// does a guard that is new. This reads the marked tables and their children.
    pub async fn verify(&self, schema: &PgSchema) -> Result<()> {
        let connection = &self.connection;
        for _ in 0..MOST_ROUNDS {
            let take = "UPDATE bucketry._unchecked SET is_taken = true RETURNING relation::oid";
            let marked = BTreeSet::<u32>::from_iter(
                connection.query(take, &[]).await?.iter().map(|row| row.get(0)),
            );
            if marked.is_empty() {
                return Ok(());
            }
            // A writer that has seen a mark has made none of its own.
            locks::await_transactions(connection, self.max_wait).await?;
            let is_suspect = |table: &TableDescription| {
                marked.contains(&table.oid)
                    || table.foreign_keys().any(|key| marked.contains(&key.roots[1]))
            };
            let suspects =
                Vec::from_iter(schema.described().filter(|(_, table)| is_suspect(table)));
            let mut has_changed = false;
            for (_, table) in suspects.iter().filter(|(space, _)| {
                space.inherits_key() && schema.setup.config.replicasets.len() == 1
            }) {
                has_changed |=
                    self.fill_keys(table.oid, Backfill::default(), Duration::MAX).await?.1;
            }
            if has_changed {
                continue;
            }
            for (space, table) in suspects {
                if let Some(it) =
                    Tenants::default().problems(connection, table, space).await?.first()
                {
                    return Err(mismatch(format!("{}; {}", it.message, it.remedy)));
                }
            }
            return connection
                .execute("DELETE FROM bucketry._unchecked WHERE is_taken", &[])
                .await
                .map(drop);
        }
        Err(Error::blocked("rows keep changing their tenants; stop that, and try again"))
    }
}
