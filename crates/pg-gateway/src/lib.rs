//! PostgreSQL's protocol in front of a router, so that any driver can use a cluster as one database.
//!
//! A client's session lives in the gateway, and borrows a connection to a database for each
//! transaction. `bucketry.key` says which database. The connection is logged in with the client's
//! own role and password, and is given the session's settings and prepared statements as it needs
//! them. `sql` reads statements only as far as that takes, `session` runs them, and `database` has
//! the pools and the OIDs of types.
//!
//! This crate is internal and may change in any release. Use the `bucketry` crate.

#![warn(missing_docs)]

mod database;
mod failure;
#[cfg(feature = "testing")]
pub mod fuzz;
mod login;
mod naming;
mod server;
mod session;
mod sql;
mod statement;
mod wire;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::{Error, ErrorKind, Result};
use bucketry_pg_client::Database;
use bucketry_router::Router;
use bucketry_rpc::wire::{Link, Tls};
use bucketry_tasks::OwnedTasks;
use server::{Options, Server};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

/// How long open transactions may take to end once the gateway stops.
const DRAIN: Duration = Duration::from_secs(5);
const MOST_CONNECTIONS: usize = 1 << 20;

/// Serves PostgreSQL's protocol, and runs each transaction on the database of the tenant that
/// `bucketry.key` names.
///
/// Clients log in with their own database roles. Dropping the gateway cuts its connections.
#[must_use = "a gateway stops when it is dropped"]
pub struct PostgresGateway {
    address: String,
    server: Arc<Server>,
    tasks: OwnedTasks,
}

impl PostgresGateway {
    /// A gateway that routes through `router`. A transaction waits for its database, as during a
    /// move, for up to that router's timeout.
    pub fn builder(router: &Router) -> PostgresGatewayBuilder {
        PostgresGatewayBuilder {
            router: router.clone(),
            address: "127.0.0.1:6432".to_owned(),
            tls: None,
            listener: None,
            options: Options {
                connections: 1024,
                pool_size: 20,
                idle_timeout: Duration::from_secs(600),
                send_timeout: Duration::from_secs(60),
            },
        }
    }

    /// Where it listens, with the port that the system chose if 0 was asked for.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Ends idle sessions, gives open transactions five seconds to end, and frees the address.
    pub async fn shutdown(self) {
        self.server.stop.cancel();
        self.server.sessions.close();
        tokio::time::timeout(DRAIN, self.server.sessions.wait()).await.ok();
        self.tasks.stop().await;
    }
}

impl fmt::Debug for PostgresGateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresGateway").field("address", &self.address).finish_non_exhaustive()
    }
}

/// The options of a [`PostgresGateway`].
#[must_use]
pub struct PostgresGatewayBuilder {
    router: Router,
    address: String,
    tls: Option<Tls>,
    listener: Option<PostgresListener>,
    options: Options,
}

impl PostgresGatewayBuilder {
    /// Where to listen; by default `127.0.0.1:6432`. Beyond loopback it needs [TLS](Self::tls).
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self { address: address.into(), ..self }
    }

    /// Offers clients TLS, and requires it of those on other machines. It needs a certificate.
    pub fn tls(self, tls: Tls) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// The most clients at once: 1,024 by default, and at least 1. They also take at most half of
    /// the process's limit on open files.
    pub fn connections(mut self, most: usize) -> Self {
        self.options.connections = most.clamp(1, MOST_CONNECTIONS);
        self
    }

    /// The most connections to each database for each role and password: 20 by default, and at
    /// least 1.
    pub fn pool_size(mut self, most: usize) -> Self {
        self.options.pool_size = most.clamp(1, MOST_CONNECTIONS);
        self
    }

    /// Ends a session that sends nothing for this long while it has a transaction or a cursor open;
    /// by default after ten minutes.
    pub fn idle_timeout(mut self, time: Duration) -> Self {
        self.options.idle_timeout = time;
        self
    }

    /// Ends a session that reads nothing for this long while replies wait; by default after a minute.
    pub fn send_timeout(mut self, time: Duration) -> Self {
        self.options.send_timeout = time;
        self
    }

    /// Serves what is bound already, in place of the address and the TLS settings.
    #[doc(hidden)]
    pub fn listener(self, listener: PostgresListener) -> Self {
        Self { listener: Some(listener), ..self }
    }

    /// Returns once the gateway listens. It fails unless the cluster runs on PostgreSQL.
    pub async fn start(mut self) -> Result<PostgresGateway> {
        self.router.inner().require_native()?;
        let PostgresListener { socket, address, tls } = match self.listener {
            Some(listener) => listener,
            None => PostgresListener::bind(&self.address, self.tls.as_ref()).await?,
        };
        self.options.connections = self.options.connections.min(bucketry_files::open_files() / 2);
        // Each client's own role takes the place of this one.
        let login = Database::parse("user=client").await?;
        let server = Arc::new(Server::new(self.router, self.options, tls, login));
        server.require_postgres().await?;
        let tasks = OwnedTasks::default();
        tasks.spawn(server.clone().follow_config());
        tasks.spawn(server.clone().expire_connections());
        tasks.spawn(server.clone().accept(socket, tasks.clone()));
        Ok(PostgresGateway { address, server, tasks })
    }
}

impl fmt::Debug for PostgresGatewayBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresGatewayBuilder")
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}

/// A bound address that serves nothing yet.
#[doc(hidden)]
pub struct PostgresListener {
    socket: TcpListener,
    address: String,
    tls: Option<TlsAcceptor>,
}

impl PostgresListener {
    pub async fn bind(address: &str, tls: Option<&Tls>) -> Result<Self> {
        if !Link::default().is_loopback(address).await? && tls.is_none() {
            let message = format!(
                "will not listen for PostgreSQL's clients on {address}, beyond loopback, without TLS, \
                 since they send their passwords; set it up (--tls-ca, --tls-cert and --tls-key, or `tls` in code)"
            );
            return Err(Error::of(ErrorKind::AccessDenied, message));
        }
        let tls = tls.map(Tls::server_config).transpose()?.map(|mut config| {
            Arc::make_mut(&mut config).alpn_protocols = vec![b"postgresql".into()];
            TlsAcceptor::from(config)
        });
        let failed = |cause: std::io::Error| {
            let remedy = "choose another address, or stop what uses this one";
            Error::io(format_args!("listen on {address}"), format!("{cause}; {remedy}"))
                .with_source(cause)
        };
        let socket = TcpListener::bind(address).await.map_err(failed)?;
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let address = format!("{host}:{}", socket.local_addr().map_err(failed)?.port());
        Ok(Self { socket, address, tls })
    }

    pub fn address(&self) -> &str {
        &self.address
    }
}
