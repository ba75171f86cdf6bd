//! The target's side of a message: runs it once, and sets it aside if it keeps failing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bucketry_core::access::Role;
use bucketry_core::alert::Alert;
use bucketry_core::internal::{INBOX, Message, Numbered, Receipt, message_key};
use bucketry_core::journal::now_ms;
use bucketry_core::{BucketId, Error, ErrorKind, Result, value};
use bucketry_engine::Scan;
use bucketry_rpc::messages::DropMessage;
use bucketry_tasks::deadline_in;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio::time::{Instant, timeout_at};

use super::{Deliver, HasMessages};
use crate::calls::{CallRunner, DEFAULT_TIMEOUT, Rights, Scope, is_final};
use crate::schedule::Job;

/// No message of a request begins later than this.
const REQUEST_TIME: Duration = Duration::from_secs(1);
/// A message whose procedure needs longer is set aside. Its retries get more time, up to a call's.
const PROCEDURE_TIME: Duration = Duration::from_secs(3);
/// A message is set aside once it has failed so often, and for so long.
const FAILURES: (u32, Duration) = (3, Duration::from_secs(3));
/// After a procedure has run out of time, its bucket is left to others for this many times as long.
const REST_FACTOR: u32 = 5;
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A receipt goes once it is this old and its source has no message for the bucket.
const RECEIPT_MS: u64 = 3_600_000;
/// An older offer may be of messages whose receipt has gone. The rest is room for clocks that differ.
const OFFER_MS: u64 = RECEIPT_MS / 2;

pub(crate) struct Inbox {
    pub calls: Arc<CallRunner>,
    /// Taking a message in holds this lock, and is refused before this time.
    pub paused_until: RwLock<Option<Instant>>,
    pub begun: AtomicU64,
    /// The key is a message's source, target and number.
    pub failing: Mutex<BTreeMap<(BucketId, BucketId, u64), Failures>>,
    pub set_aside: Mutex<BTreeMap<BucketId, SetAside>>,
}

pub(crate) struct Failures {
    count: u32,
    since: Instant,
    /// The message is set aside when it is next offered.
    is_persistent: bool,
}

/// What is known of the messages in a bucket's inbox.
#[derive(Default)]
pub(crate) struct SetAside {
    count: u64,
    /// Which of them failed last, and why.
    failure: String,
    procedures: BTreeSet<String>,
    /// The key of the message that ran out of time last. The next pass begins behind it.
    last_late: Option<Bytes>,
    timeouts: u32,
}

fn id(message: &Message) -> (BucketId, BucketId, u64) {
    (message.source, message.target, message.number)
}

/// The error is not transient, so that the source goes on with other targets and comes back later.
fn unready(why: impl std::fmt::Display) -> Error {
    Error::blocked(format!("the message must wait: {why}"))
}

fn late() -> Error {
    Error::of(ErrorKind::Timeout, "the procedure passed its deadline")
}

impl Inbox {
    pub(crate) fn alert(&self) -> Option<Alert> {
        let mut set_aside = self.set_aside.lock();
        set_aside.retain(|bucket, _| self.calls.member.leads() && self.calls.member.owns(*bucket));
        let first = &set_aside.values().next()?.failure;
        let count: u64 = set_aside.values().map(|bucket| bucket.count).sum();
        let others =
            if count > 1 { format!("; {} more are failing", count - 1) } else { String::new() };
        let remedy =
            "mend the cause, and it soon runs; or give it up with `bucketry message drop ID`";
        Some(Alert::new("message_failing", format!("{first}{others}"), remedy))
    }

    pub(crate) async fn pause(&self, time: Duration) -> Result<(u64, u64)> {
        let mut paused_until = self.paused_until.write().await;
        *paused_until = Some(deadline_in(time.min(LONGEST_PAUSE)));
        Ok((self.calls.serving.records()?.leader.term(), self.begun.load(SeqCst)))
    }

    pub(crate) async fn deliver(&self, offer: Deliver) -> Result<usize> {
        let (began, mut taken) = (Instant::now(), 0);
        for message in &offer.messages {
            match self.take(message, offer.read_at_ms).await {
                Ok(()) => taken += 1,
                Err(error) if taken == 0 => return Err(error),
                Err(_) => break,
            }
            if began.elapsed() > REQUEST_TIME {
                break;
            }
        }
        Ok(taken)
    }

