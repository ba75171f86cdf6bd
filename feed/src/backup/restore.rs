//! Brings a backup up as a new cluster.
//!
//! While a restore is unfinished, the cluster has a named feed after the backup's id. Only that
//! mark lets a restore write to a cluster that has rows, so none can overwrite newer data.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bucketry_protocol::config::Config;
use bucketry_protocol::journal::{Op, Ops};
use bucketry_protocol::rpc::{AdvanceHold, Edit, WriteRows};
use bucketry_protocol::space::{Engine, SpaceDef};
use bucketry_protocol::wire::{Credentials, Tls};
use bucketry_protocol::{Error, ErrorKind, Result, SpaceId};
use bucketry_router::{Cluster, Router};
use futures::TryStreamExt;
use serde::Serialize;

use super::files::{Local, Part, Tally};
use super::{Backup, local_spaces};
use crate::bulk::Bulk;
use crate::stream::fetch::{ends, latest_config};
use crate::{Event, Feed, view};

/// The outcome of a restore.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Restored {
    /// How many rows the cluster has, apart from those of local spaces.
    pub rows: u64,
    /// What the old cluster had and the new one lacks, and why.
    pub left_out: Vec<String>,
}

/// The options of a [restore](Backup::restore).
#[derive(Clone)]
#[must_use]
pub struct RestoreBuilder {
    backup: Backup,
    replicasets: Vec<(String, Vec<String>)>,
    credentials: Option<Credentials>,
    tls: Option<Tls>,
    allow_plaintext: bool,
    timeout: Option<Duration>,
}

impl RestoreBuilder {
    pub(super) fn new(backup: Backup, replicasets: Vec<(String, Vec<String>)>) -> Self {
        Self {
            backup,
            replicasets,
            credentials: None,
            tls: None,
            allow_plaintext: false,
            timeout: None,
        }
    }

    /// Logs in to the members: as the user `cluster`, if they were started with a secret.
    pub fn credentials(mut self, credentials: Credentials) -> Self {
        self.credentials = Some(credentials);
        self
    }

    /// Encrypts every connection.
    pub fn tls(mut self, tls: Tls) -> Self {
        self.tls = Some(tls);
        self
    }

    /// Connects beyond loopback without [TLS](Self::tls). Whoever is on the network can then read
    /// and change the traffic.
    pub fn allow_plaintext(mut self) -> Self {
        self.allow_plaintext = true;
        self
    }

    /// How long to wait for members that are starting, and for each request; by default 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Forms the cluster and loads the backup; views then build in the background. Keep
    /// applications away until it returns.
    ///
    /// It is safe to repeat: it finishes a restore that was cut short, does nothing to a cluster
    /// that has just these rows, and refuses one that has others.
    pub async fn run(self) -> Result<Restored> {
        let router = self.form().await?;
        let mark = Config::restore_mark(self.backup.manifest.id);
        let mut restore = Restore { backup: &self.backup, router, mark, left_out: Vec::new() };
        let missing = self.backup.missing();
        restore.left_out.extend(missing.map(|missing| format!("{missing}: the backup is partial")));
        if restore.begin().await? {
            restore.load().await?;
        }
        // Last and all at once, since the first user shuts a guest out.
        let mut users = self.backup.manifest.config.users.clone();
        users.sort_by_key(|user| std::cmp::Reverse(user.role));
        let present = restore.router.inner().config().users.clone();
        if !present.is_empty() {
            let absent = users.iter().filter(|user| !present.contains(user));
            let why = "the new cluster has users of its own";
            restore.left_out.extend(absent.map(|user| format!("user {:?}: {why}", user.name)));
        } else if !users.is_empty() {
            restore.edit(Edit::AddUsers(users)).await?;
        }
        Ok(Restored { rows: self.backup.rows(), left_out: restore.left_out })
    }

