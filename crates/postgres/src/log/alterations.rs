//! Notices the DDL that changes an attached table's rows without a row event.
//!
//! `sql/alterations.sql` compares the catalog with what it recorded last, and puts each alteration
//! in the log. The decoder reads those records too, for DDL that was undone between two checks.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use bucketry_core::{Error, Result, SpaceId};
use bucketry_pg_client::Pool;
use rustc_hash::FxHashMap;
use serde::Deserialize;

use crate::schema::{PgSchema, SchemaCache, attached_spaces};

const INTERVAL: Duration = Duration::from_secs(2);

/// An attached table, as `bucketry._content` last recorded it.
#[derive(Deserialize)]
pub struct RecordedTable {
    pub space: SpaceId,
    pub relation: u32,
    /// Its primary key may hold duplicates until a commit.
    pub deferrable: bool,
    pub columns: Vec<RecordedColumn>,
    /// This holds the table and its partitions, by oid.
    pub parts: BTreeMap<u32, RecordedPart>,
    /// The record was made at this log position.
    pub recorded: u64,
    /// The log has an alteration after every commit before this position.
    pub announced: u64,
}

#[derive(Deserialize)]
pub struct RecordedColumn {
    pub name: String,
    #[serde(rename = "type")]
    pub type_oid: u32,
    pub generated: bool,
    /// This is the column's place in the space's key, which a rename keeps.
    pub key_part: Option<usize>,
}

#[derive(Deserialize)]
pub struct RecordedPart {
    /// It has `REPLICA IDENTITY FULL`.
    pub identified: bool,
    /// The part was first seen at this log position, and `empty` says whether it had no page then.
    pub since: u64,
    pub empty: bool,
}

/// The keys are the oids of tables and of their partitions.
pub type RecordedTables = FxHashMap<u32, Arc<RecordedTable>>;

pub struct Alterations {
    pool: Arc<Pool>,
    schema: Arc<SchemaCache>,
    term: i64,
    pub contents: ArcSwap<RecordedTables>,
    /// This holds the schema last compared, and the position of the newest record in `contents`.
    seen: tokio::sync::Mutex<(Arc<PgSchema>, i64)>,
}

impl Alterations {
    pub fn new(pool: Arc<Pool>, schema: Arc<SchemaCache>, term: i64) -> Self {
        Self { pool, schema, term, contents: Default::default(), seen: Default::default() }
    }

    /// Logs every earlier alteration. A scan that begins afterwards reads the tables as they have become.
    pub async fn record(&self) -> Result<()> {
        let mut seen = self.seen.lock().await;
        let schema = self.schema.reload(None).await?;
        if Arc::ptr_eq(&schema, &seen.0) {
            return Ok(());
        }
        let ids = Vec::from_iter(attached_spaces(&schema.setup).map(|space| i64::from(space.id)));
        let sql = "SELECT bucketry._record_contents($1, $2, $3)";
        self.pool.query(sql, &[&self.term, &ids, &schema.oids]).await?;
        let sql = "
            SELECT (content || jsonb_build_object('space', space, 'recorded', recorded, 'announced', announced))::text
            FROM bucketry._content WHERE recorded > $1 ORDER BY recorded";
        let (rows, mut newest) = (self.pool.query(sql, &[&seen.1]).await?, seen.1);
        if !rows.is_empty() {
            let mut contents = RecordedTables::clone(&self.contents.load());
            for row in rows {
                let content = serde_json::from_str::<RecordedTable>(row.get(0));
                let content =
                    Arc::new(content.map_err(|e| Error::io("read bucketry._content", e))?);
                contents.extend(content.parts.keys().map(|part| (*part, content.clone())));
                newest = content.recorded.cast_signed();
            }
            self.contents.store(Arc::new(contents));
            // The records may be of DDL that came after the schema was read.
            self.schema.reload(None).await?;
        }
        *seen = (schema, newest);
        Ok(())
    }

    pub async fn watch(&self) -> Infallible {
        loop {
            tokio::time::sleep(INTERVAL).await;
            if let Err(error) = self.record().await {
                tracing::warn!(%error, "cannot look for altered tables");
            }
        }
    }
}
