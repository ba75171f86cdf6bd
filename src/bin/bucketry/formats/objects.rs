//! The rows of JSON Lines, or of a JSON array, one object in memory at a time.

use std::io::Read;

use bucketry_protocol::limits::ROW_BYTES;

use super::text::Text;
use super::{BadLine, Options, Row, from_json};

/// An escape such as `\u0000` takes six bytes for one.
const OBJECT_BYTES: usize = 6 * ROW_BYTES + (1 << 20);

pub struct Objects<R> {
    text: Text<R>,
    options: Options,
    in_array: bool,
    object: Vec<u8>,
}

/// Follows brackets and strings to where an object ends; the parser judges the rest.
#[derive(Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    fn ends_at(&mut self, byte: u8) -> bool {
        match (self.in_string, byte) {
            (true, b'\n' | b'\r') => return true,
            (true, _) if self.escaped => self.escaped = false,
            (true, b'\\') => self.escaped = true,
            (_, b'"') => self.in_string = !self.in_string,
            (false, b'{' | b'[') => self.depth += 1,
            (false, b'}' | b']') => self.depth -= 1,
            _ => {}
        }
        self.depth == 0
    }
}

impl<R: Read> Objects<R> {
    pub fn new(text: Text<R>, options: Options) -> Self {
        Self { text, options, in_array: false, object: Vec::new() }
    }

    pub fn next_row(&mut self) -> Result<Option<Row>, BadLine> {
        if !self.find_object()? {
            return Ok(None);
        }
        let line = self.text.line();
        let whole = self.take_object()?;
        let json = String::from_utf8_lossy(&self.object);
        let row = match from_json::row(&json, &self.options) {
            Ok(msgpack) => Ok(Some(Row { line, msgpack })),
            Err(_) if !whole && self.object.len() > OBJECT_BYTES => Err(
                "the object does not end within the row limit of 16 MiB; close it or make it smaller"
                    .to_owned(),
            ),
            Err(cause) => Err(cause),
        };
        row.map_err(|cause| BadLine::new(line, cause))
    }

    /// Passes what lies between objects. Returns false at the end of the text.
    fn find_object(&mut self) -> Result<bool, BadLine> {
        loop {
            let cause = match (self.text.peek()?.first().copied(), self.in_array) {
                (Some(b'{'), _) => return Ok(true),
                (None, false) => return Ok(false),
                (Some(b' ' | b'\t' | b'\r' | b'\n' | b'\x1a'), _) | (Some(b','), true) => None,
                (Some(b'['), false) | (Some(b']'), true) => {
                    self.in_array = !self.in_array;
                    None
                }
                (None, true) => Some("the file ends before its array does; is it cut short?"),
                (Some(_), _) => {
                    Some("a row is a JSON object with named fields, such as {\"id\": 1}; write one")
                }
            };
            match cause {
                Some(cause) => return Err(BadLine::new(self.text.line(), cause)),
                None => self.text.take(1),
            }
        }
    }

    /// Returns whether the object's end was found.
    fn take_object(&mut self) -> Result<bool, BadLine> {
        self.object.clear();
        let mut nesting = Nesting::default();
        loop {
            let block = self.text.peek()?;
            let end = block.iter().position(|byte| nesting.ends_at(*byte));
            let len = end.map_or(block.len(), |at| at + 1);
            self.object.extend_from_slice(&block[..len]);
            self.text.take(len);
            if end.is_some() || len == 0 || self.object.len() > OBJECT_BYTES {
                return Ok(end.is_some());
            }
        }
    }
}
