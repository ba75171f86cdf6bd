//! A cluster inside the test's process, whose members talk over sockets.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use bucketry::{
    Admin, Alert, BucketId, Cluster, Durability, FieldType, Router, Space, Storage, StorageBuilder,
};
use bucketry_rpc::wire::Link;
use tempfile::TempDir;

use super::net::{self, Net};
use super::{TIME_LIMIT, eventually, own_host, within};

/// Gets the replicaset's name and the member's number, each time that a member starts.
type Customize = dyn Fn(StorageBuilder, &str, usize) -> StorageBuilder + Send + Sync;

/// By default: `rs1` and `rs2` of one member each, 30 buckets, markers, and the spaces `kv` (memory)
/// and `docs` (disk), both keyed by the int `id`.
pub struct LabBuilder {
    replicasets: usize,
    members: usize,
    buckets: u32,
    markers: bool,
    link: Link,
    net: Option<Net>,
    customize: Vec<Arc<Customize>>,
}

impl LabBuilder {
    pub fn replicasets(self, replicasets: usize) -> Self {
        Self { replicasets, ..self }
    }

    pub fn members(self, members: usize) -> Self {
        Self { members, ..self }
    }

    pub fn buckets(self, buckets: u32) -> Self {
        Self { buckets, ..self }
    }

    pub fn without_markers(self) -> Self {
        Self { markers: false, ..self }
    }

    /// For the members, `init` and the router.
    pub fn link(self, link: Link) -> Self {
        Self { link, ..self }
    }

    /// Puts the cluster on an in-memory network. The router's host is `lab`, and a member's is
    /// [`net::host`]. On a paused clock, give each member a simulated disk too.
    pub fn on(self, net: &Net) -> Self {
        let own = net.clone();
        Self { link: net.link("lab"), net: Some(net.clone()), ..self }.each_by_name(
            move |builder, replicaset, number| {
                let host = net::host(replicaset, number);
                builder.listen(net::address_of(&host)).link(own.link(&host)).secret(net::SECRET)
            },
        )
    }

    pub fn each(
        self,
        customize: impl Fn(StorageBuilder) -> StorageBuilder + Send + Sync + 'static,
    ) -> Self {
        self.each_by_name(move |builder, _, _| customize(builder))
    }

    pub fn each_by_name(
        mut self,
        customize: impl Fn(StorageBuilder, &str, usize) -> StorageBuilder + Send + Sync + 'static,
    ) -> Self {
        self.customize.push(Arc::new(customize));
        self
    }

    /// Starts no member and forms no cluster.
    pub fn empty(self) -> Lab {
        // A simulated disk spares only the log its syncs, so it is much faster in memory.
        let in_memory = self.net.as_ref().and_then(|_| tempfile::tempdir_in("/dev/shm").ok());
        let dir = in_memory.unwrap_or_else(|| tempfile::tempdir().unwrap());
        Lab { members: BTreeMap::new(), router: None, host: own_host(), plan: self, dir }
    }

    pub async fn start(self) -> Lab {
        let mut lab = self.empty();
        let mut replicasets = Vec::new();
        for name in (1..=lab.plan.replicasets).map(|number| format!("rs{number}")) {
            replicasets.push((name.clone(), lab.start_replicaset(&name).await));
        }
        let mut cluster = Cluster::builder(replicasets).bucket_count(lab.plan.buckets);
        if lab.plan.net.is_some() {
            cluster = cluster.credentials(net::credentials());
        }
        cluster.link(lab.plan.link.clone()).timeout(TIME_LIMIT).init().await.unwrap();
        lab.router = Some(lab.new_router().await);
        lab
    }
}

struct LabMember {
    address: String,
    storage: Option<Storage>,
}

/// A member is named by its replicaset and its number there, from 0.
pub struct Lab {
    members: BTreeMap<(String, usize), LabMember>,
    router: Option<Router>,
    host: String,
    plan: LabBuilder,
    dir: TempDir,
}

impl Lab {
    pub fn builder() -> LabBuilder {
        let link = Link { always_socket: true, ..Link::default() };
        LabBuilder {
            replicasets: 2,
            members: 1,
            buckets: 30,
            markers: true,
            link,
            net: None,
            customize: Vec::new(),
        }
    }

    pub async fn start() -> Self {
        Self::builder().start().await
    }

    pub fn router(&self) -> &Router {
        self.router.as_ref().expect("the lab has formed a cluster")
    }

    /// For a lab that did not form its cluster itself.
    pub fn use_router(&mut self, router: Router) {
        self.router = Some(router);
    }

    pub fn admin(&self) -> Admin {
        self.router().admin()
    }

    pub async fn new_router(&self) -> Router {
        let mut builder = Router::builder(self.members.values().map(|member| &member.address));
        if self.plan.net.is_some() {
            builder = builder.credentials(net::credentials());
        }
        builder.link(self.plan.link.clone()).timeout(TIME_LIMIT).connect().await.unwrap()
    }

    pub fn dir(&self, replicaset: &str, number: usize) -> PathBuf {
        self.dir.path().join(format!("{replicaset}-{number}"))
    }

