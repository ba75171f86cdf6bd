//! Points the application's connect options at one server of a replicaset.

use bucketry_core::{Error, Result};
use bucketry_router::{DatabaseServer, Location};
use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};

pub(crate) fn at(
    own: &PgConnectOptions,
    location: &Location,
    server: &DatabaseServer,
) -> Result<PgConnectOptions> {
    let options = own.clone().port(server.port).database(location.database());
    if server.host.starts_with('/') && server.address.is_none() {
        return Ok(options.socket(&server.host));
    }
    // sqlx cannot unset a socket or a `hostaddr`, and would prefer either to the host.
    if own.get_socket().is_some() || has(own, "hostaddr") && server.address.is_none() {
        return Err(Error::invalid(format!(
            "the connect options name a Unix socket or a hostaddr, and {} is at {}; leave that out",
            location.replicaset(),
            server.host
        )));
    }
    let members = location.ssl_mode().parse().unwrap_or(PgSslMode::VerifyFull);
    let mode = ssl_mode(own.get_ssl_mode(), members, location.requires_channel_binding());
    let mut options = options.host(&server.host).ssl_mode(mode);
    if let Some(address) = server.address {
        options = options.hostaddr(address);
    }
    let roots = location.root_certificate().filter(|it| !has(own, "sslrootcert") && it.is_file());
    Ok(roots.into_iter().fold(options, PgConnectOptions::ssl_root_cert))
}

/// sqlx shows some options only in a URL, and panics if the user or host is not valid in one.
fn has(options: &PgConnectOptions, parameter: &str) -> bool {
    let url = options.clone().username("user").host("host").to_url_lossy();
    url.query_pairs().any(|(name, _)| name == parameter)
}

/// Returns the stricter of the two modes.
///
/// sqlx has no channel binding, and trusts the public authorities beside `sslrootcert`, so that its
/// `verify-ca` would let anyone pass who has a public certificate. Checking the host's name stands
/// in for both, unless the application itself has asked for `verify-ca`.
fn ssl_mode(own: PgSslMode, members: PgSslMode, binds_channel: bool) -> PgSslMode {
    use PgSslMode::*;
    match (own, members) {
        (VerifyFull, _) | (_, VerifyFull) => VerifyFull,
        (VerifyCa, _) => VerifyCa,
        (_, VerifyCa) => VerifyFull,
        _ if binds_channel => VerifyFull,
        (Require, _) | (_, Require) => Require,
        // sqlx's `allow` never tries TLS.
        (Prefer, _) | (_, Prefer | Allow) => Prefer,
        _ => own,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tls_is_as_strict_as_the_stricter_side_wants() {
        for (own, members, binds_channel, expected) in [
            ("disable", "disable", false, "Disable"),
            ("disable", "prefer", false, "Prefer"),
            ("prefer", "require", false, "Require"),
            ("require", "disable", false, "Require"),
            ("prefer", "verify-ca", false, "VerifyFull"),
            ("prefer", "require", true, "VerifyFull"),
            ("verify-ca", "verify-ca", false, "VerifyCa"),
            ("verify-ca", "verify-full", false, "VerifyFull"),
            ("verify-full", "prefer", false, "VerifyFull"),
        ] {
            let mode = ssl_mode(own.parse().unwrap(), members.parse().unwrap(), binds_channel);
            assert_eq!(format!("{mode:?}"), expected, "{own} and {members}");
        }
    }
}
