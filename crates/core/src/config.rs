//! The config: the catalog's description of the cluster's replicasets, spaces, views and users.
//!
//! Only the coordinator changes it, and each change raises its version. Every replicaset stores the
//! latest version that it has been sent, as part of its [`Setup`], so calls never need the catalog.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::access::User;
use crate::position::Position;
use crate::space::{Field, Purpose, SpaceDef, Tenants};
use crate::{BucketId, Error, ErrorKind, ReplicasetId, Result, SpaceId};

/// The newest catalog format that this release reads.
///
/// A cluster's format is raised once every member reads it. So it also says what members may send
/// each other, and what they may store where an older release would have to read it.
pub const CATALOG_FORMAT: u32 = 2;
/// From this format on, members show each other their histories, and databases show their cluster.
pub const PROVEN_IDENTITY: u32 = 2;

/// From this format on, indexes change, rows expire, and the [internal spaces](crate::internal) exist.
pub const EVOLVING_SPACES: u32 = 2;
const RESTORE_PREFIX: &str = "restore-";

/// One row, which holds the [`Config`].
pub const CLUSTER_SPACE: &str = "_cluster";
/// The cursors of named feeds and the progress of view builds, by feed name.
pub const CURSORS_SPACE: &str = "_cursors";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub format: u32,
    pub cluster: String,
    pub bucket_count: u32,
    /// The version rises with every change.
    pub version: u64,
    /// The version at which replicasets, weights or locks last changed.
    pub layout: u64,
    pub replicasets: Vec<Replicaset>,
    pub removed: Vec<RemovedReplicaset>,
    /// All spaces but the local ones. They are sorted by id, for a binary search.
    pub spaces: Vec<Arc<SpaceDef>>,
    pub next_space: SpaceId,
    pub views: Vec<ViewDef>,
    /// Every replicaset keeps its log for each of these.
    pub feeds: Vec<String>,
    pub users: Vec<User>,
    pub rebalancer: RebalancerSettings,
    /// The number of the last migration that has changed the spaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub migrated: Option<u64>,
    /// Each of these buckets has a replicaset to itself, and stays there in spite of its weight of 0.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dedicated: Vec<(BucketId, ReplicasetId)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replicaset {
    pub id: ReplicasetId,
    pub name: String,
    pub members: Vec<String>,
    pub weight: f64,
    pub locked: bool,
    pub phase: Phase,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// The replicaset has yet to join, and to get these inclusive ranges of buckets.
    #[serde(rename = "forming")]
    Joining(Vec<(BucketId, BucketId)>),
    Serving,
    /// The replicaset takes no buckets, while a removal checks that it has none.
    Leaving,
}

