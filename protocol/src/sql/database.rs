//! Where a database is and how to log in to it. No error or output shows a password.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;
use std::{fmt, io};

use percent_encoding::percent_decode_str;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_postgres::Config;
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::tls;
use crate::{Error, Result};

const PLACE: [&str; 3] = ["host", "port", "dbname"];
/// Passed to the driver as they are.
const DRIVER: [&str; 9] = [
    "user",
    "password",
    "options",
    "application_name",
    "channel_binding",
    "connect_timeout",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_retries",
];
const TLS: [&str; 4] = ["sslmode", "sslrootcert", "sslcert", "sslkey"];
const OWN: [&str; 4] = ["pool_size", "log_retention_mb", "log_limit_mb", "target_session_attrs"];

/// A dead server is noticed within about ten seconds.
const DEFAULTS: [(&str, &str); 7] = [
    ("host", "localhost"),
    ("port", "5432"),
    ("application_name", "bucketry"),
    ("connect_timeout", "10"),
    ("keepalives_idle", "4"),
    ("keepalives_interval", "2"),
    ("keepalives_retries", "3"),
];

type Settings = BTreeMap<String, String>;

#[derive(Clone)]
pub struct Database {
    settings: Settings,
    tls: ClientConfig,
}

impl Database {
    /// Reads a URL or a `keyword=value` string, and the certificate files that it names.
    pub async fn parse(text: &str) -> Result<Self> {
        let mut settings = parse(text).ok_or_else(malformed)?;
        if let Ok(password) = std::env::var("PGPASSWORD") {
            settings.entry("password".into()).or_insert(password);
        }
        for (name, value) in DEFAULTS {
            settings.entry(name.into()).or_insert_with(|| value.into());
        }
        let [mode, roots, certificate, key] = TLS.map(|name| settings.get(name).cloned());
        let load = move || tls::config(mode.as_deref(), roots, certificate, key);
        let config = tokio::task::spawn_blocking(load).await;
        let tls = config.map_err(|cause| Error::io("load TLS", cause))??;
        let database = Self { settings, tls };
        database.config()?;
        Ok(database)
    }

    fn get(&self, name: &str) -> &str {
        self.settings.get(name).map_or("", String::as_str)
    }

    pub fn number(&self, name: &str, default: u64) -> Result<u64> {
        let Some(text) = self.settings.get(name) else { return Ok(default) };
        text.parse::<u32>().ok().filter(|n| *n > 0).map(u64::from).ok_or_else(|| {
            Error::invalid(format!("{name} in the PostgreSQL URL must be a positive whole number"))
        })
    }

    /// With these server settings, unless the URL's own `options` say otherwise.
    pub fn with_options(mut self, options: &str) -> Self {
        self.settings.insert("options".into(), format!("{options} {}", self.get("options")));
        self
    }

    /// With these server settings, whatever the URL's own `options` say.
    pub fn with_fixed_options(mut self, options: &str) -> Self {
        self.settings.insert("options".into(), format!("{} {options}", self.get("options")));
        self
    }

    pub fn with_application_name(mut self, name: String) -> Self {
        self.settings.insert("application_name".into(), name);
        self
    }

    /// The same login at each one of the hosts.
    pub fn servers(&self) -> impl Iterator<Item = Self> {
        self.get("host").split(',').zip(self.get("port").split(',').cycle()).map(|(host, port)| {
            let mut server = self.clone();
            server.settings.extend([("host".into(), host.into()), ("port".into(), port.into())]);
            server
        })
    }

    /// The hosts, ports and database name, with no credentials.
    pub fn location(&self) -> String {
        let name = self.settings.get("dbname").map_or(self.get("user"), String::as_str);
        keywords([("host", self.get("host")), ("port", self.get("port")), ("dbname", name)])
    }

    /// The same login at another [`location`](Self::location).
    pub fn at(&self, location: &str) -> Result<Self> {
        let mut moved = self.clone();
        let place = parse(location).ok_or_else(malformed)?.into_iter();
        moved.settings.extend(place.filter(|(name, _)| PLACE.contains(&name.as_str())));
        Ok(moved)
    }

    pub fn config(&self) -> Result<Config> {
        let given = PLACE.into_iter().chain(DRIVER).map(|name| (name, self.get(name)));
        let mode = match self.get("sslmode") {
            "disable" => "disable",
            "allow" | "prefer" => "prefer",
            "" if self.get("host").split(',').all(is_this_machine) => "prefer",
            _ => "require",
        };
        let text =
            keywords(given.chain([("sslmode", mode), ("target_session_attrs", "read-write")]));
        let mut config = Config::from_str(&text).map_err(|_| malformed())?;
        config.tcp_user_timeout(std::time::Duration::from_secs(30));
        Ok(config)
    }

    pub(super) fn tls(&self) -> MakeRustlsConnect {
        MakeRustlsConnect::new(self.tls.clone())
    }

    /// Starts TLS on a connection of one's own. Also gives what SCRAM binds a login to.
    pub async fn encrypt(
        &self,
        host: &str,
        socket: TcpStream,
    ) -> io::Result<(TlsStream<TcpStream>, Option<Vec<u8>>)> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let socket = TlsConnector::from(Arc::new(self.tls.clone())).connect(name, socket).await?;
        let certificate = socket.get_ref().1.peer_certificates().and_then(|chain| chain.first());
        let end_point = certificate.and_then(tls::end_point);
        Ok((socket, end_point))
    }
}

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PostgreSQL at {} port {}", self.get("host"), self.get("port"))
    }
}

