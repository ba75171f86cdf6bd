//! A socket to the server, before and after the login.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bucketry_core::Error;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const AUTHENTICATION_OK: &[u8] = b"R\0\0\0\x08\0\0\0\0";

pub trait PgSocket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> PgSocket for T {}

/// A socket that is connected, and perhaps encrypted, but not logged in.
pub struct PendingLogin {
    pub socket: Box<dyn PgSocket>,
    /// SCRAM binds the login to this hash of the server's certificate.
    pub end_point: Option<Vec<u8>>,
    pub showed_certificate: bool,
}

impl PendingLogin {
    pub fn plain(socket: impl PgSocket + 'static) -> Self {
        Self { socket: Box::new(socket), end_point: None, showed_certificate: false }
    }
}

pub fn broken(cause: impl std::fmt::Display) -> Error {
    Error::unavailable(cause.to_string())
}

/// Hands the driver a socket that is logged in. The driver insists on a startup message of its
/// own, so what it writes is dropped until it has been told that no password is needed.
pub struct LoggedIn {
    socket: Box<dyn PgSocket>,
    unread: &'static [u8],
}

impl LoggedIn {
    pub fn new(socket: Box<dyn PgSocket>) -> Self {
        Self { socket, unread: AUTHENTICATION_OK }
    }
}

impl AsyncRead for LoggedIn {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match self.unread {
            [] => Pin::new(&mut self.socket).poll_read(cx, buffer),
            _ => Pin::new(&mut self.unread).poll_read(cx, buffer),
        }
    }
}

impl AsyncWrite for LoggedIn {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        match self.unread {
            [] => Pin::new(&mut self.socket).poll_write(cx, bytes),
            _ => Poll::Ready(Ok(bytes.len())),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
