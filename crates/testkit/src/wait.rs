//! Waits that end in a failure rather than a hang.

use std::time::{Duration, Instant};

/// This is far beyond what anything takes, so it only turns a hang into a failure.
pub const TIME_LIMIT: Duration = Duration::from_secs(90);
/// Processes get longer, since a heavily loaded machine is slow to start them.
const PROCESS_TIME_LIMIT: Duration = Duration::from_secs(120);

pub async fn within<T>(what: &str, work: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(TIME_LIMIT, work).await;
    outcome.unwrap_or_else(|_| panic!("gave up waiting for: {what}"))
}

/// Polls until `probe` gives a value. It goes by tokio's clock, which a test may have paused.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let polling = async {
        loop {
            match probe().await {
                Some(value) => return value,
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    };
    within(what, polling).await
}

/// Blocks the thread until `probe` gives a value, for tests that drive processes.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(began.elapsed() < PROCESS_TIME_LIMIT, "gave up waiting for: {what}");
        let pause = began.elapsed() / 8;
        std::thread::sleep(pause.clamp(Duration::from_millis(2), Duration::from_millis(100)));
    }
}
