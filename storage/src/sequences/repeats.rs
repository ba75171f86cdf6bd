//! Finds out whether a sequence that may have repeated numbers really has.
//!
//! A database records a risk when its sequence has given out numbers that were not its own. The
//! coordinator then compares that range of each column that draws on the sequence, on all databases.
//! The risk stays on record until no number in it is held under two shard keys. That does not depend
//! on where rows are, so a move neither hides a repeat nor makes one.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use bucketry_core::alert::Alert;
use bucketry_core::config::{Config, Replicaset};
use bucketry_core::{Error, Result};
use bucketry_rpc::messages::{NumberPage, NumberRange, Risk};
use bucketry_rpc::rpc;
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{REQUEST_TIMEOUT, SCAN_TIMEOUT, Sequences};

const INTERVAL: Duration = Duration::from_secs(1);
/// A repeat is compared again until it is mended, so the pause is this many times as long as that takes.
const PAUSE_FACTOR: u32 = 20;
/// An alert's SQL renumbers this many runs on a database. The next alert has further ones.
const MOST_RUNS: usize = 100;

/// To a leader, which first forgets these risks.
#[derive(Serialize, Deserialize)]
pub(crate) struct GetRisks {
    pub cleared: Vec<Risk>,
}
rpc!(GetRisks => Vec<Risk>, "sequence_risks", Cluster, true);

/// Inclusive ranges in which each number that one database holds must give way.
#[derive(Clone, Default)]
struct Runs {
    ranges: Vec<(i64, i64)>,
    /// The database's latest number is in the last range.
    is_open: bool,
}

/// Adds each database's numbers up to `through`. The first database to hold one alone keeps it.
fn extend_runs(runs: &mut [Runs], pages: &[NumberPage], through: i64) {
    let mut first_keys = BTreeMap::new();
    for (runs, page) in runs.iter_mut().zip(pages) {
        for &(number, key) in page.numbers.iter().take_while(|(number, _)| *number <= through) {
            let repeats = *first_keys.entry(number).or_insert(key) != key || key.is_none();
            match runs.ranges.last_mut() {
                Some(last) if repeats && runs.is_open => last.1 = number,
                _ => runs.ranges.extend(repeats.then_some((number, number))),
            }
            runs.is_open = repeats;
        }
    }
}

/// Each column's range covers those of all its risks.
fn by_column<'a>(risks: impl Iterator<Item = &'a Risk>) -> Vec<NumberRange> {
    let mut columns = BTreeMap::new();
    for Risk { range, .. } in risks {
        let all = columns.entry((range.space, &range.column)).or_insert_with(|| range.clone());
        (all.low, all.high) = (all.low.min(range.low), all.high.max(range.high));
        all.is_hashed |= range.is_hashed;
    }
    columns.into_values().collect()
}

impl Sequences {
    pub(super) async fn watch_risks(&self) -> Infallible {
        loop {
            let began = Instant::now();
            let pause = match self.compare_risks().await {
                Ok(repeats) if repeats.is_empty() => INTERVAL,
                Ok(_) => began.elapsed() * PAUSE_FACTOR,
                Err(error) => {
                    tracing::debug!(%error, "the numbers at risk are compared again later");
                    began.elapsed()
                }
            };
            tokio::time::sleep(pause.max(INTERVAL)).await;
        }
    }

    /// Reflects every change to a sequence that came before it.
    pub(crate) async fn find_repeats(&self) -> Result<Vec<Alert>> {
        self.catalog.read().await?;
        // A failure has an alert of its own, and leaves its risks unsettled.
        self.check_sequences().await.ok();
        self.compare_risks().await
    }

