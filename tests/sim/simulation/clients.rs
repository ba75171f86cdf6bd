//! Callers that work on the registers and the banks, and check each answer.

use std::sync::{Arc, Mutex};

use bucketry::{BucketId, Error, ErrorKind, ReadFrom, Result, Router};
use bucketry_testkit::Row;
use tokio::time::sleep;

use super::app::{REGRET, TOTAL};
use super::history::{Call, Content, History, Key};
use crate::runtime::{any, count, has_counted, log, ms, one_in, tick};

#[derive(Clone)]
pub struct Client {
    pub router: Router,
    pub keys: Vec<Key>,
    pub history: Arc<Mutex<History>>,
}

pub fn content(row: &Row) -> u64 {
    row.value.parse().unwrap()
}

/// Whether a fault can explain the error.
pub fn is_outage(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), Unavailable | Busy | Timeout | UnknownOutcome | Io | NotInitialized)
}

fn outcome<T>(result: Result<T>) -> Option<T> {
    count(match result.as_ref().map_err(Error::kind) {
        Ok(_) => "call succeeded",
        Err(ErrorKind::UnknownOutcome) => "call of unknown outcome",
        Err(_) => "call failed",
    });
    result.inspect_err(|error| assert!(is_outage(error), "a call failed with {error:?}")).ok()
}

fn pause_ms() -> u64 {
    if one_in(60) { fastrand::u64(..1500) } else { fastrand::u64(..8) }
}

impl Client {
    pub async fn call_at_random(&self) {
        let key = any(&self.keys);
        let bucket = self.router.bucket_id(&key.1).unwrap();
        match fastrand::u32(..40) {
            0..10 => drop(self.get(key).await),
            10..20 => drop(self.put(key).await),
            20..26 => drop(self.swap(key, pause_ms()).await),
            26..28 => self.delete(key).await,
            28..34 => self.transfer(bucket).await,
            34..39 => self.audit(bucket).await,
            _ => self.audit_all().await,
        }
    }

    pub async fn work(self, longest_rest_ms: u64, goes_on: impl Fn() -> bool) {
        while goes_on() {
            self.call_at_random().await;
            sleep(ms(fastrand::u64(..=longest_rest_ms))).await;
        }
    }

    /// Says whether the call succeeded.
    async fn record(
        &self,
        key: Key,
        wrote: Option<Content>,
        call: impl Future<Output = Result<Option<Option<Row>>>>,
    ) -> bool {
        let (began, started) = (tick(), tokio::time::Instant::now());
        let result = call.await.map(|saw| saw.map(|row| row.as_ref().map(content)));
        let (bucket, took) = (self.router.bucket_id(&key.1).unwrap(), started.elapsed());
        log(format_args!("{key:?} in bucket {bucket}: wrote {wrote:?}, saw {result:?}, {took:?}"));
        let is_unknown = result.as_ref().is_err_and(|e| e.kind() == ErrorKind::UnknownOutcome);
        let answer = outcome(result);
        if answer.is_some() || is_unknown {
            let call = Call { began, ended: answer.map(|_| tick()), saw: answer.flatten(), wrote };
            self.history.lock().unwrap().push(key, call);
        }
        answer.is_some()
    }

    pub async fn get(&self, key @ (space, id): Key) -> bool {
        self.record(key, None, async { self.router.space(space).get(id).await.map(Some) }).await
    }

    pub async fn put(&self, key @ (space, id): Key) -> bool {
        let (space, value) = (self.router.space(space), tick());
        let call = async { space.replace(Row::new(id, value)).await.map(|()| None) };
        self.record(key, Some(Some(value)), call).await
    }

    pub async fn swap(&self, key @ (space, id): Key, pause_ms: u64) -> bool {
        let (bucket, value) = (self.router.bucket_id(&id).unwrap(), tick());
        let call = self.router.call_rw(bucket, "swap", (space, Row::new(id, value), pause_ms));
        self.record(key, Some(Some(value)), async { call.await.map(Some) }).await
    }

    pub async fn delete(&self, key @ (space, id): Key) {
        let call = async { self.router.space(space).delete(id).await.map(|()| None) };
        self.record(key, Some(None), call).await;
    }

    async fn transfer(&self, bucket: BucketId) {
        let arguments = (fastrand::i64(-4..=4), pause_ms());
        match self.router.call_rw::<()>(bucket, "transfer", arguments).await {
            Err(error) if error.to_string().contains(REGRET) => count("call aborted"),
            result => drop(outcome(result)),
        }
    }

    /// A replica may lag, but never shows half a transfer, half a copy or half a clean-up.
    async fn audit(&self, bucket: BucketId) {
        let reads = any(&[ReadFrom::Leader, ReadFrom::Replica, ReadFrom::Any]);
        let total = self.router.with_reads(reads).call_ro::<i64>(bucket, "total", ()).await;
        // A replica that lost its first second is back at the bucket as it was dealt.
        let may_be_empty = reads != ReadFrom::Leader && has_counted("power cut without fsync");
        let total = outcome(total).filter(|total| *total != 0 || !may_be_empty).unwrap_or(TOTAL);
        assert_eq!(total, TOTAL, "the total of bucket {bucket}, read from {reads:?}");
    }

    pub async fn audit_all(&self) {
        if let Some(totals) = outcome(self.router.map_ro::<i64>("total", ()).await) {
            let expected = (1..=self.router.bucket_count()).map(|bucket| (bucket, TOTAL));
            assert_eq!(totals, expected.collect(), "the totals of all buckets");
            count("cluster-wide call");
        }
    }
}
