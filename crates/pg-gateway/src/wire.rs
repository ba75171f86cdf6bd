//! A socket that carries PostgreSQL's messages, to a client or to a database.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bucketry_pg_client::PgSocket;
use bytes::{Buf, BufMut, BytesMut};
use pgwire::messages::{DecodeContext, Message, ProtocolVersion};
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::time::timeout;

use crate::failure::{Outcome, violation};

/// Nothing is added to a buffer that holds this much, until it has been sent.
pub const BUFFER_BYTES: usize = 128 << 10;
const READ_BYTES: usize = 16 << 10;

/// One whole message, with its tag and length.
pub struct Frame(pub BytesMut);

impl Frame {
    pub fn tag(&self) -> u8 {
        self.0[0]
    }

    pub fn body(&self) -> &[u8] {
        &self.0[5..]
    }

    pub fn body_mut(&mut self) -> &mut [u8] {
        &mut self.0[5..]
    }

    pub fn decode<M: Message>(mut self) -> Outcome<M> {
        let message = M::decode(&mut self.0, &DecodeContext::new(ProtocolVersion::PROTOCOL3_0))?;
        message.ok_or_else(|| violation("a message is cut short"))
    }
}

pub fn put_frame(out: &mut BytesMut, tag: u8, body: impl FnOnce(&mut BytesMut)) {
    out.put_u8(tag);
    let start = out.len();
    out.put_u32(0);
    body(out);
    let length = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
}

/// Takes a string and its terminator off the front.
pub fn take_string<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (string, rest) = bytes.split_at(bytes.iter().position(|byte| *byte == 0)?);
    *bytes = &rest[1..];
    Some(string)
}

/// The values of a `DataRow`.
pub fn values(row: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    let mut rest = row.get(2..).unwrap_or_default();
    std::iter::from_fn(move || match usize::try_from(rest.try_get_i32().ok()?) {
        Ok(length) => rest.split_off(..length).map(Some),
        Err(_) => Some(None),
    })
}

pub fn put_row<V: AsRef<[u8]>>(out: &mut BytesMut, values: &[Option<V>]) {
    put_frame(out, b'D', |out| {
        out.put_u16(values.len() as u16);
        for value in values.iter().map(|value| value.as_ref().map(V::as_ref)) {
            out.put_i32(value.map_or(-1, |value| value.len() as i32));
            out.put_slice(value.unwrap_or_default());
        }
    });
}

pub struct Wire {
    socket: Box<dyn PgSocket>,
    pub input: BytesMut,
    pub output: BytesMut,
    /// The bytes that are still owed of a large row, which is being written in parts.
    pub rest_of_row: usize,
    /// TLS may still hold bytes that it was given.
    is_unflushed: bool,
    /// A large message has made the buffers grow.
    has_grown: bool,
}

impl Wire {
    pub fn new(socket: Box<dyn PgSocket>) -> Self {
        let (input, output) = Default::default();
        Self { socket, input, output, rest_of_row: 0, is_unflushed: false, has_grown: false }
    }

    pub fn put(&mut self, message: impl Message) -> Outcome {
        Ok(message.encode(&mut self.output)?)
    }

    pub fn is_full(&self) -> bool {
        self.output.len() >= BUFFER_BYTES
    }

    /// The next message's tag and whole size, once those have come.
    pub fn header(&self) -> Option<(u8, usize)> {
        let mut input = &self.input[..];
        Some((input.try_get_u8().ok()?, input.try_get_u32().ok()? as usize + 1))
    }

    /// The next message, if all of it has come.
    pub fn frame(&mut self, most_bytes: usize) -> Outcome<Option<Frame>> {
        match self.header() {
            Some((_, ..5)) => Err(violation("a message has an invalid length")),
            Some((_, size)) if size > most_bytes => Err(violation(format!(
                "a message of {size} bytes is over the limit of {most_bytes}"
            ))),
            Some((_, size)) if size <= self.input.len() => {
                Ok(Some(Frame(self.input.split_to(size))))
            }
            _ => Ok(None),
        }
    }

    /// Returns once bytes have come or gone, as far as each is allowed. It is safe to cancel.
    pub async fn progress(&mut self, sends: bool, receives: bool) -> io::Result<()> {
        poll_fn(|cx| {
            if sends
                && (self.is_unflushed || !self.output.is_empty())
                && self.poll_send(cx)?.is_ready()
            {
                return Poll::Ready(Ok(()));
            }
            if receives { self.poll_receive(cx) } else { Poll::Pending }
        })
        .await
    }

    /// Sends everything, unless the other side takes nothing for `max_wait`.
    pub async fn send(&mut self, max_wait: Duration) -> io::Result<()> {
        while self.is_unflushed || !self.output.is_empty() {
            let stalled = |_| io::Error::new(io::ErrorKind::TimedOut, "it has stopped reading");
            timeout(max_wait, poll_fn(|cx| self.poll_send(cx))).await.map_err(stalled)??;
        }
        Ok(())
    }

    /// Frees the memory that a large message took.
    pub fn shrink(&mut self) {
        if self.has_grown && self.input.is_empty() {
            (self.input, self.output) = (BytesMut::new(), BytesMut::from(&self.output[..]));
            self.has_grown = false;
        }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.has_grown |= self.output.len() > 2 * BUFFER_BYTES;
        if self.output.is_empty() {
            ready!(Pin::new(&mut self.socket).poll_flush(cx))?;
            self.is_unflushed = false;
            return Poll::Ready(Ok(()));
        }
        match ready!(Pin::new(&mut self.socket).poll_write(cx, &self.output))? {
            0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            sent => self.output.advance(sent),
        }
        self.is_unflushed = Pin::new(&mut self.socket).poll_flush(cx)?.is_pending();
        Poll::Ready(Ok(()))
    }

    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.has_grown |= self.input.len() > 2 * BUFFER_BYTES;
        if self.input.capacity() - self.input.len() < READ_BYTES / 4 {
            self.input.reserve(READ_BYTES);
        }
        match ready!(pin!(self.socket.read_buf(&mut self.input)).poll(cx))? {
            0 => Poll::Ready(Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it was closed"))),
            _ => Poll::Ready(Ok(())),
        }
    }
}
