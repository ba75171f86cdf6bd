//! Finds a table's header and delimiter, and says what each column holds.

use std::cmp::Reverse;

use super::cells::CellType;
use super::records::{Dialect, Record};
use super::text::Text;
use super::{BadLine, Options, excerpt, first_repeat};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// How far down a header is looked for, counting lines that are not blank.
pub const SEARCHED_LINES: usize = 50;

pub struct Layout {
    pub dialect: Dialect,
    /// The line of the header, or without one of the first row.
    pub line: u64,
    /// Lines above that which hold text.
    pub title_lines: usize,
}

pub enum Column {
    Field {
        name: String,
        kind: CellType,
        in_key: bool,
    },
    /// The header has no name for it, so it must stay empty.
    Unnamed,
    /// `--columns` leaves it out.
    Dropped,
}

/// The first lines that are not blank, with their numbers.
pub fn lines(sample: &[u8]) -> Vec<(u64, String)> {
    let sample = String::from_utf8_lossy(sample).replace("\r\n", "\n");
    let numbered = (1..).zip(sample.split(['\n', '\r']));
    let filled = numbered.filter(|(_, line)| !line.trim().is_empty());
    filled.take(SEARCHED_LINES).map(|(number, line)| (number, line.to_owned())).collect()
}

/// The header is the first line that names every key field.
pub fn find(sample: &[u8], options: &Options) -> Result<Layout, BadLine> {
    let mut lines = lines(sample);
    let declared = lines.first().and_then(|(_, line)| declared_delimiter(line));
    lines.drain(..usize::from(declared.is_some()));
    let delimiters = options.delimiter.or(declared).map_or(DELIMITERS.to_vec(), |one| vec![one]);

    let searched = if options.no_header { 1 } else { lines.len() };
    let mut candidates = Vec::new();
    for (title_lines, (line, text)) in lines.iter().enumerate().take(searched) {
        for &delimiter in &delimiters {
            let dialect = Dialect { delimiter, quotes: !options.no_quotes };
            let cells = split(text, dialect);
            let fits = match &options.columns {
                Some(columns) => cells.len() == columns.len(),
                None => names_key(&cells, options),
            };
            let rank = (may_be_title(&cells, options), *line, Reverse(cells.len()));
            candidates.extend(fits.then_some((rank, Layout { dialect, line: *line, title_lines })));
        }
    }
    let best = candidates.into_iter().min_by_key(|(rank, _)| *rank);
    best.map(|(_, layout)| layout).ok_or_else(|| {
        let (line, text) = lines.first().map_or((1, ""), |(line, text)| (*line, text));
        let json = lines.iter().find(|(_, text)| text.trim_start().starts_with("{\""));
        match json.filter(|_| options.format.is_none()) {
            Some(_) => {
                BadLine::new(line, format!("{} stands above JSON; remove it", excerpt(text)))
            }
            None => BadLine::new(line, no_header(text, options)),
        }
    })
}

/// A title is one cell, which a spreadsheet pads with empty ones.
fn may_be_title(cells: &[String], options: &Options) -> bool {
    let filled = cells.iter().filter(|cell| !cell.is_empty()).count();
    cells.len() == 1 || filled <= 1 && !names_key(cells, options)
}

fn no_header(first_line: &str, options: &Options) -> String {
    let found = excerpt(first_line);
    if let Some(columns) = &options.columns {
        return format!(
            "--columns names {} columns, and the file starts with {found}; give one name for each \
             cell, or name the delimiter with --delimiter",
            columns.len()
        );
    }
    let key: Vec<_> = options.schema.key.iter().map(|(name, _)| format!("{name:?}")).collect();
    format!(
        "no header names the key {}: the file starts with {found}; name the columns with --columns \
         (and --no-header if there is none), or the delimiter with --delimiter",
        key.join(", ")
    )
}

/// Excel reads a first line `sep=;` as the delimiter, and may quote or pad it when it saves.
fn declared_delimiter(line: &str) -> Option<u8> {
    let line = line.trim_start_matches([' ', '"']).as_bytes();
    let (name, [delimiter, padding @ ..]) = line.split_at_checked(4)? else { return None };
    let padded = padding.iter().all(|byte| byte == delimiter || b"\" ".contains(byte));
    (name.eq_ignore_ascii_case(b"sep=") && delimiter.is_ascii() && padded).then_some(*delimiter)
}

/// The names on one line. A name with a line break in it ends there; broken quoting gives none.
fn split(line: &str, dialect: Dialect) -> Vec<String> {
    let read = |line: &str| {
        let mut record = Record::default();
        record.read(&mut Text::new(line.as_bytes(), None).ok()?, dialect).ok()?;
        Some(record.cells().map(clean).collect())
    };
    read(line).or_else(|| read(&format!("{line}\""))).unwrap_or_default()
}

/// Takes off spaces, and the quotes that a space behind the delimiter has kept on.
pub fn clean(name: &str) -> String {
    let trimmed = name.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    let unquoted = trimmed.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    unquoted.filter(|_| name.starts_with(' ')).unwrap_or(trimmed).to_owned()
}

fn same_name(a: &str, b: &str) -> bool {
    a.to_lowercase() == b.to_lowercase()
}

fn names_key(cells: &[String], options: &Options) -> bool {
    let is_named = |field: &str| cells.iter().any(|cell| same_name(cell, field));
    !cells.is_empty() && options.schema.key.iter().all(|(field, _)| is_named(field))
}

/// Gives declared fields their declared spelling and their type.
pub fn columns(mut names: Vec<String>, options: &Options) -> Result<Vec<Column>, String> {
    for (field, _) in options.schema.fields() {
        if !names.contains(field) {
            names
                .iter_mut()
                .filter(|name| same_name(name, field))
                .for_each(|n| n.clone_from(field));
        }
    }
    if let Some(name) = first_repeat(names.iter().filter(|name| !name.is_empty())) {
        return Err(format!(
            "the header repeats the name {}; give each column its own name with --columns",
            excerpt(name)
        ));
    }
    if let Some((field, _)) = options.schema.key.iter().find(|(field, _)| !names.contains(field)) {
        return Err(format!("no column is named {field:?}, a key field; name one with --columns"));
    }
    let mut chosen = vec![None; names.len()];
    for (field, kind) in &options.types {
        let exact = names.iter().position(|name| name == field);
        let at = exact.or_else(|| names.iter().position(|name| same_name(name, field)));
        let at = at.ok_or_else(|| {
            format!("--type names {field:?}, which is not among {}", excerpt(&names.join(", ")))
        })?;
        chosen[at] = Some(*kind);
    }
    let column = |(name, chosen): (String, Option<CellType>)| match name.as_str() {
        "" if options.columns.is_some() => Column::Dropped,
        "" => Column::Unnamed,
        _ => Column::Field {
            kind: options.schema.type_of(&name).map(CellType::from).or(chosen).unwrap_or_default(),
            in_key: options.schema.key.iter().any(|(field, _)| *field == name),
            name,
        },
    };
    Ok(names.into_iter().zip(chosen).map(column).collect())
}
