//! Starting and stopping a member.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::access::{Secret, random};
use bucketry_core::alert::Alert;
use bucketry_core::space::SpaceDef;
use bucketry_core::{BucketId, Result, limits};
use bucketry_engine::{Engine, Peers};
use bucketry_rpc::messages::Fence;
use bucketry_rpc::wire::{Dialer, Limits, Link, Listener, Server};
use bucketry_tasks::Tasks;
use futures::future::BoxFuture;
use tokio::sync::watch;

use crate::calls::Procedures;
use crate::catalog::check_declared;
use crate::door::Door;
use crate::events::{Triggers, marker_spaces, marker_trigger};
use crate::member::Member;
use crate::neighbours::Neighbours;
use crate::{Handler, Trigger};

/// How long a start waits for declared spaces to be created, before it leaves that to go on behind.
const DECLARING: Duration = Duration::from_secs(5);

/// Opens the engine, given the way to its peers and the member's own address.
pub type OpenEngine =
    Box<dyn FnOnce(Arc<dyn Peers>, String) -> BoxFuture<'static, Result<Arc<dyn Engine>>> + Send>;

pub struct Options {
    pub replicaset: String,
    pub listen: String,
    pub advertise: Option<String>,
    pub link: Link,
    pub limits: Limits,
    pub secret: Option<Secret>,
    pub allow_open_access: bool,
    pub spaces: Vec<SpaceDef>,
    pub procedures: Vec<Handler>,
    /// By name and version. The member only reports them.
    pub view_functions: Vec<(String, u32)>,
    pub triggers: Vec<Trigger>,
    pub trigger_timeout: Duration,
    pub markers: bool,
}

impl Options {
    pub fn new(replicaset: String) -> Self {
        Self {
            replicaset,
            listen: "127.0.0.1:3311".to_owned(),
            advertise: None,
            link: Link::default(),
            limits: Limits::default(),
            secret: None,
            allow_open_access: false,
            spaces: Vec::new(),
            procedures: Vec::new(),
            view_functions: Vec::new(),
            triggers: Vec::new(),
            trigger_timeout: Duration::from_secs(5),
            markers: true,
        }
    }
}

/// A running member. Dropping it is a crash.
pub struct Node {
    member: Arc<Member>,
    server: Option<Server>,
}

impl Node {
    pub async fn start(options: Options, open: OpenEngine) -> Result<Self> {
        limits::check_name("replicaset", &options.replicaset)?;
        options.spaces.iter().try_for_each(SpaceDef::validate)?;
        let procedures = Procedures::new(options.procedures)?;
        let own = procedures.names().map(|name| format!("procedure {name:?}"));
        let of_view = |(name, version): &_| format!("view function {name:?} version {version}");
        let functions = own.chain(options.view_functions.iter().map(of_view)).collect();
        let marker = options.markers.then(marker_trigger);
        let triggers = marker.into_iter().chain(options.triggers);
        let triggers = Triggers::new(triggers, options.trigger_timeout)?;
        let door =
            Door::new(&options.link, &options.listen, options.secret, options.allow_open_access)
                .await?;

        let listener = Listener::bind(&options.listen, &options.link).await?;
        let listener = listener.advertising(options.advertise);
        let address = listener.address().to_owned();
        let neighbours = Arc::new(Neighbours::new(options.link, door.secret().cloned()));
        let engine = open(neighbours.clone(), address.clone()).await?;
        neighbours.attach(&engine);
        let mut declared = options.spaces;
        declared.extend(marker_spaces(engine.kinds()).filter(|_| options.markers));
        let declared = check_declared(&options.replicaset, &*engine, declared)?;

        let member = Arc::new(Member {
            name: options.replicaset,
            address,
            instance: u64::from_be_bytes(random()?),
            engine,
            door,
            neighbours,
            procedures,
            functions,
            triggers,
            declared,
            state: Default::default(),
            counters: Default::default(),
            tasks: Tasks::default(),
        });
        let server = Some(listener.serve(member.clone(), options.limits));
        let node = Self { member: member.clone(), server };
        member.spawn(|member| async move { member.triggers.deliver_changes().await });
        member.spawn(Member::follow_role);
        let declaring = member.spawn(Member::declare_spaces);
        if member.setup().is_initialized() {
            member.warn_if_unlisted();
            tokio::time::timeout(DECLARING, declaring).await.ok();
        }
        Ok(node)
    }

    pub fn replicaset(&self) -> &str {
        &self.member.name
    }

    pub fn address(&self) -> &str {
        &self.member.address
    }

    /// 0 until the member is part of a cluster.
    pub fn catalog_format(&self) -> u32 {
        self.member.setup().config.format
    }

    /// Logs in as the cluster's own user, once this member knows the secret.
    pub fn dialer(&self) -> Dialer {
        self.member.neighbours.dialer().clone()
    }

    pub fn add_trigger(&self, trigger: Trigger) -> Result<()> {
        self.member.triggers.add(trigger)
    }

    pub fn remove_trigger(&self, name: &str) -> bool {
        self.member.triggers.remove(name)
    }

    pub fn triggers(&self) -> Vec<String> {
        self.member.triggers.names()
    }

    /// The user buckets that this member serves as leader.
    pub fn owned_buckets(&self) -> watch::Receiver<BTreeSet<BucketId>> {
        self.member.state.owned.subscribe()
    }

    /// Holds a fence while this member leads bucket 0. Each later one is higher.
    pub fn catalog_lead(&self) -> watch::Receiver<Option<Fence>> {
        self.member.state.catalog_lead.subscribe()
    }

    /// A function that replaces the alerts of `source` in this member's reports.
    pub fn alerter(&self, source: &'static str) -> impl Fn(Vec<Alert>) + Clone + use<> {
        let member = Arc::downgrade(&self.member);
        move |alerts| {
            if let Some(member) = member.upgrade() {
                member.set_alerts(source, alerts);
            }
        }
    }

    /// Tasks that end with the member.
    pub fn tasks(&self) -> &Tasks {
        &self.member.tasks
    }

    /// Lets the calls under way finish, then stops the background work and the engine.
    pub async fn shutdown(mut self) -> Result<()> {
        self.member.state.closing.cancel();
        if let Some(server) = self.server.take() {
            server.shutdown().await;
        }
        self.member.tasks.stop().await;
        self.member.engine.shutdown().await
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.member.state.closing.cancel();
        self.member.tasks.cancel();
    }
}
