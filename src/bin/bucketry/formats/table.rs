//! The rows of a CSV or TSV file.

use std::io::Read;

use bucketry_protocol::msgpack::Write;

use super::cells::CellType;
use super::header::{self, Column, SEARCHED_LINES};
use super::records::{Dialect, Record};
use super::text::Text;
use super::{BadLine, Options, Ragged, Row, excerpt};

pub struct Table<R> {
    text: Text<R>,
    options: Options,
    dialect: Dialect,
    columns: Vec<Column>,
    record: Record,
    title_lines: usize,
    /// How many rows `--ragged` has dealt with, and the line of the first.
    ragged: Option<(u64, u64)>,
}

impl<R: Read> Table<R> {
    pub fn new(mut text: Text<R>, options: Options) -> Result<Self, BadLine> {
        let sample = text.sample(|sample| header::lines(sample).len() == SEARCHED_LINES);
        let found = header::find(sample, &options);
        // Text that cannot be decoded is the likelier cause of a missing header.
        let layout = found.map_err(|missing| text.fault().unwrap_or(missing))?;
        let mut table = Self {
            text,
            options,
            dialect: layout.dialect,
            columns: Vec::new(),
            record: Record::default(),
            title_lines: layout.title_lines,
            ragged: None,
        };
        table.read_header(layout.line)?;
        Ok(table)
    }

    fn read_header(&mut self, line: u64) -> Result<(), BadLine> {
        let unquoted = Dialect { quotes: false, ..self.dialect };
        while self.text.line() < line && self.record.read(&mut self.text, unquoted)? {}
        if !self.options.no_header {
            self.next_record()?;
        }
        let named = || self.record.cells().map(header::clean).collect();
        let names = self.options.columns.clone().unwrap_or_else(named);
        self.columns =
            header::columns(names, &self.options).map_err(|cause| BadLine::new(line, cause))?;
        Ok(())
    }

    fn next_record(&mut self) -> Result<bool, BadLine> {
        while self.record.read(&mut self.text, self.dialect)? {
            if !self.record.is_blank() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn next_row(&mut self) -> Result<Option<Row>, BadLine> {
        while self.next_record()? {
            let line = self.record.line;
            if self.is_ragged() {
                self.ragged.get_or_insert((0, line)).0 += 1;
                match self.options.ragged {
                    Some(Ragged::Fit) => {}
                    Some(Ragged::Skip) => continue,
                    None => return Err(self.ragged_error()),
                }
            }
            let msgpack = self.encode().map_err(|cause| self.record.bad(cause))?;
            return Ok(Some(Row { line, msgpack }));
        }
        Ok(None)
    }

    /// A row may stop short of columns that have no name: spreadsheets pad headers with those.
    fn is_ragged(&self) -> bool {
        let lacking = self.columns.get(self.record.len()..);
        lacking
            .is_none_or(|lacking| lacking.iter().any(|column| !matches!(column, Column::Unnamed)))
    }

    fn ragged_error(&self) -> BadLine {
        self.record.bad(format!(
            "the row is ragged, with {} where the header has {}; quote cells that hold {:?}, or pass \
             --ragged fit or --ragged skip",
            if self.record.len() == 1 { "1 cell".into() } else { format!("{} cells", self.record.len()) },
            self.columns.len(),
            char::from(self.dialect.delimiter)
        ))
    }

    fn encode(&self) -> Result<Vec<u8>, String> {
        let present = self.columns.iter().take(self.record.len());
        let mut row = Vec::with_capacity(256);
        row.map(present.filter(|column| matches!(column, Column::Field { .. })).count());
        for (at, (column, cell)) in self.columns.iter().zip(self.record.cells()).enumerate() {
            match column {
                Column::Field { name, kind, in_key } => {
                    row.str(name);
                    let is_text = matches!(kind, CellType::String | CellType::Bytes);
                    let absent = !is_text && cell.trim().is_empty();
                    if absent || !in_key && self.options.null.as_deref() == Some(cell) {
                        row.nil();
                        continue;
                    }
                    kind.write(cell, self.options.decimal_comma, &mut row).map_err(|why| {
                        let hint = if *in_key { "" } else { why.null_hint() };
                        format!("column {name:?}: {why}{hint}")
                    })?;
                }
                Column::Unnamed if !cell.trim().is_empty() => {
                    return Err(format!(
                        "column {} holds {} and has no name in the header; name the columns with \
                         --columns, where an empty name leaves one out",
                        at + 1,
                        excerpt(cell)
                    ));
                }
                Column::Unnamed | Column::Dropped => {}
            }
        }
        Ok(row)
    }

    pub fn notes(&self) -> Vec<String> {
        let titles = (self.title_lines > 0)
            .then(|| format!("lines of text skipped above the header: {}", self.title_lines));
        let done =
            self.options.ragged.map(|how| if how == Ragged::Fit { "fitted" } else { "skipped" });
        let ragged = self.ragged.zip(done).map(|((rows, line), done)| {
            format!("ragged rows {done}: {rows}, the first on line {line}")
        });
        titles.into_iter().chain(ragged).collect()
    }
}
