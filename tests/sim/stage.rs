//! Runs one story on a thread and a paused clock of its own, and keeps its history.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::{self, Display, Write};
use std::sync::Once;
use std::time::Duration;

use tokio::time::Instant;
use tracing::{Event, Level, Metadata, Subscriber, field, span};

/// No story takes this much virtual time, unless it hangs.
const LONGEST_STORY: Duration = Duration::from_secs(1200);
const SHOWN_LINES: usize = 3000;
const STACK_BYTES: usize = 16 << 20;

pub type Counts = BTreeMap<String, u64>;

#[derive(Default)]
pub struct Journal {
    started: Option<Instant>,
    pub history: Vec<String>,
    pub counts: Counts,
    /// The first panic on the thread, whether of a check or of the product's own task.
    pub failure: Option<String>,
}

thread_local! {
    static JOURNAL: RefCell<Option<Journal>> = const { RefCell::new(None) };
}

fn journal<T>(work: impl FnOnce(&mut Journal) -> T) -> Option<T> {
    JOURNAL.try_with(|journal| journal.try_borrow_mut().ok()?.as_mut().map(work)).ok()?
}

pub fn count(kind: &str) {
    journal(|journal| *journal.counts.entry(kind.to_owned()).or_default() += 1);
}

pub fn has_counted(kind: &str) -> bool {
    let mut found = false;
    journal(|journal| found = journal.counts.contains_key(kind));
    found
}

pub fn log(line: impl Display) {
    journal(|journal| {
        if let (Some(started), None) = (journal.started, &journal.failure) {
            journal.history.push(format!("{:8.3} {line}", started.elapsed().as_secs_f64()));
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

pub fn run<F: Future<Output = ()>>(seed: u64, story: impl FnOnce() -> F + Send) -> Journal {
    static LISTENING: Once = Once::new();
    LISTENING.call_once(listen);
    let play = move || {
        fastrand::seed(seed);
        JOURNAL.set(Some(Journal::default()));
        let mut builder = tokio::runtime::Builder::new_current_thread();
        #[cfg(tokio_unstable)]
        builder.rng_seed(tokio::runtime::RngSeed::from_bytes(&seed.to_be_bytes()));
        let runtime = builder.enable_time().start_paused(true).build().unwrap();
        let played = std::panic::AssertUnwindSafe(|| runtime.block_on(until_failure(story())));
        std::panic::catch_unwind(played).ok();
        JOURNAL.take().unwrap()
    };
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
    std::thread::scope(|scope| thread.spawn_scoped(scope, play).unwrap().join().unwrap())
}

/// Fails the test, with the history, if the story fails.
pub fn play<F: Future<Output = ()>>(title: impl Display, story: impl FnOnce() -> F + Send) {
    let journal = run(0, story);
    assert!(journal.failure.is_none(), "{journal}\nin: {title}");
}

async fn until_failure(story: impl Future<Output = ()>) {
    let started = Instant::now();
    journal(|journal| journal.started = Some(started));
    let failed = async {
        while journal(|journal| journal.failure.is_none()) == Some(true) {
            assert!(started.elapsed() < LONGEST_STORY, "the story does not end");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::select! {
        biased;
        () = story => {}
        () = failed => {}
    }
}

impl Display for Journal {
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
        if journal(|journal| _ = journal.failure.get_or_insert(panic.to_string())).is_none() {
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
