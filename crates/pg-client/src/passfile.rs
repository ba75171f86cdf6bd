//! libpq's password file.

use std::path::PathBuf;

use bucketry_core::{Error, ErrorKind, Result};

use crate::database::Database;
use crate::tls;

/// `localhost` stands for the sockets in libpq's default directory, which depends on its build.
const SOCKET_DIRECTORIES: [&str; 3] = ["/var/run/postgresql", "/run/postgresql", "/tmp"];

/// Returns the password for one server, which has asked for it. It blocks.
pub fn password(server: &Database) -> Result<String> {
    let missing = |why: String| {
        let remedy = "give it in PGPASSWORD, the URL or a passfile";
        Error::of(ErrorKind::AccessDenied, format!("the server asks for a password{why}; {remedy}"))
    };
    let file = match server.get("passfile") {
        "" => server.home.as_ref().map(|home| home.join(".pgpass")),
        named => Some(PathBuf::from(named)),
    };
    let file = file.filter(|file| file.is_file()).ok_or_else(|| missing(String::new()))?;
    let name = file.display();
    if !tls::is_private(&file, false) {
        return Err(missing(format!(", and {name} is ignored until you run `chmod 600` on it")));
    }
    let text = std::fs::read(&file).map_err(|cause| Error::io(format!("read {name}"), cause))?;
    let host = server.get("host");
    let alias = if SOCKET_DIRECTORIES.contains(&host) { "localhost" } else { host };
    let wanted =
        [[host, alias], [server.get("port"); 2], [server.name(); 2], [server.get("user"); 2]];
    let found = String::from_utf8_lossy(&text).lines().find_map(|line| entry(line, wanted));
    found.ok_or_else(|| missing(format!(", which {name} does not have")))
}

/// Returns the line's password, if each of its first four fields is `*` or one of those wanted.
pub fn entry(line: &str, wanted: [[&str; 2]; 4]) -> Option<String> {
    let mut rest = Some(line).filter(|line| !line.starts_with('#'))?.chars();
    for choices in wanted {
        let is_any = rest.as_str().starts_with("*:");
        let found = field(&mut rest);
        if !is_any && !choices.contains(&found.as_str()) {
            return None;
        }
    }
    Some(field(&mut rest)).filter(|password| !password.is_empty())
}

fn field(rest: &mut std::str::Chars<'_>) -> String {
    let next = || match rest.next()? {
        ':' => None,
        '\\' => rest.next().or(Some('\\')),
        other => Some(other),
    };
    std::iter::from_fn(next).collect()
}