/// A Unix socket or loopback, where a connection needs no TLS.
fn is_this_machine(host: &str) -> bool {
    let is_loopback = |ip: std::net::IpAddr| ip.to_canonical().is_loopback();
    host.starts_with('/') || host == "localhost" || host.parse().is_ok_and(is_loopback)
}

fn known() -> Vec<&'static str> {
    [&PLACE[..], &DRIVER, &TLS, &OWN].concat()
}

/// Quotes nothing of the text: a misplaced password could be any part of it.
fn malformed() -> Error {
    Error::invalid(format!(
        "the PostgreSQL URL is malformed; write postgres://USER:PASSWORD@HOST:PORT[,HOST:PORT]/DATABASE?NAME=VALUE, with special characters percent-encoded and names from: {}",
        known().join(", ")
    ))
}

fn keywords<'a>(settings: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let quoted =
        settings.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| {
            format!("{name}='{}'", value.replace('\\', "\\\\").replace('\'', "\\'"))
        });
    quoted.collect::<Vec<_>>().join(" ")
}

fn parse(text: &str) -> Option<Settings> {
    let url = text.strip_prefix("postgres://").or_else(|| text.strip_prefix("postgresql://"));
    let mut settings = url.map_or_else(|| parse_keywords(text), parse_url)?;
    let understood = settings.keys().all(|name| known().contains(&name.as_str()));
    settings.retain(|_, value| !value.is_empty());
    understood.then_some(settings)
}

fn parse_url(url: &str) -> Option<Settings> {
    let (url, query) = url.split_once('?').unwrap_or((url, ""));
    let (login, place) = url.rsplit_once('@').unwrap_or(("", url));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (servers, name) = place.split_once('/').unwrap_or((place, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = servers
        .split(',')
        .map(|server| match server.rsplit_once(':') {
            Some((host, port)) if !port.ends_with(']') => (host.trim_matches(['[', ']']), port),
            _ => (server.trim_matches(['[', ']']), "5432"),
        })
        .unzip();
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let parts = [
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", name),
    ];
    let query = query.split('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('='));
    (parts.into_iter().map(Some).chain(query))
        .map(|pair| Some((pair?.0.into(), percent_decode_str(pair?.1).decode_utf8().ok()?.into())))
        .collect()
}

fn parse_keywords(mut text: &str) -> Option<Settings> {
    let mut settings = Settings::new();
    while !text.trim().is_empty() {
        let (name, rest) = text.split_once('=')?;
        let rest = rest.trim_start();
        let quoted = rest.starts_with('\'');
        let (mut value, mut chars) = (String::new(), rest[quoted.into()..].chars());
        loop {
            match chars.next() {
                Some('\\') => value.push(chars.next()?),
                Some('\'') if quoted => break,
                Some(c) if quoted || !c.is_whitespace() => value.push(c),
                None if quoted => return None,
                _ => break,
            }
        }
        settings.insert(name.trim().into(), value);
        text = chars.as_str();
    }
    Some(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn both_forms_name_the_same_servers() {
        let url = "postgresql://app:p%40ss'w@one:1,[::1]/shop?sslmode=require&pool_size=3";
        let keywords = r"host=one,::1 port = 1,5432 dbname=shop user=app password='p@ss\'w'";
        for text in [url, keywords] {
            let database = Database::parse(text).await.unwrap();
            assert_eq!(database.config().unwrap().get_password(), Some(&b"p@ss'w"[..]));
            assert_eq!(database.location(), "host='one,::1' port='1,5432' dbname='shop'");
            let last = database.servers().last().unwrap();
            assert_eq!(last.to_string(), "PostgreSQL at ::1 port 5432");
        }
    }

    #[tokio::test]
    async fn a_server_on_another_machine_needs_tls_unless_the_url_declines_it() {
        use tokio_postgres::config::SslMode::{Disable, Prefer, Require};
        let mode = |database: Database| database.config().unwrap().get_ssl_mode();
        for (text, expected) in [
            ("postgres://app@db1/shop", Require),
            ("postgres://app@127.0.0.1,db2/shop", Require),
            ("postgres://app@db1/shop?sslmode=prefer", Prefer),
            ("postgres://app@db1/shop?sslmode=disable", Disable),
            ("postgres://app@localhost,127.0.0.2,[::1]/shop", Prefer),
            ("host=/run/postgresql user=app", Prefer),
        ] {
            assert_eq!(mode(Database::parse(text).await.unwrap()), expected, "{text}");
        }
        let local = Database::parse("user=app").await.unwrap();
        assert_eq!(mode(local.at("host=db1").unwrap()), Require);
    }

    #[tokio::test]
    async fn a_malformed_url_never_shows_its_password() {
        for text in [
            "postgres://app:hunter2/db",
            "postgres://app:1?hunter2=@host/db",
            "postgres://app:hunter2@host/db?sslmode=hunter2",
            "postgres:/app:hunter2@host",
            "password=a hunter2=b",
            "password='hunter2",
        ] {
            let error = Database::parse(text).await.err().expect(text);
            assert!(!format!("{error:?}").contains("hunter2"), "{error}");
        }
    }
}
