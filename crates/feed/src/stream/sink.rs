//! Delivers a feed to a target that confirms what it has stored.

use std::time::Duration;

use bucketry_core::{Error, Result};
use bucketry_tasks::{Backoff, deadline_in};
use futures::TryStreamExt;
use tokio::time::{Instant, timeout, timeout_at};

use super::{Feed, FeedBuilder};
use crate::log_ends::is_retryable;
use crate::merge::SnapshotMode;
use crate::{Cursor, Event};

/// A batch ends with the first transaction that passes one of these.
const BATCH_EVENTS: usize = 4096;
const BATCH_BYTES: usize = 4 << 20;
const BATCH_TIME: Duration = Duration::from_millis(10);
/// A target that takes longer over one step is opened again.
const STEP_TIME: Duration = Duration::from_secs(120);

/// Where a [`Sink`] wants its feed to begin.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum SinkStart {
    /// After the last batch that it has confirmed, as the feed's name remembers. A batch whose
    /// confirmation was lost comes again.
    Confirmed,
    /// After the cursor that it has stored with its data, so that no event comes twice.
    After(Box<Cursor>),
    /// With a new snapshot, since it is empty.
    Snapshot,
}

/// The target of [`FeedBuilder::deliver_to`].
///
/// After an error that [may pass](Error::is_transient), a `Timeout` or an `UnknownOutcome`, the sink
/// is opened again. Any other error ends the delivery.
pub trait Sink: Send {
    /// Connects, and says where to begin.
    fn open(&mut self) -> impl Future<Output = Result<SinkStart>> + Send {
        async { Ok(SinkStart::Confirmed) }
    }

    /// Stores the events of whole transactions, and returns once they are safe. `cursor` is the
    /// place after the last of them.
    fn write(
        &mut self,
        events: &[Event],
        cursor: &Cursor,
    ) -> impl Future<Output = Result<()>> + Send;
}

impl FeedBuilder {
    /// Gives the feed's events to a sink. The feed needs a [name](Self::name), whose cursor moves
    /// only past what the sink has confirmed.
    ///
    /// It waits out any outage of the target or the cluster. With [`once`](Self::once), it fails
    /// after the router's timeout with no progress. Dropping the future loses nothing.
    pub async fn deliver_to(self, sink: &mut impl Sink) -> Result<()> {
        let unnamed = || Error::invalid("a feed that goes to a sink needs a name; give it one");
        let name = self.name.clone().ok_or_else(unnamed)?;
        let first = Backoff::from_millis(50, 5000);
        let (mut backoff, mut give_up) = (first, None);
        loop {
            let mut has_written = false;
            let error = match self.clone().deliver(sink, &mut has_written).await {
                Err(error) if is_retryable(&error) => error,
                ended => return ended,
            };
            if has_written {
                (backoff, give_up) = (first, None);
            }
            if !self.follows && Instant::now() >= *give_up.get_or_insert(self.router.deadline()) {
                return Err(error);
            }
            tracing::warn!(feed = name, %error, "a sink is opened again");
            tokio::time::sleep(backoff.step()).await;
        }
    }

    async fn deliver(mut self, sink: &mut impl Sink, has_written: &mut bool) -> Result<()> {
        let stalled = |_| Error::unavailable("the sink's target does not answer");
        match timeout(STEP_TIME, sink.open()).await.map_err(stalled)?? {
            // The target may have stored a row that a repeated scan no longer finds. Only an
            // overlapping snapshot still delivers that row's delete.
            SinkStart::Confirmed => {
                self.scanning = self.scanning.and(Some(SnapshotMode::Overlapping))
            }
            SinkStart::After(cursor) => self = self.resume(*cursor),
            SinkStart::Snapshot => {
                (self.scanning, self.cursor, self.restarts) =
                    (Some(SnapshotMode::Exact), None, true)
            }
        }
        let mut feed = self.start().await?;
        loop {
            let events = next_batch(&mut feed).await?;
            if !events.is_empty() {
                timeout(STEP_TIME, sink.write(&events, &feed.cursor()))
                    .await
                    .map_err(stalled)??;
                *has_written = true;
            }
            feed.ack().await?;
            if events.is_empty() {
                return Ok(());
            }
        }
    }
}

/// Gathers whole transactions. The batch is empty once the feed has ended.
async fn next_batch(feed: &mut Feed) -> Result<Vec<Event>> {
    let (mut events, mut bytes, mut due) = (Vec::new(), 0, None);
    loop {
        let may_end = events.last().is_some_and(
            |last| !matches!(last, Event::Change(change) if !change.ends_transaction()),
        );
        let next = match due.filter(|_| may_end) {
            // A drop ends its batch. If the batch came again, the drop could undo later changes.
            Some(_) if matches!(events.last(), Some(Event::DropSpace { .. })) => None,
            Some(_) if events.len() >= BATCH_EVENTS || bytes >= BATCH_BYTES => None,
            Some(due) => timeout_at(due, feed.try_next()).await.unwrap_or(Ok(None))?,
            None => feed.try_next().await?,
        };
        let Some(event) = next else { return Ok(events) };
        due.get_or_insert_with(|| deadline_in(BATCH_TIME));
        if let Event::Change(change) = events.push_mut(event) {
            bytes += change
                .before()
                .into_iter()
                .chain(change.after())
                .map(|row| row.as_msgpack().len())
                .sum::<usize>();
        }
    }
}
