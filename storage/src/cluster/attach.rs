//! Attaches an application's table as a space, if every replicaset describes it alike.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::{Config, Phase, Replicaset};
use bucketry_core::space::SpaceDef;
use bucketry_core::{Error, ErrorKind, Result, SpaceId};
use bucketry_rpc::messages::LeaderReport;
use bucketry_rpc::rpc;
use futures::future::join_all;
use serde::{Deserialize, Serialize};

use super::ClusterEditor;
use crate::member::{Push, is_joining};

/// Every row is read, and a table may be large.
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(3600);
/// How long a replicaset may try for the locks of tables that are in use.
const GUARD_TIMEOUT: Duration = Duration::from_secs(20);

/// To a leader: the space that its table would make. It changes nothing.
#[derive(Serialize, Deserialize)]
pub(crate) struct Describe {
    pub table: String,
    pub shard_key: Vec<String>,
    /// This names the space, in place of the table's own name.
    #[serde(default)]
    pub name: Option<String>,
}
rpc!(Describe => SpaceDef, "describe_table", Cluster, false);

impl ClusterEditor {
    pub(crate) async fn describe(&self, ask: &Describe) -> Result<SpaceDef> {
        let found = self.leader.describe_table(&ask.table, &ask.shard_key).await?;
        let space = SpaceDef { name: ask.name.clone().unwrap_or(found.name), ..found };
        space.validate().map(|()| space)
    }

    /// The space that another cluster made of a table, if it makes the same one here.
    pub(super) async fn describe_again(&self, config: &Config, old: SpaceDef) -> Result<SpaceDef> {
        let table = old.table.clone().unwrap_or_default();
        let ask = Describe { table: table.clone(), shard_key: old.shard_key, name: Some(old.name) };
        let new = self.describe_everywhere(config, ask).await?;
        if new.key != old.key {
            let key = Vec::from_iter(old.key.iter().map(|it| format!("{} {}", it.name, it.kind)));
            let message = format!("the key of {table} must be ({}); make it so", key.join(", "));
            return Err(Error::of(ErrorKind::SchemaMismatch, message));
        }
        Ok(new)
    }

    /// Fails unless the table is fit, and makes the same space, on every replicaset.
    pub(super) async fn describe_everywhere(
        &self,
        config: &Config,
        ask: Describe,
    ) -> Result<SpaceDef> {
        let attached = || config.spaces.iter().filter(|it| it.table.is_some());
        // First, since for another shard key the table would get SQL that rewrites every row.
        let is_named =
            |it: &SpaceDef| it.name == ask.table || it.table.as_ref() == Some(&ask.table);
        if let Some(known) = attached().find(|it| is_named(it) && it.shard_key != ask.shard_key) {
            let (table, key) = (&ask.table, known.shard_key.join(", "));
            let message = format!("{table} is attached already, by ({key}); that cannot change");
            return Err(Error::of(ErrorKind::AlreadyExists, message));
        }
        let own = self.describe(&ask).await?;
        if let Some(known) = attached().find(|it| it.table == own.table && it.name != own.name) {
            let message =
                format!("{} is attached already, as {:?}; use that name", ask.table, known.name);
            return Err(Error::of(ErrorKind::AlreadyExists, message));
        }
        if let Some(taken) =
            config.spaces.iter().find(|it| it.name == own.name && it.table != own.table)
        {
            let message = format!("another space is named {:?}; drop it first", taken.name);
            return Err(Error::of(ErrorKind::AlreadyExists, message));
        }
        let here = self.member.setup().replicaset;
        let others =
            config.replicasets.iter().filter(|it| it.id != here && it.phase == Phase::Serving);
        let answers = others.map(async |other| {
            let answer = self.peers.try_ask(other, &ask, DESCRIBE_TIMEOUT).await;
            match answer.map_err(|error| error.repeatable().within(&other.name))? == own {
                true => Ok(()),
                false => Err(Error::of(
                    ErrorKind::SchemaMismatch,
                    format!(
                        "{} has another key or schema on {}; make them alike",
                        ask.table, other.name
                    ),
                )),
            }
        });
        join_all(Vec::from_iter(answers)).await.into_iter().collect::<Result<()>>().map(|()| own)
    }

    async fn guard(
        &self,
        config: &Arc<Config>,
        at: &Replicaset,
        spaces: Vec<SpaceId>,
    ) -> Result<()> {
        let push = Push { guarded: spaces, ..Push::new(config, &at.name) };
        self.peers.ask(at, &push, GUARD_TIMEOUT).await
    }

    /// Returns once the space's table is under guard on every replicaset.
    pub(super) async fn guard_everywhere(
        &self,
        config: &Arc<Config>,
        space: &SpaceDef,
    ) -> Result<()> {
        let taken_in = config.replicasets.iter().filter(|replicaset| !is_joining(replicaset));
        let guards = taken_in.map(|replicaset| self.guard(config, replicaset, vec![space.id]));
        let guarded = join_all(Vec::from_iter(guards)).await.into_iter().collect::<Result<()>>();
        guarded.map_err(|error| {
            Error::blocked(format!(
                "{} is in the catalog, but not yet under guard everywhere: {error}; then attach it again",
                space.name
            ))
        })
    }

    /// A table that is missing or unfit raises an alert, and keeps buckets away until it is mended.
    pub(super) async fn guard_joining(&self, config: &Arc<Config>, new: &Replicaset) -> Result<()> {
        let attached = config.spaces.iter().filter(|space| space.table.is_some());
        let spaces = Vec::from_iter(attached.map(|space| space.id));
        if spaces.is_empty() {
            return Ok(());
        }
        let guarded = self.guard(config, new, spaces).await;
        guarded.or_else(|e| if e.kind() == ErrorKind::SchemaMismatch { Ok(()) } else { Err(e) })
    }

    /// Gives a space the new names of its table and key, once every replicaset has them.
    /// `leads` are the reports of the replicasets in `config` that have a leader.
    pub(crate) async fn follow_renames(
        &self,
        config: &Config,
        leads: &[&LeaderReport],
    ) -> Result<()> {
        let everywhere = |space: &&SpaceDef| {
            let reporting = leads.iter().filter(|lead| lead.renamed.contains(space));
            reporting.count() == config.replicasets.len()
                && config.space(space.id).is_some_and(|known| **known != **space)
        };
        let reported = leads.first().into_iter().flat_map(|lead| &lead.renamed);
        let renamed = Vec::from_iter(reported.filter(everywhere));
        if renamed.is_empty() {
            return Ok(());
        }
        let rename = |latest: &mut Config| {
            for space in &mut latest.spaces {
                if let Some(new) = renamed.iter().find(|new| new.id == space.id) {
                    *space = Arc::new((*new).clone());
                }
            }
            Ok(())
        };
        self.peers.publish_config(&self.catalog.change(rename).await?).await
    }
}
