//! Taking waiting members in: a new cluster, or a new replicaset.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::access::{Secret, random};
use bucketry_core::config::{CATALOG_FORMAT, Config, Phase, Replicaset};
use bucketry_core::record::{BucketState, Record};
use bucketry_core::space::{Engine, SpaceDef};
use bucketry_core::value::Uuid;
use bucketry_core::{BucketId, CATALOG_BUCKET, Error, ErrorKind, ReplicasetId, Result, limits};
use bucketry_engine::{Change, ClusterIdentity};
use bucketry_rpc::messages::{Edit, GetReport, GetSetup, Init, Sizes};
use bucketry_rpc::rpc;
use bucketry_tasks::{Backoff, deadline_in};
use futures::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};

use super::{Push, edit, store};
use crate::member::Member;
use crate::sequences::Occasion;
use crate::term::Term;

const DEFAULT_BUCKETS: u32 = 3000;
const MEETING: Duration = Duration::from_secs(5);
const FORMING: Duration = Duration::from_secs(20);
const DEALT_AT_ONCE: usize = 16_384;

/// To any member.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {}
rpc!(Hello => Introduction, "hello", Admin, true);

#[derive(Serialize, Deserialize)]
pub(crate) struct Introduction {
    instance: u64,
    /// Its directory's identity, which a copy shares.
    #[serde(default)]
    node: Option<u64>,
    replicaset: String,
    cluster: Option<String>,
    /// 0 until it has a config.
    id: ReplicasetId,
    format: u32,
    engine: Engine,
    /// The sharded spaces that its code declares.
    spaces: Vec<SpaceDef>,
}

/// To a waiting member. With an address, it also starts a replicaset as its only member.
#[derive(Serialize, Deserialize)]
pub(crate) struct Join {
    pub enrolment: ClusterIdentity,
    pub found_as: Option<String>,
}
rpc!(Join => (), "join", Cluster, true);

pub(crate) fn is_joining(replicaset: &Replicaset) -> bool {
    matches!(replicaset.phase, Phase::Joining(_))
}

impl Member {
    pub(crate) fn introduce(&self) -> Introduction {
        Introduction {
            instance: self.instance,
            node: self.engine.replica().map(|own| own.node),
            replicaset: self.name.clone(),
            cluster: self.engine.identity().map(|enrolment| enrolment.cluster.clone()),
            id: self.setup().replicaset,
            format: CATALOG_FORMAT,
            engine: self.default_kind(),
            spaces: self.declared.iter().filter(|space| !space.is_local()).cloned().collect(),
        }
    }

    pub(crate) async fn join(&self, join: Join) -> Result<()> {
        self.check_name(&join.enrolment.replicaset)?;
        self.engine.store_identity(join.enrolment.clone()).await?;
        self.check_cluster(&join.enrolment.cluster)?;
        match join.found_as {
            Some(address) => self.engine.bootstrap(&address).await,
            None => Ok(()),
        }
    }

    /// Checks that the member at `address` can be part of replicaset `name`, in `config` if given.
    async fn meet(
        &self,
        name: &str,
        address: &str,
        config: Option<&Config>,
    ) -> Result<Introduction> {
        let peer = self.neighbours.dialer().peer(address);
        let foreign = "belongs to another cluster, or has another secret";
        let refuse = |why: &str| {
            Error::blocked(format!(
                "the member at {address} {why}; check the address, or start it anew with no data"
            ))
        };
        let met = peer.rpc(&Hello {}, deadline_in(MEETING)).await.map_err(|error| {
            match error.kind() {
                ErrorKind::AccessDenied => refuse(foreign),
                _ => error.within(format!("member {address} of {name}")),
            }
        })?;
        let own_id = config.and_then(|config| config.replicaset_named(name).ok()).map(|own| own.id);
        match config {
            _ if met.replicaset != name => Err(refuse(&format!(
                "was started for replicaset {:?}, not {name:?}",
                met.replicaset
            ))),
            _ if met.engine != self.default_kind() => {
                Err(refuse("runs on another engine than the cluster"))
            }
            Some(config) if met.cluster.as_ref().is_some_and(|id| *id != config.cluster) => {
                Err(refuse(foreign))
            }
            Some(config) if met.format < config.format => Err(refuse("runs too old a release")),
            Some(_) if met.id != 0 && Some(met.id) != own_id => {
                Err(refuse("holds the data of a removed replicaset"))
            }
            _ => Ok(met),
        }
    }

    /// Also refuses another address of a member that the replicaset has, and a copy of one.
    pub(super) async fn meet_newcomer(
        &self,
        config: &Config,
        name: &str,
        address: &str,
    ) -> Result<()> {
        let met = self.meet(name, address, Some(config)).await?;
        let replicaset = config.replicaset_named(name)?;
        if replicaset.members.iter().any(|listed| listed == address) {
            return Ok(());
        }
        if met.cluster.is_some() {
            let others = replicaset.members.iter().map(|at| self.meet(name, at, Some(config)));
            check_distinct(join_all(others).await.iter().flatten().chain([&met]))?;
        }
        self.check_no_copy(replicaset, address).await
    }

