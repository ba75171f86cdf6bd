//! Reads migration files: their versions, their scopes and their SQL.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use bucketry_core::{Error, Result};
use bucketry_rpc::messages::{AppliedMigration, MigrationScope, PlanAdoption};
use bucketry_tasks::join::blocking;
use sha1::{Digest, Sha1};

/// Other tools keep the way back in the same file, below one of these lines.
const DOWN_MARKERS: [&str; 3] = ["-- migrate:down", "-- +goose down", "-- +migrate down"];
/// Other tools give each migration a directory, with the SQL in one of these files.
const INNER_FILES: [&str; 2] = ["up.sql", "migration.sql"];

#[derive(Clone, Default)]
pub(super) struct MigrationFile {
    pub version: i64,
    pub name: String,
    pub checksum: String,
    pub sql: String,
    pub scope: MigrationScope,
    /// The file says that it cannot be in a transaction.
    pub is_stepwise: bool,
    pub flags: PlanAdoption,
}

/// SQL files that change the schema or the rows of every database, for [`Admin::migrate`].
///
/// [`Admin::migrate`]: crate::Admin::migrate
#[derive(Clone)]
#[must_use]
pub struct Migrations {
    pub(super) files: Vec<MigrationFile>,
    pub(super) baseline: Option<i64>,
    pub(super) on_applied: Arc<dyn Fn(&str) + Send + Sync>,
}

impl Migrations {
    /// Reads the files `VERSION_NAME.sql` of a directory. Those that end in `.down.sql` are left out.
    pub async fn read(directory: impl AsRef<Path>) -> Result<Self> {
        let directory = directory.as_ref().to_owned();
        Self::new(blocking(move || read_directory(&directory)).await?)
    }

    /// Takes each file's name and text, as from `include_str!`.
    pub fn new(
        files: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Result<Self> {
        let parse =
            |(name, text): (&str, &str)| parse(name, text).map_err(|error| error.within(name));
        let files = files.into_iter().map(|(name, text)| parse((name.as_ref(), text.as_ref())));
        let mut files = files.collect::<Result<Vec<_>>>()?;
        files.sort_by(|a, b| (a.version, &a.name).cmp(&(b.version, &b.name)));
        if let Some([a, b]) = files.array_windows().find(|[a, b]| a.version == b.version) {
            let (a, b) = (&a.name, &b.name);
            return Err(Error::invalid(format!(
                "{a} and {b} have the same version; give one another"
            )));
        }
        Ok(Self { files, baseline: None, on_applied: Arc::new(|_| ()) })
    }

    /// Records the files up to this version without running them, since another tool has.
    pub fn baseline(mut self, version: i64) -> Self {
        self.baseline = Some(version);
        self
    }

    /// Calls `report` with each file's name, once that is applied.
    pub fn on_applied(mut self, report: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.on_applied = Arc::new(report);
        self
    }
}

impl fmt::Debug for Migrations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.files.iter().map(|file| &file.name)).finish()
    }
}

fn read_directory(directory: &Path) -> Result<Vec<(String, String)>> {
    let unread = |path: &Path, cause| Error::io(format!("read {}", path.display()), cause);
    let mut files = Vec::new();
    for entry in std::fs::read_dir(directory).map_err(|cause| unread(directory, cause))? {
        let entry = entry.map_err(|cause| unread(directory, cause))?;
        let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
        let lower = name.to_lowercase();
        let path = match path.is_dir() {
            true => INNER_FILES.map(|inner| path.join(inner)).into_iter().find(|it| it.exists()),
            false => {
                Some(path).filter(|_| lower.ends_with(".sql") && !lower.ends_with(".down.sql"))
            }
        };
        let Some(path) = path.filter(|_| !name.starts_with('.')) else { continue };
        let bytes = std::fs::read(&path).map_err(|cause| unread(&path, cause))?;
        let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
        if is_damaged || text.contains('\0') {
            return Err(Error::invalid(format!("{name} is not UTF-8; save it as that")));
        }
        files.push((name, text.into_owned()));
    }
    Ok(files)
}

pub(super) fn checksum(text: &str) -> String {
    String::from_iter(Sha1::digest(text).iter().map(|byte| format!("{byte:02x}")))
}

/// Returns the text without the comments and blank lines that it starts with.
fn code(mut text: &str) -> &str {
    // Block comments nest.
    let mut depth = 0_usize;
    loop {
        text = text.trim_start();
        (text, depth) = match (text.split_at_checked(2), depth) {
            (Some(("/*", rest)), _) => (rest, depth + 1),
            (Some(("*/", rest)), 1..) => (rest, depth - 1),
            (Some(("--", rest)), 0) => (rest.split_once('\n').map_or("", |(_, rest)| rest), 0),
            (_, 1..) if !text.is_empty() => (&text[text.ceil_char_boundary(1)..], depth),
            _ => return text,
        };
    }
}

