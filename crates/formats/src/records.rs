//! Splits text into records of cells, by RFC 4180.
//!
//! The `csv` crate will not do here: it silently mends broken quoting, which can swallow rows, and
//! it sets no limit on the size of a record.

use std::io::Read;

use bucketry_core::limits::ROW_BYTES;

use super::BadLine;
use super::text::Text;

#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    pub delimiter: u8,
    pub quotes: bool,
    /// Spaces around an unquoted cell are not part of it.
    pub trims: bool,
}

#[derive(Clone, Default)]
pub struct CsvRecord {
    pub line: u64,
    text: String,
    ends: Vec<usize>,
    /// How many delimiters have a space behind them.
    spaced: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum CellState {
    /// Before the first character of a cell that is not a space.
    CellStart,
    Plain,
    Quoted,
    /// Behind a quote that either ends the cell or is the first of a pair.
    Quote,
    /// Behind a closing quote and spaces.
    Closed,
}

const BROKEN_QUOTES: &str = "inside quotes write a quote twice, or pass --no-quotes if quotes have \
                             no meaning in this file";

impl CsvRecord {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn cells(&self) -> impl Iterator<Item = &str> {
        let starts = std::iter::once(&0).chain(&self.ends);
        starts.zip(&self.ends).map(|(start, end)| &self.text[*start..*end])
    }

    /// The number of cells, without the empty ones at the end.
    pub fn width(&self) -> usize {
        let filled = self.cells().zip(1..).filter(|(cell, _)| !cell.trim().is_empty());
        filled.last().map_or(0, |(_, number)| number)
    }

    /// Whether it is written as `a, b, c`.
    pub fn is_spaced(&self) -> bool {
        self.spaced > 0 && self.spaced + 1 >= self.width()
    }

    /// Spreadsheets save an empty row as a row of empty cells, and DOS ends a file with Ctrl-Z.
    pub fn is_blank(&self) -> bool {
        self.text.chars().all(|c| c.is_whitespace() || c == '\x1a')
    }

    /// Reads on to a record that is not blank.
    pub fn read_filled(
        &mut self,
        text: &mut Text<impl Read>,
        dialect: Dialect,
    ) -> Result<bool, BadLine> {
        while self.read(text, dialect)? && self.is_blank() {}
        Ok(!self.is_blank())
    }

    /// Reads the next record in place of this one. Returns false at the end of the text.
    ///
    /// The two bytes of a CRLF end a record each, of which the second is blank.
    pub fn read(&mut self, text: &mut Text<impl Read>, dialect: Dialect) -> Result<bool, BadLine> {
        let mut cells = std::mem::take(&mut self.text).into_bytes();
        cells.clear();
        self.ends.clear();
        (self.line, self.spaced) = (text.line(), 0);
        if text.peek()?.is_empty() {
            return Ok(false);
        }
        let mut state = CellState::CellStart;
        loop {
            let block = text.peek()?;
            if block.is_empty() && state == CellState::Quoted {
                return Err(self.bad(format!("a quote is never closed; {BROKEN_QUOTES}")));
            }
            let ended = self.split(block, &mut state, &mut cells, dialect)?;
            let (len, last) = (ended.unwrap_or(block.len()), ended.is_some() || block.is_empty());
            text.take(len);
            if cells.len() + self.ends.len() > ROW_BYTES {
                return Err(self.bad(
                    "the row is over the row limit of 16 MiB; make it smaller, or close its quote",
                ));
            }
            if last {
                self.end_cell(&mut cells, state, dialect);
                self.text = String::from_utf8(cells).map_err(|cause| self.bad(cause))?;
                return Ok(true);
            }
        }
    }

    /// Goes on through `block`. If the record ends in it, returns how many bytes it took.
    fn split(
        &mut self,
        block: &[u8],
        state: &mut CellState,
        cells: &mut Vec<u8>,
        dialect: Dialect,
    ) -> Result<Option<usize>, BadLine> {
        let mut rest = block;
        loop {
            let run = match state {
                CellState::Plain => memchr::memchr3(dialect.delimiter, b'\r', b'\n', rest),
                CellState::Quoted => memchr::memchr(b'"', rest),
                _ => Some(0),
            };
            let (run, behind) = rest.split_at(run.unwrap_or(rest.len()));
            cells.extend_from_slice(run);
            let Some((&byte, behind)) = behind.split_first() else { return Ok(None) };
            rest = behind;
            let start = self.ends.last().copied().unwrap_or(0);
            *state = match (*state, byte) {
                (CellState::Quoted, _) => CellState::Quote,
                (_, b'\r' | b'\n') => return Ok(Some(block.len() - rest.len())),
                _ if byte == dialect.delimiter => {
                    self.end_cell(cells, *state, dialect);
                    CellState::CellStart
                }
                (CellState::CellStart, b'"') if dialect.quotes => {
                    cells.truncate(start);
                    CellState::Quoted
                }
                (CellState::CellStart, b' ' | b'\t') => {
                    self.spaced += usize::from(cells.len() == start && self.len() > 0);
                    cells.extend((!dialect.trims).then_some(byte));
                    CellState::CellStart
                }
                (CellState::Quote, b'"') => {
                    cells.push(byte);
                    CellState::Quoted
                }
                (CellState::Quote | CellState::Closed, b' ') => CellState::Closed,
                (CellState::Quote | CellState::Closed, _) => {
                    let cell = self.ends.len() + 1;
                    return Err(self.bad(format!(
                        "text follows the closing quote of cell {cell}; {BROKEN_QUOTES}"
                    )));
                }
                _ => {
                    cells.push(byte);
                    CellState::Plain
                }
            };
        }
    }

    fn end_cell(&mut self, cells: &mut Vec<u8>, state: CellState, dialect: Dialect) {
        if dialect.trims && state == CellState::Plain {
            while cells.pop_if(|byte| b" \t".contains(byte)).is_some() {}
        }
        self.ends.push(cells.len());
    }

    pub fn bad(&self, cause: impl std::fmt::Display) -> BadLine {
        BadLine::new(self.line.max(1), cause)
    }
}
