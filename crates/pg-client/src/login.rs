//! The startup message and the authentication that follows it.

use std::collections::BTreeMap;
use std::io;

use bucketry_core::{Error, ErrorKind, Result};
use bytes::{Buf, Bytes, BytesMut};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{self, ChannelBinding, ScramSha256};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::database::{Database, blocking};
use crate::errors::error_of_response;
use crate::parameters::AuthMethods;
use crate::passfile;
use crate::socket::{PendingLogin, PgSocket, broken};

const MESSAGE_BYTES: usize = 64 << 10;

// These are the codes of the server's authentication requests.
const OK: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

fn denied(message: impl Into<String>) -> Error {
    Error::of(ErrorKind::AccessDenied, message)
}

/// Logs in, and reads nothing beyond the server's acceptance.
pub async fn run(
    server: &Database,
    mut pending: PendingLogin,
    startup: &[(&str, &str)],
) -> Result<Box<dyn PgSocket>> {
    let application = match server.get("application_name") {
        "" => server.get("fallback_application_name"),
        name => name,
    };
    let mut parameters = BTreeMap::from([
        ("user", server.get("user")),
        ("database", server.name()),
        ("client_encoding", "UTF8"),
        ("application_name", application),
        ("options", server.get("options")),
    ]);
    parameters.extend(startup.iter().copied());
    let user = parameters["user"];
    // A pooler may refuse `options`, however empty.
    parameters.retain(|_, value| !value.is_empty());
    pending.send(|out| frontend::startup_message(parameters, out)).await?;

    let (request, mut detail) = pending.request().await?;
    let offers = |name: &str| detail.split(|byte| *byte == 0).any(|it| it == name.as_bytes());
    let method = match request {
        OK => "none",
        CLEARTEXT => "password",
        MD5 => "md5",
        SASL if offers(sasl::SCRAM_SHA_256) || offers(sasl::SCRAM_SHA_256_PLUS) => "scram-sha-256",
        _ => {
            let remedy = "let it take SCRAM, a password or a certificate";
            return Err(denied(format!("the server asks for GSSAPI, SSPI or OAuth; {remedy}")));
        }
    };
    let binds = request == SASL && offers(sasl::SCRAM_SHA_256_PLUS);
    let (mechanism, binding) =
        match pending.end_point.take().filter(|_| server.get("channel_binding") != "disable") {
            Some(hash) if binds => {
                (sasl::SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash))
            }
            Some(_) => (sasl::SCRAM_SHA_256, ChannelBinding::unrequested()),
            None => (sasl::SCRAM_SHA_256, ChannelBinding::unsupported()),
        };
    check_requirements(server, &pending, method, mechanism == sasl::SCRAM_SHA_256_PLUS)?;
    if request == OK {
        return Ok(pending.socket);
    }

    let mut password = password(server).await?;
    if request == MD5 {
        let salt = detail.try_get_u32().map_err(broken)?.to_be_bytes();
        password = md5_hash(user.as_bytes(), password.as_bytes(), salt);
    }
    if request == SASL {
        let mut scram = ScramSha256::new(password.as_bytes(), binding);
        pending
            .send(|out| frontend::sasl_initial_response(mechanism, scram.message(), out))
            .await?;
        let challenge = pending.expect(SASL_CONTINUE).await?;
        // The server chooses how long the hashing takes.
        let answer = move || scram.update(&challenge).map(|()| scram).map_err(broken);
        let mut scram = blocking(answer).await?;
        pending.send(|out| frontend::sasl_response(scram.message(), out)).await?;
        scram.finish(&pending.expect(SASL_FINAL).await?).map_err(broken)?;
    } else {
        pending.send(|out| frontend::password_message(password.as_bytes(), out)).await?;
    }
    pending.expect(OK).await.map(|_| pending.socket)
}

/// These checks come before any password is sent.
fn check_requirements(
    server: &Database,
    pending: &PendingLogin,
    method: &str,
    is_bound: bool,
) -> Result<()> {
    let cause = if !AuthMethods::parse(server.get("require_auth"))?.0.contains(&method) {
        format!("require_auth does not allow the server's method, which is {method}")
    } else if server.get("channel_binding") == "require" && !is_bound {
        "channel_binding=require needs SCRAM over TLS, and the server does not use channel binding"
            .into()
    } else if server.get("sslcertmode") == "require" && !pending.showed_certificate {
        "sslcertmode=require needs a client certificate, and a server that asks for it".into()
    } else {
        return Ok(());
    };
    Err(denied(format!("{cause}; see the server's pg_hba.conf")))
}

async fn password(server: &Database) -> Result<String> {
    match server.get("password") {
        "" => {
            let server = server.clone();
            blocking(move || passfile::password(&server)).await
        }
        given => Ok(given.to_owned()),
    }
}

impl PendingLogin {
    async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let mut out = BytesMut::new();
        write(&mut out)
            .map_err(|cause| Error::invalid(format!("the login is malformed: {cause}")))?;
        self.socket.write_all(&out).await.map_err(broken)?;
        self.socket.flush().await.map_err(broken)
    }

    /// Returns the code of the next authentication request, and the rest of it.
    async fn request(&mut self) -> Result<(u32, Bytes)> {
        let tag = self.socket.read_u8().await.map_err(broken)?;
        let length = self.socket.read_u32().await.map_err(broken)? as usize;
        if !b"RE".contains(&tag) || !(4..MESSAGE_BYTES).contains(&length) {
            return Err(broken("what answers there does not speak PostgreSQL's protocol"));
        }
        let mut body = vec![0; length - 4];
        self.socket.read_exact(&mut body).await.map_err(broken)?;
        if tag == b'E' {
            return Err(error_of_response(&body));
        }
        let mut body = Bytes::from(body);
        Ok((body.try_get_u32().map_err(broken)?, body))
    }

    /// A server that skips a step has not proved that it knows the password.
    async fn expect(&mut self, wanted: u32) -> Result<Bytes> {
        let (request, body) = self.request().await?;
        (request == wanted).then_some(body).ok_or_else(|| denied("the server broke off the login"))
    }
}
