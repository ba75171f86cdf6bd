//! libpq's connection parameters, from a URL, a service file and the environment.
//!
//! An error names a known parameter at most: a misplaced password could be any part of the text.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bucketry_core::{Error, Result};
use percent_encoding::percent_decode_str;

use self::Values::{Integer, OneOf, Only, Text};

/// The choices of these three go from the weakest to the strictest.
pub const SSL_MODES: &[&str] =
    &["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];
pub const BINDING_MODES: &[&str] = &["disable", "prefer", "require"];
pub const TLS_VERSIONS: &[&str] = &["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"];

const METHODS: [&str; 7] = ["none", "password", "md5", "scram-sha-256", "gss", "sspi", "oauth"];
const FLAG: Values = OneOf(&["0", "1"]);
const NO_OAUTH: Values = Only(&[], "log in with a password or a certificate");

#[derive(Clone, Copy)]
enum Values {
    Text,
    Integer,
    OneOf(&'static [&'static str]),
    /// libpq takes others too. They are refused with this remedy.
    Only(&'static [&'static str], &'static str),
}

/// Each entry has a parameter, its environment variable and its values.
const KNOWN: &[(&str, &str, Values)] = &[
    ("service", "PGSERVICE", Text),
    ("host", "PGHOST", Text),
    ("hostaddr", "PGHOSTADDR", Text),
    ("port", "PGPORT", Text),
    ("dbname", "PGDATABASE", Text),
    ("user", "PGUSER", Text),
    ("password", "PGPASSWORD", Text),
    ("passfile", "PGPASSFILE", Text),
    ("options", "PGOPTIONS", Text),
    ("application_name", "PGAPPNAME", Text),
    ("fallback_application_name", "", Text),
    ("connect_timeout", "PGCONNECT_TIMEOUT", Integer),
    ("keepalives", "", Integer),
    ("keepalives_idle", "", Integer),
    ("keepalives_interval", "", Integer),
    ("keepalives_count", "", Integer),
    ("tcp_user_timeout", "", Integer),
    ("require_auth", "PGREQUIREAUTH", Text),
    ("requirepeer", "PGREQUIREPEER", Text),
    ("channel_binding", "PGCHANNELBINDING", OneOf(BINDING_MODES)),
    ("sslmode", "PGSSLMODE", OneOf(SSL_MODES)),
    ("requiressl", "PGREQUIRESSL", FLAG),
    ("ssl", "", OneOf(&["true"])),
    ("sslnegotiation", "PGSSLNEGOTIATION", OneOf(&["postgres", "direct"])),
    ("sslrootcert", "PGSSLROOTCERT", Text),
    ("sslcrl", "PGSSLCRL", Text),
    ("sslcrldir", "PGSSLCRLDIR", Text),
    ("sslcert", "PGSSLCERT", Text),
    ("sslkey", "PGSSLKEY", Text),
    ("sslpassword", "", Text),
    ("sslcertmode", "PGSSLCERTMODE", OneOf(&["disable", "allow", "require"])),
    ("sslsni", "PGSSLSNI", FLAG),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", OneOf(TLS_VERSIONS)),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION", OneOf(&["TLSv1.2", "TLSv1.3"])),
    ("gssencmode", "PGGSSENCMODE", Only(&["disable", "prefer"], "encrypt with sslmode instead")),
    ("min_protocol_version", "PGMINPROTOCOLVERSION", Only(&["3.0"], "leave it out")),
    ("replication", "", Only(&["false", "off", "no", "0"], "leave it out")),
    (
        "target_session_attrs",
        "PGTARGETSESSIONATTRS",
        Only(&["any", "read-write", "primary"], "Bucketry needs the server that takes writes"),
    ),
    ("sslkeylogfile", "", Only(&[], "leave it out")),
    ("scram_client_key", "", Only(&[], "give the password")),
    ("scram_server_key", "", Only(&[], "give the password")),
    ("oauth_issuer", "", NO_OAUTH),
    ("oauth_client_id", "", NO_OAUTH),
    ("oauth_client_secret", "", NO_OAUTH),
    ("oauth_scope", "", NO_OAUTH),
    // These have no effect here, and none of them asks for safety.
    ("client_encoding", "", Text),
    ("load_balance_hosts", "", OneOf(&["disable", "random"])),
    ("max_protocol_version", "", OneOf(&["3.0", "3.2", "latest"])),
    ("sslcompression", "", FLAG),
    ("krbsrvname", "", Text),
    ("gsslib", "", Text),
    ("gssdelegation", "", FLAG),
    // These are Bucketry's own.
    ("pool_size", "", Text),
    ("log_retention_mb", "", Text),
    ("log_limit_mb", "", Text),
];

