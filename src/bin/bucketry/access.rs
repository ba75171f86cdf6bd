//! Where the cluster is, and how to be let in. Secrets come from files or the environment only,
//! since every user of a machine can read a process's arguments.

use std::io::{BufRead, IsTerminal, Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bucketry::{Credentials, Router, RouterBuilder, Tls};
use bucketry_core::access::CLUSTER_USER;
use bucketry_rpc::wire::Link;

use crate::args::{Global, NewPassword};
use crate::output::{self, usage};

const DEFAULT_ADDRESS: &str = "127.0.0.1:3311";
const SECRET_BYTES: u64 = 4096;

#[derive(Clone)]
pub struct ClusterAccess {
    pub addresses: Vec<String>,
    /// The user has named no addresses.
    pub is_default: bool,
    pub timeout: Duration,
    pub secret: Option<String>,
    pub tls: Option<Tls>,
    pub allow_plaintext: bool,
    yes: bool,
    user: Option<String>,
    password: Option<String>,
}

impl ClusterAccess {
    pub fn new(global: Global) -> Result<Self> {
        let mut password = secret(global.password_file.as_deref(), "BUCKETRY_PASSWORD")?;
        if let (Some(user), None) = (&global.user, &password) {
            if !has_terminal() {
                return Err(usage(format!(
                    "user {user:?} needs a password; give it with --password-file or BUCKETRY_PASSWORD"
                )));
            }
            password = Some(ask(&format!("Password of {user}: "))?);
        }
        Ok(Self {
            tls: tls(&global)?,
            secret: secret(global.secret_file.as_deref(), "BUCKETRY_SECRET")?,
            allow_plaintext: global.allow_plaintext,
            yes: global.yes,
            is_default: global.cluster.is_none(),
            addresses: global
                .cluster
                .map_or_else(|| vec![DEFAULT_ADDRESS.to_owned()], |given| given.0),
            timeout: global.timeout,
            user: global.user,
            password,
        })
    }

    pub fn credentials(&self) -> Option<Credentials> {
        let user = self.user.as_deref().zip(self.password.as_deref());
        let member = self.secret.as_deref().map(|secret| (CLUSTER_USER, secret));
        user.or(member).map(|(name, password)| Credentials::new(name, password))
    }

    pub fn link(&self) -> Link {
        Link { tls: self.tls.clone(), allow_plaintext: self.allow_plaintext, ..Link::default() }
    }

    pub fn router(&self) -> RouterBuilder {
        let builder = Router::builder(self.addresses.clone()).timeout(self.timeout);
        given(builder.link(self.link()), self.credentials(), RouterBuilder::credentials)
    }

    pub async fn connect(&self) -> Result<Router> {
        let awaited = format!("a cluster at {}; --cluster names another", self.addresses.join(","));
        Ok(self.patiently(&awaited, self.router().connect()).await?)
    }

    /// Says what `work` is waiting for, if it takes long enough for the user to wonder.
    pub async fn patiently<T>(&self, awaited: &str, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        if let Ok(done) = tokio::time::timeout(Duration::from_secs(2), &mut work).await {
            return done;
        }
        output::note(format!("waiting up to {:?} for {awaited}", self.timeout));
        work.await
    }

    /// Asks a person before data is destroyed. A script, which has no terminal, is not asked.
    pub fn confirm(&self, question: &str) -> Result<()> {
        let (input, mut prompt) = (std::io::stdin(), std::io::stderr());
        if self.yes || !has_terminal() {
            return Ok(());
        }
        write!(prompt, "{question} [y/N] ")?;
        let mut answer = String::new();
        input.read_line(&mut answer)?;
        let agrees = matches!(answer.trim().to_lowercase().as_str(), "y" | "yes");
        ensure!(agrees, "nothing was changed; answer y, or pass --yes");
        Ok(())
    }

    /// Without `--user`, a password that was given can only be the new one.
    pub fn new_password(&self, flags: &NewPassword) -> Result<String> {
        let given = secret(flags.new_password_file.as_deref(), "BUCKETRY_NEW_PASSWORD")?;
        match (given, &self.password) {
            (Some(password), _) => Ok(password),
            (None, Some(password)) if self.user.is_none() => {
                output::note("the new password is that of --password-file or BUCKETRY_PASSWORD");
                Ok(password.clone())
            }
            _ if std::io::stdin().is_terminal() => ask_twice(),
            _ => first_line(std::io::stdin().lock(), "standard input").map_err(|cause| {
                usage(format!(
                    "no password was given ({cause}); pass --new-password-file, set \
                     BUCKETRY_NEW_PASSWORD, or write it to standard input"
                ))
            }),
        }
    }
}

/// Applies a builder's setter if there is a value for it.
pub fn given<B, T>(builder: B, value: Option<T>, set: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => set(builder, value),
        None => builder,
    }
}

/// Applies a builder's setter that takes no value, if `on`.
pub fn when<B>(builder: B, on: bool, set: impl FnOnce(B) -> B) -> B {
    if on { set(builder) } else { builder }
}

fn tls(global: &Global) -> Result<Option<Tls>> {
    Ok(match (&global.tls_ca, &global.tls_cert, &global.tls_key) {
        (None, None, None) => None,
        (Some(ca), None, None) => Some(Tls::trusting(ca)?),
        (Some(ca), Some(cert), Some(key)) => Some(Tls::trusting(ca)?.with_certificate(cert, key)?),
        _ => return Err(usage("--tls-cert and --tls-key go together, and need --tls-ca")),
    })
}

fn secret(file: Option<&Path>, variable: &str) -> Result<Option<String>> {
    if let Some(path) = file {
        let name = path.display().to_string();
        let file = std::fs::File::open(path).with_context(|| format!("cannot open {name}"))?;
        return first_line(std::io::BufReader::new(file), &name).map(Some);
    }
    let value = std::env::var_os(variable).filter(|value| !value.is_empty());
    value.map(|value| first_line(value.as_encoded_bytes(), variable)).transpose()
}

fn first_line(source: impl BufRead, name: &str) -> Result<String> {
    let mut line = String::new();
    let read = Read::take(source, SECRET_BYTES + "\r\n".len() as u64).read_line(&mut line);
    read.with_context(|| format!("cannot read {name}"))?;
    let line = line.trim_end_matches(['\r', '\n']);
    ensure!(
        line.len() as u64 <= SECRET_BYTES,
        "the first line of {name} has more than {SECRET_BYTES} bytes; shorten the secret"
    );
    let line = line.trim_start_matches('\u{feff}');
    ensure!(!line.is_empty(), "{name} is empty; put the secret on its first line");
    Ok(line.to_owned())
}

fn has_terminal() -> bool {
    std::io::stdin().is_terminal() && std::io::stderr().is_terminal()
}

/// What is typed is not shown.
fn ask(prompt: &str) -> Result<String> {
    let terminal = console::Term::stderr();
    terminal.write_str(prompt)?;
    Ok(terminal.read_secure_line()?)
}

fn ask_twice() -> Result<String> {
    let password = ask("New password: ")?;
    ensure!(!password.is_empty(), "the password is empty; type one");
    ensure!(password == ask("Again: ")?, "the two passwords differ; try again");
    Ok(password)
}
