//! Changes to the cluster that need work on several replicasets: initializing it, adding and
//! removing replicasets, attaching tables and raising the catalog's format.
//!
//! [`ClusterEditor`] runs on the leader that owns bucket 0. It checks a change against the members,
//! commits it in the catalog, and pushes the new config. A replicaset that joins or leaves has a
//! phase in the config that says so, from which the coordinator finishes or undoes an interrupted
//! change.

mod attach;
mod bootstrap;
mod database;
mod join;
mod join_checks;
mod log_summary;
mod removal;
mod upgrade;

use std::sync::Arc;

pub(crate) use bootstrap::Bootstrap;
use bucketry_core::access::{Role, User, require};
use bucketry_core::config::{Config, Phase, not_found};
use bucketry_core::{Error, Result};
use bucketry_engine::Leader;
use bucketry_rpc::messages::{Edit, ListSoleMember};
use bucketry_tasks::Tasks;
pub(crate) use join_checks::{GetProfile, JoinChecks};
pub(crate) use removal::HandedOver;

use crate::catalog::{Catalog, ConfigInstaller, check_not_local, edit};
use crate::member::{LocalMember, PeerClients, is_joining};
use crate::sequences::Sequences;
use crate::shared::SharedCopies;
use crate::term::detach;

pub(crate) struct ClusterEditor {
    pub member: LocalMember,
    pub peers: Arc<PeerClients>,
    pub leader: Arc<dyn Leader>,
    pub tasks: Tasks,
    pub catalog: Arc<Catalog>,
    pub installer: Arc<ConfigInstaller>,
    pub sequences: Arc<Sequences>,
    pub shared: Arc<SharedCopies>,
    pub checks: JoinChecks,
    /// Held while a replicaset is added or removed.
    pub topology: tokio::sync::Mutex<()>,
}

impl ClusterEditor {
    pub(crate) async fn edit(self: &Arc<Self>, edit: Edit, role: Role) -> Result<Arc<Config>> {
        let of_feed = matches!(edit, Edit::CreateFeed { .. } | Edit::DropFeed { .. });
        if !of_feed {
            require(Some(role), Role::Admin, "changing the cluster")?;
        }
        let this = self.clone();
        let config = detach(&self.tasks, async move { this.carry_out(edit).await }).await?;
        Ok(redacted(&config, role))
    }

    async fn carry_out(&self, edit: Edit) -> Result<Arc<Config>> {
        let config = self.catalog.read().await?;
        // Configs are not published to a joining replicaset, so this member would miss the change.
        if config.replicaset_named(&self.member.replicaset).is_ok_and(is_joining) {
            return Err(Error::unavailable("the cluster is being initialized; try again"));
        }
        let edit = match edit {
            Edit::AddReplicaset { .. } => return self.add_replicaset(edit).await,
            Edit::RemoveReplicaset { name } => return self.remove_replicaset(&name).await,
            Edit::AddMember { ref replicaset, ref address } => {
                edit::apply(&mut Config::clone(&config), &edit, self.member.engine.kinds())?;
                self.checks.check_new_member(&config, replicaset, address).await?;
                edit
            }
            Edit::AttachTables(spaces) => return self.attach(&config, spaces).await,
            edit => edit,
        };
        if let Edit::CreateSpace(space) = &edit {
            check_not_local(&self.member.setup(), space)?;
        }
        let kinds = self.member.engine.kinds();
        let config = self.catalog.change(|config| edit::apply(config, &edit, kinds)).await?;
        match self.peers.publish_config(&config).await {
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

    pub(crate) async fn list_sole_member(&self, list: ListSoleMember) -> Result<Arc<Config>> {
        let edit =
            |config: &mut Config| edit::list_sole_member(config, &list.replicaset, &list.address);
        let config = self.catalog.change(edit).await?;
        // A replicaset that is down gets the config from a later survey.
        self.peers.publish_config(&config).await.ok();
        Ok(config)
    }

    /// Finishes interrupted joins and undoes interrupted removals, unless a request is at work.
    pub(crate) async fn finish_topology_changes(&self) -> Result<()> {
        let busy = |_| Error::unavailable("a replicaset is being added or removed");
        let _topology = self.topology.try_lock().map_err(busy)?;
        let config = self.catalog.read().await?;
        if config.replicasets.iter().any(|replicaset| replicaset.phase == Phase::Leaving) {
            self.reopen_leaving().await?;
        }
        self.complete_pending_joins(&config).await
    }

    /// Ends the term in favour of another member.
    pub(crate) async fn promote(&self, address: &str) -> Result<()> {
        let setup = self.member.setup();
        let members = &setup.config.replicaset_named(&self.member.replicaset)?.members;
        if !members.iter().any(|member| member == address) {
            return Err(not_found("member", address, members.iter().map(String::as_str)));
        }
        if !self.leader.voters().iter().any(|voter| voter == address) {
            return Err(Error::unavailable(format!("{address} is still joining; try again")));
        }
        if address == self.member.address {
            return Ok(());
        }
        self.leader.step_down_for(address).await
    }
}

/// Password hashes are for admins only.
pub(crate) fn redacted(config: &Arc<Config>, role: Role) -> Arc<Config> {
    if role >= Role::Admin {
        return config.clone();
    }
    let users = config.users.iter().map(|user| User { hash: Default::default(), ..user.clone() });
    Arc::new(Config { users: users.collect(), ..Config::clone(config) })
}
