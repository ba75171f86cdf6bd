//! A file's bytes as UTF-8 text with line numbers, whatever its encoding and line endings.

use std::io::{self, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE};

use super::BadLine;

const BLOCK: usize = 64 << 10;
const SAMPLE: usize = 1 << 20;

pub struct Text<R> {
    source: R,
    decoder: Decoder,
    decoded: Vec<u8>,
    taken: usize,
    /// Set when nothing follows `decoded`: the file has ended, or cannot be read on.
    end: Option<Result<(), String>>,
    line: u64,
    after_cr: bool,
}

impl<R: Read> Text<R> {
    pub fn new(mut source: R, encoding: Option<&'static Encoding>) -> Result<Self, BadLine> {
        let mut start = Vec::new();
        let read = source.by_ref().take(4).read_to_end(&mut start);
        read.map_err(|cause| BadLine::new(1, unreadable(&cause)))?;
        let guess = guess_encoding(&start).map_err(|cause| BadLine::new(1, cause))?;
        // A byte-order mark overrides the decoder's encoding.
        let decoder = encoding.unwrap_or(guess).new_decoder();
        let decoded = Vec::new();
        let mut text =
            Self { source, decoder, decoded, taken: 0, end: None, line: 1, after_cr: false };
        text.decode(&start);
        Ok(text)
    }

    /// The line of the next byte.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// The start of the text, without taking it: all of it, a megabyte, or what is `enough`.
    pub fn sample(&mut self, enough: impl Fn(&[u8]) -> bool) -> &[u8] {
        while self.end.is_none() && self.decoded.len() < SAMPLE && !enough(&self.decoded) {
            self.read_block();
        }
        &self.decoded
    }

    /// What stopped the sample short, if anything did.
    pub fn fault(&mut self) -> Option<BadLine> {
        self.end.as_ref()?.as_ref().err()?;
        self.take(self.decoded.len() - self.taken);
        self.peek().err()
    }

    /// Some of the text that is yet to be taken; empty at the end.
    pub fn peek(&mut self) -> Result<&[u8], BadLine> {
        while self.taken == self.decoded.len() {
            match &self.end {
                Some(Ok(())) => break,
                Some(Err(cause)) => return Err(BadLine::new(self.line, cause)),
                None => {
                    self.decoded.clear();
                    self.taken = 0;
                    self.read_block();
                }
            }
        }
        Ok(&self.decoded[self.taken..])
    }

    /// Passes the first `len` bytes of what [`peek`](Self::peek) gave.
    pub fn take(&mut self, len: usize) {
        let passed = &self.decoded[self.taken..][..len];
        for at in memchr::memchr2_iter(b'\r', b'\n', passed) {
            let after_cr = if at == 0 { self.after_cr } else { passed[at - 1] == b'\r' };
            self.line += u64::from(passed[at] == b'\r' || !after_cr);
        }
        self.after_cr = passed.last().map_or(self.after_cr, |last| *last == b'\r');
        self.taken += len;
    }

    fn read_block(&mut self) {
        let mut block = vec![0; BLOCK];
        match self.source.read(&mut block) {
            Ok(len) => self.decode(&block[..len]),
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => self.end = Some(Err(unreadable(&cause))),
        }
    }

    /// An empty block is the end of the file.
    fn decode(&mut self, block: &[u8]) {
        let start = self.decoded.len();
        let room = self.decoder.max_utf8_buffer_length_without_replacement(block.len());
        self.decoded.resize(start + room.unwrap_or_default(), 0);
        let out = &mut self.decoded[start..];
        let (result, _, written) =
            self.decoder.decode_to_utf8_without_replacement(block, out, block.is_empty());
        self.decoded.truncate(start + written);
        if result != DecoderResult::InputEmpty {
            self.end = Some(Err(format!(
                "the text is not valid {}; name the file's encoding with --encoding, such as \
                 --encoding windows-1252, or save it as UTF-8",
                self.decoder.encoding().name()
            )));
        } else if block.is_empty() {
            self.end = Some(Ok(()));
        }
    }
}

fn unreadable(cause: &io::Error) -> String {
    format!("cannot read the file: {cause}")
}

fn guess_encoding(start: &[u8]) -> Result<&'static Encoding, &'static str> {
    match start {
        [0xff, 0xfe, 0, 0] | [0, 0, 0xfe, 0xff] => Err("the file is UTF-32; save it as UTF-8"),
        b"PK\x03\x04" | [0xd0, 0xcf, 0x11, 0xe0] => {
            Err("the file is a spreadsheet or a ZIP archive, not text; save it as CSV")
        }
        [0x1f, 0x8b, ..] => Err("the file is compressed; pipe it through `gzip -dc` and import -"),
        [1..=255, 0, _, 0] => Ok(UTF_16LE),
        [0, 1..=255, 0, _] => Ok(UTF_16BE),
        _ => Ok(UTF_8),
    }
}
