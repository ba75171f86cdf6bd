//! Finds where a feed starts: at a cursor, at the cursor saved under its name, or at the present.

use std::collections::BTreeSet;

use bucketry_core::config::{Config, Phase};
use bucketry_core::{BucketId, Error, ReplicasetId, Result, limits};
use bucketry_router::Router;
use bucketry_tasks::Backoff;

use super::feed::Feed;
use super::named::NamedFeed;
use crate::Cursor;
use crate::log_ends::{end_positions, ends_without, latest_config};
use crate::merge::{Filter, Merge, MergeState, Positions, SnapshotMode, gap};
use crate::saved::SavedFeed;

/// Says what a [`Feed`] should give. By default: every change from now on, for ever.
#[derive(Clone, Debug)]
#[must_use]
pub struct FeedBuilder {
    pub(super) router: Router,
    spaces: Option<BTreeSet<String>>,
    buckets: Option<Vec<BucketId>>,
    pub(super) name: Option<String>,
    pub(super) cursor: Option<Cursor>,
    pub(super) scanning: Option<SnapshotMode>,
    pub(super) follows: bool,
    /// A feed that does not follow ends at these positions, or else at the logs' ends as it starts.
    until: Option<Positions>,
    /// Replicasets that a new feed leaves out, with their buckets.
    without: BTreeSet<ReplicasetId>,
    internal: bool,
    /// The consumer stores a cursor with its own state, so it has no event beyond that.
    keeps_cursor: bool,
    /// The feed starts afresh, even if a cursor is saved under its name.
    pub(super) restarts: bool,
}

impl Feed {
    /// Describes a feed of the router's cluster.
    pub fn builder(router: &Router) -> FeedBuilder {
        FeedBuilder {
            router: router.clone(),
            spaces: None,
            buckets: None,
            name: None,
            cursor: None,
            scanning: None,
            follows: true,
            until: None,
            without: BTreeSet::new(),
            internal: false,
            keeps_cursor: false,
            restarts: false,
        }
    }
}

impl FeedBuilder {
    /// Only these spaces. They must exist when the feed first starts.
    pub fn spaces(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.spaces.get_or_insert_default().extend(names.into_iter().map(Into::into));
        self
    }

    /// Only these buckets, so that several consumers can share the work.
    pub fn buckets(mut self, buckets: impl IntoIterator<Item = BucketId>) -> Self {
        let most = limits::BUCKETS as usize + 1;
        self.buckets.get_or_insert_default().extend(buckets.into_iter().take(most));
        self
    }

    /// Begins with every existing row. A feed that resumes goes on as it first began.
    pub fn snapshot(mut self) -> Self {
        self.scanning = Some(SnapshotMode::Exact);
        self
    }

    /// Keeps the cursor in the cluster under this name, and the history that it has yet to read.
    /// The feed resumes from its last [`ack`](Feed::ack), and shuts out any earlier consumer.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Goes on from a [`cursor`](Feed::cursor), with its filters; `None` starts afresh. It takes
    /// the place of the one that a name keeps.
    pub fn resume(mut self, cursor: impl Into<Option<Cursor>>) -> Self {
        (self.cursor, self.keeps_cursor) = (cursor.into(), true);
        self
    }

    /// Ends the stream once it has given the changes made before it started, or with a snapshot
    /// before that was complete. A replicaset that stays down is then an error.
    pub fn once(mut self) -> Self {
        self.follows = false;
        self
    }

    /// Fixes the feed's starting point. Every change committed after this returns will be given.
    ///
    /// A new feed needs an answer from every replicaset.
    pub async fn start(mut self) -> Result<Feed> {
        let config = latest_config(&self.router).await?;
        let mut filter = self.filter(&config)?;
        let mut named = None;
        let mut cursor = self.cursor.take();
        if let Some(name) = &self.name {
            // A start that is refused must neither leave holds nor shut out a consumer.
            limits::check_name("feed", name)?;
            let found = SavedFeed::find(&self.router, name).await?;
            let stored = found.as_ref().map(|saved| saved.cursor()).transpose()?.flatten();
            let stored = stored.filter(|_| !self.restarts);
            check(&config, &filter, cursor.as_ref().or(stored.as_ref()))?;
            await_init(&self.router).await?;
            let (claimed, stored) = NamedFeed::claim(&self.router, name, found).await?;
            (named, cursor) = (Some(claimed), choose(cursor, stored.filter(|_| !self.restarts)));
        }
        check(&config, &filter, cursor.as_ref())?;
        if let Some(Cursor(state)) = cursor.as_mut().filter(|_| !self.keeps_cursor) {
            state.expect_unacknowledged_rows();
        }
        let is_new = cursor.is_none();
        let (state, until) = match cursor {
            Some(Cursor(state)) if self.follows || self.until.is_some() => (state, self.until),
            Some(Cursor(state)) => {
                let ends = end_positions(&self.router).await?;
                check_within(&config, &state.positions(), &ends)?;
                (state, Some(ends))
            }
            None => {
                let logs = ends_without(&self.router, &self.without).await?;
                if !self.without.is_empty() {
                    filter.buckets = Some(logs.buckets());
                }
                // Changes below the floors are dropped, so every space that they can be in must
                // be part of the snapshot.
                let newest = latest_config(&self.router).await?;
                let mut state = MergeState::at(&newest, &logs.0, filter, self.scanning);
                state.closed.extend(self.without);
                state.last_event = fastrand::u64(..);
                let positions = state.positions();
                (state, Some(positions))
            }
        };
        let is_scanning = state.is_scanning();
        let mut merge = Merge::new(state, self.follows);
        if let Some(until) = until.filter(|_| !is_scanning && merge.ask_for_ends()) {
            merge.offer_ends(until);
        }
        if let Some(named) = named.as_mut().filter(|_| is_new) {
            named.acknowledge(&merge).await?;
        }
        Ok(Feed::new(&self.router, merge, named))
    }

