//! Where a database is and how to log in to it. No error or output shows a password.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use bucketry_core::{Error, ErrorKind, Result};

use crate::parameters::{
    self, AuthMethods, BINDING_MODES, Environment, Parameters, SSL_MODES, TLS_VERSIONS,
};

const LOCATION: [&str; 4] = ["host", "hostaddr", "port", "dbname"];
/// For each of these, a router takes the stricter of its own value and the member's.
const INHERITED: [(&str, &[&str]); 3] = [
    ("sslmode", SSL_MODES),
    ("channel_binding", BINDING_MODES),
    ("ssl_min_protocol_version", TLS_VERSIONS),
];

/// A dead server is noticed within about ten seconds.
const DEFAULTS: [(&str, &str); 7] = [
    ("fallback_application_name", "bucketry"),
    ("connect_timeout", "10"),
    ("keepalives", "1"),
    ("keepalives_idle", "4"),
    ("keepalives_interval", "2"),
    ("keepalives_count", "3"),
    ("tcp_user_timeout", "30000"),
];

#[derive(Clone)]
pub struct Database {
    parameters: Parameters,
    /// The login names these parameters itself; the others come from the environment.
    given: Vec<&'static str>,
    pub(crate) home: Option<PathBuf>,
    /// A router that names no root certificates uses the member's.
    members_roots: Option<PathBuf>,
    /// A root certificate file exists, which makes `sslmode=require` act as `verify-ca`.
    has_roots: bool,
    pub(crate) refuses_row_security: bool,
}

impl Database {
    pub(crate) fn read(text: &str, environment: Environment<'_>) -> Result<Self> {
        let (given, ambient) = parameters::gather(text, environment)?;
        let mut parameters = Parameters::from(DEFAULTS.map(|(name, value)| (name, value.into())));
        parameters.extend(ambient.into_iter().chain(given.clone()));
        if !parameters.contains_key("user") {
            let unknown = |_| Error::invalid("name the PostgreSQL user in the URL or in PGUSER");
            parameters.insert("user", whoami::username().map_err(unknown)?);
        }
        let mut database = Self {
            parameters,
            given: given.into_keys().collect(),
            home: parameters::home(environment),
            members_roots: None,
            has_roots: false,
            refuses_row_security: false,
        };
        if database.get("sslrootcert") == "system" {
            database.parameters.entry("sslmode").or_insert_with(|| "verify-full".into());
        }
        database.complete_servers()?;
        database.check()?;
        database.has_roots = database.root_file().is_some();
        Ok(database)
    }

    /// Reads a [`location`](Self::location) alone, with no environment and no files.
    pub(crate) fn bare(location: &str) -> Result<Self> {
        let mut database = Self {
            parameters: parameters::parse(location)?,
            given: Vec::new(),
            home: None,
            members_roots: None,
            has_roots: false,
            refuses_row_security: false,
        };
        database.complete_servers().map(|()| database)
    }

    /// Gives each server a host, a port, and a `hostaddr` if any has one.
    fn complete_servers(&mut self) -> Result<()> {
        let [hosts, addresses, ports] =
            ["host", "hostaddr", "port"].map(|name| Vec::from_iter(self.get(name).split(',')));
        let count = hosts.len().max(addresses.len());
        let fits = |list: &[&str]| list.len() == count || list == [""];
        if !fits(&hosts) || !fits(&addresses) || ![1, count].contains(&ports.len()) {
            return Err(Error::invalid("host, hostaddr and port must list equally many servers"));
        }
        if addresses.iter().any(|it| !it.is_empty() && it.parse::<IpAddr>().is_err()) {
            return Err(Error::invalid("hostaddr must be a numeric address; give a name as host"));
        }
        if ports.iter().any(|it| !it.is_empty() && !it.parse::<u16>().is_ok_and(|port| port > 0)) {
            return Err(parameters::malformed());
        }
        let list = |sources: &[&[&str]], default: &str| {
            let item = |at: usize| {
                let mut named = sources.iter().map(|list| list[at % list.len()]);
                named.find(|item| !item.is_empty()).unwrap_or(default).to_owned()
            };
            Vec::from_iter((0..count).map(item)).join(",")
        };
        let (hosts, ports) = (list(&[&hosts, &addresses], "localhost"), list(&[&ports], "5432"));
        self.parameters.extend([("host", hosts), ("port", ports)]);
        Ok(())
    }

