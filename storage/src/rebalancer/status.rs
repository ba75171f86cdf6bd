//! Reports what the rebalancer has left to do, and what blocks it.

use std::collections::BTreeSet;
use std::sync::Arc;

use bucketry_core::alert::Alert;
use bucketry_core::config::{BalanceBy, Config, Replicaset};
use bucketry_core::record::BucketState;
use bucketry_core::{BucketId, CATALOG_BUCKET, Result};
use bucketry_rpc::messages::{Blocker, GetRebalanceStatus, RebalanceStatus};

use super::planner::MovePlan;
use super::{LayoutSurvey, Rebalancer};
use crate::catalog::edit::{check_weight, replicaset_mut};
use crate::member::{MOVE_PROGRESS, is_joining};

// These say how many milliseconds a waiting command tolerates a blocker.
/// Only an operator can remove the blocker.
const NONE: u64 = 0;
/// The blocked step is retried, and may succeed.
const SHORT: u64 = 10_000;
/// A member may be restarting.
const LONG: u64 = 30_000;

fn blocker(tolerance_ms: u64, code: &str, cause: String, remedy: &str) -> Blocker {
    Blocker { alert: Alert::new(code, cause, remedy), tolerance_ms }
}

fn listed(buckets: &BTreeSet<BucketId>) -> String {
    let first: Vec<_> = buckets.iter().take(10).map(BucketId::to_string).collect();
    match buckets.len() - first.len() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

impl Rebalancer {
    pub(crate) async fn status(&self, get: GetRebalanceStatus) -> Result<RebalanceStatus> {
        let mut config = Config::clone(&*self.catalog.read().await?);
        let mut threshold = self.threshold(&config);
        for (name, weight) in &get.weights {
            let replicaset = replicaset_mut(&mut config, name)?;
            replicaset.weight = check_weight(*weight)?;
            (config.layout, threshold) = (config.version + 1, config.rebalancer.threshold);
        }
        let survey = LayoutSurvey::take(&self.peers, Arc::new(config), get.sizes).await;
        let plan = survey.plan(threshold);
        let unsettled = survey.records().filter(|(.., record)| record.is_unsettled());
        let mut unsettled: BTreeSet<_> = unsettled.map(|(_, bucket, _)| bucket).collect();
        unsettled.extend(survey.leads().flat_map(|(_, lead)| &lead.moves).map(|each| each.bucket));
        unsettled.extend(survey.superseded().map(|(_, bucket, _)| bucket));
        unsettled.extend(survey.catalog_route().map(|_| CATALOG_BUCKET));

        let mut blockers = self.transient_blockers(&survey, &plan);
        if blockers.is_empty() && !survey.unowned().is_empty() {
            // A whole move fits between two reports, but not between those of two surveys.
            let again = LayoutSurvey::take(&self.peers, survey.config.clone(), false).await;
            let lost = &survey.unowned() & &again.unowned();
            let cause = format!("no replicaset owns bucket {}", listed(&lost));
            let remedy = "run `bucketry check`, then `check --repair`";
            blockers
                .extend((!lost.is_empty()).then(|| blocker(SHORT, "bucket_lost", cause, remedy)));
            unsettled.extend(&survey.unowned() - &lost);
        }
        let has_work =
            !plan.moves.is_empty() || !plan.delayed.is_empty() || survey.catalog_route().is_some();
        if has_work && survey.config.rebalancer.paused {
            let cause =
                format!("the rebalancer is paused, with {} buckets to move", plan.moves.len());
            let remedy = "run `bucketry rebalance resume`";
            blockers.push(blocker(NONE, "rebalancer_paused", cause, remedy));
        } else if has_work && get.weights.is_empty() {
            self.wakeup.notify_one();
        } else if unsettled.is_empty() && blockers.is_empty() {
            let draining = survey.config.replicasets.iter().filter(|each| each.weight == 0.0);
            blockers.extend(draining.filter_map(|each| undrained(&survey, each)));
        }
        let reports = survey.reports.values().flatten();
        Ok(RebalanceStatus {
            version: survey.config.version,
            unsettled: unsettled.len() as u32
                + u32::from(unsettled.is_empty() && !plan.delayed.is_empty()),
            progress: reports.filter_map(|report| report.counters.get(MOVE_PROGRESS)).sum(),
            moves: plan.moves,
            blockers,
        })
    }

    /// Lists the blockers that may pass by themselves.
    fn transient_blockers(&self, survey: &LayoutSurvey, plan: &MovePlan) -> Vec<Blocker> {
        let (config, mut found) = (&survey.config, Vec::new());
        let name_of = |id| config.name_of(id).unwrap_or("a removed replicaset");
        for (&id, report) in &survey.reports {
            let name = name_of(id);
            let report = match report {
                Ok(report) => report,
                Err(error) => {
                    let cause = format!("replicaset {name} is down: {error}");
                    found.push(blocker(LONG, "replicaset_down", cause, "bring its members back"));
                    continue;
                }
            };
            if config.replicaset(id).is_some_and(is_joining) {
                let cause = format!("replicaset {name} is still being taken in");
                found.push(blocker(LONG, "replicaset_forming", cause, "start all of its members"));
            }
            for alert in &report.alerts {
                let tolerance_ms = match alert.code.as_str() {
                    "cleanup_failed" => SHORT,
                    "move_unsettled" => LONG,
                    _ => continue,
                };
                found.push(Blocker { alert: alert.clone(), tolerance_ms });
            }
        }
        let retried = "mend the cause; the move is tried again";
        for (id, lead) in survey.leads() {
            let gives = plan.delayed.contains(&id)
                || plan.moves.iter().any(|planned| planned.from == id)
                || survey.catalog_route().is_some_and(|(from, _)| from == id);
            let retries = |bucket| lead.moves.iter().any(|running| running.bucket == bucket);
            if let Some(failed) = lead.failed_moves.iter().find(|s| gives || retries(s.bucket)) {
                let (bucket, why) = (failed.bucket, &failed.cause);
                let cause = format!("bucket {bucket} cannot leave {}: {why}", name_of(id));
                found.push(blocker(SHORT, "move_blocked", cause, retried));
            }
            let mut held_up = lead.moves.iter().filter(|running| running.phase == "handing_over");
            if let Some((bucket, why)) =
                held_up.find_map(|m| Some((m.bucket, m.last_error.as_ref()?)))
            {
                let cause = format!("bucket {bucket} waits to leave {}: {why}", name_of(id));
                found.push(blocker(LONG, "move_blocked", cause, "end what holds it up"));
            }
        }
        for ((from, to), error) in self.failed_directions.lock().iter() {
            let cause = format!("{} cannot send to {}: {error}", name_of(*from), name_of(*to));
            let wait_ms = if error.clone().repeatable().is_transient() { LONG } else { SHORT };
            found.push(blocker(wait_ms, "move_blocked", cause, retried));
        }
        for (id, error) in self.refusals.lock().iter().filter(|(_, error)| !error.is_transient()) {
            let cause = format!("{} cannot take the latest config: {error}", name_of(*id));
            let remedy = "mend the cause; it is pushed again";
            found.push(blocker(SHORT, "config_refused", cause, remedy));
        }
        found
    }
}

/// Why a replicaset of weight 0 keeps buckets, once all that can move has. Those that an operator
/// has put there since the last change of the layout are meant to stay.
fn undrained(survey: &LayoutSurvey, replicaset: &Replicaset) -> Option<Blocker> {
    let kept = survey.records().filter(|(holder, bucket, record)| {
        let placed = record.placed == survey.config.layout && !record.pinned
            || survey.config.dedicated.contains(&(*bucket, *holder));
        *holder == replicaset.id && record.state == BucketState::Active && !placed
    });
    let (pinned, others): (Vec<_>, Vec<_>) = kept.partition(|(.., record)| record.pinned);
    let pinned: BTreeSet<_> = pinned.into_iter().map(|(_, bucket, _)| bucket).collect();
    let (why, remedy) = match (replicaset.locked, pinned.is_empty(), others.is_empty()) {
        (_, true, true) => return None,
        (true, ..) => ("is locked".to_owned(), "unlock it"),
        (_, false, _) => (
            format!("keeps pinned bucket {}", listed(&pinned)),
            "unpin what should move, or keep it there with `bucketry replicaset dedicate`",
        ),
        _ if survey.config.rebalancer.balance_by == BalanceBy::Load => (
            "no other is unlocked, whole, and under four fifths of its disks".to_owned(),
            "make room on another replicaset, or set `balance-by buckets`",
        ),
        _ => (
            "has nowhere to send its buckets".to_owned(),
            "unlock another replicaset, or raise its weight",
        ),
    };
    let cause = format!("replicaset {} has weight 0 but {why}", replicaset.name);
    Some(blocker(NONE, "drain_blocked", cause, remedy))
}
