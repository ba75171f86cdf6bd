//! Reaches one server and logs in, for the driver's connections and for replication alike.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use bucketry_core::{Error, Result};
use bytes::BytesMut;
use postgres_protocol::message::frontend;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use crate::database::{Database, blocking};
use crate::socket::{PendingLogin, PgSocket, broken};
use crate::{login, tls};

type Startup<'a> = &'a [(&'a str, &'a str)];

impl Database {
    /// Reads a URL or a `keyword=value` string, and checks the certificate files that it names.
    pub async fn parse(text: &str) -> Result<Self> {
        let text = text.to_owned();
        let environment = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let read = move || {
            let database = Self::read(&text, &environment)?;
            if database.ssl_mode() != "disable" {
                tls::TlsSettings::load(&database)?;
            }
            Ok(database)
        };
        blocking(read).await
    }

    /// Connects to one of the [`servers`](Self::servers), and returns once it has accepted the
    /// login. `startup` adds to the parameters of the startup message, or replaces them.
    pub async fn log_in(&self, startup: Startup<'_>) -> Result<Box<dyn PgSocket>> {
        if let Some(path) = self.socket_path() {
            return self.in_time(self.log_in_locally(path, startup)).await;
        }
        let place = self.tcp_address()?;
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

    /// Asks one of the [`servers`](Self::servers) to cancel a backend's statement, and returns once
    /// it has passed that on.
    pub async fn cancel(&self, process: i32, secret: i32) -> Result<()> {
        let mut socket = self.in_time(self.reach()).await?;
        let mut request = BytesMut::new();
        frontend::cancel_request(process, secret, &mut request);
        socket.write_all(&request).await.and(socket.flush().await).map_err(broken)?;
        // The server's only answer is to close the connection.
        self.in_time(async { Ok(socket.read_u8().await) }).await.map(drop)
    }

    /// Connects without a login, and encrypts unless `sslmode` makes that optional.
    async fn reach(&self) -> Result<Box<dyn PgSocket>> {
        #[cfg(unix)]
        if let Some(path) = self.socket_path() {
            let socket = tokio::net::UnixStream::connect(path).await;
            return Ok(Box::new(socket.map_err(broken)?));
        }
        let place = self.tcp_address()?;
        let socket = TcpStream::connect(place).await.map_err(broken)?;
        if matches!(self.ssl_mode(), "disable" | "allow" | "prefer") {
            return Ok(Box::new(socket));
        }
        match self.ask_for_tls(socket).await? {
            (socket, true) => Ok(self.tls().await?.encrypt(self, socket).await?.socket),
            _ => Err(no_tls()),
        }
    }

    /// Returns `None` if the server is reached over TCP.
    fn socket_path(&self) -> Option<String> {
        let (host, port) = (self.get("host"), self.get("port"));
        let is_local = host.starts_with('/') && self.get("hostaddr").is_empty();
        is_local.then(|| format!("{host}/.s.PGSQL.{port}"))
    }

    fn tcp_address(&self) -> Result<(&str, u16)> {
        let (host, address) = (self.get("host"), self.get("hostaddr"));
        let port: u16 = self.get("port").parse().map_err(broken)?;
        Ok((if address.is_empty() { host } else { address }, port))
    }

    pub(crate) async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        timeout(self.connect_timeout(), work).await.map_err(|_| broken("it does not answer"))?
    }

    /// `sslmode` does not apply to a Unix socket.
    #[cfg(unix)]
    async fn log_in_locally(
        &self,
        path: String,
        startup: Startup<'_>,
    ) -> Result<Box<dyn PgSocket>> {
        if !self.get("requirepeer").is_empty() {
            let remedy = "keep the socket in a directory that only the server can write";
            return Err(Error::invalid(format!("requirepeer is not supported; {remedy}")));
        }
        let socket = tokio::net::UnixStream::connect(path).await.map_err(broken)?;
        login::run(self, PendingLogin::plain(socket), startup).await
    }

    #[cfg(not(unix))]
    async fn log_in_locally(&self, _: String, _: Startup<'_>) -> Result<Box<dyn PgSocket>> {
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
    ) -> Result<Box<dyn PgSocket>> {
        let (mode, plain) = (self.ssl_mode(), |socket| Ok(PendingLogin::plain(socket)));
        let mut has_choice = matches!(mode, "allow" | "prefer");
        let pending = match mode {
            "disable" | "allow" => plain(socket),
            _ => match self.ask_for_tls(socket).await? {
                (socket, true) => self.tls().await?.encrypt(self, socket).await,
                (socket, false) if std::mem::take(&mut has_choice) => plain(socket),
                _ => return Err(no_tls()),
            },
        };
        let first = match pending {
            Ok(pending) => match login::run(self, pending, startup).await {
                Err(refusal) if refusal.sql_state() == Some("28000") => refusal,
                outcome => return outcome,
            },
            Err(failure) => failure,
        };
        if !has_choice {
            return Err(first);
        }
        let socket = self.dial(address).await?;
        let pending = match mode {
            "prefer" => PendingLogin::plain(socket),
            _ => match self.ask_for_tls(socket).await? {
                (socket, true) => self.tls().await?.encrypt(self, socket).await?,
                _ => return Err(first),
            },
        };
        login::run(self, pending, startup).await.map_err(|second| second.within(first))
    }

    async fn tls(&self) -> Result<tls::TlsSettings> {
        let server = self.clone();
        blocking(move || tls::TlsSettings::load(&server)).await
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