    /// Refuses parameters that contradict each other.
    fn check(&self) -> Result<()> {
        AuthMethods::parse(self.get("require_auth"))?;
        let is_weak = SSL_MODES[..3].contains(&self.get("sslmode"));
        let message = if self.get("sslrootcert") == "system" && self.ssl_mode() != "verify-full" {
            "sslrootcert=system needs sslmode=verify-full, since anyone can get a certificate from a public authority"
        } else if self.get("sslnegotiation") == "direct" && is_weak {
            "sslnegotiation=direct needs sslmode require, verify-ca or verify-full"
        } else if self.get("ssl_min_protocol_version") == "TLSv1.3"
            && self.get("ssl_max_protocol_version") == "TLSv1.2"
        {
            "ssl_min_protocol_version is above ssl_max_protocol_version; change one"
        } else {
            return Ok(());
        };
        Err(Error::invalid(message))
    }

    /// Returns an empty string for a parameter that is not set.
    pub(crate) fn get(&self, name: &str) -> &str {
        self.parameters.get(name).map_or("", String::as_str)
    }

    /// Returns `None` for zero and below, which leave the choice to the system.
    pub(crate) fn positive(&self, name: &str) -> Option<u32> {
        self.get(name).parse().ok().filter(|number| *number > 0)
    }

    /// Returns the file that a parameter names, or else this one of `~/.postgresql`, if it is
    /// there.
    pub(crate) fn file(&self, parameter: &str, default: &str) -> Option<PathBuf> {
        match self.get(parameter) {
            "" => {
                Some(self.home.as_ref()?.join(".postgresql").join(default)).filter(|f| f.exists())
            }
            named => Some(named.into()),
        }
    }

    pub(crate) fn root_file(&self) -> Option<PathBuf> {
        let inherited = self.members_roots.clone().filter(|file| file.is_file());
        match self.get("sslrootcert") {
            "system" => None,
            "" => inherited.or_else(|| self.file("sslrootcert", "root.crt")),
            named => Some(named.into()),
        }
    }

    pub fn number(&self, name: &str, default: u64) -> Result<u64> {
        if !self.parameters.contains_key(name) {
            return Ok(default);
        }
        self.positive(name).map(u64::from).ok_or_else(|| {
            Error::invalid(format!("{name} in the PostgreSQL URL must be a positive whole number"))
        })
    }

    /// The timeout applies to each address. Where libpq would wait for ever, it is five minutes.
    pub(crate) fn connect_timeout(&self) -> Duration {
        Duration::from_secs(self.positive("connect_timeout").unwrap_or(300).max(2).into())
    }

    pub(crate) fn name(&self) -> &str {
        self.parameters.get("dbname").map_or(self.get("user"), String::as_str)
    }

    /// Unless `sslmode` is set, only this machine's servers may do without TLS.
    pub(crate) fn ssl_mode(&self) -> &str {
        let addresses = self.get("hostaddr").split(',').cycle();
        let mut servers = self.get("host").split(',').zip(addresses);
        let is_local = servers.all(|(host, address)| {
            is_this_machine(if address.is_empty() { host } else { address })
        });
        match self.get("sslmode") {
            "" if is_local && self.get("sslnegotiation") != "direct" => "prefer",
            "" => "require",
            mode => mode,
        }
    }

    /// Adds these server settings, unless the URL's own `options` say otherwise.
    pub fn with_options(mut self, options: &str) -> Self {
        self.parameters.insert("options", format!("{options} {}", self.get("options")));
        self
    }

    /// Adds these server settings, whatever the URL's own `options` say.
    pub fn with_fixed_options(mut self, options: &str) -> Self {
        self.parameters.insert("options", format!("{} {options}", self.get("options")));
        self
    }

    /// A statement from which a row security policy could hide rows fails instead. The
    /// application's own SQL, through [`Sql`](super::Sql), keeps its policies.
    pub fn refusing_row_security(self) -> Self {
        Self { refuses_row_security: true, ..self.with_fixed_options("-c row_security=off") }
    }

    pub fn with_application_name(mut self, name: String) -> Self {
        self.parameters.insert("application_name", name);
        self
    }

