//! Gathers the frames of many tasks into few writes.
//!
//! Tasks append frames to a queue, and whoever takes the `SocketWriter` out of the state writes
//! them, so there is one writer at a time and frames keep their order. A lone frame is written by
//! its sender, and a burst by the connection's task.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::network::WriteHalf;

/// Above this, whoever fills the outbox waits for [`Outbox::below`].
pub const FULL_BYTES: usize = 4 << 20;
/// A peer that takes no byte for this long is given up.
const STALL: Duration = Duration::from_secs(60);
/// The buffers' memory that is kept between writes, and once nothing is left to write.
const KEPT_BYTES: usize = 2 << 20;
const IDLE_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Outbox {
    state: Mutex<OutboxState>,
    work: Notify,
    written: Notify,
    /// The unsent bytes of this outbox and of others.
    total: Option<Arc<AtomicUsize>>,
}

#[derive(Default)]
struct OutboxState {
    queued: Vec<u8>,
    /// This is absent while someone writes.
    writer: Option<SocketWriter>,
    /// The bytes that are queued, or taken and not yet flushed.
    unsent: usize,
    /// When the write that is under way began, if it could not be made at once.
    writing_since: Option<Instant>,
    closed: bool,
}

/// The socket's write half, with the batch that is being written.
struct SocketWriter {
    sink: WriteHalf,
    batch: Vec<u8>,
    done: usize,
}

impl Outbox {
    pub fn counted_in(total: Arc<AtomicUsize>) -> Self {
        Self { total: Some(total), ..Self::default() }
    }

    fn uncount(&self, bytes: usize) {
        self.total.iter().for_each(|total| _ = total.fetch_sub(bytes, SeqCst));
    }

    pub fn open(&self, sink: WriteHalf) {
        self.state.lock().writer = Some(SocketWriter { sink, batch: Vec::new(), done: 0 });
    }

    /// Drops the socket and all that is unsent, now and later.
    pub fn close(&self) -> Option<WriteHalf> {
        let closed = OutboxState { closed: true, ..OutboxState::default() };
        let OutboxState { writer, unsent, .. } = std::mem::replace(&mut *self.state.lock(), closed);
        self.uncount(unsent);
        self.written.notify_waiters();
        writer.map(|writer| writer.sink)
    }

    pub fn unsent(&self) -> usize {
        self.state.lock().unsent
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().closed
    }

    /// How long the peer has taken over the write that is under way.
    pub fn blocked_for(&self) -> Duration {
        self.state.lock().writing_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Queues frames for the next [`send`](Self::send), and returns the unsent bytes.
    pub fn push(&self, write: impl FnOnce(&mut Vec<u8>)) -> usize {
        let mut state = self.state.lock();
        if !state.closed {
            let before = state.queued.len();
            write(&mut state.queued);
            let added = state.queued.len() - before;
            state.unsent += added;
            self.total.iter().for_each(|total| _ = total.fetch_add(added, SeqCst));
        }
        state.unsent
    }

    /// With nothing more to wait for, writes on this thread, so that a lone call wakes no other.
    /// Otherwise leaves it to [`run`](Self::run), which gathers what follows.
    pub fn send(&self, more_is_coming: bool) {
        if more_is_coming {
            return self.work.notify_one();
        }
        let Some(mut writer) = self.take() else { return };
        let mut context = Context::from_waker(Waker::noop());
        if writer.done < writer.batch.len()
            && let Poll::Ready(Ok(count)) =
                Pin::new(&mut writer.sink).poll_write(&mut context, &writer.batch[writer.done..])
        {
            writer.done += count;
        }
        let finished = writer.done == writer.batch.len()
            && matches!(Pin::new(&mut writer.sink).poll_flush(&mut context), Poll::Ready(Ok(())));
        self.put_back(writer, finished);
    }

    /// Writes whatever is left to it, until the socket fails or stalls.
    pub async fn run(&self) -> io::Error {
        loop {
            self.work.notified().await;
            tokio::task::yield_now().await;
            let Some(mut writer) = self.take() else { continue };
            self.state.lock().writing_since = Some(Instant::now());
            if let Err(cause) = writer.finish().await {
                self.close();
                return cause;
            }
            self.put_back(writer, true);
        }
    }

    /// Waits until fewer than `bytes` are unsent.
    pub async fn below(&self, bytes: usize) {
        loop {
            let written = pin!(self.written.notified());
            if self.unsent() < bytes {
                return;
            }
            written.await;
        }
    }

    fn take(&self) -> Option<SocketWriter> {
        let mut state = self.state.lock();
        if state.unsent == 0 {
            return None;
        }
        let mut writer = state.writer.take()?;
        if writer.batch.is_empty() {
            std::mem::swap(&mut writer.batch, &mut state.queued);
        }
        Some(writer)
    }

    fn put_back(&self, mut writer: SocketWriter, finished: bool) {
        let sent = if finished { writer.batch.len() } else { 0 };
        if finished {
            writer.batch.clear();
            writer.batch.shrink_to(KEPT_BYTES);
            writer.done = 0;
        }
        let mut state = self.state.lock();
        if state.closed {
            return;
        }
        state.unsent -= sent;
        self.uncount(sent);
        let more = state.unsent > 0;
        if !more {
            writer.batch.shrink_to(IDLE_BYTES);
            state.queued.shrink_to(IDLE_BYTES);
        }
        (state.writer, state.writing_since) = (Some(writer), None);
        drop(state);
        if more {
            self.work.notify_one();
        }
        self.written.notify_waiters();
    }
}

impl SocketWriter {
    async fn finish(&mut self) -> io::Result<()> {
        while self.done < self.batch.len() {
            match timeout(STALL, self.sink.write(&self.batch[self.done..])).await?? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                count => self.done += count,
            }
        }
        timeout(STALL, self.sink.flush()).await?
    }
}
