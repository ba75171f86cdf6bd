//! TLS, above whatever network is in use.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;
use std::sync::Arc;

use bucketry_core::{Error, Result};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::network::Socket;

/// Encrypts every connection, and checks that each server is the host that was dialled.
///
/// A client needs only [`trusting`](Self::trusting). A server also needs a
/// [certificate](Self::with_certificate) that names the host in its address.
#[derive(Clone)]
pub struct Tls {
    roots: Arc<RootCertStore>,
    own: Option<Arc<CertifiedKey>>,
    client: Arc<ClientConfig>,
    certified_members: bool,
}

impl Tls {
    /// Trusts the certificate authorities in a PEM file, and no others.
    pub fn trusting(authorities: impl AsRef<Path>) -> Result<Self> {
        let path = authorities.as_ref();
        let mut roots = RootCertStore::empty();
        for certificate in certificates(path)? {
            roots.add(certificate).map_err(|cause| unusable(path, "certificates", cause))?;
        }
        Self::assemble(Arc::new(roots), None, false)
    }

    /// Shows this certificate chain to clients, and to servers that ask. Both files are PEM.
    pub fn with_certificate(self, chain: impl AsRef<Path>, key: impl AsRef<Path>) -> Result<Self> {
        let (chain, path) = (certificates(chain.as_ref())?, key.as_ref());
        let pem = std::fs::read(path).map_err(|cause| unusable(path, "a private key", cause))?;
        // The parser's own error can quote the key.
        let key = PrivateKeyDer::from_pem_slice(&pem)
            .map_err(|_| unusable(path, "a private key", "it holds none"))?;
        let own = CertifiedKey::from_der(chain, key, &provider())
            .map_err(|cause| unusable(path, "the certificate's private key", cause))?;
        Self::assemble(self.roots, Some(Arc::new(own)), self.certified_members)
    }

    /// Takes member-to-member traffic only from peers that show a certificate from a trusted
    /// authority. Other clients still need none.
    #[must_use]
    pub fn require_member_certificates(self) -> Self {
        Self { certified_members: true, ..self }
    }

    #[doc(hidden)]
    pub fn requires_member_certificates(&self) -> bool {
        self.certified_members
    }

    fn assemble(
        roots: Arc<RootCertStore>,
        own: Option<Arc<CertifiedKey>>,
        certified_members: bool,
    ) -> Result<Self> {
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(failed_setup)?
            .with_root_certificates(roots.clone());
        let client = match own.clone() {
            Some(own) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own))),
            None => builder.with_no_client_auth(),
        };
        Ok(Self { roots, own, client: Arc::new(client), certified_members })
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.client, &other.client)
    }

    pub(super) async fn connect(&self, address: &str, socket: Socket) -> io::Result<Socket> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())
            .map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))?;
        let stream = tokio::io::join(socket.read, socket.write);
        Ok(Socket::new(TlsConnector::from(self.client.clone()).connect(name, stream).await?))
    }

    pub(super) fn server(&self) -> Result<TlsServer> {
        let own = self.own.clone().ok_or_else(|| {
            Error::invalid("a server that uses TLS needs a certificate and its key; give both")
        })?;
        let verifier = match self.certified_members {
            true => WebPkiClientVerifier::builder_with_provider(self.roots.clone(), provider())
                .allow_unauthenticated()
                .build()
                .map_err(failed_setup)?,
            false => WebPkiClientVerifier::no_client_auth(),
        };
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(failed_setup)?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(own)));
        Ok(TlsServer { config: Arc::new(config), certified_members: self.certified_members })
    }

    /// For a server that speaks another protocol under the same certificate.
    #[doc(hidden)]
    pub fn server_config(&self) -> Result<Arc<ServerConfig>> {
        Ok(self.server()?.config)
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls")
            .field("authorities", &self.roots.len())
            .field("has_certificate", &self.own.is_some())
            .field("requires_member_certificates", &self.certified_members)
            .finish()
    }
}

pub(super) struct TlsServer {
    config: Arc<ServerConfig>,
    certified_members: bool,
}

impl TlsServer {
    /// Also tells whether the client has shown a certificate, if members must show one.
    pub async fn accept(&self, socket: Socket) -> io::Result<(Socket, bool)> {
        let stream = tokio::io::join(socket.read, socket.write);
        let stream = TlsAcceptor::from(self.config.clone()).accept(stream).await?;
        let certified = !self.certified_members || stream.get_ref().1.peer_certificates().is_some();
        Ok((Socket::new(stream), certified))
    }
}

/// The provider is named, because rustls has no default once an application links a second one.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is light to build")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let pem = std::fs::read(path).map_err(|cause| unusable(path, "certificates", cause))?;
    match CertificateDer::pem_slice_iter(&pem).collect::<Result<Vec<_>, _>>() {
        Ok(found) if !found.is_empty() => Ok(found),
        _ => Err(unusable(path, "certificates", "it holds none")),
    }
}

fn unusable(path: &Path, what: &str, cause: impl Display) -> Error {
    Error::invalid(format!("cannot use {}: {cause}; give a PEM file with {what}", path.display()))
}

fn failed_setup(cause: impl Display) -> Error {
    Error::io("set up TLS", cause.to_string())
}
