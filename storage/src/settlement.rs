//! Finishes the cluster transactions that this replicaset's database has prepared.
//!
//! Each has a decider: the database that commits last, and unprepared. The leader asks that one's
//! leader for the outcome. It does so when the caller says that it has committed, and by itself, so
//! the end of a transaction and the recovery from any crash are the same code.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::alert::Alert;
use bucketry_core::{CATALOG_BUCKET, Error, ErrorKind, Result};
use bucketry_engine::{Leader, Participant, Prepared};
use bucketry_rpc::messages::{GetDecision, SpaceChanges};
use tokio::time::Instant;

use crate::cluster::ClusterEditor;
use crate::member::{LocalMember, MemberAlerts, PeerClients};

const INTERVAL: Duration = Duration::from_millis(500);
const ASK_TIMEOUT: Duration = Duration::from_secs(3);
const ALERT_AFTER: Duration = Duration::from_secs(3);

pub(crate) struct Settlement {
    pub member: LocalMember,
    pub peers: Arc<PeerClients>,
    pub leader: Arc<dyn Leader>,
    pub alerts: Arc<MemberAlerts>,
    pub editor: Arc<ClusterEditor>,
    pub working: tokio::sync::Mutex<()>,
}

fn left(what: String) -> Error {
    Error::of(ErrorKind::Busy, what)
}

impl Settlement {
    pub(crate) async fn run(&self) {
        let mut settled = Instant::now();
        while self.leader.participant().is_ok() {
            let unsettled = self.settle().await.err().filter(|it| it.kind() == ErrorKind::Busy);
            if unsettled.is_none() {
                settled = Instant::now();
            }
            let alert = unsettled.filter(|_| settled.elapsed() > ALERT_AFTER).map(|cause| {
                let remedy = "mend the cause, and it is finished by itself";
                Alert::new("cluster_transaction_unfinished", cause.to_string(), remedy)
            });
            self.alerts.set("settlement", Vec::from_iter(alert));
            tokio::time::sleep(INTERVAL).await;
        }
    }

    /// `Busy` says what is left.
    pub(crate) async fn settle(&self) -> Result<()> {
        let (participant, _alone) = (self.leader.participant()?, self.working.lock().await);
        let (prepared, mut changes) = participant.unfinished().await?;
        for each in &prepared {
            self.finish(participant, each).await.map_err(|cause| {
                left(format!("the prepared transaction {} holds its locks: {cause}", each.name))
            })?;
            changes = participant.unfinished().await?.1;
        }
        let Some(changes) = changes else { return Ok(()) };
        self.follow(participant, &changes).await.map_err(|cause| {
            left(format!("no bucket moves until a migration's tables are under guard: {cause}"))
        })
    }

    async fn finish(&self, participant: &dyn Participant, prepared: &Prepared) -> Result<()> {
        let (config, get) =
            (self.member.setup().config.clone(), GetDecision { id: prepared.id.clone() });
        let decider = config.replicaset(prepared.decider);
        let decider = decider.ok_or_else(|| Error::unavailable("its decider is no replicaset"))?;
        let decision = self.peers.try_ask(decider, &get, ASK_TIMEOUT).await;
        match decision.map_err(|error| error.within(format!("{} decides it", decider.name)))? {
            Some(commits) => participant.finish(prepared, commits).await,
            None => Err(Error::unavailable(format!("it is still open on {}", decider.name))),
        }
    }

    async fn follow(&self, participant: &dyn Participant, changes: &SpaceChanges) -> Result<()> {
        let is_followed = || self.member.setup().config.migrated >= Some(changes.number);
        if !is_followed() && self.member.owns(CATALOG_BUCKET) {
            self.editor.follow_migration(changes).await?;
        }
        if !is_followed() {
            return Err(Error::unavailable("the coordinator has yet to hear of it"));
        }
        let config = self.member.setup().config.clone();
        let added = config.spaces.iter().filter(|space| changes.adds(space)).map(|space| space.id);
        self.leader.guard_tables(&Vec::from_iter(added)).await?;
        participant.finish_migration(changes).await
    }
}
