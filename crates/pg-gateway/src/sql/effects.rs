//! What a statement or a function may leave in its session, as far as its words show.
//!
//! These are only reasons to look: after the transaction, the database is asked what is there.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};

use rustc_hash::{FxHashSet, FxHasher};

use super::lexer::{Class, Lexer, Token};
use super::set_config::{Argument, SetConfig, is_reserved};

pub const SESSION_LOCKS: [&str; 4] = [
    "pg_advisory_lock",
    "pg_advisory_lock_shared",
    "pg_try_advisory_lock",
    "pg_try_advisory_lock_shared",
];
pub const SCHEMA_CHANGES: [&str; 10] = [
    "create", "alter", "drop", "comment", "grant", "revoke", "security", "reassign", "import",
    "refresh",
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Effects {
    /// It changes settings that `pg_settings` lists.
    pub settings: bool,
    /// It changes these settings with a dot in their names, which no catalog lists.
    pub custom: BTreeSet<String>,
    /// It takes a session's lock, listens, or makes a temporary object.
    pub leftovers: bool,
    /// It opens or closes a cursor that outlives its transaction.
    pub cursors: bool,
}

impl Effects {
    pub fn is_empty(&self) -> bool {
        !(self.settings || self.leftovers || self.cursors) && self.custom.is_empty()
    }

    pub fn merge(&mut self, other: &Self) {
        self.settings |= other.settings;
        self.leftovers |= other.leftovers;
        self.cursors |= other.cursors;
        self.custom.extend(other.custom.iter().cloned());
    }

    pub fn note_setting(&mut self, name: &str) {
        match name.contains('.') {
            true => drop(self.custom.insert(name.to_ascii_lowercase())),
            false => self.settings = true,
        }
    }

    pub fn note_call(&mut self, call: &SetConfig) {
        match &call.name {
            _ if call.is_surely_local() => {}
            Argument::Text(name) => self.note_setting(&String::from_utf8_lossy(name)),
            _ => self.settings = true,
        }
    }
}

/// Stands for a function's name. Two functions whose hashes collide share their effects.
pub type NameHash = u64;

pub fn name_hash(name: &[u8]) -> NameHash {
    let mut hasher = FxHasher::default();
    name.iter()
        .filter(|byte| **byte != b'"')
        .for_each(|it| it.to_ascii_lowercase().hash(&mut hasher));
    hasher.finish()
}

/// What the body of a function or of a `DO` shows.
#[derive(Default)]
pub struct Body {
    pub effects: Effects,
    pub calls: FxHashSet<NameHash>,
    pub changes_schema: bool,
    /// It sets one of the settings that the gateway keeps itself.
    pub names_tenant: bool,
    pub catches_errors: bool,
}

impl Body {
    pub fn of(source: &[u8]) -> Self {
        let mut body = Self::default();
        body.read(source, true);
        body
    }

    fn read(&mut self, source: &[u8], reads_strings: bool) {
        let (mut lexer, mut previous) = (Lexer::new(source, false), None::<Token<'_>>);
        let mut is_dynamic = false;
        while let Some(token) = lexer.next() {
            let is_first =
                previous.is_none_or(|it| it.is_any(&[";", "begin", "then", "else", "loop"]));
            if token.is("(")
                && let Some(name) = previous
            {
                self.calls.insert(name_hash(name.text));
            } else if token.is("set_config")
                && let Some(call) = SetConfig::read(&mut lexer.clone())
            {
                self.effects.note_call(&call);
                self.names_tenant |= call.is_reserved();
            } else if token.is_any(&SESSION_LOCKS) || token.is("pg_temp") {
                self.effects.leftovers = true;
            } else if is_first && token.class == Class::Word {
                is_dynamic = false;
                self.read_command(token, lexer.clone());
            } else if is_dynamic
                && reads_strings
                && let Some(text) = token.string()
            {
                self.read(&text, false);
                is_dynamic = false;
            }
            self.catches_errors |=
                token.is("when") && previous.is_some_and(|it| it.is("exception"));
            is_dynamic |= token.is("execute");
            previous = Some(token);
        }
    }

    fn read_command(&mut self, first: Token<'_>, mut rest: Lexer<'_>) {
        if first.is_any(&["set", "reset"]) {
            let is_local = rest.eat_any(&["local", "session"]) == Some("local");
            let name = rest.dotted_name().unwrap_or_default();
            self.names_tenant |= is_reserved(name.as_bytes());
            if !is_local {
                self.effects.note_setting(&name);
            }
        } else if first.is("listen") || first.is("create") && eat_temporary(&mut rest) {
            self.effects.leftovers = true;
        } else if first.is_any(&SCHEMA_CHANGES) {
            // A variable may be called `comment`.
            self.changes_schema |= rest.next().is_some_and(|it| it.class == Class::Word);
        }
    }
}

/// Passes the words that make an object temporary.
pub fn eat_temporary(rest: &mut Lexer<'_>) -> bool {
    rest.eat("or replace");
    rest.eat_any(&["global", "local"]);
    rest.eat_any(&["temp", "temporary"]).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_shows_what_outlives_its_transaction_and_nothing_else() {
        let quiet = "BEGIN UPDATE t SET a = 1; SET LOCAL work_mem = 1; comment := 'drop it';
            PERFORM set_config('app.a', f(x, y), true), pg_advisory_xact_lock(1); END";
        let body = Body::of(quiet.as_bytes());
        assert!(body.effects.is_empty() && !body.changes_schema);
        assert!(body.calls.contains(&name_hash(b"F")));

        let loud = "BEGIN SET app.a = 1; PERFORM set_config('App.B', f(x, y), false);
            EXECUTE format('LISTEN %I', c); EXECUTE 'DROP TABLE t'; END";
        let body = Body::of(loud.as_bytes());
        assert_eq!(Vec::from_iter(&body.effects.custom), ["app.a", "app.b"]);
        assert!(body.effects.leftovers && body.changes_schema && !body.effects.settings);
    }
}
