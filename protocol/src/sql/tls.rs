//! libpq's `sslmode`, on rustls.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use sha2::{Digest, Sha256, Sha384, Sha512};
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc5912 as algorithm;

use crate::{Error, Result};

pub fn config(
    mode: Option<&str>,
    roots: Option<String>,
    certificate: Option<String>,
    key: Option<String>,
) -> Result<ClientConfig> {
    let (verify, check_name) = match mode.unwrap_or("prefer") {
        "disable" | "allow" | "prefer" => (false, false),
        "require" => (roots.is_some(), false),
        "verify-ca" => (true, false),
        "verify-full" => (true, true),
        _ => {
            return Err(Error::invalid(
                "sslmode must be disable, prefer, require, verify-ca or verify-full",
            ));
        }
    };
    let system = verify && roots.as_deref().is_none_or(|roots| roots == "system");
    let trusted = match roots {
        _ if system => rustls_native_certs::load_native_certs().certs,
        Some(file) if verify => certificates(&file)?,
        _ => Vec::new(),
    };
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(trusted.iter().cloned());
    let provider = crate::wire::tls::provider();
    let verifier = Verifier {
        roots: verify.then_some(store),
        pinned: if system { Vec::new() } else { trusted },
        // Anyone can get a certificate from a public authority, so only its name means anything.
        check_name: check_name || system,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|cause| Error::io("set up TLS", cause))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    match (certificate, key) {
        (None, None) => Ok(builder.with_no_client_auth()),
        (Some(certificate), Some(key)) => {
            let key = PrivateKeyDer::from_pem_file(&key)
                .map_err(|cause| Error::io(format!("read the key in {key}"), cause))?;
            (builder.with_client_auth_cert(certificates(&certificate)?, key))
                .map_err(|cause| Error::io("use sslcert and sslkey", cause))
        }
        _ => Err(Error::invalid("give sslcert and sslkey together")),
    }
}

fn certificates(file: &str) -> Result<Vec<CertificateDer<'static>>> {
    (CertificateDer::pem_file_iter(file).and_then(Iterator::collect))
        .map_err(|cause| Error::io(format!("read the certificates in {file}"), cause))
}

/// RFC 5929's `tls-server-end-point`.
pub fn end_point(certificate: &CertificateDer<'_>) -> Option<Vec<u8>> {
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

#[derive(Debug)]
struct Verifier {
    /// Without them the link is encrypted, but any server passes.
    roots: Option<RootCertStore>,
    /// A self-signed certificate is its own root, which a chain check would refuse.
    pinned: Vec<CertificateDer<'static>>,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let parsed = ParsedCertificate::try_from(certificate)?;
            if !self.pinned.contains(certificate) {
                let algorithms = self.algorithms.all;
                verify_server_cert_signed_by_trust_anchor(&parsed, roots, chain, now, algorithms)?;
            }
            if self.check_name {
                verify_server_name(&parsed, name)?;
            }
        }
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
