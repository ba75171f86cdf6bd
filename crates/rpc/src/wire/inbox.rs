//! Cuts the bytes that arrive into frames. Memory is taken as data comes, not as it is announced.

use bucketry_core::Result;
use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::frame::{self, Frame};

const READ_BYTES: usize = 32 << 10;

#[derive(Default)]
pub struct Inbox {
    buffer: BytesMut,
    /// What the frame at the front still lacks.
    missing: usize,
    /// What is left of a refused frame.
    to_skip: usize,
}

pub enum Arrival {
    Frame(Frame),
    /// Its bytes are dropped as they come.
    Refused {
        length: usize,
        sync: Option<u64>,
    },
}

impl Inbox {
    pub fn holding(bytes: &[u8]) -> Self {
        Self { buffer: bytes.into(), ..Self::default() }
    }

    /// Reads once, and returns false at the end of the stream. It is safe to cancel.
    pub async fn fill(&mut self, from: &mut (impl AsyncRead + Unpin)) -> bool {
        if self.buffer.capacity() - self.buffer.len() < self.missing.clamp(1024, READ_BYTES) {
            self.buffer.reserve(self.missing.min(3 * self.buffer.len()).max(READ_BYTES));
        }
        from.read_buf(&mut self.buffer).await.is_ok_and(|count| count > 0)
    }

    /// The length of the frame at the front and what it lacks, once it has filled one read.
    pub fn large_frame(&self) -> Option<(usize, usize)> {
        let is_large = self.missing > 0 && self.buffer.len() >= READ_BYTES;
        is_large.then(|| (self.buffer.len() + self.missing, self.missing))
    }

    /// Drops the unfinished frame at the front, and its other bytes as they come. Returns its sync.
    /// Nothing may have been read since [`next`](Self::next) found it unfinished.
    pub fn skip_frame(&mut self) -> Option<u64> {
        let start = std::mem::take(&mut self.buffer);
        self.to_skip = std::mem::take(&mut self.missing);
        let (width, _) = frame::length(&start).ok()??;
        frame::sync_of(&start[width..])
    }

    /// The next frame, if all of it is here. `accepts` judges its length beforehand.
    pub fn next(&mut self, accepts: impl FnOnce(usize) -> bool) -> Result<Option<Arrival>> {
        let skipped = self.to_skip.min(self.buffer.len());
        self.buffer.advance(skipped);
        self.to_skip -= skipped;
        self.missing = 0;
        let Some((width, length)) = frame::length(&self.buffer)? else { return Ok(None) };
        if !accepts(length) {
            self.buffer.advance(width);
            self.to_skip = length;
            return Ok(Some(Arrival::Refused { length, sync: frame::sync_of(&self.buffer) }));
        }
        self.missing = length.saturating_sub(self.buffer.len() - width);
        if self.missing > 0 {
            return Ok(None);
        }
        self.buffer.advance(width);
        let bytes = self.buffer.split_to(length).freeze();
        if length > 2 * READ_BYTES {
            // Otherwise an idle connection would keep its largest frame's memory.
            self.buffer = self.buffer[..].into();
        }
        Frame::parse(bytes).map(|frame| Some(Arrival::Frame(frame)))
    }
}
