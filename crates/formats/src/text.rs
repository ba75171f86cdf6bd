//! A file as UTF-8 text with line numbers, in which a reader can look ahead.

use std::io::{BufReader, Read};

use encoding_rs::Encoding;
use encoding_rs_rw::{DecodingReader, MalformedError};

use super::BadLine;

const BLOCK: usize = 64 << 10;
const LOOKAHEAD_BYTES: usize = 64 << 20;

pub struct Text<R> {
    decoded: DecodingReader<BufReader<R>>,
    buffer: Vec<u8>,
    at: TextOffset,
    looks_ahead: bool,
    /// Why nothing follows the buffer. It is kept for the reader that comes after a look ahead.
    fault: Option<String>,
}

#[derive(Clone, Copy, Default)]
struct TextOffset {
    offset: usize,
    lines: u64,
    last_byte: u8,
}

impl<R: Read> Text<R> {
    /// A byte-order mark overrides the encoding.
    pub fn new(source: R, encoding: &'static Encoding) -> Self {
        let source = BufReader::with_capacity(BLOCK, source);
        let decoded = DecodingReader::new(source, encoding.new_decoder());
        let (buffer, at, looks_ahead, fault) = Default::default();
        Self { decoded, buffer, at, looks_ahead, fault }
    }

    /// The line of the next byte.
    pub fn line(&self) -> u64 {
        self.at.lines + 1
    }

    /// Whatever `look` takes is there to be taken again.
    pub fn look_ahead<T>(&mut self, look: impl FnOnce(&mut Self) -> T) -> T {
        let before = (self.at, std::mem::replace(&mut self.looks_ahead, true));
        let seen = look(self);
        (self.at, self.looks_ahead) = before;
        seen
    }

    /// Some of the text that is yet to be taken; empty at the end.
    pub fn peek(&mut self) -> Result<&[u8], BadLine> {
        if self.at.offset == self.buffer.len() {
            self.fault = self.fault.take().or_else(|| self.fill().err());
            self.fault.as_ref().map_or(Ok(()), |cause| Err(BadLine::new(self.line(), cause)))?;
        }
        Ok(&self.buffer[self.at.offset..])
    }

    /// Passes the first `len` bytes of what [`peek`](Self::peek) gave.
    pub fn take(&mut self, len: usize) {
        for &byte in &self.buffer[self.at.offset..][..len] {
            let ends_line = byte == b'\r' || byte == b'\n' && self.at.last_byte != b'\r';
            (self.at.lines, self.at.last_byte) = (self.at.lines + u64::from(ends_line), byte);
        }
        self.at.offset += len;
    }

    pub fn next_byte(&mut self) -> Result<Option<u8>, BadLine> {
        Ok(self.peek()?.first().copied().inspect(|_| self.take(1)))
    }

    pub fn skip_to(&mut self, line: u64) -> Result<(), BadLine> {
        while self.line() < line && self.next_byte()?.is_some() {}
        Ok(())
    }

    fn fill(&mut self) -> Result<(), String> {
        if !self.looks_ahead {
            self.buffer.clear();
            self.at.offset = 0;
        } else if self.buffer.len() > LOOKAHEAD_BYTES {
            return Err("no row starts within 64 MiB; pass --skip-lines".into());
        }
        let mut block = [0; BLOCK];
        let len =
            self.decoded.read(&mut block).map_err(|cause| {
                match MalformedError::wrapped_in(&cause) {
                    Some(_) => NOT_TEXT.to_owned(),
                    None => format!("cannot read the file: {cause}"),
                }
            })?;
        self.buffer.extend_from_slice(&block[..len]);
        Ok(())
    }
}

pub const NOT_TEXT: &str = "this is not text in the expected encoding, by default UTF-8; pass \
    --encoding, such as windows-1252 or utf-16le, or unpack an archive, or save a spreadsheet as CSV";
