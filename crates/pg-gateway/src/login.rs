//! A connection's first messages: TLS, the startup parameters and the password.
//!
//! A SCRAM exchange proves a password to one server only, and a session reaches several. So the
//! gateway asks for the password itself, and the databases check it.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketry_core::{Error, ErrorKind};
use bucketry_pg_client::PgSocket;
use bytes::{BufMut, BytesMut};
use pgwire::messages::cancel::CancelRequest;
use pgwire::messages::startup::{
    Authentication, GssEncRequest, NegotiateProtocolVersion, Password, SecretKey, SslRequest,
    Startup,
};
use pgwire::messages::{Message, ProtocolVersion};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::database::backend::{self, Reported};
use crate::database::pool::Account;
use crate::failure::{Failure, Outcome, client_lost, violation};
use crate::naming::{Change, Naming};
use crate::server::Server;
use crate::sql::is_reserved;
use crate::wire::{Frame, Wire};

const STARTUP_BYTES: usize = 10_000;
const TLS_HANDSHAKE: u8 = 0x16;

/// A connection whose first real message has come.
pub struct Opening {
    pub wire: Wire,
    packet: BytesMut,
    is_local: bool,
    is_encrypted: bool,
}

pub struct Login {
    pub account: Arc<Account>,
    pub startup: Arc<backend::Startup>,
    pub application: String,
    pub naming: Naming,
    pub reported: Reported,
}

impl Opening {
    /// Reads no byte beyond each packet, so that nothing sent in the clear can pass for encrypted.
    pub async fn read(server: &Server, socket: TcpStream) -> std::io::Result<Self> {
        let is_local = socket.peer_addr()?.ip().to_canonical().is_loopback();
        let mut first = [0];
        socket.peek(&mut first).await?;
        let (mut socket, mut is_encrypted): (Box<dyn PgSocket>, _) = (Box::new(socket), false);
        if let Some(tls) = server.tls.as_ref().filter(|_| first[0] == TLS_HANDSHAKE) {
            (socket, is_encrypted) = (Box::new(tls.accept(socket).await?), true);
        }
        // A client may ask for GSSAPI and for TLS before it starts.
        for _ in 0..3 {
            let size = socket.read_u32().await? as usize;
            if !(8..=STARTUP_BYTES).contains(&size) {
                break;
            }
            let mut packet = BytesMut::new();
            packet.put_u32(size as u32);
            packet.resize(size, 0);
            socket.read_exact(&mut packet[4..]).await?;
            let wants_tls = SslRequest::is_ssl_request_packet(&packet);
            if !wants_tls && !GssEncRequest::is_gss_enc_request_packet(&packet) {
                return Ok(Self { wire: Wire::new(socket), packet, is_local, is_encrypted });
            }
            let tls = server.tls.as_ref().filter(|_| wants_tls && !is_encrypted);
            socket.write_u8(if tls.is_some() { b'S' } else { b'N' }).await?;
            socket.flush().await?;
            if let Some(tls) = tls {
                (socket, is_encrypted) = (Box::new(tls.accept(socket).await?), true);
            }
        }
        Err(std::io::Error::other("it does not speak PostgreSQL's protocol"))
    }

    fn decode<M: Message>(&self) -> Outcome<M> {
        Frame(self.packet.clone()).decode()
    }

    /// Whether the connection came only to cancel a statement, which it then does.
    pub fn cancels(&self, server: &Server) -> bool {
        let cancels = CancelRequest::is_cancel_request_packet(&self.packet);
        if cancels
            && let Ok(CancelRequest { pid, secret_key: SecretKey::I32(secret), .. }) = self.decode()
        {
            server.cancel(pid, secret);
        }
        cancels
    }

    pub async fn log_in(&mut self, server: &Server) -> Outcome<Login> {
        let mut parameters = self.negotiate()?;
        check_transport(self.is_local, self.is_encrypted)?;
        let unnamed =
            || Failure::new("28000", "no PostgreSQL user name specified in startup packet");
        let role = parameters.remove("user").filter(|role| !role.is_empty()).ok_or_else(unnamed)?;
        let replication = parameters.remove("replication").unwrap_or_default();
        if !["", "false", "off", "no", "0"].contains(&&*replication) {
            let refusal = Failure::new("0A000", "the gateway takes no replication connections");
            return Err(refusal.hint("Connect to a database directly, or read `bucketry feed`."));
        }
        let application = parameters.remove("application_name").unwrap_or_default();
        let (startup, own) = split_parameters(parameters);
        let startup = Arc::new(startup);
        let (account, reported) = self.authenticate(server, role, &startup).await?;
        let mut naming = Naming::default();
        for (name, value) in own {
            naming.apply(&Change::read(&name, &value, &server.router).await?);
        }
        self.wire.put(Authentication::Ok)?;
        Ok(Login { account, startup, application, naming, reported })
    }

