//! Reaches one server and logs in, for the driver's connections and for replication alike.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bucketry_core::{Error, Result};
use bytes::BytesMut;
use postgres_protocol::message::frontend;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use super::database::blocking;
use super::{Database, login, tls};

/// `AuthenticationOk`.
const WELCOME: &[u8] = b"R\0\0\0\x08\0\0\0\0";

pub trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

/// A socket before the login.
pub struct Link {
    pub socket: Box<dyn Socket>,
    /// What SCRAM binds the login to.
    pub end_point: Option<Vec<u8>>,
    pub showed_certificate: bool,
}

impl Link {
    fn plain(socket: impl Socket + 'static) -> Self {
        Self { socket: Box::new(socket), end_point: None, showed_certificate: false }
    }
}

pub fn broken(cause: impl std::fmt::Display) -> Error {
    Error::unavailable(cause.to_string())
}

type Startup<'a> = &'a [(&'a str, &'a str)];

impl Database {
    /// Connects to one of the [`servers`](Self::servers), and returns once it has accepted the
    /// login. `startup` adds to the parameters of the startup message, or replaces them.
    pub async fn log_in(&self, startup: Startup<'_>) -> Result<Box<dyn Socket>> {
        let (host, address) = (self.get("host"), self.get("hostaddr"));
        if host.starts_with('/') && address.is_empty() {
            return self.in_time(self.log_in_locally(startup)).await;
        }
        let port: u16 = self.get("port").parse().map_err(broken)?;
        let place = (if address.is_empty() { host } else { address }, port);
        let found = self.in_time(async { lookup_host(place).await.map_err(broken) }).await?;
        let mut failure = Error::unavailable("its name has no address");
        for address in Vec::from_iter(found) {
            match self.in_time(self.dial(address)).await {
                Ok(socket) => return self.in_time(self.negotiate(socket, address, startup)).await,
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    pub(super) async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        timeout(self.connect_timeout(), work).await.map_err(|_| broken("it does not answer"))?
    }

    /// `sslmode` does not apply to a Unix socket.
    #[cfg(unix)]
    async fn log_in_locally(&self, startup: Startup<'_>) -> Result<Box<dyn Socket>> {
        if !self.get("requirepeer").is_empty() {
            let remedy = "keep the socket in a directory that only the server can write";
            return Err(Error::invalid(format!("requirepeer is not supported; {remedy}")));
        }
        let path = format!("{}/.s.PGSQL.{}", self.get("host"), self.get("port"));
        let socket = tokio::net::UnixStream::connect(path).await.map_err(broken)?;
        login::run(self, Link::plain(socket), startup).await
    }

    #[cfg(not(unix))]
    async fn log_in_locally(&self, _: Startup<'_>) -> Result<Box<dyn Socket>> {
        Err(Error::invalid("this system has no Unix sockets; name a host"))
    }

    async fn dial(&self, address: SocketAddr) -> Result<TcpStream> {
        let socket = TcpStream::connect(address).await.map_err(broken)?;
        let refused = |cause| Error::io("apply keepalives_* and tcp_user_timeout", cause);
        self.tune(&socket).map_err(refused).map(|()| socket)
    }

    fn tune(&self, socket: &TcpStream) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let socket = SockRef::from(socket);
        #[cfg(target_os = "linux")]
        socket.set_tcp_user_timeout(
            self.positive("tcp_user_timeout").map(|ms| Duration::from_millis(ms.into())),
        )?;
        if self.get("keepalives") == "0" {
            return Ok(());
        }
        let seconds = |name| self.positive(name).map(|s| Duration::from_secs(s.into()));
        let mut probes = TcpKeepalive::new();
        if let Some(idle) = seconds("keepalives_idle") {
            probes = probes.with_time(idle);
        }
        if let Some(interval) = seconds("keepalives_interval") {
            probes = probes.with_interval(interval);
        }
        if let Some(count) = self.positive("keepalives_count") {
            probes = probes.with_retries(count);
        }
        socket.set_tcp_keepalive(&probes)
    }

    /// `allow` and `prefer` try the other way if the handshake fails, or `pg_hba.conf` refuses the
    /// first. A wrong password is not sent twice.
    async fn negotiate(
        &self,
        socket: TcpStream,
        address: SocketAddr,
        startup: Startup<'_>,
    ) -> Result<Box<dyn Socket>> {
        let (mode, plain) = (self.ssl_mode(), |socket| Ok(Link::plain(socket)));
        let mut has_choice = matches!(mode, "allow" | "prefer");
        let link = match mode {
            "disable" | "allow" => plain(socket),
            _ => match self.ask_for_tls(socket).await? {
                (socket, true) => self.tls().await?.encrypt(self, socket).await,
                (socket, false) if std::mem::take(&mut has_choice) => plain(socket),
                _ => return Err(no_tls()),
            },
        };
        let first = match link {
            Ok(link) => match login::run(self, link, startup).await {
                Err(refusal) if refusal.sql_state() == Some("28000") => refusal,
                outcome => return outcome,
            },
            Err(failure) => failure,
        };
        if !has_choice {
            return Err(first);
        }
        let socket = self.dial(address).await?;
        let link = match mode {
            "prefer" => Link::plain(socket),
            _ => match self.ask_for_tls(socket).await? {
                (socket, true) => self.tls().await?.encrypt(self, socket).await?,
                _ => return Err(first),
            },
        };
        login::run(self, link, startup).await.map_err(|second| second.within(first))
    }

    async fn tls(&self) -> Result<tls::Settings> {
        let server = self.clone();
        blocking(move || tls::Settings::load(&server)).await
    }

    /// Reads one byte alone, so that nothing sent in the clear can pass for encrypted.
    async fn ask_for_tls(&self, mut socket: TcpStream) -> Result<(TcpStream, bool)> {
        if self.get("sslnegotiation") == "direct" {
            return Ok((socket, true));
        }
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        socket.write_all(&request).await.map_err(broken)?;
        match socket.read_u8().await.map_err(broken)? {
            b'S' => Ok((socket, true)),
            b'N' => Ok((socket, false)),
            _ => Err(broken("the server answers the request for TLS with an error")),
        }
    }
}

fn no_tls() -> Error {
    broken(
        "server does not support TLS; turn on `ssl` there, or decline TLS with sslmode=disable in the URL",
    )
}

/// Hands the driver a socket that is logged in. The driver insists on a startup message of its
/// own, so what it writes is dropped until it has been told that no password is needed.
pub struct LoggedIn {
    socket: Box<dyn Socket>,
    untold: &'static [u8],
}

impl LoggedIn {
    pub fn new(socket: Box<dyn Socket>) -> Self {
        Self { socket, untold: WELCOME }
    }
}

impl AsyncRead for LoggedIn {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match self.untold {
            [] => Pin::new(&mut self.socket).poll_read(cx, buffer),
            _ => Pin::new(&mut self.untold).poll_read(cx, buffer),
        }
    }
}

impl AsyncWrite for LoggedIn {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        match self.untold {
            [] => Pin::new(&mut self.socket).poll_write(cx, bytes),
            _ => Poll::Ready(Ok(bytes.len())),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
