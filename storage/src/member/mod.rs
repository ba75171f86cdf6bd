//! What a member knows whether it leads or not: who it is, who may log in, and how to reach the
//! other members. Every other module builds on this one.

mod auth;
mod counters;
mod load;
mod owners;
mod peers;

use std::sync::Arc;

pub(crate) use auth::{Authenticator, check_listen};
use bucketry_core::config::{CATALOG_FORMAT, Setup};
use bucketry_core::record::{BucketState, Record};
use bucketry_core::replica::Provenance;
use bucketry_core::{BucketId, Error, ErrorKind, ReplicasetId, Result, space};
use bucketry_engine::{Engine, MemberRole};
use bucketry_rpc::messages::MemberId;
use bytes::Bytes;
pub(crate) use counters::{Counters, MOVE_PROGRESS, MemberAlerts};
pub(crate) use load::LOAD_WINDOW;
pub(crate) use owners::BucketOwners;
use peers::BEHIND;
pub(crate) use peers::{Join, PeerClients, PeerMessage, Push, is_joining};

/// This process as a member of its replicaset.
#[derive(Clone)]
pub(crate) struct LocalMember {
    pub replicaset: String,
    pub address: String,
    pub engine: Arc<dyn Engine>,
}

impl LocalMember {
    pub(crate) fn setup(&self) -> Arc<Setup> {
        self.engine.setup().borrow().clone()
    }

    /// Returns the setup, unless the member has yet to become part of a cluster.
    pub(crate) fn ready_setup(&self) -> Result<Arc<Setup>> {
        let setup = self.setup();
        if setup.is_initialized() { Ok(setup) } else { Err(self.not_initialized()) }
    }

    pub(crate) fn not_initialized(&self) -> Error {
        let (address, name) = (&self.address, &self.replicaset);
        let message = match self.is_joining() {
            true => format!(
                "the member at {address} is joining {name}, and has none of its data yet; wait, or if {name} has lost its majority, run `bucketry replicaset recover {name} ADDR` for a member that has the data"
            ),
            false => format!(
                "the member at {address} is not initialized; form a new cluster with `bucketry init {name}={address}`, or add it to one with `bucketry replicaset add` or `member add`"
            ),
        };
        Error::of(ErrorKind::NotInitialized, message)
    }

    /// Whether another member has taken this one in, so that it did not found the replicaset.
    pub(crate) fn is_joining(&self) -> bool {
        self.engine.identity().is_some()
            && self.engine.replica().is_some_and(|own| !own.is_sole_voter)
    }

    /// This is no error, since a listed address may lead here under another name.
    pub(crate) fn warn_if_unlisted(&self) {
        let setup = self.setup();
        if let Some(own) = setup.config.replicaset(setup.replicaset)
            && !own.members.contains(&self.address)
        {
            let (address, name, listed) = (&self.address, &self.replicaset, own.members.join(", "));
            tracing::warn!(
                "this member is at {address}, but the cluster looks for {name} at {listed}; \
                 listen there, or advertise the address that leads here"
            );
        }
    }

    pub(crate) fn default_kind(&self) -> space::Engine {
        self.engine.kinds().first().copied().unwrap_or(space::Engine::Memory)
    }

    pub(crate) fn not_leader(&self) -> Error {
        match &*self.engine.role().borrow() {
            MemberRole::Follower(leader) => Error::not_leader(leader.clone()),
            MemberRole::Leader(_) => Error::not_leader(None),
        }
    }

    pub(crate) fn leads(&self) -> bool {
        matches!(*self.engine.role().borrow(), MemberRole::Leader(_))
    }

    pub(crate) fn provenance(&self) -> Provenance {
        self.engine.replica().map_or(Provenance::Restarted, |own| own.provenance)
    }

    pub(crate) fn identify(&self) -> MemberId {
        MemberId {
            cluster: self.engine.identity().map(|identity| identity.cluster.clone()),
            replicaset: self.replicaset.clone(),
            version: self.setup().config.version,
            format: CATALOG_FORMAT,
        }
    }

    pub(crate) async fn peer_message(&self, request: PeerMessage) -> Result<Bytes> {
        self.check_cluster(&request.cluster)?;
        self.check_name(&request.replicaset)?;
        self.engine.peer_message(request.message).await
    }

    pub(crate) fn check_cluster(&self, cluster: &str) -> Result<()> {
        match self.engine.identity() {
            None => Err(self.not_initialized()),
            Some(own) if own.cluster == cluster => Ok(()),
            Some(_) => Err(Error::blocked(format!(
                "the member at {} belongs to another cluster; check the address, or give it an empty directory",
                self.address
            ))),
        }
    }

    pub(crate) fn check_version(&self, version: u64) -> Result<()> {
        if self.setup().config.version >= version {
            return Ok(());
        }
        Err(Error::unavailable("it has yet to get the latest config").coded(Some(BEHIND)))
    }

    pub(crate) fn check_name(&self, replicaset: &str) -> Result<()> {
        let (address, name) = (&self.address, &self.replicaset);
        if name == replicaset {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the member at {address} was started for replicaset {name:?}, not {replicaset:?}; check the name and the address"
        )))
    }

    pub(crate) fn check_addressee(&self, to: ReplicasetId) -> Result<()> {
        if self.setup().replicaset == to {
            return Ok(());
        }
        let (address, name) = (&self.address, &self.replicaset);
        Err(Error::blocked(format!(
            "another replicaset, {name}, answers at {address}; check the members"
        )))
    }

    /// Reads the record outside any transaction, so it cannot stand in for admitting a call.
    pub(crate) fn owns(&self, bucket: BucketId) -> bool {
        self.engine.record(bucket).is_some_and(|record| record.is_owned())
    }

    /// Says where to go instead, unless the record lets this replicaset serve the bucket.
    pub(crate) fn check_owned(&self, bucket: BucketId, record: Option<Record>) -> Result<()> {
        use BucketState::*;
        let (state, peer) = match record.map(|record| (record.state, record.peer)) {
            Some((Active | Sending, _)) => return Ok(()),
            Some((Receiving, _)) => {
                let message =
                    format!("bucket {bucket} is on its way to {}; try again", self.replicaset);
                return Err(Error::unavailable(message));
            }
            Some((Sent | Garbage | Gone, peer)) => ("has left", peer),
            Some((Stale, _)) => ("is a stale copy on", 0),
            _ => ("is not on", 0),
        };
        let destination = self.setup().config.replicaset(peer).map(|peer| peer.name.clone());
        let message = format!("bucket {bucket} {state} replicaset {}", self.replicaset);
        Err(Error::of(ErrorKind::WrongBucket, message).redirected(destination))
    }
}
