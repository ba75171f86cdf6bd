//! All that a merge must remember to go on later: the content of a cursor.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bucketry_core::config::{Config, Phase};
use bucketry_core::journal::Position;
use bucketry_core::{BucketId, ReplicasetId, limits};
use bucketry_rpc::messages::LogEnd;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::filter::Filter;
use super::schema::Schema;
use super::snapshot::{Scanning, Snapshot};

/// A position in the log of each replicaset.
pub type Positions = BTreeMap<ReplicasetId, Position>;

/// By bucket, the epoch below which nothing is left to give. Cursors share it until it changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Floors(Arc<Vec<u64>>);

impl Floors {
    pub fn of(&self, bucket: BucketId) -> u64 {
        self.0.get(bucket as usize).copied().unwrap_or_default()
    }

    pub fn raise(&mut self, bucket: BucketId, epoch: u64) {
        if epoch > self.of(bucket)
            && let Some(floor) = Arc::make_mut(&mut self.0).get_mut(bucket as usize)
        {
            *floor = epoch;
        }
    }

    pub fn bucket_count(&self) -> BucketId {
        self.0.len().saturating_sub(1) as BucketId
    }
}

/// Neighbours mostly move together, so floors are stored as runs.
impl Serialize for Floors {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let runs = self.0.chunk_by(|a, b| a == b).map(|run| (run.len(), run[0]));
        runs.collect::<Vec<_>>().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Floors {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut floors = Vec::new();
        for (buckets, epoch) in Vec::<(u32, u64)>::deserialize(deserializer)? {
            let len = floors.len().saturating_add(buckets as usize);
            if len > limits::BUCKETS as usize + 1 {
                return Err(de::Error::custom("too many buckets"));
            }
            floors.resize(len, epoch);
        }
        Ok(Self(Arc::new(floors)))
    }
}

/// How far one log has been merged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Place {
    pub position: Position,
    /// Of the leader that last served the log.
    pub era: u64,
    /// Of the newest config that the log has passed.
    pub version: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct State {
    pub cluster: String,
    pub filter: Filter,
    /// A random name of the last event. States that share it differ only in what made no event.
    pub last_event: u64,
    pub(super) logs: BTreeMap<ReplicasetId, Place>,
    /// Replicasets whose logs are not read: removed ones with no more to give, and those left out.
    pub closed: BTreeSet<ReplicasetId>,
    pub(super) floors: Floors,
    pub schema: Schema,
    /// The log whose next transaction has been given in part, and how many of its operations.
    pub(super) partial: Option<(ReplicasetId, u32)>,
    pub(super) snapshot: Option<Snapshot>,
}

impl State {
    /// The present. `config` was read after the `ends`.
    pub fn at(
        config: &Config,
        ends: &BTreeMap<ReplicasetId, LogEnd>,
        filter: Filter,
        scanning: Option<Scanning>,
    ) -> Self {
        let mut floors = Floors(Arc::new(vec![0; config.bucket_count as usize + 1]));
        let records = ends.values().flat_map(|end| &end.records);
        for (bucket, record) in records.filter(|(bucket, _)| filter.has_bucket(*bucket)) {
            floors.raise(*bucket, record.epoch());
        }
        let place =
            |end: &LogEnd| Place { position: end.position, era: end.era, version: config.version };
        let schema = Schema::at(config, &filter);
        Self {
            cluster: config.cluster.clone(),
            logs: ends.iter().map(|(id, end)| (*id, place(end))).collect(),
            closed: config.removed.iter().map(|removed| removed.id).collect(),
            snapshot: scanning.map(|scanning| Snapshot::new(scanning, schema.ids().collect())),
            partial: None,
            last_event: 0,
            filter,
            floors,
            schema,
        }
    }

    pub fn positions(&self) -> Positions {
        self.logs.iter().map(|(id, place)| (*id, place.position)).collect()
    }

    /// The buckets whose rows have all been given, counting those outside the filter.
    pub fn buckets_scanned(&self) -> BucketId {
        let all = self.floors.bucket_count();
        self.snapshot.as_ref().map_or(all, |snapshot| snapshot.first_unscanned() - 1).min(all)
    }

    pub fn is_scanning(&self) -> bool {
        self.buckets_scanned() < self.floors.bucket_count()
    }

    /// A replicaset that the cursor has not met is read from the start of its log.
    pub(super) fn meet(&mut self, replicaset: ReplicasetId) {
        if replicaset != 0 && !self.closed.contains(&replicaset) {
            self.logs.entry(replicaset).or_default();
        }
    }

    /// Whether the feed will never read this replicaset's log again.
    pub(super) fn is_closed(&self, replicaset: ReplicasetId) -> bool {
        self.closed.contains(&replicaset) && !self.logs.contains_key(&replicaset)
    }

    pub(super) fn has_passed(&self, ends: &Positions) -> bool {
        ends.iter().all(|(id, end)| self.logs.get(id).is_none_or(|place| place.position >= *end))
    }
}

/// The replicasets whose logs can have changes. One that `init` is forming takes writes as soon as
/// it has its buckets, which is before the catalog says that it serves.
pub fn replicasets_with_logs(config: &Config) -> impl Iterator<Item = ReplicasetId> {
    let is_empty = |phase: &Phase| matches!(phase, Phase::Joining(dealt) if dealt.is_empty());
    config.replicasets.iter().filter(move |it| !is_empty(&it.phase)).map(|it| it.id)
}