    async fn take(&self, message: &Message, read_at_ms: u64) -> Result<()> {
        let setup = self.calls.member.ready_setup()?;
        setup.config.check_bucket(message.target)?;

        let inbox = setup
            .space_named(INBOX)
            .map_err(|_| unready("this member has yet to learn of messages"))?;
        let paused_until = self.paused_until.read().await;
        if paused_until.is_some_and(|until| Instant::now() < until) {
            return Err(unready("a backup is ending"));
        }
        self.begun.fetch_add(1, SeqCst);
        let begin = self.calls.begin(message.target, Rights::Write(message.role));
        let mut scope = timeout_at(deadline_in(REQUEST_TIME), begin)
            .await
            .map_err(|_| unready("the bucket is in use"))??;
        let deadline = deadline_in(PROCEDURE_TIME);
        match scope.load::<Receipt>(inbox, &message_key(message.source, 0)).await? {
            Some(receipt) if receipt.last >= message.number => {
                return self.calls.finish(scope, Ok(()), deadline).await;
            }
            None if read_at_ms.saturating_add(OFFER_MS) < now_ms() => {
                return Err(Error::blocked(
                    "the messages were read too long ago; check the members' clocks",
                ));
            }
            _ => scope.store(inbox, &Receipt::of(message, now_ms())).await?,
        }
        if self.failing.lock().get(&id(message)).is_some_and(|failures| failures.is_persistent) {
            scope.schedule(Job::TidyInbox, Duration::ZERO);
            let stored = scope.store(inbox, message).await;
            self.calls.finish(scope, stored, deadline).await?;
        } else if let Err(error) = self.run(scope, message, deadline).await? {
            // Many messages with one fault must not each hold up the rest for seconds.
            let is_alike = |bucket: &SetAside| bucket.procedures.contains(&message.procedure);
            let is_known = is_final(&error)
                && self.set_aside.lock().get(&message.target).is_some_and(is_alike);
            let mut failing = self.failing.lock();
            // Entries for buckets that have moved away would otherwise stay for ever.
            failing.retain(|_, failures| failures.since.elapsed() < 100 * FAILURES.1);
            let first = || Failures { count: 0, since: Instant::now(), is_persistent: false };
            let failures = failing.entry(id(message)).or_insert_with(first);
            failures.count += 1;
            failures.is_persistent =
                is_known || failures.count >= FAILURES.0 && failures.since.elapsed() >= FAILURES.1;
            return Err(error.as_kind(ErrorKind::Aborted));
        }
        self.failing.lock().remove(&id(message));
        Ok(())
    }

    /// Runs the procedure and commits. The inner error is the message's own fault.
    async fn run(&self, scope: Scope, message: &Message, deadline: Instant) -> Result<Result<()>> {
        let CallRunner { member, procedures, .. } = &*self.calls;
        let procedure = match procedures.find(&message.procedure, &member.address) {
            Ok(procedure) => procedure,
            Err(missing) => {
                drop(scope);
                let error = self.calls.deploys.explain(&message.procedure, missing).await;
                return if error.is_transient() { Err(unready(error)) } else { Ok(Err(error)) };
            }
        };
        let running = procedure.run(scope, member.default_kind(), &message.arguments);
        let Ok((scope, result)) = timeout_at(deadline, running).await else {
            return Ok(Err(late()));
        };
        let failure = result.as_ref().err().filter(|it| it.kind() != ErrorKind::NotLeader).cloned();
        match (self.calls.finish(scope, result, deadline).await, failure) {
            (Ok(_), _) => Ok(Ok(())),
            (Err(_), Some(failure)) => Ok(Err(failure)),
            (Err(error), None) if is_final(&error) => Ok(Err(error)),
            (Err(error), None) => Err(error),
        }
    }

