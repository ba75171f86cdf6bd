//! Keeps each message once through a backup and its restore.

use std::collections::{BTreeMap, HashMap};

use bucketry_bulk::WriteBuffer;
use bucketry_core::hash::{BucketHash, Hasher};
use bucketry_core::internal::{
    INBOX, Message, Numbered, OUTBOX, OutboxCounter, Receipt, message_key,
};
use bucketry_core::{BucketId, Error, ReplicasetId, Result, value};
use bucketry_feed::log_ends::latest_config;
use bucketry_feed::{Cursor, Feed};
use bucketry_router::Router;
use bucketry_rpc::messages::PauseDeliveries;
use futures::future::try_join_all;

use crate::files::RowFile;
use crate::replay::Replay;

/// Deliveries go on after this long, should the backup stop in the middle.
const PAUSE_MS: u64 = 2000;
const ATTEMPTS: usize = 5;

/// Resumes the feed, and fixes where it ends while deliveries are paused everywhere. Otherwise a
/// backup could have a message's effect without the write that sent it, or lose the message.
pub(crate) async fn feed_to_consistent_end(router: &Router, from: Cursor) -> Result<Feed> {
    for _ in 0..ATTEMPTS {
        let before = pause_deliveries(router, PAUSE_MS).await?;
        let feed = Feed::builder(router).resume(from.clone()).once().start().await;
        if pause_deliveries(router, 0).await? == before {
            return feed;
        }
    }
    Err(Error::unavailable("leaders kept changing while the backup ended; take it again"))
}

async fn pause_deliveries(router: &Router, ms: u64) -> Result<Vec<(ReplicasetId, (u64, u64))>> {
    let (config, pause) = (latest_config(router).await?, &PauseDeliveries { ms });
    let ask = |id| async move {
        Ok((id, router.inner().to_replicaset(id, pause, router.deadline()).await?))
    };
    try_join_all(Vec::from_iter(config.serving().map(|it| it.id)).into_iter().map(ask)).await
}

impl Replay<'_> {
    /// For another number of buckets: sends anew, in their order, the messages that have yet to
    /// take effect. The targets are the outbox and the inbox, whose rows must fit in memory.
    pub async fn write_messages_anew(&self, router: &Router, parts: &[RowFile]) -> Result<()> {
        let mut rows = HashMap::new();
        for part in parts {
            let keep = self.read(part, |_, bucket, space, key, row| {
                let place = (space.name == INBOX, bucket, key.to_vec());
                match row {
                    Some(row) => rows.insert(place, row.to_vec()),
                    None => rows.remove(&place),
                };
            });
            keep.await?;
        }
        let mut waiting = BTreeMap::new();
        for ((has_failed, ..), row) in &rows {
            if value::decode::<Numbered>(row)?.number == 0 {
                continue;
            }
            let message: Message = value::decode(row)?;
            let receipt = rows.get(&(true, message.target, message_key(message.source, 0)));
            let receipt = receipt.map(|row| value::decode::<Receipt>(row)).transpose()?;
            if *has_failed || receipt.is_none_or(|receipt| receipt.last < message.number) {
                waiting.insert((message.source, message.number), message);
            }
        }

        let (config, mut writes) = (router.inner().config(), WriteBuffer::default());
        let (outbox, count) = (config.space_named(OUTBOX)?, config.bucket_count);
        let mut counters = BTreeMap::<BucketId, OutboxCounter>::new();
        for old in waiting.into_values() {
            let source = old.source.saturating_sub(1) % count + 1;
            let target = Hasher::of_key(BucketHash::Mpcrc32, &old.shard_key)?.bucket(count);
            let counter = counters.entry(source).or_default();
            (counter.last, counter.waiting) = (counter.last + 1, counter.waiting + 1);
            let row = value::encode(&Message { source, target, number: counter.last, ..old })?;
            writes.push(source, outbox, &message_key(target, counter.last), Some(&row));
        }
        for (source, counter) in counters {
            writes.push(source, outbox, &message_key(0, 0), Some(&value::encode(&counter)?));
        }
        writes.write(router, None).await
    }
}
