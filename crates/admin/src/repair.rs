//! Gives every bucket one owner again, after a replicaset came back from an old copy.
//!
//! The steps for a bucket are planned from its records on all replicasets. Each step is a
//! compare-and-set on the record that the plan saw, so a repair that races a move stops there and
//! plans again.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use bucketry_core::config::Config;
use bucketry_core::placement::{self, BucketRecords};
use bucketry_core::ranges::BucketRanges;
use bucketry_core::record::{BucketState, Record};
use bucketry_core::{BucketId, CATALOG_BUCKET, Error, ReplicasetId, Result};
use bucketry_rpc::messages::{RepairAction, RepairBucket, Sizes};
use bucketry_tasks::Backoff;
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use crate::problems::{confirmed, is_unconfirmable};
use crate::survey::group;
use crate::{Admin, name_of};

const REPAIRS_AT_ONCE: usize = 32;

/// What a repair does to a bucket on one replicaset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RepairKind {
    /// Deletes a copy, since another replicaset serves a newer one.
    DiscardStaleCopy,
    /// Serves the newest copy that is left. Later writes are lost.
    ServeOldCopy,
    /// Creates the bucket empty, since no copy is left. Its rows are lost.
    RecreateEmpty,
}

/// One part of a repair. It displays as its description.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Repair {
    /// What is done.
    pub kind: RepairKind,
    /// To which buckets; 0 is the catalog.
    pub buckets: BucketRanges,
    /// On which replicaset.
    pub replicaset: String,
    /// The same for people, with what is lost.
    pub description: String,
}

impl fmt::Display for Repair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct RepairStep {
    at: ReplicasetId,
    old: Option<Record>,
    action: RepairAction,
}

impl RepairStep {
    fn kind(&self) -> Option<RepairKind> {
        match (self.action, self.old.map(|old| old.state)) {
            (RepairAction::MarkStale, _) => None,
            (RepairAction::Discard(_), _) => Some(RepairKind::DiscardStaleCopy),
            (RepairAction::Adopt(_), None | Some(BucketState::Gone)) => {
                Some(RepairKind::RecreateEmpty)
            }
            (RepairAction::Adopt(_), _) => Some(RepairKind::ServeOldCopy),
        }
    }
}

/// Plans the steps that repair a bucket, in order. Copies stop serving first and are deleted last,
/// so a repair that is cut short leaves no second owner and loses nothing. It returns `None` if the
/// bucket has to wait.
fn plan_bucket(
    bucket: BucketId,
    records: &BucketRecords,
    replicasets: &[ReplicasetId],
) -> Option<Vec<RepairStep>> {
    use BucketState::*;
    if records.values().any(|record| record.state == Sending) {
        return None;
    }
    let current = |id: &ReplicasetId| !records.values().any(|r| records[id].is_superseded_by(r));
    let kept = placement::owner(records).filter(current);
    let (mut records, mut steps) = (records.clone(), Vec::new());
    for (&at, record) in records.iter_mut().filter(|(id, r)| r.is_owned() && Some(**id) != kept) {
        steps.push(RepairStep { at, old: Some(*record), action: RepairAction::MarkStale });
        *record = record.becoming(Stale);
    }
    let owner = match kept {
        Some(owner) => owner,
        None => {
            // Without its catalog a cluster cannot be made whole by an empty one.
            let empty = || empty_target(&records, replicasets).filter(|_| bucket != CATALOG_BUCKET);
            let at = newest_copy(&records).or_else(empty)?;
            let top = records.values().map(|record| record.generation).max().unwrap_or(0);
            let action = RepairAction::Adopt(top.saturating_add(1));
            steps.push(RepairStep { at, old: records.get(&at).copied(), action });
            at
        }
    };
    let is_stale = |record: &Record| record.state == Stale || is_unconfirmable(record, &records);
    let stale = records.iter().filter(|(id, record)| is_stale(record) && **id != owner);
    steps.extend(stale.map(|(&at, r)| RepairStep {
        at,
        old: Some(*r),
        action: RepairAction::Discard(owner),
    }));
    Some(steps)
}