    /// Tries the messages that are set aside, and removes the receipts that are no longer needed.
    /// If a message still fails, it returns the least pause before the next pass.
    pub(crate) async fn tidy(&self, bucket: BucketId) -> Result<Option<Duration>> {
        let (resume_after, timeouts) = (self.set_aside.lock().get_mut(&bucket))
            .map_or((None, 0), |earlier| (earlier.last_late.take(), earlier.timeouts));
        let time = DEFAULT_TIMEOUT.min(PROCEDURE_TIME * (1 + timeouts));
        let (mut scan, mut left) = (Scan::prefixed(None, &[], 256), 0);
        let (mut sources_answer, mut was_late) = (true, false);
        loop {
            let mut scope = self.calls.begin(bucket, Rights::Read(Role::Cluster)).await?;
            let page = scope.txn.scan(scope.setup.space_named(INBOX)?, &scan).await?;
            scope.txn.commit().await?;
            for entry in &page {
                if value::decode::<Numbered>(&entry.row)?.number == 0 {
                    let receipt = value::decode(&entry.row)?;
                    sources_answer =
                        sources_answer && self.remove_if_spent(bucket, receipt).await.is_ok();
                } else if was_late || Some(&entry.key) <= resume_after.as_ref() {
                    left += 1;
                } else {
                    let message: Message = value::decode(&entry.row)?;
                    let Err(error) = self.retry(&message, time).await? else { continue };
                    (left, was_late) = (left + 1, error.kind() == ErrorKind::Timeout);
                    self.note_failure(message, &error, was_late.then(|| entry.key.clone()));
                }
            }
            let Some(last) = page.last() else { break };
            scan = scan.after(&last.key);
        }
        let mut set_aside = self.set_aside.lock();
        if left == 0 {
            set_aside.remove(&bucket);
            return Ok(None);
        }
        set_aside.entry(bucket).and_modify(|known| known.count = left);
        Ok(Some(if was_late { time * REST_FACTOR } else { Duration::ZERO }))
    }

    fn note_failure(&self, message: Message, error: &Error, late: Option<Bytes>) {
        let Message { source, target, number, procedure, .. } = message;
        let (own, mut set_aside) = (&self.calls.member.replicaset, self.set_aside.lock());
        let known = set_aside.entry(target).or_default();
        known.failure = format!(
            "message {source}.{target}.{number} to {procedure:?} keeps failing on {own}: {error}"
        );
        known.count = known.count.max(1);
        known.procedures.insert(procedure);
        known.timeouts += u32::from(late.is_some());
        known.last_late = late;
    }

    async fn retry(&self, message: &Message, time: Duration) -> Result<Result<()>> {
        let mut scope = self.calls.begin(message.target, Rights::Write(message.role)).await?;
        let (inbox, key) =
            (scope.setup.space_named(INBOX)?.clone(), message_key(message.source, message.number));
        if scope.txn.get(&inbox, &key).await?.is_none() {
            return scope.txn.rollback().await.map(Ok);
        }
        scope.write(&inbox, key, None).await?;
        self.run(scope, message, deadline_in(time)).await
    }

    async fn remove_if_spent(&self, target: BucketId, receipt: Receipt) -> Result<()> {
        let source = receipt.source;
        if receipt.time_ms.saturating_add(RECEIPT_MS) > now_ms()
            || self.calls.owners.ask(source, &HasMessages { source, target }, REQUEST_TIME).await?
        {
            return Ok(());
        }
        let mut scope = self.calls.begin(target, Rights::Write(Role::Cluster)).await?;
        let (inbox, key) = (scope.setup.space_named(INBOX)?.clone(), message_key(source, 0));
        if scope.load(&inbox, &key).await? == Some(receipt) {
            scope.write(&inbox, key, None).await?;
        }
        self.calls.finish(scope, Ok(()), deadline_in(DEFAULT_TIMEOUT)).await
    }

    pub(crate) async fn drop_message(
        &self,
        DropMessage { source, target, number }: DropMessage,
    ) -> Result<()> {
        self.calls.member.setup().config.check_bucket(target)?;
        let mut scope = self.calls.begin(target, Rights::Write(Role::Cluster)).await?;
        let absent = || {
            let message = format!(
                "no message {source}.{target}.{number} is failing; `bucketry status` shows those that are"
            );
            Error::of(ErrorKind::NotFound, message)
        };
        let inbox = scope.setup.space_named(INBOX).map_err(|_| absent())?.clone();
        let key = message_key(source, number);
        scope.txn.get(&inbox, &key).await?.filter(|_| number > 0).ok_or_else(absent)?;
        scope.write(&inbox, key, None).await?;
        scope.schedule(Job::TidyInbox, Duration::ZERO);
        self.calls.finish(scope, Ok(()), deadline_in(DEFAULT_TIMEOUT)).await
    }
}