type RawParameters = BTreeMap<String, String>;

/// These are known parameters with valid values, none of them empty.
pub type Parameters = BTreeMap<&'static str, String>;

pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// What `require_auth` lets the server ask for.
pub struct AuthMethods(pub Vec<&'static str>);

impl AuthMethods {
    pub fn parse(list: &str) -> Result<Self> {
        let negated = list.is_empty() || list.starts_with('!');
        let mut named = Vec::new();
        for item in list.split(',').filter(|_| !list.is_empty()) {
            match if negated { item.strip_prefix('!') } else { Some(item) } {
                Some(name) if METHODS.contains(&name) => named.push(name),
                _ => {
                    return Err(Error::invalid(format!(
                        "require_auth must list methods, either all or none of them with a `!`, from: {}",
                        METHODS.join(", ")
                    )));
                }
            }
        }
        Ok(Self(METHODS.into_iter().filter(|method| named.contains(method) != negated).collect()))
    }
}

pub fn variable(parameter: &str) -> Option<&'static str> {
    KNOWN.iter().find(|known| known.0 == parameter && !known.1.is_empty()).map(|known| known.1)
}

pub fn home(environment: Environment<'_>) -> Option<PathBuf> {
    environment("HOME").map(PathBuf::from).or_else(std::env::home_dir)
}

pub fn parse(text: &str) -> Result<Parameters> {
    let url = text.strip_prefix("postgres://").or_else(|| text.strip_prefix("postgresql://"));
    checked(url.map_or_else(|| parse_keywords(text), parse_url).ok_or_else(malformed)?)
}

/// Returns what the text says, itself or through its service, and what the environment says. It
/// blocks.
pub fn gather(text: &str, environment: Environment<'_>) -> Result<(Parameters, Parameters)> {
    let mut given = parse(text)?;
    if let Some(service) = given.get("service").cloned().or_else(|| environment("PGSERVICE")) {
        given = read_service(&service, environment)?.into_iter().chain(given).collect();
    }
    let open = KNOWN
        .iter()
        .filter(|(name, variable, _)| !variable.is_empty() && !given.contains_key(name));
    let set = open.filter_map(|(name, variable, _)| Some(((*name).into(), environment(variable)?)));
    let ambient = checked(set.collect()).map_err(|error| error.within("a PG* variable"))?;
    Ok((given, ambient))
}

pub fn keywords<'a>(parameters: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let quoted =
        parameters.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| {
            format!("{name}='{}'", value.replace('\\', "\\\\").replace('\'', "\\'"))
        });
    quoted.collect::<Vec<_>>().join(" ")
}

pub fn malformed() -> Error {
    Error::invalid(
        "the PostgreSQL URL is malformed; write postgres://USER:PASSWORD@HOST:PORT[,HOST:PORT]/DATABASE?NAME=VALUE, \
         with special characters percent-encoded, and names that libpq has or pool_size, log_retention_mb and log_limit_mb",
    )
}

