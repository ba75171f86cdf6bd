//! Writers that know what each of their rows may hold, and read it before they write it again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use bucketry::{Batch, Error, ErrorKind, Router, SpaceHandle};
use bucketry_testkit::{Row, eventually, within};
use fastrand::Rng;
use futures::TryStreamExt;
use futures::future::join_all;
use tokio::task::JoinSet;

pub const SPACES: [&str; 2] = ["kv", "docs"];
pub const PROBES: &str = "probes";
const ROWS: u64 = 1200;
const WRITERS: u64 = 4;
/// Short, so that calls which meet a fault end while it lasts.
const TIMEOUT: Duration = Duration::from_millis(1500);
const PACE: Duration = Duration::from_millis(30);

#[derive(Debug)]
struct Key {
    /// Last acknowledged or read.
    known: Option<Row>,
    /// Writes without an answer, each of which may take effect once, at any later time.
    unanswered: Vec<Option<Row>>,
}

impl Key {
    #[track_caller]
    fn observe(&mut self, space: &str, found: Option<Row>) {
        if found != self.known {
            let late = self.unanswered.iter().position(|write| *write == found);
            let late = late.unwrap_or_else(|| panic!("{space} has {found:?} in place of {self:?}"));
            self.known = self.unanswered.swap_remove(late);
        }
    }
}

#[derive(Debug, Default)]
pub struct Tally {
    pub acknowledged: AtomicU64,
    unanswered: AtomicU64,
    refused: AtomicU64,
    stop: AtomicBool,
}

type Keys = BTreeMap<u64, Key>;

pub struct Workload {
    pub tally: Arc<Tally>,
    writers: JoinSet<(&'static str, Keys)>,
}

impl Workload {
    pub async fn start(router: &Router, rng: &mut Rng) -> Self {
        let mut batches = BTreeMap::<_, Batch>::new();
        for (space, id) in SPACES.iter().flat_map(|space| (0..ROWS).map(move |id| (space, id))) {
            let batch = batches.entry(router.bucket_id(&id).unwrap()).or_default();
            *batch = std::mem::take(batch).replace(space, Row::of(id));
        }
        for (bucket, batch) in batches {
            while let Err(error) = router.batch(bucket, &batch).await {
                assert_eq!(error.kind(), ErrorKind::UnknownOutcome, "{error}");
            }
        }
        let mut this = Self { tally: Arc::default(), writers: JoinSet::new() };
        for (space, writer) in SPACES.iter().flat_map(|s| (0..WRITERS).map(move |n| (*s, n))) {
            let key = |id| (id, Key { known: Some(Row::of(id)), unanswered: Vec::new() });
            let keys = (writer..ROWS).step_by(WRITERS as usize).map(key).collect();
            let (handle, tally) = (router.with_timeout(TIMEOUT).space(space), this.tally.clone());
            this.writers.spawn(write(space, handle, keys, tally, rng.fork()));
        }
        this
    }

    /// Passes on a writer's failure.
    pub fn check(&mut self) {
        assert!(self.writers.try_join_next().is_none(), "a writer has failed");
    }

    pub async fn stop(self) -> Written {
        self.tally.stop.store(true, Relaxed);
        let mut spaces = BTreeMap::<_, Keys>::new();
        for (space, keys) in within("the writers", self.writers.join_all()).await {
            spaces.entry(space).or_default().extend(keys);
        }
        Written(spaces)
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { acknowledged, unanswered, refused, .. } = self;
        write!(f, "{acknowledged:?} acknowledged, {unanswered:?} unanswered, {refused:?} refused")
    }
}

#[track_caller]
fn assert_is_outage(error: &Error) {
    let is_fault = matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Io);
    assert!(is_fault || error.is_transient(), "no fault explains {error:?}");
}

async fn write(
    name: &'static str,
    space: SpaceHandle,
    mut keys: Keys,
    tally: Arc<Tally>,
    mut rng: Rng,
) -> (&'static str, Keys) {
    let mut id = 0;
    while !tally.stop.load(Relaxed) {
        tokio::time::sleep(PACE).await;
        // Going back to the last row is what finds a stale read.
        if rng.bool() || !keys.contains_key(&id) {
            id = *rng.choice(keys.keys()).unwrap();
        }
        let key = keys.get_mut(&id).unwrap();
        match space.get(id).await {
            Ok(found) => key.observe(name, found),
            Err(error) => assert_is_outage(&error),
        }
        let row = (rng.u8(..8) > 0).then(|| Row::new(id, format_args!("{:0100}", rng.u64(..))));
        let outcome = match &row {
            Some(row) => space.replace(row).await,
            None => space.delete(id).await,
        };
        let count = match outcome {
            Ok(()) => {
                key.known = row;
                &tally.acknowledged
            }
            Err(error) if error.kind() == ErrorKind::UnknownOutcome => {
                key.unanswered.push(row);
                &tally.unanswered
            }
            Err(error) => {
                assert_is_outage(&error);
                &tally.refused
            }
        };
        count.fetch_add(1, Relaxed);
    }
    (name, keys)
}

/// Returns once every bucket has taken a write.
pub async fn write_to_every_bucket(router: &Router) {
    let space = router.with_timeout(TIMEOUT).space(PROBES);
    let write = async |bucket| {
        let id = (0..).find(|id| router.bucket_id(id).unwrap() == bucket).unwrap();
        let attempt = async || space.replace(Row::of(id)).await.ok();
        eventually(&format!("bucket {bucket} to take a write"), attempt).await;
    };
    join_all((1..=router.bucket_count()).map(write)).await;
}

pub struct Written(BTreeMap<&'static str, Keys>);

impl Written {
    /// Compares with a scan of a space, and returns its rows in the order of their ids.
    pub async fn assert_kept(&mut self, router: &Router, space: &str) -> Vec<Row> {
        let mut rows: Vec<Row> = router.space(space).scan().try_collect().await.unwrap();
        rows.sort_by_key(|row| row.id);
        let mut unmatched = rows.iter().cloned().peekable();
        for (id, key) in self.0.get_mut(space).unwrap() {
            key.observe(space, unmatched.next_if(|row| row.id == *id));
        }
        assert_eq!(unmatched.next(), None, "{space} has a row too many");
        rows
    }
}
