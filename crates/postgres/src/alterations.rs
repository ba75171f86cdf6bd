//! Notices the DDL that changes an attached table's rows without a row event.
//!
//! `sql/alterations.sql` compares the catalog with what it recorded last, and puts each alteration
//! in the log. The decoder reads those records too, for what came and went between two looks.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use bucketry_core::{Error, Result, SpaceId};
use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::leader::Term;
use super::schema::{Schema, spaces};

const INTERVAL: Duration = Duration::from_secs(2);

/// An attached table at the last look.
#[derive(Deserialize)]
pub struct Content {
    pub space: SpaceId,
    pub relation: u32,
    /// Its primary key may hold duplicates until a commit.
    pub deferrable: bool,
    pub columns: Vec<Attribute>,
    /// The table and its partitions, by oid.
    pub parts: BTreeMap<u32, Part>,
    /// The log position of that look.
    pub recorded: u64,
    /// An alteration follows every commit before this position.
    pub announced: u64,
}

#[derive(Deserialize)]
pub struct Attribute {
    pub name: String,
    #[serde(rename = "type")]
    pub type_oid: u32,
    pub generated: bool,
    /// Its place in the space's key, which a rename keeps.
    pub key_part: Option<usize>,
}

#[derive(Deserialize)]
pub struct Part {
    /// It has `REPLICA IDENTITY FULL`.
    pub identified: bool,
    /// The log position at which it was first seen, and whether it had no page then.
    pub since: u64,
    pub empty: bool,
}

/// By the oid of each table and of each partition.
pub type Contents = FxHashMap<u32, Arc<Content>>;

#[derive(Default)]
pub struct Alterations {
    pub contents: ArcSwap<Contents>,
    /// The schema at the last look, and the position of the newest record in `contents`.
    seen: tokio::sync::Mutex<(Arc<Schema>, i64)>,
}

/// Logs every earlier alteration. A scan that begins afterwards reads the tables as they have become.
pub async fn record(term: &Term) -> Result<()> {
    let (own, session) = (&term.log.alterations, &term.session);
    let mut seen = own.seen.lock().await;
    let schema = session.reload(None).await?;
    if Arc::ptr_eq(&schema, &seen.0) {
        return Ok(());
    }
    let attached = spaces(&schema.setup).filter(|space| space.table.is_some());
    let ids = Vec::from_iter(attached.map(|space| i64::from(space.id)));
    let sql = "SELECT bucketry._record_contents($1, $2, $3)";
    session.chores.query(sql, &[&term.number, &ids, &schema.oids]).await?;
    let sql = "
        SELECT (content || jsonb_build_object('space', space, 'recorded', recorded, 'announced', announced))::text
        FROM bucketry._content WHERE recorded > $1 ORDER BY recorded";
    let (rows, mut newest) = (session.chores.query(sql, &[&seen.1]).await?, seen.1);
    if !rows.is_empty() {
        let mut contents = Contents::clone(&own.contents.load());
        for row in rows {
            let content = serde_json::from_str::<Content>(row.get(0));
            let content = Arc::new(content.map_err(|e| Error::io("read bucketry._content", e))?);
            contents.extend(content.parts.keys().map(|part| (*part, content.clone())));
            newest = content.recorded.cast_signed();
        }
        own.contents.store(Arc::new(contents));
        // The records may be of DDL that came after the schema was read.
        session.reload(None).await?;
    }
    *seen = (schema, newest);
    Ok(())
}

pub async fn watch(term: &Term) -> Infallible {
    loop {
        tokio::time::sleep(INTERVAL).await;
        if let Err(error) = record(term).await {
            tracing::warn!(%error, "cannot look for altered tables");
        }
    }
}