    /// Returns the startup parameters. A client that asks for more than protocol 3.0 is told so.
    fn negotiate(&mut self) -> Outcome<BTreeMap<String, String>> {
        let mut startup: Startup = self.decode()?;
        if startup.protocol_number_major != 3 {
            return Err(Failure::new(
                "0A000",
                "unsupported frontend protocol; the gateway speaks 3.0",
            ));
        }
        let extensions = startup.parameters.extract_if(.., |name, _| name.starts_with("_pq_."));
        let extensions = Vec::from_iter(extensions.map(|(name, _)| name));
        if startup.protocol_number_minor > 0 || !extensions.is_empty() {
            self.wire.put(NegotiateProtocolVersion::new(
                ProtocolVersion::PROTOCOL3_0.into(),
                extensions,
            ))?;
        }
        Ok(startup.parameters)
    }

    async fn authenticate(
        &mut self,
        server: &Server,
        role: String,
        startup: &Arc<backend::Startup>,
    ) -> Outcome<(Arc<Account>, Reported)> {
        let is_local = self.is_local;
        let account = |password| Arc::new(Account { role: role.clone(), password, is_local });
        let asks =
            |error: &Error| error.kind() == ErrorKind::AccessDenied && error.sql_state().is_none();
        if is_local && !server.needs_password(&role) {
            let account = account(String::new());
            match server.log_in(&account, startup).await {
                Err(error) if asks(&error) => server.note_password_needed(&role),
                outcome => return Ok((account, outcome?)),
            }
        }
        self.wire.put(Authentication::CleartextPassword)?;
        let frame = loop {
            match self.wire.frame(STARTUP_BYTES)? {
                Some(frame) if frame.tag() == b'p' => break frame,
                Some(_) => return Err(violation("expected a password")),
                None => self.wire.progress(true, true).await.map_err(client_lost)?,
            }
        };
        let account = account(frame.decode::<Password>()?.password);
        if account.password.is_empty() {
            return Err(Failure::new("28P01", "empty password returned by client"));
        }
        let reported = server.log_in(&account, startup).await?;
        Ok((account, reported))
    }
}

fn check_transport(is_local: bool, is_encrypted: bool) -> Outcome {
    let message =
        "the gateway takes a password only over TLS or loopback; connect with sslmode=verify-full";
    if is_local || is_encrypted { Ok(()) } else { Err(Failure::new("28000", message)) }
}

/// Returns the parameters for the databases, and the settings that the gateway keeps itself.
fn split_parameters(
    mut parameters: BTreeMap<String, String>,
) -> (backend::Startup, Vec<(String, String)>) {
    let (mut own, mut kept) = (Vec::new(), Vec::new());
    let mut words = words(&parameters.remove("options").unwrap_or_default()).into_iter();
    while let Some(mut word) = words.next() {
        if word == "-c" {
            word += &words.next().unwrap_or_default();
        }
        let setting = word.strip_prefix("-c").or_else(|| word.strip_prefix("--"));
        match setting.and_then(|it| it.split_once('=')).filter(|it| is_reserved(it.0.as_bytes())) {
            Some((name, value)) => own.push((name.to_owned(), value.to_owned())),
            None => kept.push(String::from_iter(word.chars().flat_map(|c| {
                (c == '\\' || c.is_ascii_whitespace()).then_some('\\').into_iter().chain([c])
            }))),
        }
    }
    own.extend(parameters.extract_if(.., |name, _| is_reserved(name.as_bytes())));
    own.iter_mut().for_each(|setting| setting.0.make_ascii_lowercase());
    parameters.remove("database");
    // With this, `current_setting` gives the same on a connection that has never had a key.
    kept.push("-cbucketry.key=".into());
    parameters
        .extend([("options".into(), kept.join(" ")), ("application_name".into(), String::new())]);
    (parameters, own)
}

/// Splits `options` as PostgreSQL does: at spaces, unless a backslash comes before them.
fn words(options: &str) -> Vec<String> {
    let (mut words, mut characters) = (vec![String::new()], options.chars());
    while let (Some(character), Some(word)) = (characters.next(), words.last_mut()) {
        match character {
            '\\' => word.extend(characters.next()),
            _ if character.is_ascii_whitespace() => words.push(String::new()),
            _ => word.push(character),
        }
    }
    words.retain(|word| !word.is_empty());
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_asked_for_only_over_tls_or_loopback() {
        assert_eq!(check_transport(false, false).unwrap_err().code(), "28000");
        assert_eq!((check_transport(true, false), check_transport(false, true)), (Ok(()), Ok(())));
    }

    #[test]
    fn the_key_is_taken_out_of_the_options_and_the_rest_is_kept() {
        let options = r"-c search_path=a,\ b  -c Bucketry.key=a\ b --bucketry.scope=shared -e";
        let given = [("options", options), ("database", "any"), ("TimeZone", "UTC")];
        let (startup, own) = split_parameters(given.map(|(a, b)| (a.into(), b.into())).into());
        let own = Vec::from_iter(own.iter().map(|(name, value)| (&**name, &**value)));
        assert_eq!(own, [("bucketry.key", "a b"), ("bucketry.scope", "shared")]);
        assert_eq!(startup["options"], r"-csearch_path=a,\ b -e -cbucketry.key=");
        assert_eq!(Vec::from_iter(startup.keys()), ["TimeZone", "application_name", "options"]);
    }
}
