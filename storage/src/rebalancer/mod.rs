//! The coordinator: on the leader that owns bucket 0, it keeps every replicaset's config current
//! and carries out the planner's moves.

mod outlook;
pub mod planner;
mod survey;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bucketry_core::config::{BalanceBy, Config, Phase};
use bucketry_core::record::BucketState;
use bucketry_core::{BucketId, CATALOG_BUCKET, Error, ReplicasetId, Result};
use bucketry_rpc::messages::{GetSetup, PlannedMove, RepairAction, RepairBucket};
use bucketry_tasks::Backoff;
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use survey::Survey;
use tokio::sync::Notify;

use crate::moves::SendBuckets;
use crate::term::Term;

/// How often an idle coordinator looks for stale copies and imbalance.
const IDLE: Duration = Duration::from_secs(2);
const ASKING: Duration = Duration::from_secs(2);
/// A lot may take as long as its largest bucket. Past this, the next survey tells what became of it.
const LOT_LIMIT: Duration = Duration::from_secs(600);
const LARGEST_LOT: usize = 32;

type Way = (ReplicasetId, ReplicasetId);

#[derive(Default)]
pub(crate) struct Coordinator {
    /// Held while a replicaset is added or removed.
    pub topology: tokio::sync::Mutex<()>,
    wakeup: Notify,
    /// Once past the threshold, a rebalance by count goes on until it is exact.
    converging: AtomicBool,
    /// Why the last lot on a way could not start.
    closed_ways: Mutex<BTreeMap<Way, Error>>,
    /// Why a replicaset has yet to take the config.
    refusals: Mutex<BTreeMap<ReplicasetId, Error>>,
}

impl Coordinator {
    pub(crate) fn wake(&self) {
        self.wakeup.notify_one();
    }

    fn threshold(&self, config: &Config) -> f64 {
        let exact =
            self.converging.load(Relaxed) && config.rebalancer.balance_by == BalanceBy::Buckets;
        if exact { 0.0 } else { config.rebalancer.threshold }
    }
}

/// How many buckets may move under a plan that was made for `planned`: none, once it is out of date.
fn limit_on_moves(planned: &Config, latest: &Config) -> usize {
    if latest.version <= planned.version {
        return planned.rebalancer.max_moves as usize;
    }
    let mut but_for_limits = Config { version: planned.version, ..latest.clone() };
    but_for_limits.rebalancer.max_moves = planned.rebalancer.max_moves;
    but_for_limits.rebalancer.bytes_per_second = planned.rebalancer.bytes_per_second;
    if but_for_limits == *planned { latest.rebalancer.max_moves as usize } else { 0 }
}

enum Round {
    Settled,
    Moved,
    /// There is work that cannot be done just now.
    Stuck,
}

impl Term {
    pub(crate) async fn coordinate_when_owner(self: &Arc<Self>) {
        let mut lead = self.member.state.catalog_lead.subscribe();
        while lead.wait_for(Option::is_some).await.is_ok() {
            tokio::select! {
                biased;
                _ = lead.wait_for(Option::is_none) => {}
                () = self.coordinate() => {}
                never = self.watch_sequences() => match never {},
            }
            self.member.set_alerts("sequences", Vec::new());
        }
    }

    async fn coordinate(self: &Arc<Self>) {
        let stuck = Backoff::from_millis(10, 500);
        let mut backoff = stuck;
        loop {
            let pause = match self.round().await {
                Ok(Round::Moved) => Duration::ZERO,
                Ok(Round::Settled) => IDLE,
                Ok(Round::Stuck) => backoff.step(),
                Err(error) => {
                    tracing::debug!(%error, "the coordinator tries again");
                    backoff.step()
                }
            };
            if pause.is_zero() || pause == IDLE {
                backoff = stuck;
            }
            tokio::time::timeout(pause, self.coordinator.wakeup.notified()).await.ok();
        }
    }

    async fn round(self: &Arc<Self>) -> Result<Round> {
        let unfinished = self.finish_topology_changes().await;
        let survey = Survey::take(&self.member, self.catalog().await?, false).await;
        self.spread_config(&survey).await?;
        self.stop_stale_copies(&survey).await;
        let leads: Vec<_> = survey.leads().map(|(_, lead)| lead).collect();
        self.raise_format(&survey.config, &leads).await?;
        self.follow_renames(&survey.config, &leads).await?;
        let plan = survey.plan(self.coordinator.threshold(&survey.config));
        let in_flight = survey.records().filter(|(.., r)| r.state == BucketState::Sending).count();
        let mut moves = plan.moves;
        let done = moves.is_empty() && plan.delayed.is_empty();
        if !done || in_flight == 0 {
            self.coordinator.converging.store(!done && !survey.config.rebalancer.paused, Relaxed);
        }
        if moves.is_empty() && in_flight == 0 {
            let last = |(from, to)| PlannedMove { bucket: CATALOG_BUCKET, from, to, bytes: 0 };
            moves.extend(survey.catalog_route().map(last));
        }
        let is_planned = |way: &Way| moves.iter().any(|planned| (planned.from, planned.to) == *way);
        self.coordinator.closed_ways.lock().retain(|way, _| is_planned(way));
        if survey.config.rebalancer.paused || moves.is_empty() {
            let waiting = !plan.delayed.is_empty() || in_flight > 0 || unfinished.is_err();
            return Ok(if waiting { Round::Stuck } else { Round::Settled });
        }
        self.prompt_division(&survey.config).await;
        let moved = self.dispatch(&survey.config, &moves, in_flight).await;
        Ok(if moved > 0 { Round::Moved } else { Round::Stuck })
    }

