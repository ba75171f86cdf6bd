//! libpq's `ssl*` parameters, on rustls. Files are read for each connection, so they can be renewed.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bucketry_core::{Error, Result};
use bucketry_rpc::wire::tls::provider;
use rustls::client::{ResolvesClientCert, Resumption};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer, ServerName};
use rustls::sign::CertifiedKey;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, SignatureScheme};
use sha2::{Digest, Sha256, Sha384, Sha512};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc5912 as algorithm;

use super::Database;
use super::socket::Link;
use super::verifier::{Trust, Verifier};

const PROTOCOL: &[u8] = b"postgresql";

/// For one connection.
pub struct Settings {
    config: ClientConfig,
    identity: Arc<Identity>,
}

impl Settings {
    /// It blocks.
    pub fn load(database: &Database) -> Result<Self> {
        let versions = match ["ssl_min_protocol_version", "ssl_max_protocol_version"]
            .map(|n| database.get(n))
        {
            ["TLSv1.3", _] => vec![&TLS13],
            [_, "TLSv1.2"] => vec![&TLS12],
            _ => vec![&TLS13, &TLS12],
        };
        let identity = Arc::new(Identity { key: client_key(database)?, shown: false.into() });
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&versions)
            .map_err(|cause| Error::io("set up TLS", cause))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier::new(trust(database)?)))
            .with_client_cert_resolver(identity.clone());
        config.alpn_protocols = vec![PROTOCOL.into()];
        config.enable_sni = database.get("sslsni") != "0";
        config.resumption = Resumption::disabled();
        Ok(Self { config, identity })
    }

    pub async fn encrypt(self, server: &Database, socket: TcpStream) -> Result<Link> {
        let failed =
            |cause: String| Error::unavailable(format!("the TLS handshake failed: {cause}"));
        let name = ServerName::try_from(server.get("host").to_owned());
        let name = name.map_err(|cause| failed(cause.to_string()))?;
        let socket = TlsConnector::from(Arc::new(self.config)).connect(name, socket).await;
        let socket = socket.map_err(|cause| match cause.to_string() {
            cause if cause.contains("UnknownIssuer") => {
                failed(format!("{cause}; give the server's root certificate as sslrootcert"))
            }
            cause => failed(cause),
        })?;
        let session = socket.get_ref().1;
        if server.get("sslnegotiation") == "direct" && session.alpn_protocol() != Some(PROTOCOL) {
            return Err(failed("sslnegotiation=direct needs PostgreSQL 17 or later".into()));
        }
        let end_point = session.peer_certificates().and_then(<[_]>::first).and_then(end_point);
        let showed_certificate = self.identity.shown.load(Relaxed);
        Ok(Link { socket: Box::new(socket), end_point, showed_certificate })
    }
}

/// The file that a parameter names, or else this one of `~/.postgresql`, if it is there.
fn file(database: &Database, parameter: &str, default: &str) -> Option<PathBuf> {
    match database.get(parameter) {
        "" => {
            Some(database.home.as_ref()?.join(".postgresql").join(default)).filter(|f| f.exists())
        }
        named => Some(named.into()),
    }
}

pub fn root_file(database: &Database) -> Option<PathBuf> {
    let inherited = database.members_roots.clone().filter(|file| file.is_file());
    match database.get("sslrootcert") {
        "system" => None,
        "" => inherited.or_else(|| file(database, "sslrootcert", "root.crt")),
        named => Some(named.into()),
    }
}

/// `None` lets any server pass.
fn trust(database: &Database) -> Result<Option<Trust>> {
    let mode = database.ssl_mode();
    let lists = || revocation_lists(database);
    match root_file(database) {
        Some(file) => {
            Trust::of(read_all("sslrootcert", &file)?, lists()?, mode == "verify-full").map(Some)
        }
        None if mode.starts_with("verify") => Trust::of_system(lists()?).map(Some),
        None if database.get("sslcrl").is_empty() && database.get("sslcrldir").is_empty() => {
            Ok(None)
        }
        None => Err(Error::invalid(
            "sslcrl and sslcrldir need a root certificate to check against; give sslrootcert",
        )),
    }
}

