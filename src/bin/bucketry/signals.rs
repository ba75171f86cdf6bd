//! SIGTERM and Ctrl-C.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::output;

/// How long a clean stop may take.
const GRACE: Duration = Duration::from_secs(20);

/// A first signal asks for a clean stop. A second ends the process at once.
pub struct Stop(watch::Receiver<bool>);

impl Stop {
    pub fn on_signal() -> Result<Self> {
        let listen = |kind| signal(kind).context("cannot listen for signals");
        let (mut terminate, mut interrupt) =
            (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
        // Without a handler, this signal ends the process at `ulimit -f`. With one, the write fails.
        drop(listen(SignalKind::from_raw(libc::SIGXFSZ))?);
        let (ask, asked) = watch::channel(false);
        tokio::spawn(async move {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            ask.send_replace(true);
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
                () = tokio::time::sleep(GRACE) => {}
            }
            output::note("error: stopped without finishing; what was acknowledged is safe");
            std::process::exit(1);
        });
        Ok(Self(asked))
    }

    /// A signal is the normal end of `--follow`. Without it, a signal kills the process as usual,
    /// so that a script does not take a part of the output for the whole.
    pub fn if_following(follow: bool) -> Result<Self> {
        if follow { Self::on_signal() } else { Ok(Self(watch::channel(false).1)) }
    }

    pub fn is_asked(&self) -> bool {
        *self.0.borrow()
    }

    pub async fn asked(&self) {
        if self.0.clone().wait_for(|asked| *asked).await.is_err() {
            std::future::pending().await
        }
    }

    /// Runs `work` to its end, or until a stop is asked for.
    pub async fn or(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        tokio::select! {
            biased;
            () = self.asked() => Ok(()),
            outcome = work => outcome,
        }
    }
}