    /// Unless a request is at work on them.
    async fn finish_topology_changes(self: &Arc<Self>) -> Result<()> {
        let busy = |_| Error::unavailable("a replicaset is being added or removed");
        let _topology = self.coordinator.topology.try_lock().map_err(busy)?;
        let config = self.catalog().await?;
        if config.replicasets.iter().any(|replicaset| replicaset.phase == Phase::Leaving) {
            self.reopen_leaving().await?;
        }
        self.form_pending(&config).await
    }

    /// Pushes the config to those that lack it. If one has a newer, the catalog was restored from
    /// an old copy, and takes that instead.
    async fn spread_config(self: &Arc<Self>, survey: &Survey) -> Result<()> {
        let config = &survey.config;
        let version = |id| survey.reports.get(&id)?.as_ref().ok().map(|report| report.version);
        let newest = config.replicasets.iter().max_by_key(|each| version(each.id));
        if let Some(ahead) = newest.filter(|each| version(each.id) > Some(config.version)) {
            let get = GetSetup { known: config.version, wait_ms: 0 };
            let setup = self.member.neighbours.ask(ahead, &get, ASKING).await?;
            self.adopt(setup.map(|setup| setup.config.clone())).await?;
            return Err(Error::unavailable("the config changed during the survey"));
        }
        let behind = config
            .replicasets
            .iter()
            .filter(|each| version(each.id).is_some_and(|v| v < config.version));
        let push = |each| async move { Some((each, self.member.push(each, config).await.err()?)) };
        let refusals = join_all(behind.map(push)).await.into_iter().flatten();
        *self.coordinator.refusals.lock() =
            refusals.map(|(each, error)| (each.id, error)).collect();
        Ok(())
    }

    /// The compare-and-set fails where the bucket has merely moved since its report.
    async fn stop_stale_copies(&self, survey: &Survey) {
        let mark = |(holder, bucket, record)| async move {
            let repair =
                RepairBucket { bucket, old: Some(record), action: RepairAction::MarkStale };
            let holder = survey.config.replicaset(holder)?;
            self.member.neighbours.try_ask(holder, &repair, ASKING).await.ok()
        };
        let marks: Vec<_> = survey.superseded().map(mark).collect();
        futures::stream::iter(marks).buffer_unordered(64).count().await;
    }

    /// Keeps as many buckets moving as the limit allows, over all ways in turn, until the plan is
    /// done or more than that limit changes. Returns how many arrived.
    async fn dispatch(&self, config: &Config, moves: &[PlannedMove], mut moving: usize) -> usize {
        let mut by_way = BTreeMap::<Way, Vec<BucketId>>::new();
        moves.iter().for_each(|m| by_way.entry((m.from, m.to)).or_default().push(m.bucket));
        let mut setups = self.member.engine.setup().clone();
        let mut queue: VecDeque<_> = by_way.into_iter().collect();
        let (mut running, mut moved) = (FuturesUnordered::new(), 0);
        loop {
            let limit = limit_on_moves(config, &setups.borrow_and_update().config);
            let lot_size = (limit / 4).clamp(1, LARGEST_LOT);
            while moving + lot_size <= limit
                && let Some((way, mut buckets)) = queue.pop_front()
            {
                let lot = buckets.split_off(buckets.len().saturating_sub(lot_size));
                queue.extend((!buckets.is_empty()).then_some((way, buckets)));
                moving += lot.len();
                running.push(self.order_lot(config, way, lot));
            }
            let ended = tokio::select! {
                biased;
                ended = running.next() => ended,
                Ok(()) = setups.changed() => continue,
            };
            let Some((way, size, outcome)) = ended else { return moved };
            moving -= size;
            let mut closed = self.coordinator.closed_ways.lock();
            match outcome {
                Ok(arrived) => {
                    moved += arrived;
                    closed.remove(&way);
                }
                Err(error) => {
                    queue.retain(|(other, _)| *other != way);
                    closed.insert(way, error);
                }
            }
        }
    }

    async fn order_lot(
        &self,
        config: &Config,
        way: Way,
        buckets: Vec<BucketId>,
    ) -> (Way, usize, Result<usize>) {
        let order = SendBuckets { to: way.1, buckets, version: config.version };
        let outcome = match config.replicaset(way.0) {
            Some(source) => self.member.neighbours.try_ask(source, &order, LOT_LIMIT).await,
            None => Ok(0),
        };
        (way, order.buckets.len(), outcome)
    }
}
