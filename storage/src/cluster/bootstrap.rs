//! How a member that has no leader becomes part of a cluster: it founds one, is taken in, or is
//! made the only member of its replicaset.
//!
//! Only the first member that `init` names founds the cluster. It commits the first config, which
//! assigns the buckets, and the coordinator goes on from that, so `init` is safe to repeat.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::access::{Secret, random};
use bucketry_core::config::{CATALOG_FORMAT, Config, Phase};
use bucketry_core::space::{Engine, SpaceDef};
use bucketry_core::value::Uuid;
use bucketry_core::{CATALOG_BUCKET, Error, ErrorKind, Result, limits};
use bucketry_engine::ClusterIdentity;
use bucketry_rpc::messages::{GetSetup, Init, Recover};
use bucketry_tasks::deadline_in;
use futures::future::try_join_all;

use super::JoinChecks;
use super::join::JOIN_TIMEOUT;
use super::join_checks::{MemberProfile, check_distinct};
use crate::catalog;
use crate::catalog::{edit, system_spaces};
use crate::member::{Join, LocalMember, PeerClients, Push, is_joining};
use crate::term::ServingTerm;

const DEFAULT_BUCKETS: u32 = 3000;
/// How long a recovered member is given to start serving.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Bootstrap {
    pub member: LocalMember,
    pub peers: Arc<PeerClients>,
    pub serving: ServingTerm,
    pub checks: JoinChecks,
    pub declared: Arc<[SpaceDef]>,
    pub secret: Option<Secret>,
    pub instance: u64,
    /// Held while this member founds a cluster, or recovers its replicaset.
    pub founding: tokio::sync::Mutex<()>,
}

impl Bootstrap {
    pub(crate) fn profile(&self) -> MemberProfile {
        MemberProfile {
            instance: self.instance,
            node: self.member.engine.replica().map(|own| own.node),
            replicaset: self.member.replicaset.clone(),
            cluster: self.member.engine.identity().map(|identity| identity.cluster.clone()),
            id: self.member.setup().replicaset,
            format: CATALOG_FORMAT,
            engine: self.member.default_kind(),
            spaces: self.declared.iter().filter(|space| !space.is_local()).cloned().collect(),
        }
    }

    pub(crate) async fn join(&self, join: Join) -> Result<()> {
        self.member.check_name(&join.identity.replicaset)?;
        self.member.engine.store_identity(join.identity.clone()).await?;
        self.member.check_cluster(&join.identity.cluster)?;
        match join.found_as {
            Some(address) => self.member.engine.bootstrap(&address).await,
            None => Ok(()),
        }
    }

    pub(crate) async fn init(&self, init: Init) -> Result<Arc<Config>> {
        let _founding = self.founding.lock().await;
        let mut config = first_config(&init, self.member.default_kind())?;
        if self.member.setup().is_initialized() {
            return self.await_joined(&self.member.address, &init).await;
        }
        let found =
            try_join_all(config.replicasets.iter().map(|each| self.checks.probe_all(each, None)))
                .await?;
        let addresses = config.replicasets.iter().flat_map(|replicaset| &replicaset.members);
        let found: Vec<_> = addresses.cloned().zip(found.into_iter().flatten()).collect();
        if let Some((address, _)) = found.iter().find(|(_, found)| found.id != 0) {
            return self.await_joined(address, &init).await;
        }
        check_distinct(found.iter().map(|(_, found)| found))?;
        config.format = found.iter().map(|(_, found)| found.format).fold(CATALOG_FORMAT, u32::min);
        for space in found.iter().flat_map(|(_, found)| &found.spaces) {
            catalog::spaces::declare(&mut config, space, self.member.engine.kinds())?;
        }
        // Only the first member founds, so two attempts cannot make two clusters.
        let (first, founder) = &found[0];
        if founder.instance != self.instance {
            return Err(Error::unavailable(format!("waiting for {first} to found the cluster")));
        }
        self.found_cluster(first, config).await?;
        self.await_joined(&self.member.address, &init).await
    }

