//! Connects to a cluster, and gets its latest config on demand.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::{CATALOG_FORMAT, Config};
use bucketry_core::hash::BucketHash;
use bucketry_core::space::{Purpose, SpaceDef};
use bucketry_core::{CATALOG_BUCKET, Error, ErrorKind, Result, limits};
use bucketry_rpc::messages::{GetBucket, GetSetup};
use bucketry_rpc::wire::Dialer;
use bucketry_tasks::deadline_in;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::Instant;

use crate::{Routing, discovery, retry_transient};

/// How long a refresh waits for the coordinator, and then for the others.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a connect waits for the other addresses, once one cluster's config lists them all.
const OTHER_ANSWERS: Duration = Duration::from_millis(15);
/// How long a look-up waits for a coordinator, before it says that something does not exist.
const ELECTION: Duration = Duration::from_secs(5);
const LONG_POLL: Duration = Duration::from_secs(10);
const POLL_PAUSE: Duration = Duration::from_millis(100);

impl Routing {
    pub async fn connect(
        dialer: Dialer,
        addresses: &[String],
        timeout: Duration,
    ) -> Result<Arc<Self>> {
        let deadline = deadline_in(timeout);
        let attempts = addresses.iter().map(|address| {
            let peer = dialer.peer(address);
            retry_transient(deadline, move || {
                let peer = peer.clone();
                async move {
                    let setup = peer.rpc(&GetSetup { known: 0, wait_ms: 0 }, deadline).await?;
                    let none = || Error::of(ErrorKind::NotInitialized, "the member has no config");
                    setup.map(|setup| setup.config.clone()).ok_or_else(none)
                }
            })
        });
        let mut attempts = attempts.collect();
        let first = first_answer(&mut attempts).await;
        let first = first.map_err(|error| no_cluster(addresses, error))?;
        let config = choose_cluster(addresses, first, attempts).await?;
        limits::check_format("the cluster's catalog", config.format, CATALOG_FORMAT)?;
        Self::start(dialer, config, None)
    }

    /// Returns once one of the Lua storages has answered.
    pub async fn connect_to_vshard(
        dialer: Dialer,
        config: Config,
        hash: BucketHash,
        timeout: Duration,
    ) -> Result<Arc<Self>> {
        let deadline = deadline_in(timeout);
        let routing = Self::start(dialer, Arc::new(config), Some(hash))?;
        let handles = routing.handles();
        let attempts = handles.iter().map(|handle| {
            retry_transient(deadline, move || discovery::discover(handle, 1, deadline))
        });
        let page = first_answer(&mut attempts.collect()).await;
        let page = page.map_err(|error| error.within("cannot reach the vshard cluster"))?;
        let count = routing.bucket_count();
        match page.buckets.iter().find(|bucket| **bucket > count) {
            None => Ok(routing),
            Some(bucket) => Err(Error::invalid(format!(
                "the cluster has a bucket {bucket}, so its bucket_count is not {count}; \
                 give the one from its configuration"
            ))),
        }
    }

    /// The coordinator's config, or if that does not answer the newest that the others have.
    pub async fn refresh(&self, deadline: Instant) -> Result<Arc<Config>> {
        self.refresh_for(deadline, |_| true).await
    }

    /// Refreshes, and waits out an election if the others' config is not `enough`: they may have
    /// yet to apply a change that is committed.
    async fn refresh_for(
        &self,
        deadline: Instant,
        enough: impl Fn(&Config) -> bool,
    ) -> Result<Arc<Config>> {
        self.require_native()?;
        if self.ask_coordinator(deadline.min(deadline_in(REFRESH_TIMEOUT))).await.is_err() {
            retry_transient(deadline, || self.ask_everyone(deadline)).await?;
            if !enough(&self.config()) {
                self.ask_coordinator(deadline.min(deadline_in(ELECTION))).await.ok();
            }
        }
        Ok(self.config())
    }

    async fn ask_coordinator(&self, deadline: Instant) -> Result<()> {
        // Only the leader that owns the bucket answers, which leaves the client pointing at it.
        self.to_owner(CATALOG_BUCKET, &GetBucket { bucket: CATALOG_BUCKET }, deadline).await?;
        let coordinator = self.owner(CATALOG_BUCKET)?;
        if let Some(newer) = discovery::newer_config(&coordinator, self.version(), deadline).await?
        {
            self.adopt(newer);
        }
        Ok(())
    }