    /// Returns the login of someone on whose behalf this process connects. Nothing that is this
    /// process's own lets them in: not its password file, its certificate, or a server's trust in it.
    /// Only someone on this machine, whom the server would trust too, may do without a password.
    pub fn for_client(&self, role: &str, password: &str, is_local: bool) -> Result<Self> {
        let mut login = self.clone();
        let has_identity = self.get("host").split(',').any(|host| host.starts_with('/'))
            || self.file("sslcert", "postgresql.crt").is_some();
        let mut methods = AuthMethods::parse(self.get("require_auth"))?.0;
        methods.retain(|method| match *method {
            "none" => is_local && !has_identity,
            _ => !password.is_empty(),
        });
        if methods.is_empty() {
            return Err(Error::of(ErrorKind::AccessDenied, "the login needs a password"));
        }
        let own = [("user", role), ("password", password), ("require_auth", &methods.join(","))];
        login.parameters.extend(own.map(|(name, value)| (name, value.to_owned())));
        Ok(login)
    }

    /// Returns the same login at each one of the hosts.
    pub fn servers(&self) -> impl Iterator<Item = Self> {
        let list = |name| self.get(name).split(',');
        list("host").zip(list("hostaddr").cycle()).zip(list("port")).map(|((host, at), port)| {
            let mut server = self.clone();
            let own =
                [("host", host), ("hostaddr", at), ("port", port), ("sslmode", self.ssl_mode())];
            server.parameters.extend(own.map(|(name, value)| (name, value.to_owned())));
            server
        })
    }

    /// Returns the variables by which one of PostgreSQL's own programs connects in the same way.
    pub fn environment(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let set =
            self.parameters.iter().filter(|(name, value)| **name != "service" && !value.is_empty());
        set.filter_map(|(name, value)| Some((parameters::variable(name)?, value.as_str())))
    }

    /// Returns where the database is, and how safe a connection to it must be. It holds no
    /// credentials. Release 0.1 refuses the names that `in_full` adds.
    pub fn location(&self, in_full: bool) -> String {
        let mode = match self.ssl_mode() {
            "require" if self.has_roots => "verify-ca",
            _ => self.get("sslmode"),
        };
        let (first, later) = (
            ["host", "port", "channel_binding", "sslrootcert"],
            ["hostaddr", "ssl_min_protocol_version"],
        );
        let names = first.into_iter().chain(later.into_iter().filter(|_| in_full));
        let copied = names.map(|name| (name, self.get(name)));
        parameters::keywords(copied.chain([("dbname", self.name()), ("sslmode", mode)]))
    }

    /// Returns the same login at another [`location`](Self::location). Its TLS settings are at
    /// least as strict as the location's, except those that the login names itself.
    pub fn at(&self, location: &str) -> Result<Self> {
        let (mut moved, mut theirs) = (self.clone(), parameters::parse(location)?);
        moved.parameters.retain(|name, _| !LOCATION.contains(name));
        moved.parameters.extend(LOCATION.iter().filter_map(|name| theirs.remove_entry(name)));
        moved.complete_servers()?;
        for (name, choices) in INHERITED.into_iter().filter(|(name, _)| !self.given.contains(name))
        {
            let rank = |value: &str| choices.iter().position(|choice| *choice == value);
            let own = moved.parameters.remove(name);
            let default = match name {
                "sslmode" => moved.ssl_mode().to_owned(),
                "channel_binding" => "prefer".to_owned(),
                _ => "TLSv1.2".to_owned(),
            };
            let own = own.unwrap_or_else(|| default.clone());
            let members = theirs.remove(name).unwrap_or(default);
            moved.parameters.insert(name, if rank(&members) > rank(&own) { members } else { own });
        }
        if moved.ssl_mode().starts_with("verify") {
            moved.members_roots = theirs.remove("sslrootcert").map(PathBuf::from);
        }
        moved.check().map(|()| moved)
    }
}

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PostgreSQL at {} port {}", self.get("host"), self.get("port"))
    }
}

/// Runs work that reads files or hashes, off tokio's workers.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|cause| Error::io("read the PostgreSQL login's files", cause))?
}