    async fn form(&self) -> Result<Router> {
        let old = &self.backup.manifest.config;
        let mut cluster = Cluster::builder(self.replicasets.clone()).bucket_count(old.bucket_count);
        let mut router = Router::builder(self.replicasets.iter().flat_map(|(_, members)| members));
        if let Some(credentials) = &self.credentials {
            cluster = cluster.credentials(credentials.clone());
            router = router.credentials(credentials.clone());
        }
        if let Some(tls) = &self.tls {
            (cluster, router) = (cluster.tls(tls.clone()), router.tls(tls.clone()));
        }
        if self.allow_plaintext {
            (cluster, router) = (cluster.allow_plaintext(), router.allow_plaintext());
        }
        if let Some(timeout) = self.timeout {
            (cluster, router) = (cluster.timeout(timeout), router.timeout(timeout));
        }
        cluster.init().await?;
        router.connect().await
    }
}

impl fmt::Debug for RestoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RestoreBuilder")
            .field("replicasets", &self.replicasets)
            .finish_non_exhaustive()
    }
}

/// From the id of a space in the backup to the space that gets its rows.
type Targets = BTreeMap<SpaceId, Arc<SpaceDef>>;

struct Restore<'a> {
    backup: &'a Backup,
    router: Router,
    mark: String,
    left_out: Vec<String>,
}

