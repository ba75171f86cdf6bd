//! Keeps a replicaset that was put back from an old copy from serving what it has since given away.
//!
//! Its own records cannot tell, so before it serves, its leader reads those of the other
//! replicasets, and marks every bucket stale that has a later record there.
//!
//! A replicaset that is down cannot be asked. A member whose files are a copy waits for it. Any
//! other goes on, or one outage would keep the whole cluster from restarting.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::{Config, PROVEN_IDENTITY, Replicaset};
use bucketry_core::record::Record;
use bucketry_core::replica::Provenance;
use bucketry_core::{BucketId, Error, Result};
use bucketry_engine::RecordChange;
use bucketry_rpc::messages::Identify;
use bucketry_rpc::rpc;
use bucketry_rpc::survey::{Next, ask_members};
use bucketry_tasks::deadline_in;
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::catalog::ConfigInstaller;
use crate::member::{LocalMember, PeerClients, is_joining};
use crate::records::{BucketRecords, rules};

const RECORDS_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a leader looks at the config of the replicaset that was added before its own.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// How long a copy that knows no other replicaset waits for one to make itself known.
const ALONE_WAIT: Duration = Duration::from_millis(2500);

/// To any member, also one that leads and does not serve yet.
#[derive(Serialize, Deserialize)]
pub(crate) struct GetRecords {
    cluster: String,
    replicaset: String,
    /// The version of the sender's config.
    known: u64,
}
rpc!(GetRecords => RecordsReply, "records", Cluster, true);

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct RecordsReply {
    records: Vec<(BucketId, Record)>,
    /// A follower's records are committed too, but may lag.
    are_latest: bool,
    newer_config: Option<Arc<Config>>,
}

pub(crate) fn records_for(member: &LocalMember, get: &GetRecords) -> Result<RecordsReply> {
    member.check_cluster(&get.cluster)?;
    member.check_name(&get.replicaset)?;
    let are_latest = member.leads();
    let config = member.ready_setup()?.config.clone();
    let newer_config = (config.version > get.known).then_some(config);
    Ok(RecordsReply { records: member.engine.records(), are_latest, newer_config })
}

pub(crate) struct RollbackCheck {
    pub member: LocalMember,
    pub peers: Arc<PeerClients>,
    pub records: Arc<BucketRecords>,
    pub installer: Arc<ConfigInstaller>,
}

impl RollbackCheck {
    /// Runs before the term admits a call.
    pub(crate) async fn stop_superseded_buckets(&self) -> Result<()> {
        let member = &self.member;
        while member.provenance() != Provenance::Current && member.setup().is_initialized() {
            let mut setups = member.engine.setup().clone();
            let setup = setups.borrow_and_update().clone();
            let (config, is_copy) = (&setup.config, member.provenance() == Provenance::Copied);
            // Members of release 0.1 would never answer.
            let is_copy = is_copy && config.format >= PROVEN_IDENTITY;
            let may_have_buckets =
                |other: &&Replicaset| other.id != setup.replicaset && !is_joining(other);
            let others: Vec<_> = config.replicasets.iter().filter(may_have_buckets).collect();
            if is_copy && others.is_empty() {
                timeout(ALONE_WAIT, setups.changed()).await.ok();
            }
            let answers = join_all(others.iter().map(|each| self.records_of(each, config))).await;
            for answer in answers.iter().flatten() {
                self.mark_superseded(answer).await?;
            }
            // A newer config may list more replicasets.
            if member.setup().config.version > config.version {
                continue;
            }
            self.check_no_other_members(config, is_copy).await?;
            let is_silent =
                |(_, answers): &(_, Vec<RecordsReply>)| !answers.iter().any(|a| a.are_latest);
            match others.into_iter().zip(answers).find(is_silent) {
                Some((silent, _)) if is_copy => return Err(unconfirmed(member, silent)),
                _ => break,
            }
        }
        member.engine.confirm_current();
        Ok(())
    }

    /// What the members of a replicaset say, up to the answer of its leader.
    async fn records_of(&self, replicaset: &Replicaset, config: &Config) -> Vec<RecordsReply> {
        let (cluster, known) = (config.cluster.clone(), config.version);
        let get = &GetRecords { cluster, replicaset: replicaset.name.clone(), known };
        let (dialer, deadline) = (self.peers.dialer(), deadline_in(RECORDS_TIMEOUT));
        let mut answers: Vec<RecordsReply> = Vec::new();
        ask_members(dialer, &replicaset.members, get, deadline, |_, answer| {
            let is_leader = answer.as_ref().is_ok_and(|answer| answer.are_latest);
            match answer {
                Ok(answer) => answers.push(answer),
                Err(error) => tracing::debug!(%error, "a member does not give its records"),
            }
            if is_leader { Next::Finish(()) } else { Next::Wait }
        })
        .await;
        answers
    }

    /// A copy from before the replicaset grew needs no vote, and would lead beside the real leader.
    async fn check_no_other_members(&self, config: &Config, is_copy: bool) -> Result<()> {
        let Some(own) = self.member.engine.replica().filter(|own| own.is_sole_voter) else {
            return Ok(());
        };
        let Ok(mut others) = config.replicaset_named(&self.member.replicaset).cloned() else {
            return Ok(());
        };
        others.members.retain(|address| Some(address.as_str()) != own.address());
        let answers = self.records_of(&others, config).await;
        let are_unheard = is_copy && !others.members.is_empty();
        if !are_unheard && !answers.iter().any(|answer| answer.are_latest) {
            return Ok(());
        }
        Err(Error::unavailable(format!(
            "its data is from before {} joined; empty its directory, or to keep its data, stop those and run `bucketry replicaset recover {} {}`",
            others.members.join(", "),
            others.name,
            self.member.address
        )))
    }

    async fn mark_superseded(&self, answer: &RecordsReply) -> Result<()> {
        let change = |&(bucket, theirs): &(BucketId, Record)| {
            let own = self.member.engine.record(bucket)?;
            Some(RecordChange { bucket, old: Some(own), new: rules::superseded(own, &theirs)? })
        };
        let changes: Vec<_> = answer.records.iter().filter_map(change).collect();
        if !changes.is_empty() {
            tracing::warn!(buckets = changes.len(), "this replicaset came back from an old copy");
        }
        self.records.transition_all(changes).await?;
        let Some(config) = answer.newer_config.clone() else { return Ok(()) };
        self.installer.install(Some(config)).await
    }

    /// An old copy does not know the replicasets that were added since, and if it holds the
    /// catalog, no coordinator tells it. So each replicaset keeps the one before it informed.
    pub(crate) async fn inform_predecessor(&self) {
        loop {
            sleep(WATCH_INTERVAL).await;
            let setup = self.member.setup();
            let is_earlier = |each: &&Replicaset| each.id < setup.replicaset;
            let Some(earlier) = setup.config.replicasets.iter().rfind(is_earlier) else { continue };
            let found = self.peers.try_ask(earlier, &Identify {}, WATCH_INTERVAL).await;
            if found.is_ok_and(|found| (1..setup.config.version).contains(&found.version)) {
                self.peers.push(earlier, &setup.config).await.ok();
            }
        }
    }
}

fn unconfirmed(member: &LocalMember, silent: &Replicaset) -> Error {
    let (name, address, silent) = (&member.replicaset, &member.address, &silent.name);
    Error::unavailable(format!(
        "its directory is a copy, and {silent} has no leader to say which buckets it has taken since; start {silent}, or if that is gone for good, run `bucketry replicaset recover {name} {address}`"
    ))
}
