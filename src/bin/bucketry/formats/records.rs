//! Splits text into records of cells, by RFC 4180.
//!
//! The `csv` crate will not do here: it mends broken quoting without a word, which can swallow
//! rows, and a record of its may grow without bound.

use std::io::Read;

use bucketry_protocol::limits::ROW_BYTES;

use super::BadLine;
use super::text::Text;

#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    pub delimiter: u8,
    pub quotes: bool,
}

#[derive(Default)]
pub struct Record {
    pub line: u64,
    text: String,
    ends: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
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

impl Record {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn cells(&self) -> impl Iterator<Item = &str> {
        let starts = std::iter::once(&0).chain(&self.ends);
        starts.zip(&self.ends).map(|(start, end)| &self.text[*start..*end])
    }

    /// Spreadsheets save an empty row as a row of empty cells, and DOS ends a file with Ctrl-Z.
    pub fn is_blank(&self) -> bool {
        self.text.chars().all(|c| c.is_whitespace() || c == '\x1a')
    }

    /// Reads the next record in place of this one. Returns false at the end of the text.
    ///
    /// The two bytes of a CRLF end a record each, of which the second is blank.
    pub fn read(&mut self, text: &mut Text<impl Read>, dialect: Dialect) -> Result<bool, BadLine> {
        let mut cells = std::mem::take(&mut self.text).into_bytes();
        cells.clear();
        self.ends.clear();
        self.line = text.line();
        if text.peek()?.is_empty() {
            return Ok(false);
        }
        let mut place = Place::CellStart;
        loop {
            let block = text.peek()?;
            if block.is_empty() && place == Place::Quoted {
                return Err(self.bad(format!("a quote is never closed; {BROKEN_QUOTES}")));
            }
            let ended = self.split(block, &mut place, &mut cells, dialect)?;
            let (len, last) = (ended.unwrap_or(block.len()), ended.is_some() || block.is_empty());
            text.take(len);
            if cells.len() + self.ends.len() > ROW_BYTES {
                return Err(self.bad(
                    "the row is over the row limit of 16 MiB; make it smaller, or close its quote",
                ));
            }
            if last {
                self.ends.push(cells.len());
                self.text = String::from_utf8(cells).map_err(|cause| self.bad(cause))?;
                return Ok(true);
            }
        }
    }

    /// Goes on through `block`. If the record ends in it, returns how many bytes it took.
    fn split(
        &mut self,
        block: &[u8],
        place: &mut Place,
        cells: &mut Vec<u8>,
        dialect: Dialect,
    ) -> Result<Option<usize>, BadLine> {
        let mut rest = block;
        loop {
            let run = match place {
                Place::Plain => memchr::memchr3(dialect.delimiter, b'\r', b'\n', rest),
                Place::Quoted => memchr::memchr(b'"', rest),
                _ => Some(0),
            };
            let (run, behind) = rest.split_at(run.unwrap_or(rest.len()));
            cells.extend_from_slice(run);
            let Some((&byte, behind)) = behind.split_first() else { return Ok(None) };
            rest = behind;
            *place = match (*place, byte) {
                (Place::Quoted, _) => Place::Quote,
                (_, b'\r' | b'\n') => return Ok(Some(block.len() - rest.len())),
                _ if byte == dialect.delimiter => {
                    self.ends.push(cells.len());
                    Place::CellStart
                }
                (Place::CellStart, b'"') if dialect.quotes => Place::Quoted,
                (Place::Quote, b'"') => {
                    cells.push(byte);
                    Place::Quoted
                }
                (Place::Quote | Place::Closed, b' ') => Place::Closed,
                (Place::Quote | Place::Closed, _) => {
                    let cell = self.ends.len() + 1;
                    return Err(self.bad(format!(
                        "text follows the closing quote of cell {cell}; {BROKEN_QUOTES}"
                    )));
                }
                _ => {
                    cells.push(byte);
                    Place::Plain
                }
            };
        }
    }

    pub fn bad(&self, cause: impl std::fmt::Display) -> BadLine {
        BadLine::new(self.line, cause)
    }
}
