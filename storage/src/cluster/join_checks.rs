//! Checks that a member may join: that it belongs to no other cluster, and is no copy of a member.
//!
//! A copy would vote under its original's identity, or lead beside it. Members that run are told
//! apart by the ids of their directories. A copy whose original is down is known by the address
//! that its own files, or the leader, have for that id.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::{Config, Replicaset};
use bucketry_core::space::{Engine, SpaceDef};
use bucketry_core::{Error, ErrorKind, ReplicasetId, Result};
use bucketry_rpc::messages::{GetReport, Sizes};
use bucketry_rpc::rpc;
use bucketry_tasks::deadline_in;
use futures::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};

use crate::member::{LocalMember, PeerClients};

pub(super) const CONTACT_TIMEOUT: Duration = Duration::from_secs(5);

/// To any member.
#[derive(Serialize, Deserialize)]
pub(crate) struct GetProfile {}
rpc!(GetProfile => MemberProfile, "hello", Admin, true);

#[derive(Serialize, Deserialize)]
pub(crate) struct MemberProfile {
    /// Tells its process from others, whatever address it is reached by.
    pub instance: u64,
    /// The id of its directory, which a copy shares.
    #[serde(default)]
    pub node: Option<u64>,
    pub replicaset: String,
    pub cluster: Option<String>,
    /// 0 until it has a config.
    pub id: ReplicasetId,
    pub format: u32,
    pub engine: Engine,
    /// The sharded spaces that its code declares.
    pub spaces: Vec<SpaceDef>,
}

#[derive(Clone)]
pub(crate) struct JoinChecks {
    pub member: LocalMember,
    pub peers: Arc<PeerClients>,
}

impl JoinChecks {
    /// Checks that the member at `address` can be part of replicaset `name`, in `config` if given.
    async fn probe(
        &self,
        name: &str,
        address: &str,
        config: Option<&Config>,
    ) -> Result<MemberProfile> {
        let peer = self.peers.dialer().peer(address);
        let foreign = "belongs to another cluster, or has another secret";
        let refuse = |why: &str| {
            Error::blocked(format!(
                "the member at {address} {why}; check the address, or start it anew with no data"
            ))
        };
        let found =
            peer.rpc(&GetProfile {}, deadline_in(CONTACT_TIMEOUT)).await.map_err(|error| {
                match error.kind() {
                    ErrorKind::AccessDenied => refuse(foreign),
                    _ => error.within(format!("member {address} of {name}")),
                }
            })?;
        let own_id = config.and_then(|config| config.replicaset_named(name).ok()).map(|own| own.id);
        match config {
            _ if found.replicaset != name => Err(refuse(&format!(
                "was started for replicaset {:?}, not {name:?}",
                found.replicaset
            ))),
            _ if found.engine != self.member.default_kind() => {
                Err(refuse("runs on another engine than the cluster"))
            }
            Some(config) if found.cluster.as_ref().is_some_and(|id| *id != config.cluster) => {
                Err(refuse(foreign))
            }
            Some(config) if found.format < config.format => Err(refuse("runs too old a release")),
            Some(_) if found.id != 0 && Some(found.id) != own_id => {
                Err(refuse("holds the data of a removed replicaset"))
            }
            _ => Ok(found),
        }
    }

    pub(super) async fn probe_all(
        &self,
        replicaset: &Replicaset,
        config: Option<&Config>,
    ) -> Result<Vec<MemberProfile>> {
        try_join_all(replicaset.members.iter().map(|at| self.probe(&replicaset.name, at, config)))
            .await
    }

    /// Also refuses another address of a member that the replicaset has, and a copy of one.
    pub(super) async fn check_new_member(
        &self,
        config: &Config,
        name: &str,
        address: &str,
    ) -> Result<()> {
        let found = self.probe(name, address, Some(config)).await?;
        let replicaset = config.replicaset_named(name)?;
        if replicaset.members.iter().any(|listed| listed == address) {
            return Ok(());
        }
        if found.cluster.is_some() {
            let others = replicaset.members.iter().map(|at| self.probe(name, at, Some(config)));
            check_distinct(join_all(others).await.iter().flatten().chain([&found]))?;
        }
        let (peer, get) = (self.peers.dialer().peer(address), GetReport { sizes: Sizes::Omit });
        let report = peer.rpc(&get, deadline_in(CONTACT_TIMEOUT)).await?;
        let leader = self.peers.leader_report(replicaset, &get).await.ok();
        let is_copy = match &report.replica {
            Some(own) => {
                let listed =
                    leader.as_ref().and_then(|it| it.replica.as_ref()?.addresses.get(&own.node));
                let mut known = own.address().into_iter().chain(listed.map(String::as_str));
                own.is_sole_voter || known.any(|known| known != address)
            }
            // In front of a database, an unlisted member leads only while no listed one runs.
            None => report.leader.is_some() && leader.is_some(),
        };
        if !is_copy {
            return Ok(());
        }
        Err(Error::blocked(format!(
            "the member at {address} runs on a copy of the data of another member of {}; start it with an empty directory, or on PostgreSQL with the replicaset's own database",
            replicaset.name
        )))
    }
}

pub(super) fn check_distinct<'a>(mut found: impl Iterator<Item = &'a MemberProfile>) -> Result<()> {
    let mut seen = std::collections::BTreeSet::new();
    match found
        .find(|found| !seen.insert((&found.replicaset, found.node.unwrap_or(found.instance))))
    {
        Some(twice) => Err(Error::invalid(format!(
            "two addresses of {} lead to the same member, or to a member and its copy; name each member once, and start a new one with an empty directory",
            twice.replicaset
        ))),
        None => Ok(()),
    }
}
