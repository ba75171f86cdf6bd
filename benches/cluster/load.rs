//! Generators of calls.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::report::percentile;

const TICK: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Calls {
    micros: Vec<f64>,
    seconds: f64,
}

impl Calls {
    pub fn count(&self) -> f64 {
        self.micros.len() as f64
    }

    pub fn per_second(&self) -> f64 {
        self.count() / self.seconds
    }

    /// A percentile of their latency.
    pub fn micros(&mut self, share: f64) -> f64 {
        percentile(&mut self.micros, share)
    }

    pub fn extend(&mut self, more: Self) {
        self.micros.extend(more.micros);
        self.seconds += more.seconds;
    }
}

/// Each of `callers` tasks makes its next call when its last is answered. No call may fail.
pub async fn closed_loop<F: Future<Output = Result<()>> + Send>(
    callers: usize,
    duration: Duration,
    call: impl Fn() -> F + Clone + Send + 'static,
) -> Result<Calls> {
    let (began, mut tasks) = (Instant::now(), JoinSet::new());
    for call in std::iter::repeat_n(call, callers) {
        tasks.spawn(async move {
            let (mut micros, mut now) = (Vec::new(), Instant::now());
            while now < began + duration {
                call().await?;
                let called = std::mem::replace(&mut now, Instant::now());
                micros.push((now - called).as_secs_f64() * 1e6);
            }
            anyhow::Ok(micros)
        });
    }
    let micros = tasks.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
    Ok(Calls { seconds: began.elapsed().as_secs_f64(), micros: micros.concat() })
}

/// Makes calls at a fixed rate, whatever their answers take, for as long as `work` runs.
///
/// Latency counts from the millisecond at which a call was due, so a stall hides no slow call.
pub async fn steady<F: Future<Output = Result<()>>>(
    per_second: u32,
    work: impl Future<Output = Result<()>>,
    call: impl Fn() -> F,
) -> Result<Calls> {
    let (began, mut ticks) = (Instant::now(), ticks());
    let (mut work, mut running) = (std::pin::pin!(work), FuturesUnordered::new());
    let timed = async |due: Instant| call().await.map(|()| due.elapsed().as_secs_f64() * 1e6);
    let mut micros = Vec::new();
    loop {
        tokio::select! {
            biased;
            Some(latency) = running.next() => micros.push(latency?),
            Some(due) = ticks.recv() => running.extend((0..per_second / 1000).map(|_| timed(due))),
            outcome = &mut work => break outcome?,
        }
    }
    while let Some(latency) = running.next().await {
        micros.push(latency?);
    }
    Ok(Calls { micros, seconds: began.elapsed().as_secs_f64() })
}

/// From a thread, since tokio's timer can be a millisecond late.
fn ticks() -> mpsc::Receiver<Instant> {
    let (sender, ticks) = mpsc::channel(1024);
    std::thread::spawn(move || {
        let mut due = Instant::now();
        while sender.blocking_send(due).is_ok() {
            due += TICK;
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
        }
    });
    ticks
}
