//! Reads as much of a statement as routing needs: its first words, and some names in the rest.
//!
//! Nothing here understands a query. Which tables it touches is PostgreSQL's to say.

mod command;
mod effects;
mod lexer;
mod set_config;

use std::ops::Range;

pub use command::{Command, Local, Modes};
pub use effects::{Body, Effects, NameHash, name_hash};
use lexer::Class;
pub use lexer::Lexer;
use rustc_hash::FxHashSet;
pub use set_config::{Argument, SetConfig, TEXT, is_reserved, is_true};

use crate::failure::{self, Outcome};

/// A statement with one of these words may take and give the OIDs of types.
const CATALOG_WORDS: [&str; 17] = [
    "pg_type",
    "pg_attribute",
    "pg_enum",
    "pg_range",
    "pg_proc",
    "pg_class",
    "pg_cast",
    "pg_operator",
    "pg_opclass",
    "pg_constraint",
    "pg_depend",
    "pg_description",
    "pg_init_privs",
    "obj_description",
    "regtype",
    "to_regtype",
    "format_type",
];
/// A statement with one of these words may print a stored query.
const PRINTING_WORDS: [&str; 9] = [
    "pg_get_viewdef",
    "pg_get_ruledef",
    "pg_get_expr",
    "pg_get_functiondef",
    "pg_get_function_sqlbody",
    "pg_views",
    "pg_matviews",
    "pg_rules",
    "pg_policies",
];
const WRITES: [&str; 4] = ["insert", "update", "delete", "merge"];
/// DDL with one of these among its first words cannot run in a transaction block.
const OUTSIDE_BLOCK: [&str; 4] = ["database", "tablespace", "system", "subscription"];

#[derive(Clone, Debug, Default)]
pub struct Analysis {
    pub command: Command,
    pub effects: Effects,
    /// These are the words before parentheses, among which are the functions that it calls.
    pub calls: FxHashSet<NameHash>,
    pub set_configs: Vec<SetConfig>,
    /// The statement executes this prepared one, whose name stands there.
    pub executes: Option<(String, Range<usize>)>,
    pub oids: OidUse,
    /// PostgreSQL may refuse to run it in a transaction block.
    pub may_refuse_block: bool,
    /// It is an `INSERT`, `UPDATE`, `DELETE` or `MERGE`, or has one in its `WITH`.
    pub modifies: bool,
    /// It may print the query of a view or a policy.
    pub prints_queries: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OidUse {
    /// Its constants and parameters may be OIDs of types.
    pub takes: bool,
    /// Its columns may hold them.
    pub gives: bool,
    /// It casts them to integers or text.
    pub casts: bool,
}

impl Analysis {
    /// Fails for what the gateway never runs.
    pub fn of(sql: &[u8], has_escapes: bool) -> Outcome<Self> {
        let (mut lexer, mut effects) = (Lexer::new(sql, has_escapes), Effects::default());
        while lexer.eat(";") {}
        let explains = command::skip_explain(&mut lexer);
        let command = match Command::read(lexer.clone(), &mut effects)? {
            command if !explains || command == Command::Schema => command,
            _ => Command::Query,
        };
        let mut analysis = Self {
            may_refuse_block: matches!(command, Command::Maintenance | Command::Procedure),
            command,
            effects,
            calls: FxHashSet::default(),
            set_configs: Vec::new(),
            executes: command::executed(lexer.clone()),
            oids: OidUse::default(),
            modifies: false,
            prints_queries: false,
        };
        match analysis.command {
            Command::Local(_) => {}
            Command::Schema => analysis.scan_schema_change(lexer),
            _ => analysis.scan(lexer)?,
        }
        Ok(analysis)
    }

    fn scan_schema_change(&mut self, lexer: Lexer<'_>) {
        self.effects.leftovers = true;
        self.may_refuse_block = lexer
            .enumerate()
            .any(|(place, it)| it.is("concurrently") || place == 1 && it.is_any(&OUTSIDE_BLOCK));
    }

    fn scan(&mut self, mut lexer: Lexer<'_>) -> Outcome<()> {
        let Some(first) = lexer.next() else { return Ok(()) };
        let (mut previous, mut writes) = (first, !first.is_any(&["select", "with", "("]));
        self.modifies = first.is_any(&WRITES);
        while let Some(token) = lexer.next() {
            if token.is("(") {
                if previous.is_any(&effects::SESSION_LOCKS) {
                    return Err(failure::session_lock());
                }
                self.calls.insert(name_hash(previous.text));
            } else if token.is("set_config")
                && let Some(call) = SetConfig::read(&mut lexer.clone())
            {
                if call.is_reserved() && self.command != Command::Setting {
                    return Err(failure::unreadable_key());
                }
                self.effects.note_call(&call);
                self.set_configs.push(call);
            } else if token.is("into")
                && !writes
                && !previous.is_any(&["insert", "merge", "as", "."])
            {
                if effects::eat_temporary(&mut lexer.clone()) {
                    return Err(failure::temporary_object());
                }
                (self.command, self.effects.leftovers) = (Command::Schema, true);
            } else if first.is("do")
                && let Some(source) = token.string()
            {
                self.read_block(&source)?;
            } else if matches!(token.class, Class::Word | Class::QuotedName) {
                let bare = token.text.strip_prefix(b"\"").and_then(|it| it.strip_suffix(b"\""));
                let word = bare.unwrap_or(token.text);
                self.oids.takes |=
                    CATALOG_WORDS.iter().any(|it| word.eq_ignore_ascii_case(it.as_bytes()));
                self.prints_queries |= token.is_any(&PRINTING_WORDS)
                    || token.is("information_schema") && lexer.clone().eat(". views");
                self.oids.gives |= token.is("pg_typeof");
                self.oids.casts |= casts_oid(token, lexer.clone());
                writes |= token.is_any(&WRITES);
                self.modifies |=
                    first.is("with") && token.is_any(&WRITES) && !previous.is_any(&["for", "key"]);
            }
            previous = token;
        }
        self.oids.gives |= self.oids.takes;
        // A number that is stored must never be taken for an OID.
        self.oids.takes &= !writes;
        Ok(())
    }

