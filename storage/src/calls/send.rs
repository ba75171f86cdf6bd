//! Puts a message in the outbox, in the transaction that sends it. `messages` takes it from there.

use std::time::Duration;

use bucketry_core::hash::{BucketHash, Hasher};
use bucketry_core::internal::{InternalSpaces, Message, OUTBOX, OutboxCounter, message_key};
use bucketry_core::journal::now_ms;
use bucketry_core::{Error, ErrorKind, Result, limits};
use bytes::Bytes;

use super::{Rights, Scope};
use crate::schedule::Job;

impl Scope {
    pub(crate) async fn send(
        &mut self,
        shard_key: Bytes,
        procedure: &str,
        arguments: Bytes,
    ) -> Result<()> {
        let Rights::Write(role) = self.rights else {
            let message =
                "neither a read call nor a trigger can send a message; send it from a write call";
            return Err(Error::of(ErrorKind::AccessDenied, message));
        };
        let target =
            Hasher::of_key(BucketHash::Mpcrc32, &shard_key)?.bucket(self.setup.config.bucket_count);
        let (source, outbox) = (self.bucket, self.internal(InternalSpaces::Messages, OUTBOX)?);
        let mut counter: OutboxCounter =
            self.load(&outbox, &message_key(0, 0)).await?.unwrap_or_default();
        if counter.waiting >= limits::WAITING_MESSAGES {
            return Err(Error::of(
                ErrorKind::LimitExceeded,
                format!(
                    "bucket {source} has {} messages that have yet to arrive; see `bucketry status` for what holds them up",
                    counter.waiting
                ),
            ));
        }
        // A replicaset that has lost its last writes must not give their numbers out again.
        let number = (counter.last + 1).max(now_ms() * 1000);
        (counter.last, counter.waiting) = (number, counter.waiting + 1);
        let message = Message {
            source,
            target,
            number,
            shard_key,
            procedure: procedure.into(),
            arguments,
            role,
        };
        self.store(&outbox, &counter).await?;
        if let Err(error) = self.store(&outbox, &message).await {
            // The procedure may ignore the error and commit.
            counter.waiting -= 1;
            self.store(&outbox, &counter).await?;
            return Err(error);
        }
        self.schedule(Job::Deliver(target), Duration::ZERO);
        Ok(())
    }
}