    /// Waits a while for a config newer than version `known`, and adopts it.
    pub async fn await_config(&self, known: u64) {
        let request = GetSetup { known, wait_ms: LONG_POLL.as_millis() as u64 };
        let deadline = deadline_in(LONG_POLL + 2 * REFRESH_TIMEOUT);
        match self.to_owner(CATALOG_BUCKET, &request, deadline).await {
            Ok(Some(setup)) if self.adopt(setup.config.clone()).version > known => {}
            _ => tokio::time::sleep(POLL_PAUSE).await,
        }
    }

    async fn ask_everyone(&self, deadline: Instant) -> Result<()> {
        let (handles, known) = (self.handles(), self.version());
        let mut answers: FuturesUnordered<_> =
            handles.iter().map(|handle| discovery::newer_config(handle, known, deadline)).collect();
        let mut outcome = Err(Error::unavailable("no replicaset answers; see `bucketry status`"));
        let mut until = deadline;
        while let Ok(Some(answer)) = tokio::time::timeout_at(until, answers.next()).await {
            if answer.is_ok() {
                until = until.min(deadline_in(REFRESH_TIMEOUT));
            }
            outcome = outcome.or(answer.map(|newer| drop(newer.map(|config| self.adopt(config)))));
        }
        outcome
    }

    /// Finds something in the config, and asks for a newer one before it says that it is not there.
    pub async fn look_up<T>(
        &self,
        deadline: Instant,
        find: impl Fn(&Config) -> Result<T>,
    ) -> Result<T> {
        let known = find(&self.topology.load().config);
        match known {
            Ok(found) => Ok(found),
            Err(_) => {
                let is_there = |config: &Config| find(config).is_ok();
                find(&*Box::pin(self.refresh_for(deadline, is_there)).await?)
            }
        }
    }

    /// Finds a space whose rows are spread over the buckets: a user's, or a version of a view.
    pub async fn space(&self, name: &str, deadline: Instant) -> Result<Arc<SpaceDef>> {
        let space = self.look_up(deadline, |config| config.space_named(name).cloned()).await?;
        if matches!(space.purpose, Purpose::Catalog | Purpose::Internal | Purpose::Copy) {
            return Err(Error::invalid(format!(
                "{name:?} is a system space; use the admin commands to read and change it"
            )));
        }
        Ok(space)
    }
}

/// Returns the first success, or else the most informative error. A refused login ends the wait.
async fn first_answer<T>(
    attempts: &mut FuturesUnordered<impl Future<Output = Result<T>>>,
) -> Result<T> {
    let mut failure: Option<Error> = None;
    while let Some(attempt) = attempts.next().await {
        match attempt {
            Err(error) if error.kind() != ErrorKind::AccessDenied => {
                let kept = failure.filter(|kept| kept.kind() != ErrorKind::Unavailable);
                failure = kept.or(Some(error));
            }
            outcome => return outcome,
        }
    }
    Err(failure.unwrap_or_else(|| Error::invalid("no address was given; name at least one member")))
}

/// Decides which cluster the addresses stand for. A member of another may have taken one of them,
/// and be the first to answer.
async fn choose_cluster(
    addresses: &[String],
    first: Arc<Config>,
    mut others: FuturesUnordered<impl Future<Output = Result<Arc<Config>>>>,
) -> Result<Arc<Config>> {
    let lists_all = |config: &Config| {
        let members = || config.replicasets.iter().flat_map(|replicaset| &replicaset.members);
        addresses.iter().all(|address| members().any(|member| member == address))
    };
    let (mut found, began) = (vec![first], Instant::now());
    loop {
        let is_likely = found.iter().any(|config| lists_all(config));
        let until = began + if is_likely { OTHER_ANSWERS } else { REFRESH_TIMEOUT };
        let Ok(Some(answer)) = tokio::time::timeout_at(until, others.next()).await else { break };
        let other = answer.ok().filter(|new| found.iter().all(|it| it.cluster != new.cluster));
        found.extend(other);
    }
    if found.len() > 1 {
        found.retain(|config| lists_all(config));
    }
    match &found[..] {
        [meant] => Ok(meant.clone()),
        _ => Err(Error::invalid(format!(
            "the members at {} belong to different clusters; name those of one",
            addresses.join(", ")
        ))),
    }
}

fn no_cluster(addresses: &[String], error: Error) -> Error {
    let addresses = addresses.join(", ");
    let message = match error.kind() {
        ErrorKind::Unavailable => format!(
            "no cluster answers at {addresses} ({error}); check the address, \
             or start one with `bucketry dev --dir data`"
        ),
        ErrorKind::NoSuchProcedure => format!(
            "the server at {addresses} is not a Bucketry member; \
             give the address of a storage, not of a gateway or of Tarantool"
        ),
        _ => return error,
    };
    Error::of(error.kind(), message)
}
