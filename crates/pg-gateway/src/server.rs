//! What a gateway's sessions share, and the loop that accepts them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bucketry_core::access::random;
use bucketry_core::config::Phase;
use bucketry_core::{Error, ErrorKind, ReplicasetId, Result};
use bucketry_pg_client::Database;
use bucketry_router::{Location, PoolMap, Route, Router};
use bucketry_tasks::{Backoff, Tasks};
use parking_lot::Mutex;
use pgwire::messages::startup::{BackendKeyData, SecretKey};
use socket2::{SockRef, TcpKeepalive};
use subtle::ConstantTimeEq;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::database::backend::{Reported, Startup};
use crate::database::pool::{Account, Borrower, Pools};
use crate::failure::{Failure, Outcome};
use crate::login::Opening;
use crate::naming::Target;
use crate::session::{Session, Settings};

/// How long a connection may take to say what it wants.
const OPENING_TIMEOUT: Duration = Duration::from_secs(10);
const LOGIN_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a login waits to learn where one database is, before it tries the next.
const LOCATION_TIMEOUT: Duration = Duration::from_secs(2);
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);
/// This many connections beyond the limit are read, since one may come to cancel a statement.
const MOST_OPENING: usize = 64;
/// Each login under way has a connection to a database, outside any pool.
const MOST_LOGINS: usize = 4;
const MOST_ROLES: usize = 4096;

#[derive(Clone, Debug)]
pub struct Options {
    pub connections: usize,
    pub pool_size: usize,
    pub idle_timeout: Duration,
    pub send_timeout: Duration,
}

pub struct Server {
    pub router: Router,
    pub options: Options,
    pub tls: Option<TlsAcceptor>,
    pub stop: CancellationToken,
    pub sessions: TaskTracker,
    /// This has the settings for TLS and timeouts that the environment gives.
    login: Database,
    databases: PoolMap<Arc<Pools>>,
    places: Semaphore,
    logins: Semaphore,
    next_session: AtomicU64,
    /// This has each session's secret and signal, by the process id that its client was told.
    cancels: Mutex<HashMap<i32, (i32, Arc<Notify>)>>,
    /// A database has asked these roles for a password.
    password_roles: Mutex<HashSet<String>>,
}

impl Server {
    pub fn new(
        router: Router,
        options: Options,
        tls: Option<TlsAcceptor>,
        login: Database,
    ) -> Self {
        Self {
            places: Semaphore::new(options.connections),
            router,
            options,
            tls,
            login,
            stop: CancellationToken::new(),
            sessions: TaskTracker::new(),
            databases: PoolMap::default(),
            logins: Semaphore::new(MOST_LOGINS),
            next_session: AtomicU64::new(1),
            cancels: Mutex::default(),
            password_roles: Mutex::default(),
        }
    }

