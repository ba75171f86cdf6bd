//! Adopting an application's table.

use std::time::Duration;

use bucketry_protocol::config::{Config, Phase};
use bucketry_protocol::space::SpaceDef;
use bucketry_protocol::{Error, ErrorKind, Result, rpc};
use futures::future::join_all;
use serde::{Deserialize, Serialize};

use crate::term::Term;

/// Every row is read, and a table may be large.
const PATIENCE: Duration = Duration::from_secs(3600);

/// To a leader: the space that its table would make. It changes nothing.
#[derive(Serialize, Deserialize)]
pub(crate) struct Describe {
    pub table: String,
    pub shard_key: Vec<String>,
}
rpc!(Describe => SpaceDef, "describe_table", Cluster, false);

impl Term {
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
        let own = self.leader.describe_table(&ask.table, &ask.shard_key).await?;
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
            let answer = self.member.neighbours.try_ask(other, &ask, PATIENCE).await;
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
}