fn is_this_machine(host: &str) -> bool {
    let is_loopback = |ip: IpAddr| ip.to_canonical().is_loopback();
    host.starts_with('/') || host == "localhost" || host.parse().is_ok_and(is_loopback)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `variables` has words such as `PGPORT=1`.
    fn read(text: &str, variables: &str) -> Result<Database> {
        let variables = format!("{variables} HOME=/nonexistent");
        let set = Vec::from_iter(variables.split(' ').filter_map(|word| word.split_once('=')));
        Database::read(text, &|name| set.iter().find(|it| it.0 == name).map(|it| it.1.to_owned()))
    }

    #[test]
    fn both_forms_name_the_same_servers() {
        let url = "postgresql://app:p%40ss'w@one:1,[::1]/shop?keepalives_count=2&pool_size=3";
        let keywords = r"host=one,::1 port = 1,5432 dbname=shop user=app password='p@ss\'w'";
        for text in [url, keywords] {
            let database = read(text, "").unwrap();
            assert_eq!(database.get("password"), "p@ss'w");
            assert_eq!(database.location(true), "host='one,::1' port='1,5432' dbname='shop'");
            let last = database.servers().last().unwrap();
            assert_eq!(last.to_string(), "PostgreSQL at ::1 port 5432");
        }
    }

    #[test]
    fn a_server_on_another_machine_needs_tls_unless_the_url_declines_it() {
        for (text, expected) in [
            ("postgres://app@db1/shop", "require"),
            ("postgres://app@127.0.0.1,db2/shop", "require"),
            ("postgres://app@localhost/shop?hostaddr=192.0.2.1", "require"),
            ("postgres://app@db1/shop?sslmode=prefer", "prefer"),
            ("postgres://app@db1/shop?sslmode=disable", "disable"),
            ("postgres://app@localhost,127.0.0.2,[::1]/shop", "prefer"),
            ("host=/run/postgresql user=app", "prefer"),
        ] {
            let server = read(text, "").unwrap().servers().next().unwrap();
            assert_eq!(server.ssl_mode(), expected, "{text}");
        }
        assert_eq!(read("user=app", "").unwrap().at("host=db1").unwrap().ssl_mode(), "require");
    }

    #[test]
    fn a_router_is_as_strict_as_the_member_unless_its_login_says_otherwise() {
        let strict = "sslmode=verify-full channel_binding=require ssl_min_protocol_version=TLSv1.3";
        for (member, login, variables, expected) in [
            (strict, "", "", "verify-full require TLSv1.3"),
            (
                strict,
                "",
                "PGSSLMODE=disable PGCHANNELBINDING=disable",
                "verify-full require TLSv1.3",
            ),
            (strict, "sslmode=require channel_binding=prefer", "", "require prefer TLSv1.3"),
            ("sslmode=require", "", "PGSSLMODE=verify-ca", "verify-ca prefer TLSv1.2"),
            ("sslrootcert=system", "", "", "verify-full prefer TLSv1.2"),
            ("host=db1", "", "PGSSLMODE=disable", "require prefer TLSv1.2"),
            ("host=db1 sslmode=disable", "", "", "require prefer TLSv1.2"),
            ("host=db1 sslmode=disable", "", "PGSSLMODE=disable", "disable prefer TLSv1.2"),
        ] {
            let location = read(member, "").unwrap().location(true);
            let router = read(login, variables).unwrap().at(&location).unwrap();
            let found = INHERITED.map(|(name, _)| router.get(name)).join(" ");
            assert_eq!(found, expected, "{member} and {login} with {variables}");
        }
        let router = read("hostaddr=192.0.2.1", "PGPORT=1").unwrap();
        assert_eq!(router.at("host=db1").unwrap().servers().next().unwrap().get("hostaddr"), "");
    }

    #[test]
    fn a_client_is_let_in_by_nothing_that_is_the_gateways_own() {
        let methods = |gateway: &str, password: &str, is_local: bool| {
            let login =
                read(gateway, "PGPASSWORD=own").unwrap().for_client("app", password, is_local);
            let login = login.ok().inspect(|login| assert_eq!(login.get("password"), password))?;
            let methods = AuthMethods::parse(login.get("require_auth")).unwrap().0;
            Some((methods.contains(&"none"), methods.contains(&"scram-sha-256")))
        };
        assert_eq!(methods("host=db1", "", true), Some((true, false)));
        assert_eq!(methods("host=db1", "secret", true), Some((true, true)));
        assert_eq!(methods("host=db1", "secret", false), Some((false, true)));
        assert_eq!(methods("host=db1", "", false), None);
        assert_eq!(methods("host=/run/postgresql", "secret", true), Some((false, true)));
        assert_eq!(methods("host=db1 sslcert=gateway.crt", "", true), None);
    }

    #[test]
    fn a_router_of_release_0_1_is_told_only_names_that_it_knows() {
        let member = "host=db1 hostaddr=::1 user=app ssl_min_protocol_version=TLSv1.3";
        let location = read(member, "PGSSLMODE=require").unwrap().location(false);
        assert_eq!(location, "host='db1' port='5432' dbname='app' sslmode='require'");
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