    pub async fn accept(self: Arc<Self>, listener: TcpListener, tasks: Tasks) {
        let sockets = Arc::new(Semaphore::new(self.options.connections + MOST_OPENING));
        let next =
            || async { (sockets.clone().acquire_owned().await.ok(), listener.accept().await) };
        while let Some((permit, accepted)) = self.stop.run_until_cancelled(next()).await {
            match accepted {
                Ok((socket, _)) => drop(
                    tasks.spawn(self.sessions.track_future(self.clone().serve(socket, permit))),
                ),
                Err(cause) => {
                    // Usually the process is out of file descriptors, and will be for a while.
                    tracing::warn!(%cause, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    pub async fn expire_connections(self: Arc<Self>) {
        loop {
            sleep(Duration::from_secs(5)).await;
            self.databases.pools().iter().for_each(|pools| pools.expire());
        }
    }

    /// Follows the config, so that a database that joins or leaves is noticed at once.
    pub async fn follow_config(self: Arc<Self>) {
        let routing = self.router.inner();
        loop {
            routing.await_config(routing.version()).await;
        }
    }

    async fn serve(self: Arc<Self>, socket: TcpStream, _permit: Option<OwnedSemaphorePermit>) {
        let probes = TcpKeepalive::new()
            .with_time(Duration::from_secs(60))
            .with_interval(Duration::from_secs(10));
        socket.set_nodelay(true).and(SockRef::from(&socket).set_tcp_keepalive(&probes)).ok();
        let opening = timeout(OPENING_TIMEOUT, Opening::read(&self, socket));
        let Some(Ok(Ok(mut opening))) = self.stop.run_until_cancelled(opening).await else {
            return;
        };
        if opening.cancels(&self) {
            return;
        }
        if let Err(failure) = self.serve_session(&mut opening).await {
            tracing::debug!(error = %failure.to_error(), "a session has ended");
            // In the middle of a row, the client would take the message for the rest of it.
            if opening.wire.rest_of_row == 0 {
                failure.fatal().write(&mut opening.wire.output);
            }
        }
        timeout(GOODBYE_TIMEOUT, opening.wire.send(GOODBYE_TIMEOUT)).await.ok();
    }

    async fn serve_session(&self, opening: &mut Opening) -> Outcome {
        let _place = self.places.try_acquire().map_err(|_| {
            let most = self.options.connections;
            Failure::new(
                "53300",
                format!("sorry, too many clients already; the gateway takes {most}"),
            )
            .hint("Close some, or raise --postgres-connections and the limit on open files.")
        })?;
        let late = |_| Failure::new("57014", "canceling authentication due to timeout");
        let login = timeout(LOGIN_TIMEOUT, opening.log_in(self)).await.map_err(late)??;
        let session = self.next_session.fetch_add(1, Ordering::Relaxed);
        let (process, secret) = ((session % i32::MAX as u64) as i32, i32::from_be_bytes(random()?));
        let (client, cancel) = (&mut opening.wire, Arc::new(Notify::new()));
        let mut settings = Settings::new(&login.account.role, login.application, login.reported);
        settings.reset(client);
        client.put(BackendKeyData::new(process, SecretKey::I32(secret)))?;
        self.cancels.lock().insert(process, (secret, cancel.clone()));
        let borrower = Borrower { account: login.account, startup: login.startup, session };
        let outcome =
            Session::new(self, client, borrower, cancel, settings, login.naming).serve().await;
        self.cancels.lock().remove(&process);
        outcome
    }

    pub fn cancel(&self, process: i32, secret: i32) {
        if let Some((_, signal)) =
            self.cancels.lock().get(&process).filter(|it| it.0.ct_eq(&secret).into())
        {
            signal.notify_one();
        }
    }

    pub fn needs_password(&self, role: &str) -> bool {
        self.password_roles.lock().contains(role)
    }

    pub fn note_password_needed(&self, role: &str) {
        let mut roles = self.password_roles.lock();
        if roles.len() >= MOST_ROLES {
            roles.clear();
        }
        roles.insert(role.to_owned());
    }

    /// Logs in to the first database that answers, and returns the settings that it reports.
    pub async fn log_in(&self, account: &Arc<Account>, startup: &Arc<Startup>) -> Result<Reported> {
        let _turn = self.logins.acquire().await;
        let (deadline, hasty) =
            (self.router.deadline(), self.router.with_timeout(LOCATION_TIMEOUT));
        let mut backoff = Backoff::from_millis(20, 500);
        loop {
            let mut failure = None;
            for replicaset in self.replicasets() {
                let attempt = async {
                    let pools = self.pools(&hasty.route_to(replicaset).location().await?)?;
                    let backend = pools.connect(account, startup).await?;
                    let reported = backend.reported.clone();
                    pools.keep(account, backend);
                    Ok::<_, Error>(reported)
                };
                match attempt.await {
                    Err(error) if error.is_transient() => drop(failure.get_or_insert(error)),
                    Err(error) => return Err(error),
                    Ok(reported) => {
                        // A new session sees the catalog as it is now.
                        self.databases.pools().iter().for_each(|pools| pools.catalog.expire());
                        return Ok(reported);
                    }
                }
            }
            if !backoff.pause_before(deadline).await {
                return Err(
                    failure.unwrap_or_else(|| Error::unavailable("the cluster has no database"))
                );
            }
        }
    }

    /// The oldest serving replicaset comes first, since it has the tables that `adopt` skipped.
    fn replicasets(&self) -> Vec<ReplicasetId> {
        let config = self.router.inner().config();
        let mut all = Vec::from_iter(&config.replicasets);
        all.sort_by_key(|replicaset| (replicaset.phase != Phase::Serving, replicaset.id));
        all.iter().map(|replicaset| replicaset.id).collect()
    }

    /// Fails if a member says that the cluster is not on PostgreSQL, or refuses the login. A member
    /// that is down does not keep the gateway from starting.
    pub async fn require_postgres(&self) -> Result<()> {
        let first = self.replicasets().first().copied().unwrap_or_default();
        match self.router.with_timeout(LOCATION_TIMEOUT).route_to(first).location().await {
            Err(error) if error.kind() == ErrorKind::InvalidInput => Err(Error::invalid(
                "this cluster does not run on PostgreSQL, so a gateway cannot serve that protocol",
            )),
            Err(error) if error.kind() == ErrorKind::AccessDenied => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn route(&self, target: &Target) -> Result<Route> {
        match target {
            Target::Tenant(key) => self.router.route_text(key).await,
            Target::NewTenant => self.router.route_new_tenant(),
            Target::Shared => Ok(self.router.route_shared()),
            Target::Unnamed => {
                Ok(self.router.route_to(self.replicasets().first().copied().unwrap_or_default()))
            }
        }
    }

    pub fn pools(&self, location: &Location) -> Result<Arc<Pools>> {
        let open = || Pools::new(&self.router, location, &self.login, self.options.pool_size);
        self.databases.get_or_open(location, || open().map(Arc::new))
    }
}