/// Finds the newest copy. Within a generation, the source's is older than the target's.
fn newest_copy(records: &BucketRecords) -> Option<ReplicasetId> {
    use BucketState::*;
    let copies = records.iter().filter(|(_, record)| matches!(record.state, Stale | Sent));
    copies.max_by_key(|(_, r)| (r.generation, r.state == Stale && r.peer != 0)).map(|(id, _)| *id)
}

/// Where the bucket was last sent, if it can start empty there; or else anywhere that it can.
fn empty_target(records: &BucketRecords, replicasets: &[ReplicasetId]) -> Option<ReplicasetId> {
    let last = records.values().max_by_key(|record| record.generation).map(|record| record.peer);
    let free = |id: &ReplicasetId| records.get(id).is_none_or(|r| r.state == BucketState::Gone);
    last.filter(|id| replicasets.contains(id))
        .into_iter()
        .chain(replicasets.iter().copied())
        .find(free)
}

fn describe(config: &Config, steps: &[(BucketId, RepairStep)]) -> Vec<Repair> {
    let steps = steps.iter().filter_map(|(bucket, step)| Some(((step.kind()?, step.at), *bucket)));
    let repair = |((kind, at), buckets): (_, BucketRanges)| {
        let (replicaset, which) = (name_of(config, at), buckets.named());
        let description = match kind {
            RepairKind::DiscardStaleCopy => format!(
                "{which}: delete the stale copy on {replicaset}, with any writes that it took \
                 after the restore; a newer copy is served"
            ),
            RepairKind::ServeOldCopy => format!(
                "{which}: serve the old copy on {replicaset}; writes since that copy are lost"
            ),
            RepairKind::RecreateEmpty => {
                format!(
                    "{which}: recreate empty on {replicaset}; no copy is left, all rows are lost"
                )
            }
        };
        Repair { kind, buckets, replicaset, description }
    };
    group(steps).map(repair).collect()
}

/// For each bucket in need of repair, its steps, unless it has to wait.
type RepairPlan = BTreeMap<BucketId, Option<Vec<RepairStep>>>;

impl Admin {
    /// The dry run: what [`repair`](Self::repair) would do, and what that would lose.
    pub async fn plan_repair(&self) -> Result<Vec<Repair>> {
        let mut steps = Vec::new();
        for (bucket, planned) in self.plan_steps().await? {
            steps.extend(planned.into_iter().flatten().map(|step| (bucket, step)));
        }
        Ok(describe(&self.routing.config(), &steps))
    }

    /// Repairs lost, doubled and stale buckets, and returns what it did. This cannot be undone.
    ///
    /// The newest copy of each bucket is kept. Every replicaset must have a leader.
    pub async fn repair(&self) -> Result<Vec<Repair>> {
        let (mut backoff, mut deadline) = (Backoff::from_millis(5, 500), self.deadline());
        let mut done = Vec::new();
        loop {
            let plan = self.plan_steps().await?;
            let left: BucketRanges = plan.keys().copied().collect();
            let repairs = describe(&self.routing.config(), &done);
            if left.is_empty() {
                return Ok(repairs);
            }
            if !backoff.pause_before(deadline).await {
                let done: String =
                    repairs.iter().map(|repair| format!("\ndone: {repair}")).collect();
                return Err(Error::blocked(format!(
                    "cannot repair {} yet; let moves and clean-up end, or if it is bucket 0, \
                     restore the replicaset that held the catalog{done}",
                    left.named()
                )));
            }
            let taken: Vec<_> = stream::iter(plan)
                .map(|(bucket, steps)| self.apply(bucket, steps.unwrap_or_default()))
                .buffer_unordered(REPAIRS_AT_ONCE)
                .try_concat()
                .await?;
            if !taken.is_empty() {
                deadline = self.deadline();
            }
            done.extend(taken);
        }
    }

