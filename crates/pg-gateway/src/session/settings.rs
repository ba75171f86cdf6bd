//! A session's settings, which it takes from one connection to the next.
//!
//! The gateway does not interpret `SET`. Once a transaction that may have changed settings has
//! ended, it asks the database what they are. So rollbacks, savepoints and `SET LOCAL` need no
//! code here.

use std::collections::BTreeMap;

use bytes::BufMut;

use crate::database::backend::{Backend, Reported, State};
use crate::database::catalog::{text, unhex};
use crate::failure::{self, Failure, Outcome};
use crate::sql::{Effects, is_reserved, literal};
use crate::wire::{Wire, put_frame};

const APPLICATION: &str = "application_name";
/// These come last, since the others may need the rights of the role that logged in.
const ROLES: [&str; 2] = ["session_authorization", "role"];
const MOST_SETTINGS: usize = 1000;

const LEFTOVERS: &str = "
    SELECT 'left', 'lock', '' FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()
    UNION SELECT 'left', 'listen', '' FROM pg_catalog.pg_listening_channels()
    UNION SELECT 'left', 'temporary', '' FROM pg_catalog.pg_depend
    WHERE refclassid = 'pg_catalog.pg_namespace'::pg_catalog.regclass AND refobjid = pg_catalog.pg_my_temp_schema()";

pub struct Settings {
    role: String,
    /// This is not sent at the login, or each process of an application would need its own pool.
    application: String,
    values: BTreeMap<String, Vec<u8>>,
    at_login: Reported,
    told: Reported,
}

impl Settings {
    pub fn new(role: &str, application: String, mut at_login: Reported) -> Self {
        if !application.is_empty() {
            at_login.insert(APPLICATION.into(), application.clone().into());
        }
        let (values, told) = Default::default();
        let mut settings = Self { role: role.into(), application, values, at_login, told };
        settings.name_application();
        settings
    }

    /// Puts the login's `application_name` back if the session has none, and says whether it did.
    fn name_application(&mut self) -> bool {
        let is_missing = !self.application.is_empty() && !self.values.contains_key(APPLICATION);
        if is_missing {
            self.values.insert(APPLICATION.into(), self.application.clone().into());
        }
        is_missing
    }

    /// Returns to the settings of the login, and tells the client.
    pub fn reset(&mut self, client: &mut Wire) {
        self.values.clear();
        self.name_application();
        self.report(&self.at_login.clone(), client);
    }

    pub fn told(&self, name: &str) -> &[u8] {
        self.told.get(name.as_bytes()).map_or(&[], Vec::as_slice)
    }

    /// Tells the client of the reported settings that have changed.
    pub fn report(&mut self, reported: &Reported, client: &mut Wire) {
        for (name, value) in reported {
            if self.told.get(name).is_none_or(|told| told != value && name != b"server_version") {
                self.told.insert(name.clone(), value.clone());
                put_frame(&mut client.output, b'S', |out| {
                    out.put_slice(&[&name[..], b"\0", value, b"\0"].concat());
                });
            }
        }
    }

    /// The statements that remove all that others have left on a connection, and set these.
    pub fn script(&self, backend: &Backend) -> Vec<String> {
        let mut script = Vec::new();
        if backend.state != State::Fresh {
            let resets = [
                "RESET ALL",
                "RESET SESSION AUTHORIZATION",
                "RESET ROLE",
                "UNLISTEN *",
                "DISCARD TEMP",
                "DISCARD SEQUENCES",
                "SELECT pg_catalog.pg_advisory_unlock_all()",
            ];
            script.extend(resets.map(String::from));
            script.extend(backend.cursors.is_empty().then(|| "CLOSE ALL".into()));
        }
        let others = self.values.iter().filter(|(name, _)| !ROLES.contains(&name.as_str()));
        let roles = ROLES.iter().filter_map(|name| self.values.get_key_value(*name));
        let calls = Vec::from_iter(others.chain(roles).map(|(name, value)| {
            format!(
                "pg_catalog.set_config({}, {}, false)",
                literal(name.as_bytes()),
                literal(value)
            )
        }));
        script.extend((!calls.is_empty()).then(|| format!("SELECT {}", calls.join(", "))));
        script
    }

    /// Asks what a transaction with these effects has left. Returns whether the connection now has
    /// exactly the session's settings.
    pub async fn survey(&mut self, backend: &mut Backend, mut effects: Effects) -> Outcome<bool> {
        let mut is_exact = !effects.custom.iter().any(|name| is_reserved(name.as_bytes()));
        effects.custom.retain(|name| !is_reserved(name.as_bytes()));
        if effects.is_empty() {
            return Ok(is_exact);
        }
        if effects.settings {
            effects.custom.extend(self.values.keys().filter(|name| name.contains('.')).cloned());
            effects.custom.extend(ROLES.map(String::from));
        }
        let rows = backend.query(&survey_query(&effects)).await?;
        if effects.settings {
            self.values.clear();
        }
        if effects.cursors {
            backend.cursors.clear();
        }
        for row in rows {
            let name = || String::from_utf8_lossy(&unhex(text(&row, 1))).into_owned();
            match (text(&row, 0), text(&row, 1)) {
                ("setting", _) => drop(self.values.insert(name(), unhex(text(&row, 2)))),
                ("cursor", _) => backend.cursors.push(name()),
                (_, "lock") => return Err(left(failure::session_lock())),
                (_, "listen") => return Err(left(failure::listen())),
                _ => return Err(left(failure::temporary_object())),
            }
        }
        self.values.retain(|name, value| name != ROLES[0] || value != self.role.as_bytes());
        if self.values.len() > MOST_SETTINGS {
            let message = format!("a session cannot have more than {MOST_SETTINGS} settings");
            return Err(Failure::new("54000", message));
        }
        is_exact &= !self.name_application();
        Ok(is_exact)
    }
}

fn left(refusal: Failure) -> Failure {
    refusal.and("the transaction has ended, and the session is closed to undo what it left")
}

fn survey_query(effects: &Effects) -> String {
    let hex = |value| format!("pg_catalog.encode(pg_catalog.convert_to({value}, 'UTF8'), 'hex')");
    let (name, value) = (hex("name"), hex("pg_catalog.current_setting(name, true)"));
    let settings = |source: &str| format!("SELECT 'setting', {name}, {value} FROM {source}");
    let mut parts = Vec::new();
    if effects.settings {
        parts.push(settings(
            "pg_catalog.pg_settings WHERE source = 'session' AND name NOT IN ('transaction_isolation', 'transaction_read_only', 'transaction_deferrable')",
        ));
    }
    if !effects.custom.is_empty() {
        let names = Vec::from_iter(effects.custom.iter().map(|name| literal(name.as_bytes())));
        let names = format!("pg_catalog.unnest(ARRAY[{}]) name", names.join(", "));
        parts.push(settings(&format!("{names} WHERE {value} IS NOT NULL")));
    }
    if effects.cursors {
        parts.push(format!(
            "SELECT 'cursor', {name}, '' FROM pg_catalog.pg_cursors WHERE is_holdable"
        ));
    }
    parts.extend(effects.leftovers.then(|| format!("({LEFTOVERS})")));
    parts.join(" UNION ALL ")
}
