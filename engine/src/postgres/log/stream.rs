//! A logical replication connection, which tokio-postgres cannot open.

use std::time::Duration;

use bucketry_protocol::msgpack::Reader;
use bucketry_protocol::sql::{Database, error_of_state};
use bucketry_protocol::{Error, Result};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{self, ChannelBinding, ScramSha256};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_postgres::Config;
use tokio_postgres::config::{self, Host, SslMode};

trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

const BURST_BYTES: usize = 64 << 10;

pub enum Event {
    /// One message of `pgoutput`.
    Data(Bytes),
    /// Every commit before `lsn` has been sent.
    Keepalive { lsn: u64, wants_reply: bool },
}

pub struct Stream {
    socket: Box<dyn Socket>,
    received: BytesMut,
    /// Whether to let messages gather before a read, as many are on their way.
    pub lingers: bool,
    was_drained: bool,
}

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("the replication connection failed: {cause}"))
}

impl Stream {
    /// Streams the commits from `lsn` on. `login` has the names that the server knows. With
    /// `as_stored`, text comes in the database's own encoding.
    pub async fn open(
        server: &Database,
        login: [&str; 2],
        slot: &str,
        lsn: u64,
        as_stored: bool,
    ) -> Result<Self> {
        let config = server.config()?;
        let (socket, binding) = dial(server, &config).await?;
        let mut stream =
            Self { socket, received: BytesMut::new(), lingers: false, was_drained: false };
        let parameters = [
            ("user", login[0]),
            ("database", login[1]),
            ("replication", "database"),
            ("client_encoding", if as_stored { "SQL_ASCII" } else { "UTF8" }),
            // Names in `regclass` columns and their kin come out qualified.
            ("search_path", "pg_catalog"),
            ("application_name", "bucketry_log"),
            ("options", config.get_options().unwrap_or_default()),
        ];
        stream.send(|out| frontend::startup_message(parameters, out)).await?;
        stream.log_in(&config, login[0], binding).await?;
        stream.expect(b'Z').await?;
        let start = format!(
            "START_REPLICATION SLOT {slot} LOGICAL {:X}/{:X} \
            (proto_version '1', publication_names 'bucketry', messages 'true')",
            lsn >> 32,
            lsn as u32
        );
        stream.send(|out| frontend::query(&start, out)).await?;
        stream.expect(b'W').await.map(|_| stream)
    }

    async fn log_in(
        &mut self,
        config: &Config,
        user: &str,
        binding: Option<Vec<u8>>,
    ) -> Result<()> {
        let password = config.get_password().unwrap_or_default();
        let (method, detail) = self.challenge().await?;
        let offers_plus =
            detail.split(|byte| *byte == 0).any(|m| m == sasl::SCRAM_SHA_256_PLUS.as_bytes());
        let binding =
            binding.filter(|_| config.get_channel_binding() != config::ChannelBinding::Disable);
        let (mechanism, binding) = match binding {
            Some(end_point) if method == 10 && offers_plus => {
                (sasl::SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(end_point))
            }
            _ if config.get_channel_binding() == config::ChannelBinding::Require => {
                return Err(broken("the server does not use channel binding"));
            }
            Some(_) => (sasl::SCRAM_SHA_256, ChannelBinding::unrequested()),
            None => (sasl::SCRAM_SHA_256, ChannelBinding::unsupported()),
        };
        match method {
            0 => Ok(()),
            3 => self.send(|out| frontend::password_message(password, out)).await,
            5 => {
                let hash = md5_hash(user.as_bytes(), password, Reader::new(&detail).fixed()?);
                self.send(|out| frontend::password_message(hash.as_bytes(), out)).await
            }
            10 => {
                let mut scram = ScramSha256::new(password, binding);
                self.send(|out| frontend::sasl_initial_response(mechanism, scram.message(), out))
                    .await?;
                scram.update(&self.challenge().await?.1).map_err(broken)?;
                self.send(|out| frontend::sasl_response(scram.message(), out)).await?;
                scram.finish(&self.challenge().await?.1).map_err(broken)
            }
            _ => Err(broken(
                "the server asks for a login other than SCRAM, a password or a certificate",
            )),
        }
    }

