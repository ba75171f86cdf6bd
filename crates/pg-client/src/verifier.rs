//! Judges a server's certificate as libpq does.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use bucketry_core::{Error, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc4519::CN;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{NameConstraints, SubjectAltName};
use x509_cert::{Certificate, TbsCertificate};

type RevocationLists = Vec<CertificateRevocationListDer<'static>>;

static SYSTEM: LazyLock<Arc<RootCertStore>> =
    LazyLock::new(|| store(rustls_native_certs::load_native_certs().certs));

/// The provider is named, because the process may have no default, or several to choose
/// from.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is light to build")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(crypto::ring::default_provider())
}

fn store(roots: Vec<CertificateDer<'static>>) -> Arc<RootCertStore> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots);
    Arc::new(store)
}

#[derive(Debug)]
pub struct TrustedRoots {
    chains: Arc<WebPkiServerVerifier>,
    /// A self-signed certificate is its own root, which a chain check would refuse.
    pinned: Vec<CertificateDer<'static>>,
    name: NameCheck,
}

#[derive(Debug)]
enum NameCheck {
    None,
    AlternativeNames,
    CommonNameToo,
}

impl TrustedRoots {
    pub fn of(
        roots: Vec<CertificateDer<'static>>,
        lists: RevocationLists,
        check_name: bool,
    ) -> Result<Self> {
        // Only a chain is checked for revocation.
        let pinned = if lists.is_empty() { roots.clone() } else { Vec::new() };
        let name = match check_name {
            false => NameCheck::None,
            true if roots.iter().any(has_name_constraints) => NameCheck::AlternativeNames,
            true => NameCheck::CommonNameToo,
        };
        Ok(Self { chains: chains(store(roots), lists)?, pinned, name })
    }

    /// Anyone can get a certificate from a public authority, so only its name means anything.
    pub fn of_system(lists: RevocationLists) -> Result<Self> {
        let chains = chains(SYSTEM.clone(), lists)?;
        Ok(Self { chains, pinned: Vec::new(), name: NameCheck::AlternativeNames })
    }

    fn check(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<(), rustls::Error> {
        use CertificateError::{BadEncoding, Expired, NotValidForName, NotValidForNameContext};
        let fields = || Certificate::from_der(certificate).map(|whole| whole.tbs_certificate);
        let named = if self.pinned.contains(certificate) {
            let validity = fields().map_err(|_| BadEncoding)?.validity;
            let [from, to] =
                [validity.not_before, validity.not_after].map(|t| t.to_unix_duration());
            if !(from.as_secs()..=to.as_secs()).contains(&now.as_secs()) {
                return Err(Expired.into());
            }
            verify_server_name(&ParsedCertificate::try_from(certificate)?, name)
        } else {
            self.chains.verify_server_cert(certificate, chain, name, &[], now).map(drop)
        };
        // rustls looks at the name last, so the chain is sound if only the name is wrong.
        let is_accepted = || match self.name {
            NameCheck::None => true,
            NameCheck::AlternativeNames => false,
            NameCheck::CommonNameToo => {
                !chain.iter().any(has_name_constraints)
                    && fields().is_ok_and(|it| names(&it, &name.to_str()))
            }
        };
        match named {
            Err(rustls::Error::InvalidCertificate(
                NotValidForName | NotValidForNameContext { .. },
            )) if is_accepted() => Ok(()),
            named => named,
        }
    }
}

fn chains(roots: Arc<RootCertStore>, lists: RevocationLists) -> Result<Arc<WebPkiServerVerifier>> {
    let builder = WebPkiServerVerifier::builder_with_provider(roots, provider());
    (builder.with_crls(lists).enforce_revocation_expiration().build())
        .map_err(|cause| Error::io("use the roots of sslrootcert and the lists of sslcrl", cause))
}

/// rustls does not hold a common name against an authority's name constraints.
fn has_name_constraints(authority: &CertificateDer<'_>) -> bool {
    let fields = Certificate::from_der(authority).map(|whole| whole.tbs_certificate);
    !matches!(fields.and_then(|fields| fields.get::<NameConstraints>()), Ok(None))
}

/// The common name counts unless there is an alternative name of the host's kind.
fn names(certificate: &TbsCertificate, host: &str) -> bool {
    let Ok(alternatives) = certificate.get::<SubjectAltName>() else { return false };
    let alternatives = alternatives.map(|(_, names)| names.0).unwrap_or_default();
    let is_address = host.parse::<IpAddr>().is_ok();
    let mut has_kind = false;
    for name in &alternatives {
        match name {
            GeneralName::DnsName(name) if matches(name.as_bytes(), host) => return true,
            GeneralName::DnsName(_) => has_kind |= !is_address,
            GeneralName::IpAddress(_) => has_kind |= is_address,
            _ => {}
        }
    }
    let mut attributes = certificate.subject.0.iter().flat_map(|part| part.0.iter());
    let common = attributes.find(|attribute| attribute.oid == CN);
    !has_kind && common.is_some_and(|common| matches(common.value.value(), host))
}

/// A leading `*` stands for one label.
fn matches(pattern: &[u8], host: &str) -> bool {
    match (pattern.strip_prefix(b"*."), host.split_once('.')) {
        (Some(domain), Some((_, rest))) => domain.eq_ignore_ascii_case(rest.as_bytes()),
        _ => pattern.eq_ignore_ascii_case(host.as_bytes()),
    }
}

#[derive(Debug)]
pub struct ServerVerifier {
    /// Without trusted roots the connection is encrypted, but any server passes.
    trust: Option<TrustedRoots>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerVerifier {
    pub fn new(trust: Option<TrustedRoots>) -> Self {
        Self { trust, algorithms: provider().signature_verification_algorithms }
    }
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.trust.iter().try_for_each(|trust| trust.check(certificate, chain, name, now))?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
