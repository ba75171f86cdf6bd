//! A feed's consumer that takes nothing but a flawless feed, and that stalls and crashes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use bucketry::{BucketId, Change, Cursor, Error, ErrorKind, Event, Feed, Result, Router, Stamp};
use bucketry_testkit::Row;
use futures::StreamExt;
use tokio::time::{sleep, timeout};

use super::app::REGISTERS;
use super::clients::{content, is_outage};
use super::history::History;
use super::{FIRST_FILLER, Rows};
use crate::runtime::{count, log, ms, note, one_in, tick};

#[derive(Clone, Default)]
pub struct FeedCopy {
    /// It began with a snapshot, so a row that it has not heard of does not exist.
    is_whole: bool,
    rows: BTreeMap<(String, u64), Option<Row>>,
    stamps: BTreeMap<BucketId, Stamp>,
    in_transaction: Option<BucketId>,
    values: BTreeSet<u64>,
    /// Every write that began after this tick must come as a change.
    since: Option<u64>,
    cursor: Option<Cursor>,
}

impl FeedCopy {
    pub fn shared(snapshot: bool) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self { is_whole: snapshot, ..Self::default() }))
    }

    fn apply(&mut self, change: &Change) {
        let bucket = change.bucket();
        let open = self.in_transaction.take();
        assert!(open.is_none_or(|open| open == bucket), "the feed mixes transactions: {change:?}");
        self.in_transaction = (!change.ends_transaction()).then_some(bucket);
        let last = self.stamps.insert(bucket, change.stamp());
        assert!(last < Some(change.stamp()), "the feed gave {change:?} after {last:?}");

        let [before, after] =
            [change.before(), change.after()].map(|image| Some(image?.decode::<Row>().unwrap()));
        let (space, (id,)) = (change.space(), change.key().unwrap().decode::<(u64,)>().unwrap());
        if REGISTERS.contains(&space) && id < FIRST_FILLER {
            self.values.extend(after.as_ref().map(content));
        }
        let known = self.rows.insert((space.to_owned(), id), after);
        if let Some(known) = known.or(self.is_whole.then_some(None)) {
            assert_eq!(known, before, "the feed's before image in {change:?}");
        }
    }

    /// What it has yet to get, if anything.
    pub fn lacks(&self, cluster: &Rows, history: &History) -> Option<String> {
        let Some(since) = self.since else { return Some("its start".into()) };
        if let Some(value) = history.written_since(since).find(|v| !self.values.contains(v)) {
            return Some(format!("the acknowledged write of {value}"));
        }
        let attempted = history.attempted();
        let stray = self.values.difference(&attempted).next();
        assert_eq!(stray, None, "the feed gave a write that failed with no effect");
        let mut keys = self.rows.keys().chain(cluster.keys().filter(|_| self.is_whole));
        let own = |key| self.rows.get(key).and_then(Option::as_ref);
        let key = keys.find(|key| own(*key) != cluster.get(key))?;
        Some(format!("{key:?}, which is {:?} and not {:?}", cluster.get(key), own(key)))
    }
}

pub struct FeedReader {
    router: Router,
    name: String,
    /// Whether it is slow now and then, and crashes.
    is_erratic: bool,
    sink: Arc<Mutex<FeedCopy>>,
    /// The sink as of the cursor that the cluster keeps, if that is certain.
    acknowledged: Option<FeedCopy>,
}

impl FeedReader {
    pub fn new(router: Router, name: &str, sink: Arc<Mutex<FeedCopy>>, is_erratic: bool) -> Self {
        Self { router, name: name.to_owned(), is_erratic, sink, acknowledged: None }
    }

    pub async fn run(mut self) {
        loop {
            if let Err(error) = self.live().await {
                // A claim that an earlier life gave up on can still arrive, and shut this one out.
                let is_ousted = error.kind() == ErrorKind::Blocked;
                assert!(is_outage(&error) || is_ousted, "feed {} failed: {error:?}", self.name);
                log(format_args!("feed {}: {error:?}", self.name));
                sleep(ms(100)).await;
            }
        }
    }

    async fn start(&mut self) -> Result<Feed> {
        let builder = Feed::builder(&self.router).name(&self.name);
        let builder = if self.sink.lock().unwrap().is_whole { builder.snapshot() } else { builder };
        if let Some(saved) = self.acknowledged.clone().filter(|_| fastrand::bool()) {
            // During a snapshot, only a consumer that says it went back too is spared repeats.
            let builder = if saved.since.is_some() { builder } else { builder.resume(None) };
            let feed = builder.start().await?;
            note("feed resumed by name", &self.name);
            *self.sink.lock().unwrap() = saved;
            return Ok(feed);
        }
        self.acknowledged = None;
        let stored = self.sink.lock().unwrap().cursor.as_ref().map(Cursor::to_bytes);
        let cursor = stored.map(|bytes| Cursor::from_bytes(&bytes).unwrap());
        let kind = if cursor.is_some() { "feed resumed by cursor" } else { "feed started" };
        let feed = builder.resume(cursor).start().await?;
        note(kind, &self.name);
        let mut sink = self.sink.lock().unwrap();
        if !sink.is_whole {
            sink.since.get_or_insert_with(tick);
        }
        Ok(feed)
    }

    /// Returns `Ok` when it chooses to crash.
    async fn live(&mut self) -> Result<()> {
        let mut feed = self.start().await?;
        let mut is_dirty = false;
        loop {
            self.sink.lock().unwrap().cursor = Some(feed.cursor());
            let event = timeout(ms(250), feed.next()).await.map(|event| event.unwrap());
            let is_idle = event.is_err();
            match event.ok().transpose()? {
                Some(Event::Change(change)) => self.sink.lock().unwrap().apply(&change),
                Some(Event::CaughtUp) => _ = self.sink.lock().unwrap().since.get_or_insert(tick()),
                _ => {}
            }
            is_dirty |= !is_idle;
            self.sink.lock().unwrap().cursor = Some(feed.cursor());
            if is_dirty && (is_idle || one_in(25)) {
                self.acknowledge(&mut feed).await?;
                is_dirty = false;
            }
            if self.is_erratic && one_in(60) {
                return Ok(());
            }
            if self.is_erratic && one_in(80) {
                sleep(ms(fastrand::u64(..1500))).await;
            }
        }
    }

    async fn acknowledge(&mut self, feed: &mut Feed) -> Result<(), Error> {
        self.acknowledged = None;
        feed.ack().await?;
        self.acknowledged = Some(self.sink.lock().unwrap().clone());
        count("feed acknowledged");
        Ok(())
    }
}