    async fn challenge(&mut self) -> Result<(u32, Bytes)> {
        let mut body = self.expect(b'R').await?;
        Ok((body.try_get_u32().map_err(broken)?, body))
    }

    async fn send(
        &mut self,
        write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>,
    ) -> Result<()> {
        let mut out = BytesMut::new();
        write(&mut out).map_err(broken)?;
        self.socket.write_all(&out).await.map_err(broken)?;
        self.socket.flush().await.map_err(broken)
    }

    /// Skips to the next message with this tag. Dropping the future loses nothing.
    async fn expect(&mut self, wanted: u8) -> Result<Bytes> {
        loop {
            let mut header = Reader::new(&self.received);
            let (tag, len) = (header.u8().unwrap_or(0), header.u32().unwrap_or(4).max(4) as usize);
            if self.received.len() <= len {
                self.receive(len + 1 - self.received.len()).await?;
                continue;
            }
            let body = self.received.split_to(len + 1).freeze().slice(5..);
            match tag {
                b'E' => return Err(refusal(&body)),
                b'c' | b'C' => return Err(broken("the server ended the stream")),
                _ if tag == wanted => return Ok(body),
                _ => {}
            }
        }
    }

    async fn receive(&mut self, missing: usize) -> Result<()> {
        // The server sends each row by itself, and waking for each costs both sides more than the row.
        if self.lingers && std::mem::take(&mut self.was_drained) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        self.received.reserve(missing.clamp(4 * BURST_BYTES, 16 << 20));
        let read = self.socket.read_buf(&mut self.received).await.map_err(broken)?;
        self.was_drained = read.max(missing) < BURST_BYTES;
        if read == 0 { Err(broken("the server closed it")) } else { Ok(()) }
    }

    /// Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Event> {
        let body = self.expect(b'd').await?;
        let mut reader = Reader::new(&body);
        let (tag, lsn, _) = (reader.u8()?, reader.u64()?, reader.u64()?);
        match tag {
            b'w' => reader.u64().map(|_| Event::Data(body.slice_ref(reader.rest()))),
            _ => Ok(Event::Keepalive { lsn, wants_reply: reader.u8()? != 0 }),
        }
    }

    /// Lets the server forget the WAL before `lsn`.
    pub async fn confirm(&mut self, lsn: u64) -> Result<()> {
        let mut status = vec![b'r'];
        [lsn, lsn, lsn, 0].into_iter().for_each(|field| status.put_u64(field));
        status.push(0);
        self.send(|out| frontend::CopyData::new(&status[..]).map(|data| data.write(out))).await
    }
}

fn refusal(body: &[u8]) -> Error {
    let field = |tag: &[u8]| {
        let found = body.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(tag));
        String::from_utf8_lossy(found.unwrap_or_default())
    };
    error_of_state(&field(b"C"), &field(b"M"))
}

/// With TLS, also gives what SCRAM binds the login to.
async fn dial(server: &Database, config: &Config) -> Result<(Box<dyn Socket>, Option<Vec<u8>>)> {
    let port = config.get_ports().first().copied().unwrap_or(5432);
    let host = match config.get_hosts().first().ok_or_else(|| broken("no host is named"))? {
        Host::Tcp(host) => host,
        #[cfg(unix)]
        Host::Unix(directory) => {
            let socket =
                tokio::net::UnixStream::connect(directory.join(format!(".s.PGSQL.{port}")));
            return Ok((Box::new(socket.await.map_err(broken)?), None));
        }
    };
    let mut socket = TcpStream::connect((host.as_str(), port)).await.map_err(broken)?;
    socket.set_nodelay(true).map_err(broken)?;
    if config.get_ssl_mode() == SslMode::Disable {
        return Ok((Box::new(socket), None));
    }
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await.map_err(broken)?;
    match socket.read_u8().await.map_err(broken)? {
        b'S' => {
            let (socket, end_point) = server.encrypt(host, socket).await.map_err(broken)?;
            Ok((Box::new(socket), end_point))
        }
        _ if config.get_ssl_mode() == SslMode::Prefer => Ok((Box::new(socket), None)),
        _ => Err(broken("the server does not offer TLS")),
    }
}
