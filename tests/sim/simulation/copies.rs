//! Readers that start while their space is being created, by `init` or by an operator.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use bucketry::{ErrorKind, FieldType, LocalCopy, Router, Space};
use bucketry_testkit::Row;
use tokio::time::sleep;

use super::clients::is_outage;
use super::{Rows, Simulation};
use crate::runtime::{ms, note};

/// A local copy of a space. Nothing asks it to catch up, so it has to follow by itself.
#[derive(Clone)]
pub struct Subscriber {
    pub space: String,
    copy: Arc<OnceLock<LocalCopy>>,
}

impl Subscriber {
    pub fn new(space: &str) -> Self {
        Self { space: space.to_owned(), copy: Arc::default() }
    }

    /// Subscribes as soon as the router can see the space.
    pub async fn subscribe(self, router: Router, occasion: &str) {
        loop {
            match LocalCopy::space(&router, &self.space).subscribe().await {
                Ok(copy) => break self.copy.set(copy).unwrap(),
                Err(error) => check_early(&error),
            }
            sleep(ms(fastrand::u64(1..100))).await;
        }
        note(&format!("copy started at {occasion}"), &self.space);
    }

    /// How it differs from the cluster, if it does.
    pub fn lacks(&self, cluster: &Rows, buckets: u32) -> Option<String> {
        let Some(copy) = self.copy.get() else { return Some("its start".into()) };
        let mut own = BTreeMap::new();
        for bucket in 1..=buckets {
            match copy.bucket::<Row>(bucket) {
                Ok(rows) => own.extend(rows.into_iter().map(|row| (row.id, row))),
                Err(error) => return Some(error.to_string()),
            }
        }
        let theirs = |id: &u64| cluster.get(&(self.space.clone(), *id));
        let ids = cluster.keys().filter(|(space, _)| *space == self.space).map(|(_, id)| id);
        let id = ids.chain(own.keys()).find(|id| own.get(id) != theirs(id))?;
        Some(format!("row {id}, which is {:?} and not {:?}", theirs(id), own.get(id)))
    }
}

/// Before its space exists everywhere, a call may fail only in these ways.
fn check_early(error: &bucketry::Error) {
    assert!(is_outage(error) || error.kind() == ErrorKind::NoSuchSpace, "{error:?}");
}

impl Simulation {
    /// Describes a new space, and starts a writer, a copy and a feed that race with its creation.
    pub fn expect_space(&mut self, writer: &Router, reader: &Router) -> Space {
        let name = format!("later{}", self.subscribers.len());
        let subscriber = Subscriber::new(&name);
        self.subscribers.push(subscriber.clone());
        self.consumers.spawn(subscriber.subscribe(reader.clone(), "space create"));
        self.add_feed(reader, true, false);
        let (space, is_busy) = (writer.space(&name), self.is_busy.clone());
        self.callers.spawn(async move {
            while is_busy.load(Relaxed) {
                let row = Row::new(fastrand::u64(..40), fastrand::u64(..));
                space.replace(row).await.unwrap_or_else(|error| check_early(&error));
                sleep(ms(fastrand::u64(..150))).await;
            }
        });
        Space::memory(name).key("id", FieldType::Int)
    }
}
