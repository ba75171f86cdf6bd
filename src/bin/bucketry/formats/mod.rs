//! Rows as text: JSON in both directions, and CSV and TSV as people save them.
//!
//! This module needs nothing else of the binary, so that a fuzzer can include it and call [`read`]
//! on a byte slice.

mod cells;
pub mod from_json;
mod header;
mod objects;
mod records;
mod table;
#[cfg(test)]
mod tests;
mod text;
pub mod to_json;

use std::fmt;
use std::io::Read;

use bucketry::FieldType;
use clap::ValueEnum;
use encoding_rs::Encoding;

pub use cells::{CellType, key};
use objects::Objects;
use table::Table;
use text::Text;

/// The declared fields of a space, which decide how their values are spelled.
#[derive(Clone, Debug, Default)]
pub struct Schema {
    pub key: Vec<(String, FieldType)>,
    pub indexed: Vec<(String, FieldType)>,
}

impl Schema {
    fn fields(&self) -> impl Iterator<Item = &(String, FieldType)> {
        self.key.iter().chain(&self.indexed)
    }

    fn type_of(&self, field: &str) -> Option<FieldType> {
        self.fields().find(|(name, _)| name == field).map(|(_, kind)| *kind)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// Cells under a header, split by commas, semicolons, tabs or bars
    #[value(alias = "tsv")]
    Csv,
    /// JSON Lines, or a JSON array of objects
    #[value(alias = "jsonl")]
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Ragged {
    /// Leave out the fields that it lacks, and drop the cells that it has too many
    Fit,
    /// Leave out the row
    Skip,
}

/// What the user has settled about a file. The rest is told from its content.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub schema: Schema,
    pub types: Vec<(String, CellType)>,
    pub format: Option<Format>,
    pub encoding: Option<&'static Encoding>,
    pub delimiter: Option<u8>,
    pub columns: Option<Vec<String>>,
    pub no_header: bool,
    pub no_quotes: bool,
    pub ragged: Option<Ragged>,
    pub decimal_comma: bool,
    pub null: Option<String>,
}

/// A row as a MessagePack map, and the line that it starts on.
#[derive(Debug)]
pub struct Row {
    pub line: u64,
    pub msgpack: Vec<u8>,
}

/// Why reading stopped. The cause ends with the remedy.
#[derive(Debug)]
pub struct BadLine {
    pub line: u64,
    pub cause: String,
}

impl BadLine {
    pub fn new(line: u64, cause: impl fmt::Display) -> Self {
        Self { line, cause: cause.to_string() }
    }
}

impl fmt::Display for BadLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: {}", self.line, self.cause)
    }
}

impl std::error::Error for BadLine {}

/// The rows of a file. Stop at the first error.
pub enum Rows<R> {
    Objects(Objects<R>),
    Table(Table<R>),
}

/// Tells the encoding and the format from the start of `source`, which is read as rows are taken.
pub fn read<R: Read>(source: R, options: Options) -> Result<Rows<R>, BadLine> {
    let mut text = Text::new(source, options.encoding)?;
    let format = options.format.unwrap_or_else(|| sniff(&mut text));
    Ok(match format {
        Format::Json => Rows::Objects(Objects::new(text, options)),
        Format::Csv => Rows::Table(Table::new(text, options)?),
    })
}

/// A title may start with a bracket too, so what follows the bracket decides. A file without text
/// is JSON Lines of no rows.
fn sniff(text: &mut Text<impl Read>) -> Format {
    let first_two = |sample: &[u8]| {
        let mut marks = sample.iter().copied().filter(|byte| !byte.is_ascii_whitespace());
        (marks.next(), marks.next())
    };
    match first_two(text.sample(|sample| first_two(sample).1.is_some())) {
        (Some(b'{') | None, _) | (Some(b'['), Some(b'{' | b'[' | b']') | None) => Format::Json,
        _ => Format::Csv,
    }
}

impl<R: Read> Rows<R> {
    /// What has been left out so far, for the user to check.
    pub fn notes(&self) -> Vec<String> {
        match self {
            Self::Objects(_) => Vec::new(),
            Self::Table(table) => table.notes(),
        }
    }
}

impl<R: Read> Iterator for Rows<R> {
    type Item = Result<Row, BadLine>;

    fn next(&mut self) -> Option<Self::Item> {
        match self {
            Self::Objects(objects) => objects.next_row().transpose(),
            Self::Table(table) => table.next_row().transpose(),
        }
    }
}

/// Quotes the start of a text for a message.
fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

fn first_repeat<T: Ord + Copy>(items: impl Iterator<Item = T>) -> Option<T> {
    let mut sorted: Vec<T> = items.collect();
    sorted.sort_unstable();
    sorted.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| pair[0])
}
