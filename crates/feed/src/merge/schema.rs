//! Decides when the feed reports that a space was created or dropped.
//!
//! Every log has its own copy of each config, and the logs are read at different speeds. A space is
//! reported created when the first log shows it, and dropped only when all logs have passed a
//! config without it. So its changes lie between the two events.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketry_core::SpaceId;
use bucketry_core::config::Config;
use bucketry_core::space::{Space, SpaceDef};
use serde::{Deserialize, Serialize};

use super::filter::Filter;
use crate::Event;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct KnownSpace {
    name: Arc<str>,
    /// The version of a config that has the space.
    seen: u64,
    /// The lowest version of a later config that lacks it.
    dropped: Option<u64>,
}

impl KnownSpace {
    fn entry(space: &SpaceDef, seen: u64) -> (SpaceId, Self) {
        (space.id, Self { name: space.name.as_str().into(), seen, dropped: None })
    }
}

/// The spaces that the consumer knows of. Changes to any other are dropped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct KnownSpaces {
    spaces: BTreeMap<SpaceId, KnownSpace>,
    /// Every event that configs up to this version call for has been delivered.
    #[serde(rename = "settled")]
    reported_version: u64,
}

impl KnownSpaces {
    pub fn at(config: &Config, filter: &Filter) -> Self {
        let spaces = config.spaces.iter().filter(|space| filter.has_space(space));
        let spaces = spaces.map(|space| KnownSpace::entry(space, config.version)).collect();
        Self { spaces, reported_version: config.version }
    }

    pub fn ids(&self) -> impl Iterator<Item = SpaceId> {
        self.spaces.keys().copied()
    }

    pub fn name(&self, space: SpaceId) -> Option<&Arc<str>> {
        self.spaces.get(&space).map(|known| &known.name)
    }

    pub fn is_alive(&self, space: SpaceId) -> bool {
        self.spaces.get(&space).is_some_and(|known| known.dropped.is_none())
    }

    /// If the config has a new space under a known one's name, returns the version from which on
    /// the old one is known to be gone.
    pub fn replaced_by(&self, config: &Config) -> Option<u64> {
        let is_replaced = |(id, known): &(&SpaceId, &KnownSpace)| {
            config.spaces.iter().any(|space| *space.name == *known.name && space.id > **id)
        };
        let replaced = self.spaces.iter().filter(is_replaced);
        replaced.map(|(_, known)| known.dropped.unwrap_or(u64::MAX).min(config.version)).max()
    }

    /// The next event that a log's config calls for. Repeat until there is none.
    pub fn apply_config(&mut self, config: &Config, filter: &Filter) -> Option<Event> {
        let version = config.version;
        if version <= self.reported_version {
            return None;
        }
        for (id, known) in &mut self.spaces {
            if known.seen < version && config.space(*id).is_none() {
                known.dropped = Some(known.dropped.map_or(version, |at| at.min(version)));
            }
        }
        for space in config.spaces.iter().filter(|space| filter.has_space(space)) {
            let same_name = self.spaces.iter().find(|(_, known)| *known.name == *space.name);
            match same_name.map(|(id, _)| *id) {
                Some(id) if id >= space.id => {}
                Some(older) => return self.forget(older),
                None => {
                    self.spaces.extend([KnownSpace::entry(space, version)]);
                    return Some(Event::CreateSpace {
                        space: Space::from_def(SpaceDef::clone(space)),
                    });
                }
            }
        }
        None
    }

    /// The next `DropSpace` that is due once every log has passed the config of this version.
    pub fn next_drop(&mut self, version: u64) -> Option<Event> {
        if version <= self.reported_version {
            return None;
        }
        let is_due = |known: &KnownSpace| known.dropped.is_some_and(|at| at <= version);
        let due = self.spaces.iter().find(|(_, known)| is_due(known)).map(|(id, _)| *id);
        if due.is_none() {
            self.reported_version = version;
        }
        self.forget(due?)
    }

    fn forget(&mut self, space: SpaceId) -> Option<Event> {
        self.spaces.remove(&space).map(|known| Event::DropSpace { name: known.name.to_string() })
    }
}