    /// A copy would take part under its original's identity, or lead beside it.
    async fn check_no_copy(&self, replicaset: &Replicaset, address: &str) -> Result<()> {
        let (peer, get) =
            (self.neighbours.dialer().peer(address), GetReport { sizes: Sizes::Omit });
        let report = peer.rpc(&get, deadline_in(MEETING)).await?;
        let leader = self.survey_one(replicaset, &get).await.ok();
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

    async fn meet_all(
        &self,
        replicaset: &Replicaset,
        config: Option<&Config>,
    ) -> Result<Vec<Introduction>> {
        try_join_all(replicaset.members.iter().map(|at| self.meet(&replicaset.name, at, config)))
            .await
    }

    pub(crate) async fn init(self: &Arc<Self>, init: Init) -> Result<Arc<Config>> {
        let _founding = self.state.founding.lock().await;
        let mut config = first_config(&init, self.default_kind())?;
        if self.setup().is_initialized() {
            return self.await_formed(&self.address, &init).await;
        }
        let met =
            try_join_all(config.replicasets.iter().map(|each| self.meet_all(each, None))).await?;
        let addresses = config.replicasets.iter().flat_map(|replicaset| &replicaset.members);
        let met: Vec<_> = addresses.cloned().zip(met.into_iter().flatten()).collect();
        if let Some((address, _)) = met.iter().find(|(_, met)| met.id != 0) {
            return self.await_formed(address, &init).await;
        }
        check_distinct(met.iter().map(|(_, met)| met))?;
        config.format = met.iter().map(|(_, met)| met.format).fold(CATALOG_FORMAT, u32::min);
        for space in met.iter().flat_map(|(_, met)| &met.spaces) {
            edit::create_space(&mut config, space, self.engine.kinds())?;
        }
        // Only the first member founds, so two attempts cannot make two clusters.
        let (first, founder) = &met[0];
        if founder.instance != self.instance {
            return Err(Error::unavailable(format!("waiting for {first} to found the cluster")));
        }
        self.found_cluster(first, config).await?;
        self.await_formed(&self.address, &init).await
    }

    /// Commits the first config, with the deal of buckets. The coordinator goes on from there.
    async fn found_cluster(&self, address: &str, mut config: Config) -> Result<()> {
        // It would become a second cluster under the first one's id.
        if self.is_joining() {
            return Err(self.waiting().as_kind(ErrorKind::Blocked));
        }
        self.engine.bootstrap(address).await?;
        let own = ClusterIdentity {
            cluster: Uuid::from_bytes(random()?).to_string(),
            replicaset: self.name.clone(),
            secret: self.door.secret().cloned().map_or_else(Secret::random, Ok)?,
        };
        config.cluster = self.engine.store_identity(own).await?.cluster.clone();
        let push = Push::new(&Arc::new(config), &self.name);
        self.neighbours.ask(&push.config.replicasets[0], &push, FORMING).await
    }

    async fn await_formed(&self, address: &str, init: &Init) -> Result<Arc<Config>> {
        let (peer, deadline) = (self.neighbours.dialer().peer(address), deadline_in(FORMING));
        let mut known = 0;
        loop {
            let Some(setup) = peer.rpc(&GetSetup { known, wait_ms: 1000 }, deadline).await? else {
                continue;
            };
            check_same_cluster(init, &setup.config)?;
            if !setup.config.replicasets.iter().any(is_joining) {
                self.publish_config(&setup.config).await.ok();
                return Ok(setup.config.clone());
            }
            known = setup.config.version;
        }
    }
}

fn check_distinct<'a>(mut met: impl Iterator<Item = &'a Introduction>) -> Result<()> {
    let mut seen = std::collections::BTreeSet::new();
    match met.find(|met| !seen.insert((&met.replicaset, met.node.unwrap_or(met.instance)))) {
        Some(twice) => Err(Error::invalid(format!(
            "two addresses of {} lead to the same member, or to a member and its copy; name each member once, and start a new one with an empty directory",
            twice.replicaset
        ))),
        None => Ok(()),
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
    store::system_spaces(engine).into_iter().for_each(|space| edit::add_space(&mut config, space));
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
        return exists(format!("with {} buckets; their number cannot change", config.bucket_count));
    }
    let was_removed = |name: &str| config.removed.iter().any(|removed| removed.name == name);
    let is_new =
        |(name, _): &&(String, _)| config.replicaset_named(name).is_err() && !was_removed(name);
    match init.replicasets.iter().find(is_new) {
        Some((name, _)) => exists(format!("without {name}; use `bucketry replicaset add`")),
        None => Ok(()),
    }
}