    async fn plan_steps(&self) -> Result<RepairPlan> {
        let survey = self.survey_leaders(Sizes::Omit).await?;
        if let Some(silent) = survey.leaderless().next() {
            return Err(Error::blocked(format!(
                "no leader of {} answers, and it may hold the newest copies; bring it back first",
                silent.replicaset.name
            )));
        }
        let mut records = survey.records();
        let findings =
            confirmed(&self.routing, &survey, &mut records, Sizes::Omit, self.survey_timeout())
                .await?;
        let buckets: BTreeSet<_> = findings.iter().map(|(.., bucket)| *bucket).collect();
        let replicasets: Vec<_> = survey.config.replicasets.iter().map(|r| r.id).collect();
        let plan_one =
            |at: BucketId| Some((at, plan_bucket(at, records.get(at as usize)?, &replicasets)));
        Ok(buckets.into_iter().filter_map(plan_one).collect())
    }

    /// Takes steps until one finds its record changed, and returns those taken.
    async fn apply(
        &self,
        bucket: BucketId,
        steps: Vec<RepairStep>,
    ) -> Result<Vec<(BucketId, RepairStep)>> {
        let mut taken = Vec::new();
        for step in steps {
            let request = RepairBucket { bucket, old: step.old, action: step.action };
            if !self.routing.to_replicaset(step.at, &request, self.deadline()).await? {
                break;
            }
            taken.push((bucket, step));
        }
        Ok(taken)
    }
}

#[cfg(test)]
mod tests {
    use BucketState::*;
    use RepairAction::*;

    use super::*;
    use crate::problems::tests::records;

    fn actions(all: &[(u32, BucketState, u64, u32)]) -> Option<Vec<(u32, RepairAction)>> {
        let steps = plan_bucket(7, &records(all), &[1, 2, 3])?;
        Some(steps.iter().map(|step| (step.at, step.action)).collect())
    }

    #[test]
    fn of_two_owners_the_newer_is_kept() {
        let expected = Some(vec![(1, MarkStale), (1, Discard(2))]);
        assert_eq!(actions(&[(1, Active, 1, 0), (2, Active, 2, 1)]), expected);
        // Restored in the middle of a move, which it then aborted.
        assert_eq!(actions(&[(1, Active, 2, 0), (2, Active, 2, 1)]), expected);
        assert_eq!(actions(&[(1, Sent, 2, 2), (3, Active, 3, 2)]), Some(vec![(1, Discard(3))]));
    }

    #[test]
    fn the_newest_copy_is_served_before_any_other_is_deleted() {
        assert_eq!(
            actions(&[(1, Active, 1, 0), (2, Sent, 3, 3)]),
            Some(vec![(1, MarkStale), (2, Adopt(4)), (1, Discard(2))])
        );
        assert_eq!(actions(&[(1, Stale, 1, 0), (2, Gone, 3, 1)]), Some(vec![(1, Adopt(4))]));
    }

    #[test]
    fn a_bucket_with_no_copy_is_recreated_where_it_went_and_called_empty() {
        let steps = plan_bucket(7, &records(&[(1, Gone, 2, 3)]), &[1, 2, 3]).unwrap();
        assert_eq!(steps, [RepairStep { at: 3, old: None, action: Adopt(3) }]);
        let repairs = describe(&Config::default(), &[(7, steps[0])]);
        assert!(repairs[0].description.contains("all rows are lost"), "{repairs:?}");
    }

    #[test]
    fn a_moving_bucket_waits_and_the_catalog_is_never_recreated_empty() {
        assert_eq!(actions(&[(1, Sending, 2, 3), (2, Active, 4, 1)]), None);
        assert_eq!(plan_bucket(CATALOG_BUCKET, &records(&[(1, Gone, 2, 2)]), &[1, 2]), None);
    }
}