    pub fn address(&self, replicaset: &str, number: usize) -> String {
        self.members[&(replicaset.to_owned(), number)].address.clone()
    }

    pub fn storage(&self, replicaset: &str, number: usize) -> &Storage {
        let member = &self.members[&(replicaset.to_owned(), number)];
        member.storage.as_ref().expect("the member runs")
    }

    /// What [`start_member`](Self::start_member) would start.
    pub fn member_builder(&self, replicaset: &str, number: usize) -> StorageBuilder {
        let known = self.members.get(&(replicaset.to_owned(), number));
        let builder = Storage::builder(replicaset)
            .listen(known.map_or(format!("{}:0", self.host), |member| member.address.clone()))
            .link(self.plan.link.clone())
            .tune(|options| {
                options.dir = self.dir(replicaset, number);
                options.durability = Durability::Write;
                options.segment_bytes = 1 << 20;
            })
            .space(Space::memory("kv").key("id", FieldType::Int))
            .space(Space::disk("docs").key("id", FieldType::Int));
        let builder = if self.plan.markers { builder } else { builder.without_markers() };
        self.plan.customize.iter().fold(builder, |builder, each| each(builder, replicaset, number))
    }

    /// Starts a new member, or one that ran before on its address and directory.
    pub async fn start_member(&mut self, replicaset: &str, number: usize) -> String {
        // A crashed member lets go of its port and its files a moment later.
        let start = async || match self.member_builder(replicaset, number).start().await {
            Ok(storage) => Some(storage),
            Err(error) if error.to_string().contains("in use") => None,
            Err(error) => panic!("{replicaset}-{number} cannot start: {error}"),
        };
        let storage = eventually("the member starts", start).await;
        let address = storage.address().to_owned();
        let member = LabMember { address: address.clone(), storage: Some(storage) };
        self.members.insert((replicaset.to_owned(), number), member);
        address
    }

    /// Starts the members, which then wait to be taken in.
    pub async fn start_replicaset(&mut self, name: &str) -> Vec<String> {
        let mut addresses = Vec::new();
        for number in 0..self.plan.members {
            addresses.push(self.start_member(name, number).await);
        }
        addresses
    }

    pub async fn add_replicaset(&mut self, name: &str) {
        let addresses = self.start_replicaset(name).await;
        self.admin().add_replicaset(name, addresses).await.unwrap();
    }

    fn take(&mut self, replicaset: &str, number: usize) -> Storage {
        let member = self.members.get_mut(&(replicaset.to_owned(), number));
        member.and_then(|member| member.storage.take()).expect("the member runs")
    }

    pub fn crash(&mut self, replicaset: &str, number: usize) {
        self.plan.net.iter().for_each(|net| net.kill(&net::host(replicaset, number)));
        drop(self.take(replicaset, number));
    }

    pub async fn stop(&mut self, replicaset: &str, number: usize) {
        within("a shutdown", self.take(replicaset, number).shutdown()).await.unwrap();
    }

    pub async fn crash_and_restart(&mut self, replicaset: &str, number: usize) {
        self.crash(replicaset, number);
        self.start_member(replicaset, number).await;
    }

    /// The number of the running member that leads.
    pub async fn leader(&self, replicaset: &str) -> usize {
        eventually("a leader", async || {
            let status = self.admin().status().await.ok()?;
            let leader =
                status.replicasets.into_iter().find(|each| each.name == replicaset)?.leader?;
            let leads = |member: &LabMember| member.address == leader && member.storage.is_some();
            self.members.iter().find(|(_, member)| leads(member)).map(|((_, number), _)| *number)
        })
        .await
    }

    pub async fn owner(&self, bucket: BucketId) -> String {
        self.admin().bucket_info(bucket).await.unwrap().replicaset
    }

    /// The ids, from 0 up, whose rows belong to `bucket`.
    pub fn ids_in(&self, bucket: BucketId) -> impl Iterator<Item = u64> + Clone + Send + use<> {
        let router = self.router().clone();
        (0..).filter(move |id| router.bucket_id(id).unwrap() == bucket)
    }

    /// Waits for an alert with this code, whose cause has `text` in it. Others may say the same.
    pub async fn await_alert(&self, code: &str, text: &str) {
        let is_it = |alert: &Alert| alert.code == code && alert.cause.contains(text);
        let probe = async || self.admin().status().await.ok()?.alerts.into_iter().find(is_it);
        eventually(&format!("the alert {code} about {text:?}"), probe).await;
    }

    /// Waits for an alert whose cause has `text` in it.
    pub async fn alert_with(&self, text: &str) -> Alert {
        eventually(&format!("an alert about {text:?}"), async || {
            let alerts = self.admin().status().await.ok()?.alerts;
            alerts.into_iter().find(|alert| alert.cause.contains(text))
        })
        .await
    }

    /// Waits for balance and clean-up, then asserts one owner each and no stray row.
    pub async fn await_balance(&self) {
        within("balance", self.admin().wait_balanced()).await.unwrap();
        let check = self.admin().check().await.unwrap();
        assert!(check.is_ok(), "{check:?}");
    }
}