impl Phase {
    /// Whether the replicaset is joining a cluster that runs already, and so has had no bucket.
    pub fn is_joining_empty(&self) -> bool {
        matches!(self, Self::Joining(buckets) if buckets.is_empty())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemovedReplicaset {
    pub id: ReplicasetId,
    pub name: String,
    /// A reader that got this far in its log has missed nothing.
    pub handed_over: Position,
}

/// What the rebalancer evens out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BalanceBy {
    /// The number of buckets.
    #[default]
    Buckets,
    /// The bytes of their rows.
    Bytes,
    /// Their recent calls per second.
    Load,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RebalancerSettings {
    pub paused: bool,
    /// Percent of its share by which a replicaset may be off before a rebalance starts.
    pub threshold: f64,
    pub balance_by: BalanceBy,
    /// Buckets on the move at once, over the whole cluster.
    pub max_moves: u32,
    /// Each sending replicaset keeps to this rate; 0 means no limit.
    pub bytes_per_second: u64,
}

impl Default for RebalancerSettings {
    fn default() -> Self {
        Self {
            paused: false,
            threshold: 1.0,
            balance_by: BalanceBy::Buckets,
            max_moves: 128,
            bytes_per_second: 0,
        }
    }
}

/// A view's name, and the versions that answer to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ViewDef {
    pub name: String,
    /// Readers get this version. There is none until a first build is complete.
    pub serving: Option<ViewVersion>,
    pub building: Option<ViewVersion>,
}

impl ViewDef {
    pub fn versions(&self) -> impl DoubleEndedIterator<Item = &ViewVersion> {
        self.serving.iter().chain(&self.building)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ViewVersion {
    /// The space that holds the rows. Its name is also that of the feed that keeps it up.
    pub space: SpaceId,
    pub recipe: ViewRecipe,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ViewRecipe {
    pub base: String,
    pub key: Vec<Field>,
    /// The fields to keep, or all of them.
    pub fields: Option<Vec<String>>,
    /// The name and version of the function that maps a base row.
    pub function: Option<(String, u32)>,
}

/// Local spaces are numbered by their replicaset, from here up.
pub const FIRST_LOCAL_SPACE: SpaceId = 1 << 31;

impl Config {
    /// Refuses `what` until the catalog has been raised to `format`.
    pub fn require_format(&self, format: u32, what: &str) -> Result<()> {
        if self.format >= format {
            return Ok(());
        }
        Err(Error::blocked(format!(
            "{what} needs catalog format {format}, and the cluster is at {}; upgrade and start every member, and the format is raised by itself",
            self.format
        )))
    }

    /// Adds a space under the next id.
    pub fn add_space(&mut self, space: SpaceDef) {
        self.spaces.push(Arc::new(SpaceDef { id: self.next_space, ..space }));
        self.next_space += 1;
    }

    /// The name of the feed that exists while this backup is being restored.
    pub fn restore_mark(backup: u64) -> String {
        format!("{RESTORE_PREFIX}{backup:016x}")
    }

    /// Fails during a restore, when a read would miss rows and an old row could undo a write.
    pub fn check_not_restoring(&self) -> Result<()> {
        let is_mark = |feed: &&String| {
            let backup = feed.strip_prefix(RESTORE_PREFIX).filter(|id| id.len() == 16);
            backup.is_some_and(|id| u64::from_str_radix(id, 16).is_ok())
        };
        self.feeds.iter().find(is_mark).map_or(Ok(()), |mark| {
            Err(Error::unavailable(format!(
                "a restore has not finished; wait for it, run it again, or give it up with `bucketry feed drop {mark}`"
            )))
        })
    }

    pub fn replicaset(&self, id: ReplicasetId) -> Option<&Replicaset> {
        self.replicasets.iter().find(|replicaset| replicaset.id == id)
    }

    /// Returns the replicasets that have been taken in.
    pub fn serving(&self) -> impl Iterator<Item = &Replicaset> {
        self.replicasets.iter().filter(|replicaset| !matches!(replicaset.phase, Phase::Joining(_)))
    }

    pub fn replicaset_named(&self, name: &str) -> Result<&Replicaset> {
        let known = self.replicasets.iter().map(|replicaset| replicaset.name.as_str());
        let found = self.replicasets.iter().find(|replicaset| replicaset.name == name);
        found.ok_or_else(|| not_found("replicaset", name, known))
    }

    /// Also knows the replicasets that have been removed.
    pub fn name_of(&self, id: ReplicasetId) -> Option<&str> {
        let removed =
            || self.removed.iter().find(|removed| removed.id == id).map(|r| r.name.as_str());
        self.replicaset(id).map(|replicaset| replicaset.name.as_str()).or_else(removed)
    }

    pub fn space(&self, id: SpaceId) -> Option<&Arc<SpaceDef>> {
        self.spaces.binary_search_by_key(&id, |space| space.id).ok().map(|at| &self.spaces[at])
    }

    pub fn space_named(&self, name: &str) -> Result<&Arc<SpaceDef>> {
        self.spaces.iter().find(|space| space.name == name).ok_or_else(|| {
            let known = self.user_spaces().map(|space| space.name.as_str());
            not_found("space", name, known).as_kind(ErrorKind::NoSuchSpace)
        })
    }

    pub fn user_spaces(&self) -> impl Iterator<Item = &Arc<SpaceDef>> {
        self.spaces.iter().filter(|space| space.purpose == Purpose::Sharded)
    }

    /// Returns the created spaces that are shared, each with the space of its copies.
    pub fn shared_spaces(&self) -> impl Iterator<Item = (&Arc<SpaceDef>, &Arc<SpaceDef>)> {
        self.spaces.iter().filter_map(|space| Some((space, self.copy_of(space)?)))
    }

    pub fn copy_of(&self, space: &SpaceDef) -> Option<&Arc<SpaceDef>> {
        space.shared.then(|| self.space(space.id + 1))?
    }

    pub fn shared_tables(&self) -> impl Iterator<Item = &Arc<SpaceDef>> {
        self.spaces.iter().filter(|space| space.is_shared_table())
    }

    /// Returns the application's tables that are sharded.
    pub fn attached_tables(&self) -> impl Iterator<Item = &str> {
        self.user_spaces().filter_map(|space| space.table.as_deref())
    }

    /// Returns the space of the tenants' own table, if the database was adopted as a whole.
    pub fn tenants(&self) -> Option<(&Arc<SpaceDef>, &Tenants)> {
        self.spaces.iter().find_map(|it| Some((it, it.adopted.as_ref()?.tenants.as_ref()?)))
    }

    pub fn view_named(&self, name: &str) -> Result<&ViewDef> {
        let known = self.views.iter().map(|view| view.name.as_str());
        self.views
            .iter()
            .find(|view| view.name == name)
            .ok_or_else(|| not_found("view", name, known))
    }

    pub fn check_bucket(&self, bucket: BucketId) -> Result<()> {
        if (1..=self.bucket_count).contains(&bucket) {
            return Ok(());
        }
        Err(Error::invalid(format!("there is no bucket {bucket}; use 1 to {}", self.bucket_count)))
    }
}

/// An error that lists what does exist, since the usual cause is a typing mistake.
pub fn not_found<'a>(what: &str, name: &str, known: impl Iterator<Item = &'a str>) -> Error {
    let mut known: Vec<_> = known.collect();
    let shared_start =
        |other: &str| name.chars().zip(other.chars()).take_while(|(a, b)| a == b).count();
    known.sort_by_key(|other| std::cmp::Reverse(shared_start(other)));
    known.truncate(8);
    let remedy = match known.is_empty() {
        true => "none exists yet, so create it first".to_owned(),
        false => format!("did you mean one of: {}?", known.join(", ")),
    };
    Error::of(ErrorKind::NotFound, format!("there is no {what} named {name:?}; {remedy}"))
}

/// What one replicaset stores about itself and the cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    /// 0 until the replicaset has been taken into a cluster.
    pub replicaset: ReplicasetId,
    pub config: Arc<Config>,
    pub local_spaces: Vec<Arc<SpaceDef>>,
}

impl Setup {
    pub fn is_initialized(&self) -> bool {
        self.replicaset != 0
    }

    /// Whether feeds have yet to learn of this replicaset. They will read its log from the start.
    pub fn is_unknown_to_feeds(&self) -> bool {
        let own = self.config.replicaset(self.replicaset);
        !self.is_initialized() || own.is_some_and(|own| own.phase.is_joining_empty())
    }

    pub fn space(&self, id: SpaceId) -> Option<&Arc<SpaceDef>> {
        self.config.space(id).or_else(|| self.local_spaces.iter().find(|space| space.id == id))
    }

    pub fn space_named(&self, name: &str) -> Result<&Arc<SpaceDef>> {
        let local = self.local_spaces.iter().find(|space| space.name == name);
        local.map_or_else(|| self.config.space_named(name), Ok)
    }
}
