//! Runs one case on a thread and a paused clock of its own, and keeps its history.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::{self, Display, Write};
use std::sync::Once;
use std::time::Duration;

use tokio::time::Instant;
use tracing::{Event, Level, Metadata, Subscriber, field, span};

/// No case takes this much virtual time, unless it hangs.
const LONGEST_CASE: Duration = Duration::from_secs(1200);
const SHOWN_LINES: usize = 3000;
const STACK_BYTES: usize = 16 << 20;

pub type Counts = BTreeMap<String, u64>;

#[derive(Default)]
pub struct Trace {
    started: Option<Instant>,
    pub history: Vec<String>,
    pub counts: Counts,
    /// The first panic on the thread, whether of a check or of the product's own task.
    pub failure: Option<String>,
}

thread_local! {
    static TRACE: RefCell<Option<Trace>> = const { RefCell::new(None) };
}

fn trace<T>(work: impl FnOnce(&mut Trace) -> T) -> Option<T> {
    TRACE.try_with(|trace| trace.try_borrow_mut().ok()?.as_mut().map(work)).ok()?
}

pub fn count(kind: &str) {
    trace(|trace| *trace.counts.entry(kind.to_owned()).or_default() += 1);
}

pub fn has_counted(kind: &str) -> bool {
    let mut found = false;
    trace(|trace| found = trace.counts.contains_key(kind));
    found
}

pub fn log(line: impl Display) {
    trace(|trace| {
        if let (Some(started), None) = (trace.started, &trace.failure) {
            trace.history.push(format!("{:8.3} {line}", started.elapsed().as_secs_f64()));
        }
    });
}

/// Counts and logs.
pub fn note(kind: &str, detail: impl Display) {
    count(kind);
    log(format_args!("{kind}: {detail}"));
}

/// Rises with each call, so it orders the events of one instant too.
pub fn tick() -> u64 {
    thread_local!(static TICKS: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });
    TICKS.replace(TICKS.get() + 1)
}

pub fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub fn one_in(chances: u32) -> bool {
    fastrand::u32(..chances) == 0
}

pub fn any<T: Clone>(among: &[T]) -> T {
    among[fastrand::usize(..among.len())].clone()
}

pub fn run<F: Future<Output = ()>>(seed: u64, case: impl FnOnce() -> F + Send) -> Trace {
    static LISTENING: Once = Once::new();
    LISTENING.call_once(listen);
    let run_case = move || {
        fastrand::seed(seed);
        TRACE.set(Some(Trace::default()));
        let mut builder = tokio::runtime::Builder::new_current_thread();
        #[cfg(tokio_unstable)]
        builder.rng_seed(tokio::runtime::RngSeed::from_bytes(&seed.to_be_bytes()));
        let runtime = builder.enable_time().start_paused(true).build().unwrap();
        let running = std::panic::AssertUnwindSafe(|| runtime.block_on(until_failure(case())));
        std::panic::catch_unwind(running).ok();
        TRACE.take().unwrap()
    };
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
    std::thread::scope(|scope| thread.spawn_scoped(scope, run_case).unwrap().join().unwrap())
}

/// Fails the test, with the history, if the case fails.
pub fn run_case<F: Future<Output = ()>>(title: impl Display, case: impl FnOnce() -> F + Send) {
    let trace = run(0, case);
    assert!(trace.failure.is_none(), "{trace}\nin: {title}");
}

async fn until_failure(case: impl Future<Output = ()>) {
    let started = Instant::now();
    trace(|trace| trace.started = Some(started));
    let failed = async {
        while trace(|trace| trace.failure.is_none()) == Some(true) {
            assert!(started.elapsed() < LONGEST_CASE, "the case does not end");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::select! {
        biased;
        () = case => {}
        () = failed => {}
    }
}

impl Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hidden = self.history.len().saturating_sub(SHOWN_LINES);
        writeln!(f, "history, without its first {hidden} lines:")?;
        self.history[hidden..].iter().try_for_each(|line| writeln!(f, "{line}"))?;
        write!(f, "{}", self.failure.as_deref().unwrap_or("no failure"))
    }
}

fn listen() {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if trace(|trace| _ = trace.failure.get_or_insert(panic.to_string())).is_none() {
            usual(panic);
        }
    }));
    tracing::subscriber::set_global_default(ProductLog).unwrap();
}

/// Copies what the product logs into the history.
struct ProductLog;

impl Subscriber for ProductLog {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let is_own = metadata.target().starts_with("bucketry");
        is_own && metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::from("product:");
        event.record(&mut |field: &field::Field, value: &dyn fmt::Debug| {
            write!(line, " {field}={value:?}").unwrap();
        });
        log(line);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
