//! A member's way to other members: of its own replicaset, and of the others.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bucketry_core::access::{CLUSTER_USER, Secret};
use bucketry_core::config::Replicaset;
use bucketry_core::{Error, ErrorKind, ReplicasetId, Result};
use bucketry_engine::{ClusterIdentity, Engine, Peers};
use bucketry_rpc::messages::Rpc;
use bucketry_rpc::rpc;
use bucketry_rpc::wire::{Credentials, Dialer, Link, ReplicasetClient};
use bucketry_tasks::{Backoff, deadline_in};
use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::catalog::{Join, Push};
use crate::member::Member;

/// The engine gives up sooner; this only ends a link that has gone silent.
const PEER_TIMEOUT: Duration = Duration::from_secs(30);

/// The code of a refusal that asks for the sender's config, so that moves never need the catalog.
const BEHIND: u32 = 1;

/// To a member of the same replicaset: a message between their engines.
#[derive(Serialize, Deserialize)]
pub(crate) struct PeerMessage {
    cluster: String,
    replicaset: String,
    message: Bytes,
}
rpc!(PeerMessage => Bytes, "peer", Cluster, true);

pub(crate) struct Neighbours {
    dialer: Dialer,
    /// Set once the dialer has the cluster's secret.
    signed: OnceLock<()>,
    engine: OnceLock<Weak<dyn Engine>>,
    clients: Mutex<BTreeMap<ReplicasetId, Arc<ReplicasetClient>>>,
}

fn credentials(secret: &Secret) -> Credentials {
    Credentials::new(CLUSTER_USER, secret.expose())
}

fn starting() -> Error {
    Error::unavailable("this member is starting")
}

impl Neighbours {
    pub(crate) fn new(link: Link, secret: Option<Secret>) -> Self {
        Self {
            dialer: Dialer::new(link, secret.as_ref().map(credentials)),
            signed: secret.map_or_else(OnceLock::new, |_| OnceLock::from(())),
            engine: OnceLock::new(),
            clients: Mutex::default(),
        }
    }

    pub(crate) fn attach(&self, engine: &Arc<dyn Engine>) {
        self.engine.get_or_init(|| Arc::downgrade(engine));
    }

    fn identity(&self) -> Option<Arc<ClusterIdentity>> {
        self.engine.get()?.upgrade()?.identity()
    }

    pub(crate) fn dialer(&self) -> &Dialer {
        if self.signed.get().is_none()
            && let Some(enrolment) = self.identity()
        {
            let sign = || self.dialer.set_credentials(Some(credentials(&enrolment.secret)));
            self.signed.get_or_init(sign);
        }
        &self.dialer
    }

    /// One round over the members of a replicaset, to reach its leader.
    pub(crate) async fn try_ask<R: Rpc>(
        &self,
        replicaset: &Replicaset,
        request: &R,
        limit: Duration,
    ) -> Result<R::Reply> {
        let dialer = self.dialer();
        let enrolment = self.identity().ok_or_else(starting)?;
        let new = || {
            let client = ReplicasetClient::new(dialer, replicaset.members.clone());
            Arc::new(client.expecting(&enrolment.cluster, &replicaset.name))
        };
        let client = self.clients.lock().entry(replicaset.id).or_insert_with(new).clone();
        if *client.members() != replicaset.members {
            client.set_members(replicaset.members.clone());
        }
        let deadline = deadline_in(limit);
        let reply = client.rpc(request, deadline).await;
        if reply.as_ref().is_err_and(|error| error.is_transient() && error.code() == Some(BEHIND))
            && let Some(engine) = self.engine.get().and_then(Weak::upgrade)
        {
            let config = engine.setup().borrow().config.clone();
            client.rpc(&Push::new(&config, &replicaset.name), deadline).await?;
        }
        reply
    }

    /// Asks a replicaset's leader, and again after transient errors until `limit` has passed.
    pub(crate) async fn ask<R: Rpc>(
        &self,
        replicaset: &Replicaset,
        request: &R,
        limit: Duration,
    ) -> Result<R::Reply> {
        let (deadline, mut backoff) = (deadline_in(limit), Backoff::from_millis(2, 200));
        loop {
            match self.try_ask(replicaset, request, deadline - tokio::time::Instant::now()).await {
                Err(error) if error.is_transient() && backoff.pause_before(deadline).await => {}
                reply => {
                    return reply.map_err(|e| e.within(format!("replicaset {}", replicaset.name)));
                }
            }
        }
    }
}

#[async_trait]
impl Peers for Neighbours {
    async fn send(&self, address: &str, message: Bytes) -> Result<Bytes> {
        let enrolment = self.identity().ok_or_else(starting)?;
        let (cluster, replicaset) = (enrolment.cluster.clone(), enrolment.replicaset.clone());
        let request = PeerMessage { cluster, replicaset, message };
        let (peer, deadline) = (self.dialer().peer(address), deadline_in(PEER_TIMEOUT));
        match peer.rpc(&request, deadline).await {
            Err(error) if error.kind() == ErrorKind::NotInitialized => {
                let join = Join { enrolment: ClusterIdentity::clone(&enrolment), found_as: None };
                peer.rpc(&join, deadline).await?;
                peer.rpc(&request, deadline).await
            }
            reply => reply,
        }
    }
}

impl Member {
    pub(crate) async fn peer_message(&self, request: PeerMessage) -> Result<Bytes> {
        self.check_cluster(&request.cluster)?;
        self.check_name(&request.replicaset)?;
        self.engine.peer_message(request.message).await
    }

    pub(crate) fn check_cluster(&self, cluster: &str) -> Result<()> {
        match self.engine.identity() {
            None => Err(self.waiting()),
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
        let (address, name) = (&self.address, &self.name);
        if name == replicaset {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the member at {address} was started for replicaset {name:?}, not {replicaset:?}; check the name and the address"
        )))
    }
}