fn revocation_lists(database: &Database) -> Result<Vec<CertificateRevocationListDer<'static>>> {
    let (mut lists, directory) = (Vec::new(), database.get("sslcrldir"));
    if !directory.is_empty() {
        let unreadable = |cause| Error::io(format!("read sslcrldir {directory}"), cause);
        for entry in std::fs::read_dir(directory).map_err(unreadable)? {
            // `openssl rehash` names the lists HASH.r0, HASH.r1 and so on.
            let path = entry.map_err(unreadable)?.path();
            let number = path.extension().and_then(|it| it.to_str()?.strip_prefix('r'));
            if number.is_some_and(|number| number.parse::<u32>().is_ok()) {
                lists.extend(read_all("sslcrldir", &path)?);
            }
        }
        if lists.is_empty() {
            let remedy = "run `openssl rehash` on it";
            return Err(Error::invalid(format!("sslcrldir {directory} has no list; {remedy}")));
        }
    }
    if let Some(file) = file(database, "sslcrl", "root.crl")
        && (directory.is_empty() || !database.get("sslcrl").is_empty())
    {
        lists.extend(read_all("sslcrl", &file)?);
    }
    Ok(lists)
}

fn client_key(database: &Database) -> Result<Option<Arc<CertifiedKey>>> {
    let wanted = database.get("sslcertmode") != "disable";
    let Some(certificate) = file(database, "sslcert", "postgresql.crt").filter(|_| wanted) else {
        return Ok(None);
    };
    let chain: Vec<CertificateDer<'static>> = read_all("sslcert", &certificate)?;
    let keyless = || Error::invalid(format!("{} has no key; give sslkey", certificate.display()));
    let path = file(database, "sslkey", "postgresql.key").ok_or_else(keyless)?;
    let doing = format!("read sslkey {}", path.display());
    let text = std::fs::read_to_string(&path).map_err(|cause| Error::io(&doing, cause))?;
    if text.contains("ENCRYPTED") {
        return Err(Error::io(
            doing,
            "sslpassword is not supported; decrypt it with `openssl pkey`",
        ));
    }
    if !is_private(&path, true) {
        return Err(Error::io(doing, "other users have access to it; run `chmod 600` on it"));
    }
    let key = PrivateKeyDer::from_pem_slice(text.as_bytes());
    let key = key.map_err(|cause| Error::io(doing, cause))?;
    let key = CertifiedKey::from_der(chain, key, &provider());
    Ok(Some(Arc::new(key.map_err(|cause| Error::io("use sslcert and sslkey", cause))?)))
}

/// Whether only its owner has access. A key of root's may be readable for its group too.
#[cfg(unix)]
pub fn is_private(path: &Path, is_key: bool) -> bool {
    use std::os::unix::fs::MetadataExt;
    let forbidden = |owner| if is_key && owner == 0 { 0o037 } else { 0o077 };
    path.metadata().is_ok_and(|file| file.mode() & forbidden(file.uid()) == 0)
}

#[cfg(not(unix))]
pub fn is_private(_: &Path, _: bool) -> bool {
    true
}

fn read_all<T: PemObject>(parameter: &str, file: &Path) -> Result<Vec<T>> {
    let doing = format!("read {parameter} {}", file.display());
    match T::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => {
            Err(Error::io(doing, "it has nothing of that kind in PEM"))
        }
        found => found.map_err(|cause| Error::io(doing, cause)),
    }
}

/// RFC 5929's `tls-server-end-point`.
fn end_point(certificate: &CertificateDer<'_>) -> Option<Vec<u8>> {
    match x509_cert::Certificate::from_der(certificate).ok()?.signature_algorithm.oid {
        algorithm::SHA_1_WITH_RSA_ENCRYPTION
        | algorithm::SHA_256_WITH_RSA_ENCRYPTION
        | algorithm::ECDSA_WITH_SHA_256 => Some(Sha256::digest(certificate).to_vec()),
        algorithm::SHA_384_WITH_RSA_ENCRYPTION | algorithm::ECDSA_WITH_SHA_384 => {
            Some(Sha384::digest(certificate).to_vec())
        }
        algorithm::SHA_512_WITH_RSA_ENCRYPTION => Some(Sha512::digest(certificate).to_vec()),
        _ => None,
    }
}

/// The client's certificate, and whether the server has asked for it.
#[derive(Debug)]
struct Identity {
    key: Option<Arc<CertifiedKey>>,
    shown: AtomicBool,
}

impl ResolvesClientCert for Identity {
    fn resolve(&self, _: &[&[u8]], schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let key = self.key.clone().filter(|own| own.key.choose_scheme(schemes).is_some());
        self.shown.store(key.is_some(), Relaxed);
        key
    }

    fn has_certs(&self) -> bool {
        self.key.is_some()
    }
}
