//! A copy of the cluster that takes only a flawless feed.

use std::collections::BTreeMap;

use bucketry::{BucketId, Cursor, Event, Feed, Router, Stamp, Value};
use futures::{StreamExt, TryStreamExt};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::within;

/// Fails on a duplicate insert, a delete of an absent row, a before image unlike its own row, a
/// stamp that does not rise, and anything in the middle of a transaction.
#[derive(Default)]
pub struct Sink {
    /// By space and encoded key.
    spaces: BTreeMap<String, BTreeMap<Vec<u8>, Value>>,
    stamps: BTreeMap<BucketId, Stamp>,
    in_transaction: Option<BucketId>,
    /// Just after the last event; `None` asks for a snapshot.
    pub cursor: Option<Cursor>,
    pub changes: usize,
}

impl Sink {
    pub fn apply(&mut self, event: Event) {
        let open = self.in_transaction.take();
        let Event::Change(change) = event else {
            assert_eq!(open, None, "{event:?} came inside a transaction");
            if let Event::DropSpace { name, .. } = event {
                self.spaces.remove(&name);
            }
            return;
        };
        assert!(open.is_none_or(|open| open == change.bucket()), "transactions are mixed");
        self.in_transaction = (!change.ends_transaction()).then_some(change.bucket());
        let last = self.stamps.insert(change.bucket(), change.stamp());
        assert!(last < Some(change.stamp()), "{change:?} came after {last:?}");
        let rows = self.spaces.entry(change.space().to_owned()).or_default();
        let key = change.key().unwrap().as_msgpack().to_vec();
        let before = match change.after() {
            Some(row) => rows.insert(key, row.clone()),
            None => rows.remove(&key),
        };
        assert_eq!(before.as_ref(), change.before(), "{change:?}");
        self.changes += 1;
    }

    /// Applies a feed that ends by itself.
    pub async fn drain(&mut self, mut feed: Feed) {
        while let Some(event) = within("the feed", feed.next()).await {
            self.apply(event.unwrap());
        }
        self.cursor = Some(feed.cursor());
    }

    /// Applies every change up to now.
    pub async fn catch_up(&mut self, router: &Router) {
        let feed = Feed::builder(router).snapshot().resume(self.cursor.take()).once();
        self.drain(feed.start().await.unwrap()).await;
    }

    /// Compares with a scan of every space, so nothing may be writing.
    pub async fn assert_equals(&self, router: &Router) {
        let mut unseen = self.spaces.clone();
        for space in router.admin().spaces().await.unwrap() {
            let scan = router.space(space.name()).scan::<Value>();
            let mut theirs: Vec<Value> = scan.try_collect().await.unwrap();
            let mut own =
                Vec::from_iter(unseen.remove(space.name()).unwrap_or_default().into_values());
            for rows in [&mut own, &mut theirs] {
                rows.sort_by(|a, b| a.as_msgpack().cmp(b.as_msgpack()));
            }
            let differing = own.iter().zip(&theirs).find(|(own, theirs)| own != theirs);
            assert_eq!((own.len(), differing), (theirs.len(), None), "space {}", space.name());
        }
        assert!(unseen.is_empty(), "the sink still has {:?}", unseen.keys());
    }

    /// Goes on in the background. Its feed is dropped, and resumed from the cursor's stored form,
    /// after a random number of events up to `life`.
    pub async fn follow(mut self, router: &Router, life: usize) -> Consumer {
        let builder = Feed::builder(router).snapshot();
        let mut feed = builder.clone().resume(self.cursor.take()).start().await.unwrap();
        let (stop, mut stopped) = oneshot::channel();
        let task = tokio::spawn(async move {
            loop {
                for _ in 0..fastrand::usize(1..=life) {
                    tokio::select! {
                        biased;
                        _ = &mut stopped => return Self { cursor: Some(feed.cursor()), ..self },
                        event = feed.next() => self.apply(event.unwrap().unwrap()),
                    }
                }
                let cursor: Cursor = feed.cursor().to_string().parse().unwrap();
                feed = builder.clone().resume(cursor).start().await.unwrap();
            }
        });
        Consumer { router: router.clone(), stop, task }
    }
}

/// A [`Sink`] that follows the cluster.
pub struct Consumer {
    router: Router,
    stop: oneshot::Sender<()>,
    task: JoinHandle<Sink>,
}

impl Consumer {
    /// Once nothing writes: catches up, and asserts that the sink equals the cluster.
    pub async fn finish(self) -> Sink {
        self.stop.send(()).ok();
        let mut sink = within("the consumer", self.task).await.unwrap();
        sink.catch_up(&self.router).await;
        sink.assert_equals(&self.router).await;
        sink
    }
}
