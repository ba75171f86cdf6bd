//! Says what each of a table's columns holds.

use super::cells::CellType;
use super::records::CsvRecord;
use super::{ReadOptions, excerpt, first_repeat};

pub enum Column {
    Field {
        name: String,
        kind: CellType,
        in_key: bool,
    },
    /// The header has no name for it.
    Unnamed,
    /// `--columns` leaves it out.
    Dropped,
}

/// The decoder removes one byte-order mark, but a tool may have put its own before another.
fn trim(name: &str) -> &str {
    name.trim_start_matches('\u{feff}').trim()
}

pub fn same_name(cell: &str, name: &str) -> bool {
    trim(cell).to_lowercase() == name.to_lowercase()
}

/// Gives declared fields their declared spelling and their type.
pub fn columns(header: &CsvRecord, options: &ReadOptions) -> Result<Vec<Column>, String> {
    let given = options.columns.as_ref().map(|names| names.iter().map(String::as_str).collect());
    let names: Vec<&str> = given.unwrap_or_else(|| header.cells().collect());
    let mut names = Vec::from_iter(names.into_iter().map(trim));
    for (field, _) in options.schema.fields() {
        if !names.contains(&field.as_str()) {
            names.iter_mut().filter(|name| same_name(name, field)).for_each(|name| *name = field);
        }
    }
    if let Some(name) = first_repeat(names.iter().filter(|name| !name.is_empty())) {
        let name = excerpt(name);
        return Err(format!("the name {name} repeats; give each column its own with --columns"));
    }
    if let Some((field, _)) = options.schema.key.iter().find(|(key, _)| !names.contains(&&**key)) {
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
    let column = |(name, chosen): (&str, Option<CellType>)| match name {
        "" if options.columns.is_some() => Column::Dropped,
        "" => Column::Unnamed,
        _ => Column::Field {
            kind: options.schema.type_of(name).map(CellType::from).or(chosen).unwrap_or_default(),
            in_key: options.schema.is_key(name),
            name: name.to_owned(),
        },
    };
    Ok(names.into_iter().zip(chosen).map(column).collect())
}

/// Whether a line shows that it is no row: a key cell has its column's name, or a word that is no key.
pub fn is_header(line: &CsvRecord, columns: &[Column]) -> bool {
    columns.iter().zip(line.cells()).any(|(column, cell)| {
        let Column::Field { name, kind, in_key: true } = column else { return false };
        let is_word = cell.contains(char::is_alphabetic) && !cell.contains(char::is_numeric);
        same_name(cell, name) || is_word && kind.write(cell, false, &mut vec![]).is_err()
    })
}
