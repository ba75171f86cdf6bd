//! The demo's readers of changes: of the raw logs, and of the feed.

use std::collections::BTreeMap;

use anyhow::Result;
use bucketry::{Cursor, Event, Feed, LogOpKind, Router};
use futures::TryStreamExt;
use serde::Serialize;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::data::Rows;
use crate::output;

/// What a reader of all the logs saw happen to the user's spaces.
#[derive(Default, Serialize)]
pub struct Seen {
    pub transactions: u64,
    pub puts: u64,
    pub deletes: u64,
    pub drops: u64,
}

impl Seen {
    pub async fn read(router: &Router, skip_marked: bool) -> Result<Self> {
        let mut seen = Self::default();
        for replicaset in ["rs1", "rs2", "rs3"] {
            let log = router.log(replicaset);
            let mut log = if skip_marked { log.skip_marked() } else { log }.start().await?;
            while let Some(transaction) = log.try_next().await? {
                seen.transactions += 1;
                for op in transaction.ops() {
                    match op.map(|op| (op.bucket(), op.kind()))? {
                        (None, _) => {}
                        (_, LogOpKind::Put) => seen.puts += 1,
                        (_, LogOpKind::Delete) => seen.deletes += 1,
                        _ => seen.drops += 1,
                    }
                }
            }
        }
        Ok(seen)
    }
}

pub fn compare(all: &Seen, unmarked: &Seen, user_writes: u64) -> String {
    let row = |name: &str, seen: &Seen| {
        let beyond = i128::from(seen.puts + seen.deletes + seen.drops) - i128::from(user_writes);
        let [transactions, puts, deletes, drops] =
            [seen.transactions, seen.puts, seen.deletes, seen.drops].map(|count| count.to_string());
        [format!("   {name}"), transactions, puts, deletes, drops, beyond.to_string()]
    };
    output::table(
        ["   reader", ">transactions", ">puts", ">deletes", ">dropped buckets", ">not the user's"],
        [row("takes everything", all), row("skips marked", unmarked)],
    )
}

/// A strict sink: it notices a change that comes twice, out of order or not at all.
#[derive(Default)]
pub struct Sink {
    pub spaces: BTreeMap<String, Rows>,
    pub changes: u64,
    /// Changes whose before image was not the copy's row.
    pub misfits: u64,
}

impl Sink {
    /// Takes a snapshot and follows the cluster until the writers have finished.
    pub async fn follow(
        router: &Router,
        mut finished: watch::Receiver<bool>,
    ) -> Result<JoinHandle<Result<(Self, Cursor)>>> {
        let mut feed = Feed::builder(router).snapshot().start().await?;
        Ok(tokio::spawn(async move {
            let mut copy = Self::default();
            tokio::select! {
                applied = copy.apply(&mut feed) => applied?,
                _ = finished.wait_for(|finished| *finished) => {}
            }
            Ok((copy, feed.cursor()))
        }))
    }

    /// Goes on from `cursor` to the present.
    pub async fn catch_up(&mut self, router: &Router, cursor: Cursor) -> Result<()> {
        self.apply(&mut Feed::builder(router).resume(cursor).once().start().await?).await
    }

    async fn apply(&mut self, feed: &mut Feed) -> Result<()> {
        while let Some(event) = feed.try_next().await? {
            let Event::Change(change) = event else { continue };
            let rows = self.spaces.entry(change.space().to_owned()).or_default();
            let before = match change.after() {
                Some(after) => rows.insert(change.key()?, after.clone()),
                None => rows.remove(&change.key()?),
            };
            self.changes += 1;
            self.misfits += u64::from(before.as_ref() != change.before());
        }
        Ok(())
    }
}