    fn filter(&self, config: &Config) -> Result<Filter> {
        self.buckets.iter().flatten().try_for_each(|bucket| config.check_bucket(*bucket))?;
        let buckets = self.buckets.as_ref().map(|buckets| buckets.iter().copied().collect());
        Ok(Filter { spaces: self.spaces.clone(), buckets, internal: self.internal })
    }
}

#[doc(hidden)]
impl FeedBuilder {
    pub fn overlapping_snapshot(mut self) -> Self {
        self.scanning = Some(SnapshotMode::Overlapping);
        self
    }

    pub fn with_internal_spaces(mut self) -> Self {
        self.internal = true;
        self
    }

    pub fn until(mut self, ends: Positions) -> Self {
        self.until = Some(ends);
        self.once()
    }

    pub fn without(mut self, replicasets: BTreeSet<ReplicasetId>) -> Self {
        self.without = replicasets;
        self
    }
}

/// Waits for the end of `init`, during which a replicaset takes writes but gets no new hold.
async fn await_init(router: &Router) -> Result<()> {
    let is_initializing =
        |phase: &Phase| matches!(phase, Phase::Joining(buckets) if !buckets.is_empty());
    let (deadline, mut backoff) = (router.deadline(), Backoff::from_millis(5, 200));
    while router.inner().config().replicasets.iter().any(|it| is_initializing(&it.phase)) {
        if !backoff.pause_before(deadline).await {
            return Err(Error::unavailable("the cluster is being initialized; try again"));
        }
        latest_config(router).await?;
    }
    Ok(())
}

/// Picks the consumer's cursor, unless the saved one is at the same event. The saved cursor and the
/// holds advance past traffic that makes no event, so the logs may no longer reach back to the
/// consumer's.
fn choose(own: Option<Cursor>, stored: Option<Cursor>) -> Option<Cursor> {
    match (own, stored) {
        (Some(own), Some(stored)) if own.0.last_event == stored.0.last_event => Some(stored),
        (own, stored) => own.or(stored),
    }
}

/// Refuses a cursor that is beyond the end of a log. A feed that does not follow would never read
/// that log, and so would not notice the rollback.
fn check_within(config: &Config, cursor: &Positions, ends: &Positions) -> Result<()> {
    let Some((log, _)) = ends.iter().find(|(log, end)| cursor.get(log) > Some(end)) else {
        return Ok(());
    };
    let name = config.name_of(*log).unwrap_or_default();
    Err(gap(format!("the log of {name} was rolled back")))
}

fn check(config: &Config, filter: &Filter, cursor: Option<&Cursor>) -> Result<()> {
    let Some(Cursor(state)) = cursor else {
        return filter.spaces.iter().flatten().try_for_each(|name| {
            match filter.has_space(config.space_named(name)?) {
                true => Ok(()),
                false => Err(Error::invalid(format!(
                    "{name:?} is a system space, which no feed gives; name one of your own"
                ))),
            }
        });
    };
    if state.cluster != config.cluster {
        return Err(Error::invalid(format!(
            "the cursor is of cluster {}, and this is cluster {}; take a new snapshot",
            state.cluster, config.cluster
        )));
    }
    if filter.spaces.is_some() && filter.spaces != state.filter.spaces
        || filter.buckets.is_some() && filter.buckets != state.filter.buckets
    {
        return Err(Error::invalid(
            "this feed began with other spaces or buckets; leave them out to resume it, or start a new feed",
        ));
    }
    Ok(())
}
