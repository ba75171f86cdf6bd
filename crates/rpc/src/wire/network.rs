//! The one seam through which sockets are made.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use async_trait::async_trait;
use bucketry_core::{Error, ErrorKind, Result, limits};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, lookup_host};

use super::Tls;

pub type ReadHalf = Box<dyn AsyncRead + Send + Unpin>;
pub type WriteHalf = Box<dyn AsyncWrite + Send + Unpin>;

pub struct Socket {
    pub read: ReadHalf,
    pub write: WriteHalf,
}

impl Socket {
    pub fn new(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let (read, write) = tokio::io::split(stream);
        Self { read: Box::new(read), write: Box::new(write) }
    }
}

#[async_trait]
pub trait Network: Send + Sync {
    async fn connect(&self, address: &str) -> io::Result<Socket>;

    async fn listen(&self, address: &str) -> io::Result<Box<dyn Acceptor>>;

    /// Whether only this machine could reach a listener at `address`.
    async fn is_loopback(&self, _address: &str) -> io::Result<bool> {
        Ok(true)
    }
}

#[async_trait]
pub trait Acceptor: Send + Sync {
    /// The address that was asked for, with the port that was given.
    fn address(&self) -> String;

    async fn accept(&mut self) -> io::Result<Socket>;
}

/// How a process reaches others, and is reached.
#[derive(Clone, Default)]
pub struct Link {
    /// TCP if `None`.
    pub network: Option<Arc<dyn Network>>,
    pub tls: Option<Tls>,
    /// Without TLS, listens and dials beyond loopback too.
    pub allow_plaintext: bool,
    /// Uses a socket even for a server in this process.
    pub always_socket: bool,
}

impl Link {
    /// Takes the network of `other`, and what either says of TLS.
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        let allow_plaintext = self.allow_plaintext || other.allow_plaintext;
        Self { tls: other.tls.or(self.tls), allow_plaintext, ..other }
    }

    fn is_confined_to_loopback(&self) -> bool {
        self.tls.is_none() && !self.allow_plaintext
    }

    /// Refuses a listener that would send rows in the clear beyond this machine. It binds nothing.
    pub async fn check_listen(&self, address: &str) -> Result<()> {
        match self.is_confined_to_loopback() && !self.is_loopback(address).await? {
            true => Err(needs_tls("listen on", address)),
            false => Ok(()),
        }
    }

    /// The same for a connection. An address that cannot be judged is not dialled either.
    pub(super) async fn check_dial(&self, address: &str) -> Result<()> {
        if !self.is_confined_to_loopback() {
            return Ok(());
        }
        match self.network().is_loopback(address).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(needs_tls("connect to", address)),
            Err(cause) => limits::check_address(address)
                .and(Err(Error::unavailable(format!("cannot reach {address}: {cause}")))),
        }
    }

    pub(super) fn network(&self) -> &dyn Network {
        self.network.as_deref().unwrap_or(&Tcp)
    }

    /// Addresses are unique in a process only on the real network.
    pub(super) fn may_skip_socket(&self) -> bool {
        self.network.is_none() && !self.always_socket
    }

    /// Whether only this machine could reach a listener at `address`. It binds nothing.
    pub async fn is_loopback(&self, address: &str) -> Result<bool> {
        self.network().is_loopback(address).await.map_err(|cause| {
            Error::invalid(format!(
                "cannot listen on {address:?}: {cause}; give HOST:PORT, such as 127.0.0.1:3311"
            ))
        })
    }
}

fn needs_tls(doing: &str, address: &str) -> Error {
    let message = format!(
        "will not {doing} {address}, beyond loopback, without TLS; set it up (--tls-ca, or `tls` in \
         code), or decline it (--allow-plaintext, or `allow_plaintext`)"
    );
    Error::of(ErrorKind::AccessDenied, message)
}

struct Tcp;

fn halves(stream: TcpStream) -> io::Result<Socket> {
    stream.set_nodelay(true)?;
    let (read, write) = stream.into_split();
    Ok(Socket { read: Box::new(read), write: Box::new(write) })
}

#[async_trait]
impl Network for Tcp {
    async fn connect(&self, address: &str) -> io::Result<Socket> {
        // A URL or a list would pass for a host that cannot be found just now.
        limits::check_address(address).map_err(|_| io::ErrorKind::InvalidInput)?;
        halves(TcpStream::connect(address).await?)
    }

    async fn listen(&self, address: &str) -> io::Result<Box<dyn Acceptor>> {
        let listener = TcpListener::bind(address).await?;
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let address = format!("{host}:{}", listener.local_addr()?.port());
        Ok(Box::new(TcpAcceptor { listener, address }))
    }

    async fn is_loopback(&self, address: &str) -> io::Result<bool> {
        let inside = |found: SocketAddr| found.ip().to_canonical().is_loopback();
        Ok(lookup_host(address).await?.all(inside))
    }
}

struct TcpAcceptor {
    listener: TcpListener,
    address: String,
}

#[async_trait]
impl Acceptor for TcpAcceptor {
    fn address(&self) -> String {
        self.address.clone()
    }

    async fn accept(&mut self) -> io::Result<Socket> {
        halves(self.listener.accept().await?.0)
    }
}