    fn read_block(&mut self, source: &[u8]) -> Outcome<()> {
        let body = Body::of(source);
        if body.names_tenant {
            return Err(failure::unreadable_key());
        }
        if body.changes_schema {
            self.command = Command::Schema;
        }
        self.effects.merge(&body.effects);
        self.calls.extend(body.calls);
        Ok(())
    }
}

fn casts_oid(token: lexer::Token<'_>, mut rest: Lexer<'_>) -> bool {
    let integers = ["int", "integer", "int4", "int8", "bigint"];
    token.is_any(&["oid", "regtype", "typarray", "typelem", "atttypid"])
        && rest.eat(": :")
        && rest
            .next()
            .is_some_and(|it| it.is_any(&integers) || it.is("text") && !token.is("regtype"))
}

/// A string constant that means the same under every setting and encoding.
pub fn literal(text: &[u8]) -> String {
    let is_plain = |byte: &u8| matches!(byte, b' '..=b'~') && !b"'\\".contains(byte);
    if text.iter().all(is_plain) {
        return format!("'{}'", String::from_utf8_lossy(text));
    }
    let hex = String::from_iter(text.iter().map(|byte| format!("{byte:02x}")));
    format!("pg_catalog.convert_from(pg_catalog.decode('{hex}', 'hex'), 'UTF8')")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn analysis(sql: &str) -> Outcome<Analysis> {
        Analysis::of(sql.as_bytes(), false)
    }

    #[test]
    fn every_spelling_of_the_key_is_read() {
        let text = |text: &str| Argument::Text(text.into());
        for (sql, value, is_local) in [
            ("SET bucketry.key = '42'", text("42"), false),
            ("/* a */ set LOCAL \"Bucketry.Key\" TO -7;", text("-7"), true),
            ("SET SESSION bucketry.\"key\" = Acme", text("acme"), false),
            ("SET bucketry.key TO DEFAULT", Argument::Null, false),
            ("RESET bucketry.key", Argument::Null, false),
            ("SELECT set_config('bucketry.key', (-7)::text, 't')", text("-7"), true),
            ("SELECT set_config('bucketry.key', '007'::int::text, true)", text("7"), true),
            ("SELECT set_config('bucketry.key', '007'::text, true)", text("007"), true),
            (
                "SELECT pg_catalog.set_config('bucketry.key', $2::bigint::text, false) AS k",
                Argument::Parameter(1, 20),
                false,
            ),
            (
                "SELECT set_config('bucketry.key', CAST($1 AS text), true)",
                Argument::Parameter(0, 25),
                true,
            ),
        ] {
            let Command::Local(Local::Set(call, _) | Local::SetConfig(call, _)) =
                analysis(sql).unwrap().command
            else {
                panic!("{sql}");
            };
            assert_eq!((call.is_surely_local(), call.value), (is_local, value), "{sql}");
        }
    }

    #[test]
    fn what_cannot_work_is_refused_and_its_lookalikes_are_not() {
        for sql in [
            "SET bucketry.key = 1, 2",
            "SELECT set_config('bucketry.key', id::text, true) FROM shops",
            "SELECT set_config('bucketry.key', '1', true) WHERE false",
            "DO $$ BEGIN SET LOCAL bucketry.key = 1; END $$",
            "LISTEN jobs",
            "CREATE LOCAL TEMP TABLE t (a int)",
            "SELECT 1 INTO TEMP t",
            "SELECT pg_catalog.pg_try_advisory_lock (1)",
            "PREPARE TRANSACTION 'a'",
        ] {
            assert_eq!(analysis(sql).unwrap_err().code(), "0A000", "{sql}");
        }
        for (sql, command) in [
            ("SELECT 'LISTEN', pg_advisory_xact_lock(1)", Command::Query),
            ("CREATE TEMP TABLE t (a int) ON COMMIT DROP", Command::Query),
            ("WITH a AS (INSERT INTO temp VALUES (1)) SELECT 1", Command::Query),
            ("SELECT 1 INTO t", Command::Schema),
            ("EXPLAIN (ANALYZE) CREATE TABLE t AS SELECT 1", Command::Schema),
            ("ROLLBACK WORK TO SAVEPOINT savepoint", Command::RollbackTo("savepoint".into())),
            ("FETCH 10 FROM \"C\";", Command::Cursor("C".into())),
        ] {
            assert_eq!(analysis(sql).unwrap().command, command, "{sql}");
        }
    }

    #[test]
    fn no_beginning_of_a_statement_causes_a_panic() {
        let sql = r#"EXPLAIN (a) PREPARE "p""" (int) AS SELECT set_config('a.b', E'\u00e9\x', $1::bool), $a$b$a$ /* c */"#;
        for (start, end) in
            (0..sql.len()).flat_map(|start| (start..=sql.len()).map(move |end| (start, end)))
        {
            let part = &sql.as_bytes()[start..end];
            Analysis::of(part, true).ok();
            Body::of(part);
            assert!(Lexer::new(part, false).statement().is_none_or(|span| span.end <= part.len()));
        }
    }
}