/// Returns a statement's first few words in lower case, without comments.
fn keywords(mut statement: &str) -> String {
    let words = std::iter::from_fn(|| {
        let rest = code(statement);
        let end = rest.find(|c: char| c.is_whitespace() || "-/;".contains(c));
        let word;
        (word, statement) = rest.split_at(end.unwrap_or(rest.len()));
        Some(word).filter(|word| !word.is_empty())
    });
    Vec::from_iter(words.take(3)).join(" ").to_lowercase()
}

fn is_begin(statement: &str) -> bool {
    let keywords = keywords(statement);
    let mut words = keywords.split(' ');
    // Any other word after `BEGIN` begins a function's body.
    let modes = ["transaction", "work", "isolation", "read", "deferrable", "not"];
    match (words.next(), words.next()) {
        (Some("begin"), mode) => mode.is_none_or(|mode| modes.contains(&mode)),
        words => words == (Some("start"), Some("transaction")),
    }
}

fn is_commit(statement: &str) -> bool {
    let keywords = keywords(statement);
    ["commit", "end"].contains(&keywords.trim_end_matches(" transaction").trim_end_matches(" work"))
}

pub(super) fn is_setting(statement: &str) -> bool {
    let keywords = keywords(statement).replace("pg_catalog.", "");
    ["set ", "reset ", "select set_config("].iter().any(|start| keywords.starts_with(start))
}

/// Makes one statement of those between a file's own `BEGIN` and `COMMIT`.
pub(super) fn join_blocks(statements: Vec<String>) -> Vec<String> {
    let (mut joined, mut is_open) = (Vec::<String>::new(), false);
    for statement in statements {
        match joined.last_mut() {
            Some(_) if is_open && is_commit(&statement) => is_open = false,
            Some(block) if is_open => *block += &format!("\n{statement}"),
            _ => {
                is_open = is_begin(&statement);
                joined.push(statement);
            }
        }
    }
    joined
}

/// Drops the file's last `COMMIT`, since Bucketry commits it. A `BEGIN` does no harm, and stays.
fn without_commit(lines: &[&str]) -> String {
    let Some(last) = lines.iter().rposition(|line| !code(line).is_empty()) else {
        return lines.join("\n");
    };
    let line = lines[last].split("--").next().unwrap_or_default().trim_end().trim_end_matches(';');
    let (kept, statement) = line.split_at(line.rfind(';').map_or(0, |at| at + 1));
    // Without a BEGIN, an END closes a function's body.
    let has_begun = lines.join("\n").split_inclusive(';').any(is_begin);
    match is_commit(statement) && (has_begun || keywords(statement).starts_with("commit")) {
        true => format!("{}\n{kept}", lines[..last].join("\n")).trim_end().to_owned(),
        false => lines.join("\n"),
    }
}

fn parse(name: &str, text: &str) -> Result<MigrationFile> {
    let digits = name.trim_start_matches(['V', 'v']).split('_').next().unwrap_or_default();
    let digits = digits.trim_end_matches(".sql").replace('-', "");
    let version = digits.parse().map_err(|_| {
        Error::invalid("its name must be VERSION_NAME.sql, with a whole number as the version")
    })?;
    // An editor's line ends must not change what runs, nor make it another file.
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let text = text.trim();
    let is_down =
        |line: &str| DOWN_MARKERS.iter().any(|it| line.trim().to_lowercase().starts_with(it));
    let lines = Vec::from_iter(text.lines().take_while(|line| !is_down(line)));
    let (name, checksum, sql) = (name.to_owned(), checksum(text), without_commit(&lines));
    let mut file = MigrationFile { version, name, checksum, sql, ..MigrationFile::default() };
    // Another tool's own comment may have to be the very first.
    let head = lines.iter().map(|line| line.trim()).filter(|line| !line.is_empty());
    for comment in head.map_while(|line| line.strip_prefix("--")) {
        file.take_comment(comment)?;
    }
    Ok(file)
}

/// Splits at spaces and punctuation that are not in quotes.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let mut quote = None;
    let is_separator = move |c: char| {
        if quote == Some(c) || quote.is_none() && "\"'".contains(c) {
            quote = quote.xor(Some(c));
        }
        quote.is_none() && (c.is_whitespace() || ",:=".contains(c))
    };
    text.split(is_separator).map(|word| word.trim_matches('\'')).filter(|word| !word.is_empty())
}

