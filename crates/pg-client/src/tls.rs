//! libpq's `ssl*` parameters, on rustls. Files are read for each connection, so they can be renewed.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bucketry_core::{Error, Result};
use rustls::client::{ResolvesClientCert, Resumption};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer, ServerName};
use rustls::sign::CertifiedKey;
use rustls::version::{TLS12, TLS13};
use rustls::{CertificateError, ClientConfig, SignatureScheme};
use sha2::{Digest, Sha256, Sha384, Sha512};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc5912 as algorithm;

use crate::database::Database;
use crate::socket::PendingLogin;
use crate::verifier::{ServerVerifier, TrustedRoots, provider};

const PROTOCOL: &[u8] = b"postgresql";

pub struct TlsSettings {
    config: ClientConfig,
    certificate: Arc<ClientCertificate>,
}

impl TlsSettings {
    /// Reads the certificate files, and so blocks.
    pub fn load(database: &Database) -> Result<Self> {
        let versions = match ["ssl_min_protocol_version", "ssl_max_protocol_version"]
            .map(|n| database.get(n))
        {
            ["TLSv1.3", _] => vec![&TLS13],
            [_, "TLSv1.2"] => vec![&TLS12],
            _ => vec![&TLS13, &TLS12],
        };
        let certificate =
            Arc::new(ClientCertificate { key: client_key(database)?, shown: false.into() });
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&versions)
            .map_err(|cause| Error::io("set up TLS", cause))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(ServerVerifier::new(trust(database)?)))
            .with_client_cert_resolver(certificate.clone());
        config.alpn_protocols = vec![PROTOCOL.into()];
        config.enable_sni = database.get("sslsni") != "0";
        config.resumption = Resumption::disabled();
        Ok(Self { config, certificate })
    }

    pub async fn encrypt(self, server: &Database, socket: TcpStream) -> Result<PendingLogin> {
        let failed =
            |cause: String| Error::unavailable(format!("the TLS handshake failed: {cause}"));
        let name = ServerName::try_from(server.get("host").to_owned());
        let name = name.map_err(|cause| failed(cause.to_string()))?;
        let socket = TlsConnector::from(Arc::new(self.config)).connect(name, socket).await;
        let socket =
            socket.map_err(|cause| match cause.get_ref().and_then(|it| it.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
                    failed(format!("{cause}; give the server's root certificate as sslrootcert"))
                }
                _ => failed(cause.to_string()),
            })?;
        let session = socket.get_ref().1;
        if server.get("sslnegotiation") == "direct" && session.alpn_protocol() != Some(PROTOCOL) {
            return Err(failed("sslnegotiation=direct needs PostgreSQL 17 or later".into()));
        }
        let end_point = session.peer_certificates().and_then(<[_]>::first).and_then(end_point);
        let showed_certificate = self.certificate.shown.load(Relaxed);
        Ok(PendingLogin { socket: Box::new(socket), end_point, showed_certificate })
    }
}

/// `None` lets any server pass.
fn trust(database: &Database) -> Result<Option<TrustedRoots>> {
    let mode = database.ssl_mode();
    let lists = || revocation_lists(database);
    match database.root_file() {
        Some(file) => {
            TrustedRoots::of(read_all("sslrootcert", &file)?, lists()?, mode == "verify-full")
                .map(Some)
        }
        None if mode.starts_with("verify") => TrustedRoots::of_system(lists()?).map(Some),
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
    if let Some(file) = database.file("sslcrl", "root.crl")
        && (directory.is_empty() || !database.get("sslcrl").is_empty())
    {
        lists.extend(read_all("sslcrl", &file)?);
    }
    Ok(lists)
}

fn client_key(database: &Database) -> Result<Option<Arc<CertifiedKey>>> {
    let wanted = database.get("sslcertmode") != "disable";
    let Some(certificate) = database.file("sslcert", "postgresql.crt").filter(|_| wanted) else {
        return Ok(None);
    };
    let chain: Vec<CertificateDer<'static>> = read_all("sslcert", &certificate)?;
    let keyless = || Error::invalid(format!("{} has no key; give sslkey", certificate.display()));
    let path = database.file("sslkey", "postgresql.key").ok_or_else(keyless)?;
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

/// Says whether only the owner has access. A key of root's may be readable for its group too.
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

/// Returns RFC 5929's `tls-server-end-point`.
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
struct ClientCertificate {
    key: Option<Arc<CertifiedKey>>,
    shown: AtomicBool,
}

impl ResolvesClientCert for ClientCertificate {
    fn resolve(&self, _: &[&[u8]], schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let key = self.key.clone().filter(|own| own.key.choose_scheme(schemes).is_some());
        self.shown.store(key.is_some(), Relaxed);
        key
    }

    fn has_certs(&self) -> bool {
        self.key.is_some()
    }
}
