//! Which spaces exist, when every log tells of them at its own pace.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketry_core::SpaceId;
use bucketry_core::config::Config;
use bucketry_core::space::{Space, SpaceDef};
use serde::{Deserialize, Serialize};

use super::filter::Filter;
use crate::Event;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Known {
    name: Arc<str>,
    /// The version of a config that has it.
    seen: u64,
    /// The lowest version of a later config that lacks it.
    dropped: Option<u64>,
}

impl Known {
    fn entry(space: &SpaceDef, seen: u64) -> (SpaceId, Self) {
        (space.id, Self { name: space.name.as_str().into(), seen, dropped: None })
    }
}

/// The spaces that the consumer knows of. Changes to any other are dropped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Schema {
    spaces: BTreeMap<SpaceId, Known>,
    /// Configs up to this version have nothing new to tell.
    settled: u64,
}

impl Schema {
    pub fn at(config: &Config, filter: &Filter) -> Self {
        let spaces = config.spaces.iter().filter(|space| filter.has_space(space));
        let spaces = spaces.map(|space| Known::entry(space, config.version)).collect();
        Self { spaces, settled: config.version }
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

    /// If the config has a new space under a known one's name: the version from which on the old
    /// one is known to be gone.
    pub fn replaced_by(&self, config: &Config) -> Option<u64> {
        let is_replaced = |(id, known): &(&SpaceId, &Known)| {
            config.spaces.iter().any(|space| *space.name == *known.name && space.id > **id)
        };
        let replaced = self.spaces.iter().filter(is_replaced);
        replaced.map(|(_, known)| known.dropped.unwrap_or(u64::MAX).min(config.version)).max()
    }

    /// The next event that a log's config calls for. Repeat until there is none.
    pub fn learn(&mut self, config: &Config, filter: &Filter) -> Option<Event> {
        let version = config.version;
        if version <= self.settled {
            return None;
        }
        for (id, known) in &mut self.spaces {
            if known.seen < version && config.space(*id).is_none() {
                known.dropped = Some(known.dropped.map_or(version, |at| at.min(version)));
            }
        }
        for space in config.spaces.iter().filter(|space| filter.has_space(space)) {
            let namesake = self.spaces.iter().find(|(_, known)| *known.name == *space.name);
            match namesake.map(|(id, _)| *id) {
                Some(id) if id >= space.id => {}
                Some(older) => return self.forget(older),
                None => {
                    self.spaces.extend([Known::entry(space, version)]);
                    return Some(Event::CreateSpace {
                        space: Space::from_def(SpaceDef::clone(space)),
                    });
                }
            }
        }
        None
    }

    /// The next event that is due once every log has passed the config of this version.
    pub fn settle(&mut self, version: u64) -> Option<Event> {
        if version <= self.settled {
            return None;
        }
        let is_due = |known: &Known| known.dropped.is_some_and(|at| at <= version);
        let due = self.spaces.iter().find(|(_, known)| is_due(known)).map(|(id, _)| *id);
        if due.is_none() {
            self.settled = version;
        }
        self.forget(due?)
    }

    fn forget(&mut self, space: SpaceId) -> Option<Event> {
        self.spaces.remove(&space).map(|known| Event::DropSpace { name: known.name.to_string() })
    }
}
