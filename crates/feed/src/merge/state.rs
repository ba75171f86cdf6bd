//! All that a merge must remember to go on later: the content of a cursor.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bucketry_core::config::Config;
use bucketry_core::journal::Position;
use bucketry_core::{BucketId, ReplicasetId, limits};
use bucketry_rpc::messages::LogEnd;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::filter::Filter;
use super::schema::KnownSpaces;
use super::snapshot::{SnapshotMode, SnapshotProgress};

/// A position in the log of each replicaset.
pub type Positions = BTreeMap<ReplicasetId, Position>;

/// Each bucket's floor: the lowest epoch that is still delivered. Clones share the vector until a
/// floor rises, so taking a cursor is cheap.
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

/// Adjacent buckets mostly move together, so floors are stored as runs.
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
pub(super) struct LogProgress {
    pub position: Position,
    /// The era of the leader that last served the log, by which the next can detect a rollback.
    pub era: u64,
    /// The version of the newest config that has been read in the log.
    pub version: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MergeState {
    pub cluster: String,
    pub filter: Filter,
    /// A random id of the last event. States that share it differ only in what made no event.
    pub last_event: u64,
    pub(super) logs: BTreeMap<ReplicasetId, LogProgress>,
    /// The replicasets whose logs are not read: those removed and read to the end, and those that a
    /// partial backup leaves out.
    pub closed: BTreeSet<ReplicasetId>,
    pub(super) floors: Floors,
    pub schema: KnownSpaces,
    /// The log whose next transaction is partly delivered, and how many of its operations are.
    pub(super) partial: Option<(ReplicasetId, u32)>,
    pub(super) snapshot: Option<SnapshotProgress>,
}

impl MergeState {
    /// The state of a new feed that starts at `ends`. `config` must have been read after them.
    pub fn at(
        config: &Config,
        ends: &BTreeMap<ReplicasetId, LogEnd>,
        filter: Filter,
        scanning: Option<SnapshotMode>,
    ) -> Self {
        let mut floors = Floors(Arc::new(vec![0; config.bucket_count as usize + 1]));
        let records = ends.values().flat_map(|end| &end.records);
        for (bucket, record) in records.filter(|(bucket, _)| filter.has_bucket(*bucket)) {
            floors.raise(*bucket, record.epoch());
        }
        let progress = |end: &LogEnd| LogProgress {
            position: end.position,
            era: end.era,
            version: config.version,
        };
        let schema = KnownSpaces::at(config, &filter);
        Self {
            cluster: config.cluster.clone(),
            logs: ends.iter().map(|(id, end)| (*id, progress(end))).collect(),
            closed: config.removed.iter().map(|removed| removed.id).collect(),
            snapshot: scanning
                .map(|scanning| SnapshotProgress::new(scanning, schema.ids().collect())),
            partial: None,
            last_event: 0,
            filter,
            floors,
            schema,
        }
    }

    pub fn positions(&self) -> Positions {
        self.logs.iter().map(|(id, progress)| (*id, progress.position)).collect()
    }

    /// How many buckets, from the first on, are completely delivered or are outside the filter.
    pub fn buckets_scanned(&self) -> BucketId {
        let all = self.floors.bucket_count();
        self.snapshot.as_ref().map_or(all, |snapshot| snapshot.first_unscanned() - 1).min(all)
    }

    pub fn is_scanning(&self) -> bool {
        self.buckets_scanned() < self.floors.bucket_count()
    }

    /// Allows for a consumer that got more of the snapshot than this state says, and then crashed.
    pub fn expect_unacknowledged_rows(&mut self) {
        let is_scanning = self.is_scanning();
        if let Some(snapshot) = &mut self.snapshot {
            snapshot.repeats |= is_scanning && snapshot.is_exact();
        }
    }

    /// Adds a replicaset that is new to the cursor, to be read from the start of its log.
    pub(super) fn add_log(&mut self, replicaset: ReplicasetId) {
        if replicaset != 0 && !self.closed.contains(&replicaset) {
            self.logs.entry(replicaset).or_default();
        }
    }

    /// Whether the feed will never read this replicaset's log again.
    pub(super) fn is_closed(&self, replicaset: ReplicasetId) -> bool {
        self.closed.contains(&replicaset) && !self.logs.contains_key(&replicaset)
    }

    pub(super) fn has_passed(&self, ends: &Positions) -> bool {
        ends.iter()
            .all(|(id, end)| self.logs.get(id).is_none_or(|progress| progress.position >= *end))
    }
}

/// The replicasets whose logs can have changes. During `init`, one takes writes as soon as it has
/// its buckets, which is before the catalog says that it serves.
pub fn replicasets_with_logs(config: &Config) -> impl Iterator<Item = ReplicasetId> {
    config.replicasets.iter().filter(move |it| !it.phase.is_joining_empty()).map(|it| it.id)
}