impl Restore<'_> {
    async fn edit(&self, edit: Edit) -> Result<Arc<Config>> {
        self.router.inner().edit(edit, self.router.deadline()).await
    }

    /// Marks the cluster, or returns false if it has the backup already.
    async fn begin(&self) -> Result<bool> {
        let config = latest_config(&self.router).await?;
        let manifest = &self.backup.manifest;
        let refuse = |why: &str| {
            let message = format!("the cluster {why}; restore onto members with empty directories");
            Err(Error::of(ErrorKind::AlreadyExists, message))
        };
        if config.cluster == manifest.config.cluster {
            return refuse("is the one that was backed up");
        }
        if !config.feeds.contains(&self.mark) {
            let found = self.tally().await?;
            let wanted = manifest.spaces().map(|it| (it.name.clone(), manifest.tallies[&it.id]));
            let wanted = BTreeMap::from_iter(wanted.filter(|(_, tally)| tally.rows > 0));
            if !found.is_empty() {
                return if found == wanted { Ok(false) } else { refuse("has other rows already") };
            }
        }
        self.edit(Edit::CreateFeed { name: self.mark.clone() }).await.map(|_| true)
    }

    /// By name, the cluster's spaces that have rows.
    async fn tally(&self) -> Result<BTreeMap<String, Tally>> {
        let mut feed = Feed::builder(&self.router).snapshot().once().start().await?;
        let mut found = BTreeMap::<_, Tally>::new();
        while let Some(event) = feed.try_next().await? {
            if let Event::Change(change) = event {
                found.entry(change.space.clone()).or_default().count(&change);
            }
        }
        let found = found.into_iter().filter(|(_, tally)| tally.rows > 0);
        Ok(found.map(|(name, tally)| (name.to_string(), tally)).collect())
    }

    async fn load(&mut self) -> Result<()> {
        let manifest = &self.backup.manifest;
        let mut targets = Targets::new();
        for space in Vec::from_iter(manifest.spaces()) {
            let created = self.create_space(space).await;
            let created =
                created.map_err(|it| it.within(format!("cannot restore space {:?}", space.name)));
            targets.insert(space.id, created?);
        }
        for part in &manifest.parts {
            self.rows_of(part, &targets).await?.write(&self.router, None).await?;
            self.release_logs().await?;
        }
        for local in &manifest.locals {
            self.load_local(local).await?;
        }
        self.create_views(&manifest.config).await?;
        self.settings(&manifest.config).await?;
        self.edit(Edit::DropFeed { name: self.mark.clone() }).await.map(drop)
    }

    async fn create_space(&self, old: &SpaceDef) -> Result<Arc<SpaceDef>> {
        let edit = match &old.table {
            Some(table) => {
                let shard_key = old.shard_fields().map(|field| field.name.clone()).collect();
                Edit::AttachTable { table: table.clone(), shard_key }
            }
            None => {
                // A PostgreSQL cluster makes a table of any space, and an embedded one cannot.
                let engine = if old.engine == Engine::Postgres { Engine::Disk } else { old.engine };
                Edit::CreateSpace(SpaceDef { id: 0, engine, ..old.clone() })
            }
        };
        self.edit(edit).await?.space_named(&old.name).cloned()
    }

    async fn rows_of(&self, part: &Part, targets: &Targets) -> Result<Bulk> {
        let mut rows = Bulk::default();
        for (bucket, transactions) in self.backup.files.read_part(part).await? {
            for op in transactions.iter().flat_map(|ops| Ops::new(ops)) {
                if let (space, Op::Row { key, after, .. }) = op?
                    && let Some(target) = targets.get(&space.id)
                {
                    rows.push(bucket, target, key, after);
                }
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(rows)
    }

    /// The mark is a feed, which would otherwise keep every row in the logs as well.
    async fn release_logs(&self) -> Result<()> {
        for (log, to) in ends(&self.router).await?.positions() {
            let advance = AdvanceHold { feed: self.mark.clone(), to };
            self.router.inner().to_replicaset(log, &advance, self.router.deadline()).await?;
        }
        Ok(())
    }

    async fn load_local(&mut self, local: &Local) -> Result<()> {
        let (routing, name) = (self.router.inner(), &local.replicaset);
        let home = routing.config().replicaset_named(name).map(|it| it.id).ok();
        let declared = match home {
            Some(home) => local_spaces(&self.router, home).await?,
            None => Vec::new(),
        };
        let mut targets = Targets::new();
        for old in &local.spaces {
            match declared.iter().find(|new| new.name == old.name && new.key == old.key) {
                Some(new) => drop(targets.insert(old.id, new.clone())),
                None => self.left_out.push(format!(
                    "local space {:?} of {name}: no replicaset of that name declares it with that key",
                    old.name
                )),
            }
        }
        let Some(home) = home else { return Ok(()) };
        for part in &local.parts {
            for (bucket, transactions) in self.rows_of(part, &targets).await?.into_transactions() {
                for ops in transactions {
                    let write = WriteRows { bucket, ops, fence: None };
                    routing.to_replicaset(home, &write, self.router.deadline()).await?;
                }
            }
        }
        Ok(())
    }

    async fn create_views(&mut self, old: &Config) -> Result<()> {
        for view in &old.views {
            let Some(version) = view.versions().next() else { continue };
            let (name, recipe) = (&view.name, &version.recipe);
            if !self.backup.manifest.spaces().any(|space| space.name == recipe.base) {
                self.left_out.push(format!("view {name:?}: its base is newer than the backup"));
                continue;
            }
            view::create(&self.router, name, recipe, false).await?;
            if view.versions().any(|newer| newer.recipe != *recipe) {
                self.left_out.push(format!("view {name:?}: its next version was still building"));
            }
        }
        let feeds = old.feeds.iter().filter(|name| !name.starts_with('_'));
        let lost = |name| format!("feed {name:?}: the logs are new, so it needs a new snapshot");
        self.left_out.extend(feeds.map(lost));
        Ok(())
    }

    async fn settings(&mut self, old: &Config) -> Result<()> {
        let (new, rebalancer) = (self.router.inner().config(), &old.rebalancer);
        let mut edits = vec![
            Edit::SetPaused(rebalancer.paused),
            Edit::SetThreshold(rebalancer.threshold),
            Edit::SetBalanceBy(rebalancer.balance_by),
            Edit::SetMaxMoves(rebalancer.max_moves),
            Edit::SetBytesPerSecond(rebalancer.bytes_per_second),
        ];
        // Weights and locks mean something only among the same replicasets.
        let is_kept = |name: &str| new.replicaset_named(name).is_ok();
        let count = old.replicasets.len();
        if count == new.replicasets.len() && old.replicasets.iter().all(|it| is_kept(&it.name)) {
            for replicaset in &old.replicasets {
                let name = replicaset.name.clone();
                edits.push(Edit::SetLocked { name: name.clone(), locked: replicaset.locked });
                edits.push(Edit::SetWeight { name, weight: replicaset.weight });
            }
        } else if old.replicasets.iter().any(|it| it.locked || it.weight != 1.0) {
            self.left_out.push("weights and locks: the replicasets have other names".to_owned());
        }
        for edit in edits {
            self.edit(edit).await?;
        }
        Ok(())
    }
}
