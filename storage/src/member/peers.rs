//! Requests to other members, of this replicaset and of the others.
//!
//! Addresses come from the locally stored config, and a peer whose config is too old for a request
//! is sent the newer one. So moves and recovery go on while the catalog is unreachable.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bucketry_core::access::{CLUSTER_USER, Secret};
use bucketry_core::config::{Config, Phase, Replicaset};
use bucketry_core::{Error, ErrorKind, ReplicasetId, Result, SpaceId};
use bucketry_engine::{ClusterIdentity, Engine, Peers};
use bucketry_rpc::messages::{GetReport, Report, Rpc};
use bucketry_rpc::rpc;
use bucketry_rpc::survey::{Next, ask_members};
use bucketry_rpc::wire::{Credentials, Dialer, Link, ReplicasetClient};
use bucketry_tasks::{Backoff, deadline_in};
use bytes::Bytes;
use futures::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// The engine gives up sooner; this only ends a link that has gone silent.
const PEER_TIMEOUT: Duration = Duration::from_secs(30);

/// This allows for an election. A replicaset that misses a push gets it from the next survey.
const PUSH_TIMEOUT: Duration = Duration::from_secs(2);
const REPORT_TIMEOUT: Duration = Duration::from_secs(2);

/// The code of a refusal that asks for the sender's config.
pub(super) const BEHIND: u32 = 1;

/// To a member of the same replicaset: a message between their engines.
#[derive(Serialize, Deserialize)]
pub(crate) struct PeerMessage {
    pub cluster: String,
    pub replicaset: String,
    pub message: Bytes,
}
rpc!(PeerMessage => Bytes, "peer", Cluster, true);

/// To a leader: a committed config. A replicaset that it shows as joining takes its buckets.
#[derive(Serialize, Deserialize)]
pub(crate) struct Push {
    pub config: Arc<Config>,
    pub replicaset: String,
    /// The reply waits until these attached spaces' tables are under guard.
    #[serde(default)]
    pub guarded: Vec<SpaceId>,
}
rpc!(Push => (), "push", Cluster, true);

impl Push {
    pub(crate) fn new(config: &Arc<Config>, replicaset: &str) -> Self {
        Self { config: config.clone(), replicaset: replicaset.to_owned(), guarded: Vec::new() }
    }
}

/// To a waiting member. With an address, it also starts a replicaset as its only member.
#[derive(Serialize, Deserialize)]
pub(crate) struct Join {
    #[serde(rename = "enrolment")]
    pub identity: ClusterIdentity,
    pub found_as: Option<String>,
}
rpc!(Join => (), "join", Cluster, true);

pub(crate) fn is_joining(replicaset: &Replicaset) -> bool {
    matches!(replicaset.phase, Phase::Joining(_))
}

pub(crate) struct PeerClients {
    dialer: Dialer,
    /// Set once the dialer has the cluster's secret.
    has_credentials: OnceLock<()>,
    engine: OnceLock<Weak<dyn Engine>>,
    clients: Mutex<BTreeMap<ReplicasetId, Arc<ReplicasetClient>>>,
}

fn credentials(secret: &Secret) -> Credentials {
    Credentials::new(CLUSTER_USER, secret.expose())
}

fn starting() -> Error {
    Error::unavailable("this member is starting")
}

impl PeerClients {
    pub(crate) fn new(link: Link, secret: Option<Secret>) -> Self {
        Self {
            dialer: Dialer::new(link, secret.as_ref().map(credentials)),
            has_credentials: secret.map_or_else(OnceLock::new, |_| OnceLock::from(())),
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
        if self.has_credentials.get().is_none()
            && let Some(identity) = self.identity()
        {
            let set = || self.dialer.set_credentials(Some(credentials(&identity.secret)));
            self.has_credentials.get_or_init(set);
        }
        &self.dialer
    }

    /// Tries each member of a replicaset once, to reach its leader.
    pub(crate) async fn try_ask<R: Rpc>(
        &self,
        replicaset: &Replicaset,
        request: &R,
        limit: Duration,
    ) -> Result<R::Reply> {
        let dialer = self.dialer();
        let identity = self.identity().ok_or_else(starting)?;
        let new = || {
            let client = ReplicasetClient::new(dialer, replicaset.members.clone());
            Arc::new(client.expecting(&identity.cluster, &replicaset.name))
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

    /// Pushes to every replicaset that has been taken in, and fails if one did not take it.
    pub(crate) async fn publish_config(&self, config: &Arc<Config>) -> Result<()> {
        let taken_in = config.replicasets.iter().filter(|replicaset| !is_joining(replicaset));
        let pushes = join_all(taken_in.map(|replicaset| self.push(replicaset, config))).await;
        let errors = pushes.into_iter().filter_map(Result::err);
        errors.min_by_key(Error::is_transient).map_or(Ok(()), Err)
    }

    pub(crate) async fn push(&self, to: &Replicaset, config: &Arc<Config>) -> Result<()> {
        self.ask(to, &Push::new(config, &to.name), PUSH_TIMEOUT).await
    }

    /// The report of a replicaset's leader.
    pub(crate) async fn leader_report(
        &self,
        replicaset: &Replicaset,
        get: &GetReport,
    ) -> Result<Report> {
        let (dialer, deadline) = (self.dialer(), deadline_in(REPORT_TIMEOUT));
        let cluster = self.identity().map(|own| own.cluster.clone());
        let mut has_followed = false;
        let mut failure = Error::unavailable("it has no leader");
        let report = ask_members(dialer, &replicaset.members, get, deadline, |_, answer| {
            match answer {
                Ok(report)
                    if (&report.cluster, &report.replicaset) != (&cluster, &replicaset.name) =>
                {
                    failure = Error::unavailable(
                        "a member has lost its data, or another answers at its address",
                    );
                }
                Ok(report) if report.leader.is_some() => return Next::Finish(report),
                // A member that was removed leads on until it hears of that.
                Ok(Report { follows: Some(leader), .. })
                    if !has_followed && !replicaset.members.contains(&leader) =>
                {
                    has_followed = true;
                    return Next::AlsoAsk(leader);
                }
                Ok(_) => {}
                Err(error) => failure = error,
            }
            Next::Wait
        });
        report.await.ok_or(failure)
    }
}

#[async_trait]
impl Peers for PeerClients {
    async fn send(&self, address: &str, message: Bytes) -> Result<Bytes> {
        let identity = self.identity().ok_or_else(starting)?;
        let (cluster, replicaset) = (identity.cluster.clone(), identity.replicaset.clone());
        let request = PeerMessage { cluster, replicaset, message };
        let (peer, deadline) = (self.dialer().peer(address), deadline_in(PEER_TIMEOUT));
        match peer.rpc(&request, deadline).await {
            Err(error) if error.kind() == ErrorKind::NotInitialized => {
                let join = Join { identity: ClusterIdentity::clone(&identity), found_as: None };
                peer.rpc(&join, deadline).await?;
                peer.rpc(&request, deadline).await
            }
            reply => reply,
        }
    }
}