    /// Returns no alert only if no risk is left.
    pub(super) async fn compare_risks(&self) -> Result<Vec<Alert>> {
        let mut repeats = self.repeats.lock().await;
        let config = self.member.setup().config.clone();
        let has_tables = config.attached_tables().next().is_some();
        let databases = Vec::from_iter(config.serving().filter(|_| has_tables));
        let risks = self.risks(&databases, Vec::new()).await?;
        let (mut found, mut failure, mut open) = (BTreeMap::new(), None, BTreeSet::new());
        for range in by_column(risks.iter()) {
            let column = (range.space, range.column.clone());
            let alert = match self.compare(&config, &databases, range).await {
                Ok(None) => continue,
                Ok(alert) => alert,
                Err(error) => {
                    failure = Some(error);
                    repeats.get(&column).cloned()
                }
            };
            open.insert(column.clone());
            found.extend(alert.map(|alert| (column, alert)));
        }
        *repeats = found;
        let alerts = Vec::from_iter(repeats.values().cloned());
        self.alerts.set("repeats", alerts.clone());

        let stays = |it: &&Risk| {
            !it.is_settled || open.contains(&(it.range.space, it.range.column.clone()))
        };
        let kept = BTreeSet::from_iter(risks.iter().filter(stays).map(|it| &it.id));
        let cleared = Vec::from_iter(risks.iter().filter(|it| !kept.contains(&it.id)).cloned());
        let left = if cleared.is_empty() { risks } else { self.risks(&databases, cleared).await? };
        if alerts.is_empty() && !left.is_empty() {
            let undivided = "a sequence has left its stride; see `bucketry status`";
            return Err(failure.unwrap_or_else(|| Error::unavailable(undivided)));
        }
        Ok(alerts)
    }

    async fn risks(&self, databases: &[&Replicaset], cleared: Vec<Risk>) -> Result<Vec<Risk>> {
        let limit = if cleared.is_empty() { REQUEST_TIMEOUT } else { SCAN_TIMEOUT };
        let get = GetRisks { cleared };
        let asked = databases.iter().map(|each| self.peers.try_ask(each, &get, limit));
        Ok(try_join_all(Vec::from_iter(asked)).await?.concat())
    }

    async fn compare(
        &self,
        config: &Config,
        databases: &[&Replicaset],
        mut range: NumberRange,
    ) -> Result<Option<Alert>> {
        let space = config.space(range.space).map_or("", |space| &space.name);
        let column = format!("{space}.{}", range.column);
        let (mut runs, mut is_whole) = (vec![Runs::default(); databases.len()], true);
        let pages = loop {
            let asked = databases.iter().map(|each| self.peers.try_ask(each, &range, SCAN_TIMEOUT));
            let pages = try_join_all(Vec::from_iter(asked)).await;
            let pages = pages.map_err(|error| error.within(format!("the numbers in {column}")))?;
            let read = BTreeSet::from_iter(pages.iter().flat_map(|page| &page.buckets));
            is_whole &= (1..=config.bucket_count).all(|bucket| read.contains(&bucket));
            let full = pages.iter().filter(|page| page.is_full);
            let through = full.filter_map(|page| Some(page.numbers.last()?.0)).min();
            let through = through.unwrap_or(range.high);
            extend_runs(&mut runs, &pages, through);
            if through >= range.high || runs.iter().any(|runs| runs.ranges.len() > MOST_RUNS) {
                break pages;
            }
            range.low = through + 1;
        };

        let mut steps = String::new();
        for ((database, runs), page) in databases.iter().zip(&runs).zip(&pages) {
            let ranges = runs.ranges.iter().take(MOST_RUNS);
            let ranges = Vec::from_iter(ranges.map(|(low, high)| format!("[{low},{high}]")));
            if !ranges.is_empty() {
                let (name, update, ranges) = (&database.name, &page.renumber, ranges.join(","));
                steps += &format!(
                    "-- on {name}\nBEGIN; SELECT bucketry.guard_all(); {update}::numeric <@ '{{{ranges}}}'::nummultirange; COMMIT;\n"
                );
            }
        }
        match (steps.is_empty(), is_whole) {
            (true, true) => Ok(None),
            (true, false) => Err(Error::unavailable(format!(
                "the numbers in {column} cannot be compared while a database lacks that column, or a bucket changes hands"
            ))),
            (false, _) => Ok(Some(Alert::new(
                "sequence_repeated",
                format!("rows of different shard keys hold the same number in {column}"),
                format!(
                    "renumber them with this SQL:\n{steps}-- or, to keep them, on every database: DELETE FROM bucketry._risk"
                ),
            ))),
        }
    }
}
