//! Writes a named feed's lines, and finds out when they have arrived.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::FutureExt;
use tokio::io::Interest;
use tokio::net::unix::pipe;
use tokio::time::sleep;

use crate::output::{self, ClosedPipe, Lines};
use crate::signals::Stop;

/// How long a reader has to empty the pipe once the feed is asked to stop.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
/// No event tells a writer that its pipe is empty, so it asks at growing intervals up to this.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// What standard output is.
pub enum Destination {
    Pipe(pipe::Sender),
    File(File),
    /// A terminal or a socket, which reports only that a write failed; or an unnamed feed's output.
    Unchecked,
}

impl Destination {
    pub fn of_stdout() -> io::Result<Self> {
        let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        Ok(match file.metadata()?.file_type() {
            // The checked constructor would make the pipe non-blocking for all who share it.
            kind if kind.is_fifo() => Self::Pipe(pipe::Sender::from_file_unchecked(file)?),
            kind if kind.is_file() || kind.is_block_device() => Self::File(file),
            _ => Self::Unchecked,
        })
    }

    /// A reader such as `head` may empty a pipe in one read and use only a part. So the last line
    /// goes in only after the others have left: a reader that takes it has come back for more.
    pub async fn write(&self, lines: &mut Lines, stop: &Stop) -> Result<()> {
        if let (Self::Pipe(pipe), Some((_, text))) = (self, lines.0.split_last()) {
            let last_line = memchr::memrchr(b'\n', text).map_or(0, |end| end + 1);
            output::write(lines.0.drain(..last_line).as_slice())?;
            emptied(pipe, stop).await?;
        }
        lines.flush()
    }

    /// Returns once all that was written has left the pipe or is on the disk.
    pub async fn confirm(&self, stop: &Stop) -> Result<()> {
        match self {
            Self::Pipe(pipe) => emptied(pipe, stop).await,
            // Like a write, this blocks only the main thread, which runs no spawned task.
            Self::File(file) => file.sync_data().context("cannot sync standard output"),
            Self::Unchecked => Ok(()),
        }
    }
}

async fn emptied(pipe: &pipe::Sender, stop: &Stop) -> Result<()> {
    let (mut pause, mut since_stop) = (Duration::from_millis(1), Duration::ZERO);
    loop {
        let unread = rustix::io::ioctl_fionread(pipe).context("cannot inspect standard output")?;
        let state = pipe.ready(Interest::WRITABLE).now_or_never().transpose()?;
        if state.is_some_and(|state| state.is_write_closed()) || since_stop > STOP_TIMEOUT {
            return Err(ClosedPipe.into());
        } else if unread == 0 {
            return Ok(());
        }
        sleep(pause).await;
        since_stop += if stop.is_asked() { pause } else { Duration::ZERO };
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}