    /// Commits the first config, which assigns the buckets.
    async fn found_cluster(&self, address: &str, mut config: Config) -> Result<()> {
        // A member that a cluster has taken in would found a second one under the same id.
        if self.member.is_joining() {
            return Err(self.member.not_initialized().as_kind(ErrorKind::Blocked));
        }
        self.member.engine.bootstrap(address).await?;
        let own = ClusterIdentity {
            cluster: Uuid::from_bytes(random()?).to_string(),
            replicaset: self.member.replicaset.clone(),
            secret: self.secret.clone().map_or_else(Secret::random, Ok)?,
        };
        config.cluster = self.member.engine.store_identity(own).await?.cluster.clone();
        let push = Push::new(&Arc::new(config), &self.member.replicaset);
        self.peers.ask(&push.config.replicasets[0], &push, JOIN_TIMEOUT).await
    }

    async fn await_joined(&self, address: &str, init: &Init) -> Result<Arc<Config>> {
        let (peer, deadline) = (self.peers.dialer().peer(address), deadline_in(JOIN_TIMEOUT));
        let mut known = 0;
        loop {
            let Some(setup) = peer.rpc(&GetSetup { known, wait_ms: 1000 }, deadline).await? else {
                continue;
            };
            check_same_cluster(init, &setup.config)?;
            if !setup.config.replicasets.iter().any(is_joining) {
                self.peers.publish_config(&setup.config).await.ok();
                return Ok(setup.config.clone());
            }
            known = setup.config.version;
        }
    }

    /// Makes this member the only one of its replicaset, and returns once it serves.
    pub(crate) async fn recover(&self, request: Recover) -> Result<()> {
        self.member.check_name(&request.replicaset)?;
        self.member.ready_setup()?;
        limits::check_address(&request.address)?;
        let _founding = self.founding.lock().await;
        tracing::warn!(replicaset = self.member.replicaset, "becoming the only member");
        self.member.engine.recover(&request.address).await?;
        let mut terms = self.serving.current.subscribe();
        tokio::time::timeout(RECOVERY_TIMEOUT, terms.wait_for(Option::is_some)).await.ok();
        self.serving.records().map(drop)
    }
}

fn first_config(init: &Init, engine: Engine) -> Result<Config> {
    let bucket_count = init.bucket_count.unwrap_or(DEFAULT_BUCKETS);
    if !(1..=limits::BUCKETS).contains(&bucket_count) || init.replicasets.is_empty() {
        let most = limits::BUCKETS;
        return Err(Error::invalid(format!(
            "a cluster needs a replicaset, and 1 to {most} buckets"
        )));
    }
    let mut config = Config {
        format: CATALOG_FORMAT,
        bucket_count,
        version: 1,
        layout: 1,
        next_space: 1,
        ..Config::default()
    };
    system_spaces(engine).into_iter().for_each(|space| config.add_space(space));
    for (name, members) in &init.replicasets {
        if config.replicaset_named(name).is_ok() {
            return Err(Error::invalid(format!(
                "replicaset {name:?} is named twice; name it once"
            )));
        }
        edit::add_replicaset(&mut config, name, members, 1.0)?;
    }
    let (count, mut next) = (config.replicasets.len() as u32, 1);
    for (at, replicaset) in (0..).zip(&mut config.replicasets) {
        let share = bucket_count / count + u32::from(at < bucket_count % count);
        let first = if at == 0 { CATALOG_BUCKET } else { next };
        next += share;
        replicaset.phase = Phase::Joining(vec![(first, next - 1)]);
    }
    Ok(config)
}

/// A repeated `init` may name replicasets that have since been removed, or changed members.
fn check_same_cluster(init: &Init, config: &Config) -> Result<()> {
    let exists = |why: String| {
        Err(Error::of(
            ErrorKind::AlreadyExists,
            format!("the cluster is initialized already, {why}"),
        ))
    };
    if init.bucket_count.is_some_and(|count| count != config.bucket_count) {
        return exists(format!(
            "with {} buckets; to change their number, back it up and run `bucketry restore --buckets N` onto new members",
            config.bucket_count
        ));
    }
    let was_removed = |name: &str| config.removed.iter().any(|removed| removed.name == name);
    let is_new =
        |(name, _): &&(String, _)| config.replicaset_named(name).is_err() && !was_removed(name);
    match init.replicasets.iter().find(is_new) {
        Some((name, _)) => exists(format!("without {name}; use `bucketry replicaset add`")),
        None => Ok(()),
    }
}
