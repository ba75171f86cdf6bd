//! `storage`, `gateway` and `dev`: each prints `ready ADDR`, and runs until it is told to stop.

mod dev;
mod saved;

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use bucketry::{ErrorKind, Gateway, GatewayBuilder, Router, Storage, StorageBuilder, http};
use bucketry_protocol::wire::{Link, Listener};
use serde::{Deserialize, Serialize};

use crate::access::{Access, given};
use crate::args::{self, Serving};
use crate::output::{self, usage};
use crate::signals::Stop;
pub use dev::dev;

const PROBE: Duration = Duration::from_millis(300);

#[derive(Serialize, Deserialize)]
struct Member {
    replicaset: String,
    address: String,
    advertise: Option<String>,
    log_retention: Option<u64>,
    disk_cache: Option<u64>,
}

pub async fn storage(flags: args::Storage, mut access: Access) -> Result<()> {
    let stop = Stop::on_signal()?;
    let file = flags.dir.as_ref().map(|dir| dir.join("member.json"));
    let known: Option<Member> = file.as_deref().map(saved::load).transpose()?.flatten();
    let advertise = flags.advertise.or_else(|| known.as_ref()?.advertise.clone());
    let log_retention = flags.log_retention.or_else(|| known.as_ref()?.log_retention);
    let disk_cache = flags.disk_cache.or_else(|| known.as_ref()?.disk_cache);
    let (known_name, known_address) = known.map(|known| (known.replicaset, known.address)).unzip();
    let (Some(replicaset), Some(listen)) =
        (flags.replicaset.or(known_name), saved::address(flags.listen, known_address))
    else {
        return Err(usage("a new member needs --replicaset NAME and --listen ADDR"));
    };
    if flags.tls_verify_members {
        let tls = access.tls.ok_or_else(|| usage("--tls-verify-members needs --tls-ca"))?;
        access.tls = Some(tls.require_member_certificates());
    }
    if flags.postgres.is_some() && flags.durability.is_some() {
        output::note("--durability has no effect on PostgreSQL, whose own settings decide");
    }
    check_exposure(&listen, &flags.serving, access.secret.is_some(), "--secret-file").await?;

    let mut builder = member(&replicaset, &listen, &access);
    builder = given(builder, advertise.clone(), StorageBuilder::advertise);
    builder = given(builder, flags.dir, StorageBuilder::dir);
    builder = given(builder, flags.postgres, StorageBuilder::postgres);
    builder = given(builder, flags.durability, StorageBuilder::durability);
    builder = given(builder, log_retention, StorageBuilder::log_retention);
    builder = given(builder, disk_cache, StorageBuilder::disk_cache);
    builder = if flags.no_markers { builder.without_markers() } else { builder };
    builder = if flags.serving.allow_open_access { builder.allow_open_access() } else { builder };
    let storage = builder.start().await?;

    let serve = async {
        let address = if advertise.is_some() { listen } else { storage.address().to_owned() };
        let member = Member { replicaset, address, advertise, log_retention, disk_cache };
        file.as_deref().map_or(Ok(()), |file| saved::save(file, &member))?;
        let _http = start_http(&storage, &flags.serving, &access).await?;
        announce(storage.address())?;
        std::future::pending().await
    };
    let outcome = stop.or(serve).await;
    outcome.and(shut_down([storage]).await)
}

pub async fn gateway(flags: args::Gateway, access: Access) -> Result<()> {
    let stop = Stop::on_signal()?;
    let has_login = access.credentials().is_some();
    check_exposure(&flags.listen, &flags.serving, has_login, "--user or --secret-file").await?;
    let link = Link { tls: access.tls.clone(), ..Link::default() };
    let listener = Listener::bind(&flags.listen, &link).await?;
    let (address, announced) = (listener.address().to_owned(), Cell::new(false));
    let ready = || if announced.replace(true) { Ok(()) } else { announce(&address) };
    let router = tokio::select! {
        router = connect_once_initialized(&access, ready) => router?,
        () = stop.asked() => return Ok(()),
    };
    let mut builder = gateway_builder(&router, &flags.listen, &access).listener(listener);
    builder = if flags.serving.allow_open_access { builder.allow_open_access() } else { builder };
    let gateway = builder.start().await?;
    let _http = start_http(&router, &flags.serving, &access).await?;
    ready()?;
    stop.asked().await;
    gateway.shutdown().await;
    Ok(())
}

/// A script may wait for all its servers before it runs `init`, so members that wait are enough to
/// be `ready`. Until `init`, clients wait in the socket's backlog.
async fn connect_once_initialized(
    access: &Access,
    ready: impl Fn() -> Result<()>,
) -> Result<Router> {
    let waits = |error: &bucketry::Error| error.kind() == ErrorKind::NotInitialized;
    let watch = async {
        loop {
            if access.router().timeout(PROBE).connect().await.is_err_and(|error| waits(&error)) {
                ready()?;
            }
            tokio::time::sleep(PROBE).await;
        }
    };
    let connect = async {
        loop {
            match access.connect().await {
                Err(error) if error.downcast_ref().is_some_and(waits) => {}
                outcome => return outcome,
            }
        }
    };
    tokio::select! {
        outcome = connect => outcome,
        failure = watch => failure,
    }
}

/// Stops all the members, also if one fails to.
pub async fn shut_down(members: impl IntoIterator<Item = Storage>) -> Result<()> {
    let outcomes = futures::future::join_all(members.into_iter().map(Storage::shutdown)).await;
    Ok(outcomes.into_iter().collect::<Result<(), _>>()?)
}

fn member(replicaset: &str, listen: &str, access: &Access) -> StorageBuilder {
    let builder = Storage::builder(replicaset).listen(listen);
    let builder = given(builder, access.secret.clone(), StorageBuilder::secret);
    given(builder, access.tls.clone(), StorageBuilder::tls)
}

fn gateway_builder(router: &Router, listen: &str, access: &Access) -> GatewayBuilder {
    let builder = Gateway::builder(router).listen(listen);
    given(builder, access.tls.clone(), GatewayBuilder::tls)
}

async fn start_http(
    source: impl Into<http::Source>,
    serving: &Serving,
    access: &Access,
) -> Result<Option<http::Server>> {
    let Some(listen) = &serving.http else { return Ok(None) };
    let builder = http::Server::builder(source).listen(listen);
    let builder = given(builder, access.tls.clone(), |builder, tls| builder.tls(tls));
    let builder = if serving.allow_open_access { builder.allow_open_access() } else { builder };
    let server = builder.start().await?;
    let scheme = if access.tls.is_some() { "https" } else { "http" };
    output::note(format!("status page {scheme}://{}/", server.address()));
    Ok(Some(server))
}

/// Refuses in terms of flags what the library would refuse in terms of its builders.
async fn check_exposure(listen: &str, serving: &Serving, locked: bool, lock: &str) -> Result<()> {
    if locked || serving.allow_open_access {
        return Ok(());
    }
    for address in std::iter::once(listen).chain(serving.http.as_deref()) {
        let mut resolved = tokio::net::lookup_host(address).await.into_iter().flatten();
        anyhow::ensure!(
            resolved.all(|address| address.ip().to_canonical().is_loopback()),
            "{address} is beyond loopback, where anyone who can connect could do everything; give \
             credentials with {lock}, or pass --allow-open-access"
        );
    }
    Ok(())
}

/// A server goes on if nobody reads its output.
fn announce(address: &str) -> Result<()> {
    output::unless_closed(output::line(format!("ready {address}")))
}