impl MigrationFile {
    /// A comment that does not begin with `bucketry` counts only if it has nothing but our words.
    fn take_comment(&mut self, comment: &str) -> Result<()> {
        let is_ours = comment
            .trim_start()
            .to_lowercase()
            .strip_prefix("bucketry")
            .is_some_and(|rest| rest.starts_with([':', '.']));
        let (mut taken, mut flag) = (self.clone(), String::new());
        for word in words(comment) {
            let PlanAdoption { shared, add_key, null_tenant, unique_per_database, .. } =
                &mut taken.flags;
            match (&*flag, &*word.to_lowercase()) {
                (
                    _,
                    new @ ("--shared" | "--add-key" | "--null-tenant" | "--unique-per-database"),
                ) => {
                    flag = new.to_owned();
                }
                ("--shared", _) => shared.push(word.into()),
                ("--add-key", _) => add_key.push(word.into()),
                ("--null-tenant", _) => null_tenant.push(word.into()),
                ("--unique-per-database", _) => unique_per_database.push(word.into()),
                (_, "bucketry" | "scope" | "bucketry.scope") => {}
                (_, "all") => taken.scope = MigrationScope::All,
                (_, "shared") => taken.scope = MigrationScope::Shared,
                (_, "first") => taken.scope = MigrationScope::First,
                (_, "no-transaction") => taken.is_stepwise = true,
                _ if !is_ours => return Ok(()),
                _ => {
                    return Err(Error::invalid(format!(
                        "its comment has {word:?}; use shared, first, no-transaction, or one of --shared, --add-key, --null-tenant and --unique-per-database with names"
                    )));
                }
            }
        }
        *self = taken;
        Ok(())
    }

    /// Statement 0 is the whole file.
    pub fn record(&self, statement: i32, checksum: String) -> AppliedMigration {
        AppliedMigration { version: self.version, statement, name: self.name.clone(), checksum }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_the_same_however_an_editor_saves_it() {
        let clean = parse("1_a.sql", "-- bucketry: shared\nSELECT 'a\nb';\n").unwrap();
        let saved =
            parse("1_a.sql", "\u{feff}-- bucketry: shared\r\nSELECT 'a\r\nb';\r\n\r\n").unwrap();
        assert_eq!((saved.sql, saved.checksum), (clean.sql, clean.checksum));
        assert_eq!(saved.scope, MigrationScope::Shared);
    }

    #[test]
    fn versions_are_numbers_as_other_tools_write_them() {
        let names = ["10_b.up.sql", "V9__a.sql", "2017-08-31-230457_c", "0002.sql"];
        let files = Migrations::new(names.map(|name| (name, ""))).unwrap().files;
        let versions = Vec::from_iter(files.iter().map(|file| file.version));
        assert_eq!(versions, [2, 9, 10, 20_170_831_230_457]);
        for names in [&["seed.sql"][..], &["V1.1__a.sql"], &["1_a.sql", "01_b.sql"]] {
            let error = Migrations::new(names.iter().map(|name| (name, ""))).unwrap_err();
            assert!(error.to_string().contains(names[0]), "{error}");
        }
    }

    #[test]
    fn neither_the_way_back_nor_the_files_own_commit_runs() {
        let text = "-- +goose Up\nBEGIN;\nCREATE TABLE a ();\ncommit;\n-- done\n-- +goose Down\nDROP TABLE a;";
        assert_eq!(parse("1_a.sql", text).unwrap().sql, "-- +goose Up\nBEGIN;\nCREATE TABLE a ();");
        for end in ["COMMIT;", "COMMIT; -- done", "END;", "Commit Transaction"] {
            let sql = parse("1_a.sql", &format!("BEGIN; SELECT 1; {end}")).unwrap().sql;
            assert_eq!(sql.trim(), "BEGIN; SELECT 1;");
        }
        let function = "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC\nSELECT 1;\nEND;";
        assert_eq!(parse("1_a.sql", function).unwrap().sql, function);
    }

    #[test]
    fn a_file_that_runs_by_statement_keeps_its_blocks_and_settings() {
        for begin in ["BEGIN;", "BEGIN READ WRITE;", "/* é /* b */ -- */ START /**/ TRANSACTION;"]
        {
            let statements = [begin, "a;", "b;", "COMMIT/**/;", "c;"].map(String::from).to_vec();
            assert_eq!(join_blocks(statements), [&format!("{begin}\na;\nb;"), "c;"]);
        }
        let settings = [
            "-- why\nSET\na = 1;",
            "/* why */ RESET a;",
            "SELECT pg_catalog.set_config('a', '', false);",
        ];
        assert!(settings.into_iter().all(is_setting) && !is_setting("SELECT 1;"));
    }

    #[test]
    fn a_comment_gives_a_scope_unless_it_is_prose() {
        let scope = |line: &str| parse("1_a.sql", line).map(|file| file.scope).ok();
        for line in [
            "-- shared",
            "--scope: shared",
            "-- bucketry.scope = 'shared'",
            "-- The plans.\n\n-- bucketry: shared",
            "-- no-transaction\n-- Bucketry: SHARED",
        ] {
            assert_eq!(scope(line), Some(MigrationScope::Shared), "{line}");
        }
        assert_eq!(scope("-- first, add the shared plans"), Some(MigrationScope::All));
        assert_eq!(scope("-- bucketry: shraed"), None);
        let flags =
            parse("1_a.sql", "-- bucketry: --add-key a,\"b c\" --shared first").unwrap().flags;
        assert_eq!(
            (flags.add_key, flags.shared),
            (vec!["a".into(), "\"b c\"".into()], vec!["first".to_owned()])
        );
    }
}