fn checked(named: RawParameters) -> Result<Parameters> {
    let mut parameters = Parameters::new();
    for (name, value) in named {
        // tokio-postgres has its own name for `keepalives_count`.
        let name = if name == "keepalives_retries" { "keepalives_count" } else { &name };
        let &(name, _, values) =
            KNOWN.iter().find(|known| known.0 == name).ok_or_else(malformed)?;
        if !value.is_empty() {
            parameters.insert(name, check(name, value, values)?);
        }
    }
    let required = parameters.get("requiressl").is_some_and(|flag| flag == "1");
    if required || parameters.contains_key("ssl") {
        let mode = parameters.entry("sslmode").or_insert_with(|| "require".into());
        if SSL_MODES[..3].contains(&mode.as_str()) {
            return Err(Error::invalid("sslmode is weaker than requiressl or ssl; give it alone"));
        }
    }
    Ok(parameters)
}

/// Gives the value in its usual spelling.
fn check(name: &str, value: String, values: Values) -> Result<String> {
    let among = |choices: &[&str]| {
        choices.iter().find(|choice| choice.eq_ignore_ascii_case(&value)).map(|it| (*it).to_owned())
    };
    let checked = match values {
        Text => return Ok(value),
        Integer => (value.trim().parse::<i32>().map(|number| number.to_string()))
            .map_err(|_| format!("{name} must be a whole number")),
        OneOf(choices) => {
            among(choices).ok_or_else(|| format!("{name} must be one of: {}", choices.join(", ")))
        }
        Only([], remedy) => Err(format!("{name} is not supported; {remedy}")),
        Only(choices, remedy) => among(choices).ok_or_else(|| {
            format!("{name} is supported only as {}; {remedy}", choices.join(" or "))
        }),
    };
    checked.map_err(Error::invalid)
}

fn read_service(service: &str, environment: Environment<'_>) -> Result<Parameters> {
    let named = environment("PGSERVICEFILE").map(PathBuf::from);
    let own = named.clone().or_else(|| Some(home(environment)?.join(".pg_service.conf")));
    let shared = environment("PGSYSCONFDIR").unwrap_or_else(|| "/etc/postgresql-common".into());
    let files = own.into_iter().chain([Path::new(&shared).join("pg_service.conf")]);
    for file in files.filter(|file| named.as_ref() == Some(file) || file.exists()) {
        let place = format!("the service file {}", file.display());
        let text = std::fs::read_to_string(&file)
            .map_err(|cause| Error::io(format!("read {place}"), cause))?;
        if let Some(found) = section(&text, service) {
            return found.map_err(|error| error.within(place));
        }
    }
    Err(Error::invalid(
        "no service file defines the PostgreSQL service; add it to ~/.pg_service.conf, or set PGSERVICEFILE",
    ))
}

pub fn section(text: &str, service: &str) -> Option<Result<Parameters>> {
    let header = format!("[{service}]");
    let mut lines = text.lines().map(str::trim).filter(|l| !l.is_empty() && !l.starts_with('#'));
    lines.find(|line| line.starts_with(&header))?;
    let mut named = RawParameters::new();
    for line in lines.take_while(|line| !line.starts_with('[')) {
        let Some((name, value)) = line.split_once('=').filter(|(name, _)| *name != "service")
        else {
            return Some(Err(Error::invalid("each line must be NAME=VALUE, and name no service")));
        };
        named.entry(name.into()).or_insert_with(|| value.into());
    }
    Some(checked(named))
}

fn parse_url(url: &str) -> Option<RawParameters> {
    let (url, query) = url.split_once('?').unwrap_or((url, ""));
    let (login, place) = url.rsplit_once('@').unwrap_or(("", url));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (servers, name) = place.split_once('/').unwrap_or((place, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = servers
        .split(',')
        .map(|server| match server.rsplit_once(':') {
            Some((host, port)) if !port.ends_with(']') => (host.trim_matches(['[', ']']), port),
            _ => (server.trim_matches(['[', ']']), ""),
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
    let decoded = |text: &str| Some(percent_decode_str(text).decode_utf8().ok()?.into_owned());
    (parts.into_iter().map(Some).chain(query))
        .map(|pair| Some((decoded(pair?.0)?, decoded(pair?.1)?)))
        .collect()
}

fn parse_keywords(mut text: &str) -> Option<RawParameters> {
    let mut settings = RawParameters::new();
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
