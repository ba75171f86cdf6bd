//! A member as the [`Engine`] that the layers above see, and the tasks that follow its role.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use async_trait::async_trait;
use bucketry_core::alert::Alert;
use bucketry_core::config::Setup;
use bucketry_core::record::Record;
use bucketry_core::replica::{Provenance, Replica};
use bucketry_core::{BucketId, Error, Result, space};
use bucketry_engine::{ClusterIdentity, Engine, Peers, Role, Txn};
use bucketry_files::FileFormat;
use bucketry_tasks::Tasks;
use bytes::Bytes;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{InitializeError, RaftError};
use openraft::{BasicNode, LogIdOptionExt};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Options;
use super::disk::corrupt;
use super::per_bucket::check_bucket;
use super::raft::lineage::Exclusion;
use super::raft::network::Links;
use super::raft::{self, LeaderId, recovery, stopped};
use super::read::ReadTxn;
use super::session::{Member, Session};
use super::store::{Store, UPKEEP_INTERVAL};

const ENROLMENT: &str = "enrolment";
const ENROLMENT_FORMAT: FileFormat = FileFormat { magic: b"BKTRYENR", version: 1 };
/// How long a shutdown waits for Raft, which a failing disk can hold up.
const STOP_WAIT: Duration = Duration::from_secs(2);

pub struct Node {
    member: Arc<Member>,
    /// The last term of leadership, which may be over.
    session: Arc<ArcSwapOption<Session>>,
    role: watch::Receiver<Role>,
    setup: watch::Receiver<Arc<Setup>>,
    enrolment: Arc<ArcSwapOption<ClusterIdentity>>,
    enrolling: Arc<parking_lot::Mutex<()>>,
}

impl Node {
    pub async fn open(options: Options, peers: Arc<dyn Peers>) -> Result<Self> {
        let store = Store::open(options).await?;
        let dir = store.dir.clone();
        let enrolment = store.dir.run(move || dir.load(&ENROLMENT_FORMAT, ENROLMENT)).await?;
        if enrolment.is_none() && store.state.setup.borrow().is_initialized() {
            return Err(corrupt(&store.dir.path.join(ENROLMENT), "is missing"));
        }
        let links = Links::new(peers, store.clone());
        let raft = raft::start(&store, &links).await?;
        let (role, tasks) = (watch::Sender::new(Role::Follower(None)), Tasks::default());
        let node = Self {
            session: Arc::default(),
            role: role.subscribe(),
            setup: store.state.setup.subscribe(),
            enrolment: Arc::new(ArcSwapOption::new(enrolment)),
            enrolling: Arc::default(),
            member: Arc::new(Member {
                store,
                raft,
                links,
                role,
                tasks,
                handover: Default::default(),
            }),
        };
        let member = &node.member;
        member.store.start(&member.tasks);
        member.tasks.spawn(follow_role(member.clone(), node.session.clone()));
        member.tasks.spawn(keep_trimming(member.clone()));
        node.lead_if_alone().await?;
        Ok(node)
    }

    /// A member that needs nobody's vote is ready by the time its caller goes on, unless its disk
    /// stands in the way.
    async fn lead_if_alone(&self) -> Result<()> {
        let raft = &self.member.raft;
        let voter =
            raft.with_raft_state(|state| raft::sole_voter(state.membership_state.effective()));
        let mut role = self.role.clone();
        let troubled = async {
            while self.alerts().is_empty() {
                sleep(UPKEEP_INTERVAL).await;
            }
        };
        let ready = async {
            if voter.await == Ok(Some(*raft.node_id())) {
                drop(role.wait_for(|role| matches!(role, Role::Leader(_))).await);
            }
        };
        tokio::select! {
            biased;
            () = ready => {}
            () = troubled => {}
        }
        self.failure().map_or(Ok(()), |cause| Err(stopped(cause)))
    }

    fn failure(&self) -> Option<String> {
        let state = self.member.raft.metrics().borrow_watched().running_state.clone();
        state.err().filter(|_| !self.member.tasks.is_cancelled()).map(|cause| cause.to_string())
    }

