//! Restores a backup as a new cluster.
//!
//! While a restore is unfinished, the cluster has a feed that is named after the backup's id. Only
//! that feed lets a restore write to a cluster that has rows, so none can overwrite newer data.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bucketry_bulk::WriteBuffer;
use bucketry_core::config::{Config, ViewRecipe};
use bucketry_core::internal::InternalSpaces;
use bucketry_core::space::{Engine, Index, IndexState, SpaceDef};
use bucketry_core::{CATALOG_BUCKET, Error, ErrorKind, Result};
use bucketry_feed::log_ends::{end_positions, latest_config};
use bucketry_feed::{Event, Feed};
use bucketry_router::{Cluster, Router};
use bucketry_rpc::messages::{AdvanceHold, DivideSequences, Edit, WriteRows};
use bucketry_rpc::wire::{Credentials, Tls};
use bucketry_tasks::deadline_in;
use bucketry_views::create_version;
use futures::TryStreamExt;
use serde::Serialize;

use crate::backup::Backup;
use crate::files::{LocalSpaces, SpaceChecksum};
use crate::replay::{Replay, Targets};
use crate::take::local_spaces;

/// Setting the sequences reads every table that has one.
const SEQUENCES_TIMEOUT: Duration = Duration::from_secs(3600);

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
    bucket_count: Option<u32>,
}

impl Backup {
    /// Describes a new cluster of waiting members, as for `Cluster::init`, that gets this backup.
    /// Its replicasets may have other names and addresses, and be more or fewer.
    pub fn restore(
        &self,
        replicasets: impl IntoIterator<
            Item = (impl Into<String>, impl IntoIterator<Item = impl Into<String>>),
        >,
    ) -> RestoreBuilder {
        let replicasets = replicasets.into_iter();
        let replicasets = replicasets
            .map(|(name, members)| (name.into(), members.into_iter().map(Into::into).collect()));
        RestoreBuilder {
            backup: self.clone(),
            replicasets: replicasets.collect(),
            credentials: None,
            tls: None,
            allow_plaintext: false,
            timeout: None,
            bucket_count: None,
        }
    }
}

impl RestoreBuilder {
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

    /// Gives the new cluster another number of buckets than the backup's.
    pub fn bucket_count(mut self, bucket_count: u32) -> Self {
        self.bucket_count = Some(bucket_count);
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
        let router = self.create_cluster().await?;
        let feed = Config::restore_mark(self.backup.manifest.id);
        let mut restore = Restore { backup: &self.backup, router, feed, left_out: Vec::new() };
        let missing = self.backup.missing();
        restore.left_out.extend(missing.map(|missing| format!("{missing}: the backup is partial")));
        if restore.begin().await? {
            restore.load().await?;
        }
        // Users are added last and all at once, since the first user shuts a guest out.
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

    async fn create_cluster(&self) -> Result<Router> {
        let count = self.bucket_count.unwrap_or(self.backup.manifest.config.bucket_count);
        let mut cluster = Cluster::builder(self.replicasets.clone()).bucket_count(count);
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

/// The space under which the new cluster has attached an old space's table.
fn attached<'a>(config: &'a Config, old: &SpaceDef) -> Option<&'a Arc<SpaceDef>> {
    config.spaces.iter().find(|new| new.table.is_some() && new.table == old.table)
}

fn has_index(space: &SpaceDef, index: &Index) -> bool {
    space.named_indexes().any(|own| own.same_shape(index))
}

struct Restore<'a> {
    backup: &'a Backup,
    router: Router,
    feed: String,
    left_out: Vec<String>,
}

