//! The catalog in bucket 0: how it changes, and how members come to know it.

mod attach;
mod cursors;
mod declared;
pub(crate) mod edit;
mod forming;
mod removal;
mod store;
mod upgrade;
mod views;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use attach::Describe;
use bucketry_core::access::{Role, require};
use bucketry_core::config::{CATALOG_FORMAT, Config, Replicaset, Setup};
use bucketry_core::{Error, Result, SpaceId, limits};
use bucketry_rpc::messages::{Edit, ListSoleMember};
use bucketry_rpc::rpc;
pub(crate) use declared::check_declared;
pub(crate) use forming::{Hello, Join};
use futures::future::join_all;
pub(crate) use removal::HandedOver;
use serde::{Deserialize, Serialize};

use crate::report::redacted;
use crate::sequences::Occasion;
use crate::term::Term;

/// Long enough for an election. A replicaset that misses a push gets it from the next survey.
const PUSH_PATIENCE: Duration = Duration::from_secs(2);

/// To a leader: a committed config. A replicaset that it shows as forming takes its buckets.
#[derive(Serialize, Deserialize)]
pub(crate) struct Push {
    pub config: Arc<Config>,
    pub replicaset: String,
    /// The reply waits until these attached spaces' tables are under guard.
    #[serde(default)]
    guarded: Vec<SpaceId>,
}
rpc!(Push => (), "push", Cluster, true);

impl Push {
    pub(crate) fn new(config: &Arc<Config>, replicaset: &str) -> Self {
        Self { config: config.clone(), replicaset: replicaset.to_owned(), guarded: Vec::new() }
    }
}

impl Term {
    pub(crate) async fn edit(self: &Arc<Self>, edit: Edit, role: Role) -> Result<Arc<Config>> {
        let of_feed = matches!(edit, Edit::CreateFeed { .. } | Edit::DropFeed { .. });
        if !of_feed {
            require(Some(role), Role::Admin, "changing the cluster")?;
        }
        let config = self.detach(|term| async move { term.carry_out(edit).await }).await?;
        Ok(redacted(&config, role))
    }

    async fn carry_out(self: &Arc<Self>, edit: Edit) -> Result<Arc<Config>> {
        let config = self.catalog().await?;
        // A change would not reach this very member, whose config callers ask for next.
        if config.replicaset_named(&self.member.name).is_ok_and(forming::is_joining) {
            return Err(Error::unavailable("the cluster is being initialized; try again"));
        }
        let edit = match edit {
            Edit::AddReplicaset { .. } => return self.add_replicaset(&config, edit).await,
            Edit::RemoveReplicaset { name } => return self.remove_replicaset(&name).await,
            Edit::AddMember { ref replicaset, ref address } => {
                edit::apply(&mut Config::clone(&config), &edit, self.member.engine.kinds())?;
                self.member.meet_newcomer(&config, replicaset, address).await?;
                edit
            }
            Edit::AttachTable { table, shard_key } => Edit::CreateSpace(
                self.describe_everywhere(&config, Describe { table, shard_key, name: None })
                    .await?,
            ),
            Edit::CreateSpace(old) if old.table.is_some() => {
                Edit::CreateSpace(self.describe_again(&config, old).await?)
            }
            edit => edit,
        };
        let mut divided = None;
        if let Edit::CreateSpace(space) = &edit {
            declared::check_not_local(&self.member.setup(), space)?;
            if let Some(table) = &space.table {
                divided = Some(self.divide_sequences(Occasion::Attach(table)).await?);
            }
        }
        let kinds = self.member.engine.kinds();
        let config = self.change_catalog(|config| edit::apply(config, &edit, kinds)).await?;
        drop(divided);
        if let Edit::CreateSpace(space) = &edit
            && space.table.is_some()
        {
            self.guard_everywhere(&config, config.space_named(&space.name)?).await?;
        }
        match self.member.publish_config(&config).await {
            // A feed is safe only with a hold on every log. Any other error is the replicaset's
            // refusal of a change that is made, and which it gets again with each survey.
            Err(error) if matches!(edit, Edit::CreateFeed { .. }) => {
                Err(Error::unavailable(error.to_string()))
            }
            Err(error) if !error.is_transient() => {
                Err(error.within("the change is made, but cannot take effect yet"))
            }
            _ => Ok(config),
        }
    }

    pub(crate) async fn list_alone(&self, list: ListSoleMember) -> Result<Arc<Config>> {
        let edit = |config: &mut Config| edit::list_alone(config, &list.replicaset, &list.address);
        let config = self.change_catalog(edit).await?;
        // Those that are down get it from a later survey.
        self.member.publish_config(&config).await.ok();
        Ok(config)
    }

    pub(crate) async fn pushed(self: &Arc<Self>, push: Push) -> Result<()> {
        self.member.check_name(&push.replicaset)?;
        self.adopt(Some(push.config)).await?;
        if push.guarded.is_empty() {
            return Ok(());
        }
        // The work goes on if the coordinator stops waiting, so a repeat gets further.
        self.detach(|term| async move { term.leader.guard_tables(&push.guarded).await }).await
    }

    /// Commits the setup that follows from a config, if it is newer, and the declared local spaces.
    pub(crate) async fn adopt(self: &Arc<Self>, config: Option<Arc<Config>>) -> Result<()> {
        if let Some(config) = &config {
            self.member.check_cluster(&config.cluster)?;
            limits::check_format("the catalog", config.format, CATALOG_FORMAT)?;
        }
        self.detach(|term| async move {
            let _configuring = term.configuring.lock().await;
            let old = term.member.setup();
            let mut new = Setup::clone(&old);
            if let Some(config) = config.filter(|config| config.version > old.config.version) {
                if !old.is_initialized() {
                    new.replicaset = config.replicaset_named(&term.member.name)?.id;
                }
                new.config = config;
            }
            if new.is_initialized() {
                declared::add_local_spaces(&mut new, &term.member.declared);
            }
            if new.config.version > old.config.version || new.local_spaces != old.local_spaces {
                term.leader.configure(Arc::new(new)).await?;
            }
            term.take_dealt_buckets().await
        })
        .await
    }
}

impl crate::member::Member {
    /// Pushes to every replicaset that has been taken in, and fails if one did not take it.
    async fn publish_config(&self, config: &Arc<Config>) -> Result<()> {
        let taken_in =
            config.replicasets.iter().filter(|replicaset| !forming::is_joining(replicaset));
        let pushes = join_all(taken_in.map(|replicaset| self.push(replicaset, config))).await;
        let errors = pushes.into_iter().filter_map(Result::err);
        errors.min_by_key(Error::is_transient).map_or(Ok(()), Err)
    }

    pub(crate) async fn push(&self, to: &Replicaset, config: &Arc<Config>) -> Result<()> {
        self.neighbours.ask(to, &Push::new(config, &to.name), PUSH_PATIENCE).await
    }
}