    fn halt(&self) {
        self.member.tasks.cancel();
        if let Some(session) = self.session.swap(None) {
            session.end();
        }
        self.member.store.close();
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.halt();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let raft = self.member.raft.clone();
            runtime.spawn(async move { timeout(STOP_WAIT, raft.shutdown()).await.is_ok() });
        }
    }
}

/// Ends a term when the task that started it goes.
struct Term(Arc<Session>);

impl Drop for Term {
    fn drop(&mut self) {
        self.0.end();
    }
}

/// Runs a session for as long as Raft has this member lead.
async fn follow_role(member: Arc<Member>, current: Arc<ArcSwapOption<Session>>) {
    let mut metrics = member.raft.server_metrics();
    let leading = || {
        let metrics = member.raft.server_metrics().borrow_watched().clone();
        (metrics.state.is_leader() && metrics.vote.committed).then_some(metrics.vote.leader_id)
    };
    loop {
        let leader = member.other_leader();
        member.role.send_if_modified(|role| {
            let is_news = !matches!(role, Role::Follower(known) if *known == leader);
            *role = Role::Follower(leader);
            is_news
        });
        let Some(id) = leading() else {
            if metrics.changed().await.is_err() {
                return;
            }
            continue;
        };
        let deposed = async { while leading() == Some(id) && metrics.changed().await.is_ok() {} };
        tokio::select! {
            biased;
            () = deposed => {}
            () = lead(&member, id, &current) => {}
        }
        if member.raft.metrics().borrow_watched().running_state.is_err() {
            return;
        }
        sleep(Duration::from_millis(10)).await;
    }
}

async fn lead(member: &Arc<Member>, id: LeaderId, current: &ArcSwapOption<Session>) {
    drop(member.handover.lock().await);
    if let Some(term) = Session::start(member.clone(), id).await.map(Term) {
        current.store(Some(term.0.clone()));
        term.0.announce();
        term.0.lapsed().await;
    }
}

async fn keep_trimming(member: Arc<Member>) -> Result<()> {
    let raft = &member.raft;
    loop {
        sleep(UPKEEP_INTERVAL).await;
        member.links.tidy();
        // What cannot be removed now is tried again.
        member.store.trim_history().await.ok();
        let Some(through) = member.store.trimmable() else { continue };
        // openraft purges no further than the last snapshot that it has built.
        if raft.metrics().borrow_watched().snapshot.next_index() <= through {
            raft.trigger().snapshot().await.map_err(stopped)?;
            let built = |metrics: &raft::Metrics| metrics.snapshot.next_index() > through;
            drop(raft.wait(Some(UPKEEP_INTERVAL)).metrics(built, "snapshot").await);
        }
        raft.trigger().purge_log(through).await.map_err(stopped)?;
    }
}