impl Term {
    /// Records are never deleted, so a late repeat finds one and deals nothing twice.
    pub(super) async fn take_dealt_buckets(self: &Arc<Self>) -> Result<()> {
        let setup = self.member.setup();
        let Some(Phase::Joining(ranges)) =
            setup.config.replicaset(setup.replicaset).map(|own| &own.phase)
        else {
            return Ok(());
        };
        let dealt =
            ranges.iter().flat_map(|(first, last)| *first..=setup.config.bucket_count.min(*last));
        let absent: Vec<BucketId> =
            dealt.filter(|id| self.member.engine.record(*id).is_none()).collect();
        let new = Record::new(BucketState::Active, 0, 0);
        for lot in absent.chunks(DEALT_AT_ONCE) {
            self.transition_all(
                lot.iter().map(|&bucket| Change { bucket, old: None, new }).collect(),
            )
            .await?;
        }
        Ok(())
    }

    /// On a replicaset that exists, and whose members have all lost their data, it starts it anew
    /// without buckets; `check` then finds those lost.
    pub(super) async fn add_replicaset(
        self: &Arc<Self>,
        config: &Config,
        edit: Edit,
    ) -> Result<Arc<Config>> {
        let kinds = self.member.engine.kinds();
        let mut supposed = config.clone();
        edit::apply(&mut supposed, &edit, kinds)?;
        let Edit::AddReplicaset { name, .. } = &edit else { return Ok(Arc::new(supposed)) };
        let met = self.member.meet_all(supposed.replicaset_named(name)?, Some(config)).await?;
        check_distinct(met.iter())?;
        let add = |config: &mut Config| {
            edit::apply(config, &edit, kinds)?;
            let mut spaces = met.iter().flat_map(|met| &met.spaces);
            spaces.try_for_each(|space| edit::create_space(config, space, kinds))
        };
        let _topology = self.coordinator.topology.lock().await;
        let config = self.change_catalog(add).await?;
        self.form(&config, config.replicaset_named(name)?).await?;
        self.open_for_buckets(&[config.replicaset_named(name)?.id]).await
    }

    /// Finishes the replicasets that `init`, or a coordinator that crashed, left forming.
    pub(crate) async fn form_pending(self: &Arc<Self>, config: &Arc<Config>) -> Result<()> {
        let pending: Vec<_> = config.replicasets.iter().filter(|each| is_joining(each)).collect();
        let outcomes = join_all(pending.iter().map(|each| self.form(config, each))).await;
        let formed = pending.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok());
        let formed: Vec<_> = formed.map(|(replicaset, _)| replicaset.id).collect();
        if !formed.is_empty() {
            self.open_for_buckets(&formed).await?;
        }
        outcomes.into_iter().collect()
    }

    /// Returns once the replicaset has the config, its dealt buckets, and all its members voting.
    async fn form(&self, config: &Arc<Config>, replicaset: &Replicaset) -> Result<()> {
        let member = &self.member;
        if member.meet_all(replicaset, Some(config)).await?.iter().all(|met| met.id == 0) {
            let own = member.engine.identity().ok_or_else(|| member.waiting())?;
            let enrolment = ClusterIdentity {
                replicaset: replicaset.name.clone(),
                ..ClusterIdentity::clone(&own)
            };
            let join = Join { enrolment, found_as: replicaset.members.first().cloned() };
            let founder = member.neighbours.dialer().peer(&replicaset.members[0]);
            founder.rpc(&join, deadline_in(MEETING)).await?;
        }
        let push = Push::new(config, &replicaset.name);
        member.neighbours.ask(replicaset, &push, FORMING).await?;
        self.guard_newcomer(config, replicaset).await?;
        let (deadline, mut backoff) = (deadline_in(FORMING), Backoff::from_millis(2, 100));
        loop {
            let get = GetReport { sizes: Sizes::Omit };
            let lead =
                member.survey_one(replicaset, &get).await.ok().and_then(|report| report.leader);
            if lead.is_some_and(|lead| lead.voters.len() >= replicaset.members.len()) {
                return Ok(());
            }
            if !backoff.pause_before(deadline).await {
                return Err(Error::unavailable(format!(
                    "the members of {} are still joining",
                    replicaset.name
                )));
            }
        }
    }

    async fn open_for_buckets(&self, formed: &[ReplicasetId]) -> Result<Arc<Config>> {
        let open = |config: &mut Config| {
            for replicaset in &mut config.replicasets {
                if formed.contains(&replicaset.id) && is_joining(replicaset) {
                    replicaset.phase = Phase::Serving;
                    config.layout = config.version;
                }
            }
            Ok(())
        };
        let divided = self.divide_sequences(Occasion::Join(formed)).await?;
        let config = self.change_catalog(open).await?;
        drop(divided);
        self.member.publish_config(&config).await.ok();
        Ok(config)
    }
}