impl Restore<'_> {
    async fn edit(&self, edit: Edit) -> Result<Arc<Config>> {
        self.router.inner().edit(edit, self.router.deadline()).await
    }

    fn replay<'a>(&'a self, targets: &'a Targets) -> Replay<'a> {
        let count = self.router.bucket_count();
        let bucket_count = (count != self.backup.manifest.config.bucket_count).then_some(count);
        Replay { files: &self.backup.files, targets, bucket_count }
    }

    /// Creates the restore's feed, or returns false if the cluster has the backup already.
    async fn begin(&self) -> Result<bool> {
        let config = latest_config(&self.router).await?;
        let manifest = &self.backup.manifest;
        let refuse = |why: &str| {
            let remedy = "restore onto members with empty directories, or empty tables";
            Err(Error::of(ErrorKind::AlreadyExists, format!("the cluster {why}; {remedy}")))
        };
        if config.cluster == manifest.config.cluster {
            return refuse("is the one that was backed up");
        }
        if !config.feeds.contains(&self.feed) {
            let found = self.checksums().await?;
            let name = |old: &SpaceDef| attached(&config, old).map_or(old, |it| it).name.clone();
            let wanted = manifest.spaces().map(|it| (name(it), manifest.checksums[&it.id]));
            let wanted = BTreeMap::from_iter(wanted.filter(|(_, checksum)| checksum.rows > 0));
            if self.first_filled(&found).is_some() {
                return if found == wanted { Ok(false) } else { refuse("has other rows already") };
            }
            if let Some(table) = self.attach_if_empty(&config).await? {
                return refuse(&format!("has rows in {table} already"));
            }
        }
        self.edit(Edit::CreateFeed { name: self.feed.clone() }).await.map(|_| true)
    }

    /// Attaches the backup's tables, since only then can their rows be seen. If one has rows, it
    /// detaches them all again and returns that one's name.
    async fn attach_if_empty(&self, config: &Config) -> Result<Option<String>> {
        let is_new = |old: &&Arc<SpaceDef>| old.table.is_some() && attached(config, old).is_none();
        let new = Vec::from_iter(self.backup.manifest.spaces().filter(is_new));
        for space in &new {
            self.create_space(space).await?;
        }
        let filled =
            if new.is_empty() { None } else { self.first_filled(&self.checksums().await?) };
        for space in if filled.is_some() { &new[..] } else { &[] } {
            // Shared spaces go with the last sharded one.
            if self.router.inner().config().space_named(&space.name).is_err() {
                continue;
            }
            self.edit(Edit::DropSpace { name: space.name.clone() }).await?;
        }
        Ok(filled)
    }

    /// Shared tables may have the backup's rows already, as from the files that made the schema.
    fn first_filled(&self, found: &BTreeMap<String, SpaceChecksum>) -> Option<String> {
        let manifest = &self.backup.manifest;
        let is_seeded = |name: &String, checksum| {
            let mut shared = manifest.config.shared_tables().filter(|old| old.name == *name);
            shared.any(|old| manifest.checksums.get(&old.id) == Some(checksum))
        };
        found.iter().find(|(name, checksum)| !is_seeded(name, checksum)).map(|it| it.0.clone())
    }

    /// The checksum of each space of the cluster that has rows, by name.
    async fn checksums(&self) -> Result<BTreeMap<String, SpaceChecksum>> {
        let mut feed = Feed::builder(&self.router).snapshot().once().start().await?;
        let mut found = BTreeMap::<_, SpaceChecksum>::new();
        while let Some(event) = feed.try_next().await? {
            if let Event::Change(change) = event {
                found.entry(change.shared_space_name().clone()).or_default().count(&change);
            }
        }
        let found = found.into_iter().filter(|(_, checksum)| checksum.rows > 0);
        Ok(found.map(|(name, checksum)| (name.to_string(), checksum)).collect())
    }

    async fn load(&mut self) -> Result<()> {
        let manifest = &self.backup.manifest;
        let (mut targets, declared) = (Targets::new(), self.router.inner().config());
        for space in Vec::from_iter(manifest.spaces()) {
            let target = self.create_space(space).await?;
            if target.name != space.name {
                let (old, new) = (&space.name, &target.name);
                self.left_out.push(format!("the name {old:?}: its table is attached as {new:?}"));
            }
            for index in space.named_indexes().filter(|index| index.state != IndexState::Ready) {
                let (index, space) = (&index.name, &space.name);
                self.left_out
                    .push(format!("index {index:?} of {space:?}: it was still being built"));
            }
            targets.insert(space.id, target);
        }
        let (shared, sharded): (Targets, Targets) =
            targets.clone().into_iter().partition(|it| it.1.is_shared_table());
        if !shared.is_empty() {
            let replay = self.replay(&shared);
            replay.write_shared(&self.router, &manifest.parts).await?;
            self.check_counts(&shared).await?;
        }
        let (keyless, keyed): (Targets, Targets) =
            sharded.into_iter().partition(|it| it.1.is_keyless());
        if !keyless.is_empty() {
            self.load_keyless(&keyless).await?;
        }
        let replay = self.replay(&keyed);
        let mut conflicting = BTreeSet::new();
        for part in &manifest.parts {
            replay.write(&self.router, part, &mut conflicting).await?;
            self.release_logs().await?;
        }
        if !conflicting.is_empty() {
            replay.write_last_versions(&self.router, &manifest.parts, &conflicting).await?;
        }
        self.load_internal().await?;
        self.build_declared_indexes(&declared, &targets).await?;
        for local in &manifest.locals {
            self.load_local(local).await?;
        }
        if manifest.config.attached_tables().next().is_some() {
            self.restore_sequences().await?;
        }
        self.create_views(&manifest.config, &targets).await?;
        self.settings(&manifest.config).await?;
        self.edit(Edit::DropFeed { name: self.feed.clone() }).await.map(drop)
    }

    /// Restores the request ids and the messages, which belong to buckets and not to keys.
    async fn load_internal(&mut self) -> Result<()> {
        let (manifest, mut targets) = (&self.backup.manifest, Targets::new());
        let keeps_buckets = self.router.bucket_count() == manifest.config.bucket_count;
        for old in &manifest.config.spaces {
            match InternalSpaces::backed_up(&old.name) {
                Some(InternalSpaces::Requests) if !keeps_buckets => {
                    self.left_out.push("request ids: they belong to the old buckets".to_owned());
                }
                Some(group) => {
                    let config = self.edit(Edit::CreateInternalSpaces(group)).await?;
                    targets.insert(old.id, config.space_named(&old.name)?.clone());
                }
                None => {}
            }
        }
        if targets.is_empty() {
            return Ok(());
        }
        let replay = self.replay(&targets);
        if !keeps_buckets {
            return replay.write_messages_anew(&self.router, &manifest.parts).await;
        }
        for part in &manifest.parts {
            replay.read(part, WriteBuffer::push).await?.write(&self.router, None).await?;
        }
        Ok(())
    }

    async fn create_space(&self, old: &SpaceDef) -> Result<Arc<SpaceDef>> {
        let config = self.router.inner().config();
        let created = match attached(&config, old) {
            Some(new) if (&new.key, &new.shard_key) == (&old.key, &old.shard_key) => {
                Ok(new.clone())
            }
            Some(_) => Err(Error::of(
                ErrorKind::SchemaMismatch,
                "its table is attached with another key or shard key; drop that space first",
            )),
            None if old.is_shared_table() => {
                let edit = Edit::AttachTables(vec![SpaceDef { id: 0, ..old.clone() }]);
                self.edit(edit).await.and_then(|config| config.space_named(&old.name).cloned())
            }
            None if let Some(table) = &old.table => self.attach(table, old).await,
            None => {
                // A PostgreSQL cluster makes a table of any space, and an embedded one cannot.
                let engine = if old.engine == Engine::Postgres { Engine::Disk } else { old.engine };
                let mut space = SpaceDef { id: 0, engine, ..old.clone() };
                space.indexes.retain(|index| index.state == IndexState::Ready);
                self.create_or_match(space).await
            }
        };
        created.map_err(|error| error.within(format!("cannot restore space {:?}", old.name)))
    }

    /// The members may have declared the space, and with other indexes than the backup has.
    async fn create_or_match(&self, space: SpaceDef) -> Result<Arc<SpaceDef>> {
        let name = &space.name;
        match self.edit(Edit::CreateSpace(space.clone())).await {
            Err(mismatch) if mismatch.kind() == ErrorKind::SchemaMismatch => {
                let config = latest_config(&self.router).await?;
                let is_alike = |declared: &&Arc<SpaceDef>| {
                    let engine = if declared.engine == Engine::Postgres {
                        declared.engine
                    } else {
                        space.engine
                    };
                    declared.same_but_for_indexes(&SpaceDef { engine, ..space.clone() })
                };
                let declared = config.space_named(name).ok().filter(is_alike).ok_or(mismatch)?;
                for index in declared.named_indexes().filter(|it| !has_index(&space, it)) {
                    self.router.admin().drop_index(name, &index.name).await?;
                }
                for index in space.named_indexes().filter(|it| !has_index(declared, it)) {
                    self.router.admin().build_index(name, index.clone()).await?;
                }
            }
            created => drop(created?),
        }
        self.router.inner().config().space_named(name).cloned()
    }

    /// Builds the indexes that only the members declare. The rows have never been checked for them.
    async fn build_declared_indexes(&mut self, declared: &Config, targets: &Targets) -> Result<()> {
        for target in targets.values() {
            let indexes =
                declared.space_named(&target.name).into_iter().flat_map(|it| it.named_indexes());
            for index in Vec::from_iter(indexes.filter(|it| !has_index(target, it))) {
                match self.router.admin().build_index(&target.name, index.clone()).await {
                    Err(error)
                        if matches!(
                            error.kind(),
                            ErrorKind::InvalidInput | ErrorKind::SchemaMismatch
                        ) =>
                    {
                        self.left_out
                            .push(format!("a declared index of {:?}: {error}", target.name));
                    }
                    built => built?,
                }
            }
        }
        Ok(())
    }

    async fn attach(&self, table: &str, old: &SpaceDef) -> Result<Arc<SpaceDef>> {
        let accepted = old.adopted.clone().unwrap_or_default();
        let attach = self.router.admin().attach_table(table, &old.shard_key).name(&old.name);
        let attach = attach.unique_per_database(accepted.unique_per_database);
        attach.null_tenant(accepted.null_tenant.then_some(table)).await?;
        let new = self.router.inner().config().space_named(&old.name)?.clone();
        if new.key == old.key {
            if accepted.tenants.is_some() {
                let adopted = SpaceDef { adopted: old.adopted.clone(), ..SpaceDef::clone(&new) };
                self.edit(Edit::AttachTables(vec![adopted])).await?;
            }
            return Ok(new);
        }
        self.edit(Edit::DropSpace { name: new.name.clone() }).await?;
        let key = Vec::from_iter(old.key.iter().map(|it| format!("{} {}", it.name, it.kind)));
        let message = format!("the key of {table} must be ({}); make it so", key.join(", "));
        Err(Error::of(ErrorKind::SchemaMismatch, message))
    }

    /// Writing a row of a table with no key twice would store it twice. So such tables are emptied
    /// first, and compared with the backup afterwards.
    async fn load_keyless(&self, targets: &Targets) -> Result<()> {
        let (manifest, mut deletes) = (&self.backup.manifest, WriteBuffer::default());
        for space in targets.values() {
            (1..=self.router.bucket_count())
                .for_each(|bucket| deletes.push(bucket, space, &[], None));
        }
        deletes.write(&self.router, None).await?;
        let replay = self.replay(targets);
        for part in &manifest.parts {
            replay.read(part, WriteBuffer::push).await?.write(&self.router, None).await?;
            self.release_logs().await?;
        }
        self.check_counts(targets).await
    }

    async fn check_counts(&self, targets: &Targets) -> Result<()> {
        for (id, space) in Vec::from_iter(targets.iter().filter(|it| it.1.is_keyless())) {
            if self.count_rows(space).await? != self.backup.manifest.checksums[id].rows {
                let message =
                    format!("a write to {} was repeated; run the restore again", space.name);
                return Err(Error::of(ErrorKind::UnknownOutcome, message));
            }
        }
        Ok(())
    }

    /// It reads a snapshot, since calls are refused until the restore ends.
    async fn count_rows(&self, space: &SpaceDef) -> Result<u64> {
        let feed =
            Feed::builder(&self.router).spaces([&space.name]).snapshot().once().start().await?;
        feed.try_fold(
            0,
            async |rows, event| Ok(rows + u64::from(matches!(event, Event::Change(_)))),
        )
        .await
    }

    async fn restore_sequences(&mut self) -> Result<()> {
        let old = self.backup.manifest.sequences.clone();
        self.left_out.extend(old.is_none().then(|| {
            "the positions of sequences: those of serial, identity and plain `nextval` columns are set from the rows; `setval` any other".to_owned()
        }));
        let divide = DivideSequences { restored: Some(old.unwrap_or_default()) };
        let deadline = self.router.deadline().max(deadline_in(SEQUENCES_TIMEOUT));
        self.router.inner().to_owner(CATALOG_BUCKET, &divide, deadline).await
    }

    /// Advances the holds of the restore's feed, which would otherwise keep every row in the logs.
    async fn release_logs(&self) -> Result<()> {
        for (log, to) in end_positions(&self.router).await? {
            let advance = AdvanceHold { feed: self.feed.clone(), to };
            self.router.inner().to_replicaset(log, &advance, self.router.deadline()).await?;
        }
        Ok(())
    }

    async fn load_local(&mut self, local: &LocalSpaces) -> Result<()> {
        let (routing, name) = (self.router.inner(), &local.replicaset);
        let replicaset = routing.config().replicaset_named(name).map(|it| it.id).ok();
        let declared = match replicaset {
            Some(replicaset) => local_spaces(&self.router, replicaset).await?,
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
        let Some(replicaset) = replicaset else { return Ok(()) };
        let replay = self.replay(&targets);
        for part in &local.parts {
            for (bucket, transactions) in
                replay.read(part, WriteBuffer::push).await?.into_transactions()
            {
                for ops in transactions {
                    let write = WriteRows { bucket, ops, fence: None };
                    routing.to_replicaset(replicaset, &write, self.router.deadline()).await?;
                }
            }
        }
        Ok(())
    }

    async fn create_views(&mut self, old: &Config, targets: &Targets) -> Result<()> {
        for view in &old.views {
            let Some(version) = view.versions().next() else { continue };
            let (name, recipe) = (&view.name, &version.recipe);
            let base = old.space_named(&recipe.base).ok().and_then(|it| targets.get(&it.id));
            let Some(base) = base else {
                self.left_out.push(format!("view {name:?}: its base is newer than the backup"));
                continue;
            };
            let renamed = ViewRecipe { base: base.name.clone(), ..recipe.clone() };
            create_version(&self.router, name, &renamed, false).await?;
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
        for (bucket, holder) in &old.dedicated {
            let name = old.name_of(*holder).unwrap_or_default();
            self.left_out.push(format!(
                "the dedication of {name} to bucket {bucket}: the buckets were dealt out anew"
            ));
        }
        for edit in edits {
            self.edit(edit).await?;
        }
        Ok(())
    }
}