#[async_trait]
impl Engine for Node {
    fn kinds(&self) -> &'static [space::Engine] {
        &[space::Engine::Memory, space::Engine::Disk]
    }

    fn role(&self) -> &watch::Receiver<Role> {
        &self.role
    }

    fn setup(&self) -> &watch::Receiver<Arc<Setup>> {
        &self.setup
    }

    fn records(&self) -> Vec<(BucketId, Record)> {
        let state = &self.member.store.state;
        state.at_rest(|_| state.records())
    }

    fn record(&self, bucket: BucketId) -> Option<Record> {
        check_bucket(bucket).ok().and_then(|()| self.member.store.state.record(bucket))
    }

    fn identity(&self) -> Option<Arc<ClusterIdentity>> {
        self.enrolment.load_full()
    }

    async fn store_identity(&self, enrolment: ClusterIdentity) -> Result<Arc<ClusterIdentity>> {
        let dir = self.member.store.dir.clone();
        let (stored, enrolling) = (self.enrolment.clone(), self.enrolling.clone());
        let store = move || {
            let _enrolling = enrolling.lock();
            if let Some(earlier) = stored.load_full() {
                return Ok(earlier);
            }
            let enrolment = Arc::new(enrolment);
            dir.save(&ENROLMENT_FORMAT, ENROLMENT, &enrolment)?;
            stored.store(Some(enrolment.clone()));
            Ok(enrolment)
        };
        self.member.store.dir.run(store).await
    }

    async fn bootstrap(&self, address: &str) -> Result<()> {
        let raft = &self.member.raft;
        match raft.initialize(BTreeMap::from([(*raft.node_id(), BasicNode::new(address))])).await {
            Ok(()) => self.lead_if_alone().await,
            Err(RaftError::APIError(InitializeError::NotAllowed(_))) => Ok(()),
            Err(cause) => Err(stopped(cause)),
        }
    }

    fn replica(&self) -> Option<Replica> {
        let Member { store, raft, links, .. } = &*self.member;
        let members = raft.server_metrics().borrow_watched().membership_config.clone();
        Some(Replica {
            node: *raft.node_id(),
            addresses: members.nodes().map(|(id, node)| (*id, node.addr.clone())).collect(),
            is_sole_voter: raft::sole_voter(&members) == Some(*raft.node_id()),
            last_entry: store.log.last().map(|last| (last.leader_id.term, last.index)),
            provenance: match (links.trust.is_current(), store.log.is_copy()) {
                (true, _) => Provenance::Current,
                (false, true) => Provenance::Copied,
                (false, false) => Provenance::Restarted,
            },
        })
    }

    fn confirm_current(&self) {
        self.member.links.trust.set_current(&self.member.store, true);
    }

    async fn recover(&self, address: &str) -> Result<()> {
        let Member { store, raft, links, .. } = &*self.member;
        let is_alone = |own: Replica| own.is_sole_voter && own.address() == Some(address);
        let serves = links.trust.is_current() && links.trust.exclusion().is_none();
        if serves && self.replica().is_some_and(is_alone) {
            return Ok(());
        }
        store.log.note_rows_differ(false).await?;
        // It may have missed hand-overs, which the other replicasets know of.
        links.trust.set_current(store, false);
        raft::seeded(recovery::become_sole_voter(raft, store, address)).await?;
        links.trust.set_exclusion(None);
        self.lead_if_alone().await
    }

    async fn read_stale(&self, bucket: BucketId) -> Result<Box<dyn Txn>> {
        check_bucket(bucket)?;
        let Member { store, raft, links, .. } = &*self.member;
        store.dir.check_open()?;
        let txn = store.state.at_rest(|meta| {
            // Until it votes, it replays states from long before it joined.
            let votes = meta.members.voter_ids().any(|id| id == *raft.node_id());
            let is_alone = raft::sole_voter(&meta.members).is_some();
            votes.then(|| (ReadTxn::at_rest(store, bucket, meta), is_alone))
        });
        let joining = || Error::unavailable("this member does not vote yet; ask another");
        let (txn, is_alone) = txn.ok_or_else(joining)?;
        links.trust.check_may_serve(store, is_alone)?;
        Ok(Box::new(txn))
    }

    async fn peer_message(&self, message: Bytes) -> Result<Bytes> {
        self.member.store.dir.check_open()?;
        raft::seeded(self.member.links.answer(&self.member.raft, &message)).await
    }

    fn alerts(&self) -> Vec<Alert> {
        let leads = matches!(*self.role.borrow(), Role::Leader(_));
        let session = self.session.load_full().filter(|_| leads);
        let lagging = session.and_then(|session| session.alert.lock().clone());
        let remedy =
            "restart the member; if it refuses to start, the error names the file at fault";
        let stopped = self.failure().map(|cause| Alert::new("engine_stopped", cause, remedy));
        let excluded = self.member.links.trust.exclusion().map(Exclusion::alert);
        self.member.store.alerts().chain(lagging).chain(stopped).chain(excluded).collect()
    }

    async fn shutdown(&self) -> Result<()> {
        let Member { store, raft, tasks, handover, .. } = &*self.member;
        if tasks.is_cancelled() {
            return Ok(());
        }
        if let Some(session) = self.session.load_full() {
            session.retire().await;
        }
        let _no_new_term = handover.lock().await;
        self.session.load().iter().for_each(|session| session.end());
        drop(timeout(STOP_WAIT, raft.shutdown()).await);
        let saved = store.save().await;
        tasks.stop().await;
        store.release().await;
        self.halt();
        saved
    }
}
