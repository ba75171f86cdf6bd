//! vshard's `map_callrw`: a ref holds a replicaset's set of buckets until a map has run on it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bucketry_protocol::access::Role;
use bucketry_protocol::call::{self, Call, Extras, Mode, Place};
use bucketry_protocol::msgpack::{self, Reader, Write};
use bucketry_protocol::tasks::deadline_in;
use bucketry_protocol::wire::Caller;
use bucketry_protocol::{BucketId, Error, ErrorKind, Result, limits};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::Arguments;
use crate::member::Member;
use crate::moves::{Pass, Side};
use crate::term::Term;

const LONGEST_HOLD: Duration = Duration::from_secs(60);
const MOST_REFS: usize = 4096;
const REF_ADD: (u32, &str) = (27, "STORAGE_REF_ADD");
const REF_USE: (u32, &str) = (28, "STORAGE_REF_USE");
const REF_DEL: (u32, &str) = (29, "STORAGE_REF_DEL");

/// A ref belongs to its connection.
type RefId = (u64, u64);

#[derive(Default)]
pub(crate) struct Refs(Mutex<BTreeMap<RefId, Ref>>);

struct Ref {
    /// What the map runs on: all that is here, or those of a list.
    buckets: Vec<BucketId>,
    partial: bool,
    until: Instant,
    _pass: Pass,
    _expiry: AbortOnDropHandle<Option<()>>,
}

fn refusal((code, name): (u32, &str), why: &str) -> Vec<u8> {
    let mut out = Vec::new();
    out.array(2).nil().map(4).str("type").str("ShardingError");
    out.str("code").int(code).str("name").str(name).str("message").str(why);
    out
}

fn bucket_list(list: Reader<'_>) -> Result<Vec<BucketId>> {
    let mut ids: Vec<_> =
        msgpack::items(list.rest())?.map(|id| Reader::new(id?).uint()).collect::<Result<_>>()?;
    ids.sort_unstable();
    ids.dedup();
    Ok(ids)
}

impl Member {
    pub(super) async fn ref_service(
        &self,
        service: &str,
        mut arguments: Arguments<'_>,
        caller: &Caller,
        role: Role,
    ) -> Result<Vec<u8>> {
        let served = async {
            let term = self.serving_term()?;
            let id = (caller.connection, arguments.next()?.uint()?);
            match service {
                "storage_ref" => term.make_ref(id, caller, arguments.next()?.number()?, None).await,
                "storage_ref_make_with_buckets" => {
                    let seconds = arguments.next()?.number()?;
                    term.make_ref(id, caller, seconds, Some(bucket_list(arguments.next()?)?)).await
                }
                "storage_ref_check_with_buckets" => {
                    Ok(term.widen_ref(id, bucket_list(arguments.next()?)?))
                }
                "storage_map" => {
                    term.map(id, arguments.next()?.str()?, arguments.next()?.rest(), role).await
                }
                "storage_unref" => Ok(match term.refs.0.lock().remove(&id) {
                    Some(_) => vec![0x91, 0xc3],
                    None => refusal(REF_DEL, "no such ref"),
                }),
                _ => Err(Error::of(
                    ErrorKind::NoSuchProcedure,
                    format!("there is no service {service:?}"),
                )),
            }
        };
        let place = Place { bucket: None, replicaset: &self.name };
        Ok(served.await.unwrap_or_else(|error| call::write_result(Err(&error), place)))
    }
}

impl Term {
    async fn make_ref(
        self: &Arc<Self>,
        id: RefId,
        caller: &Caller,
        seconds: f64,
        wanted: Option<Vec<BucketId>>,
    ) -> Result<Vec<u8>> {
        let until = deadline_in(call::seconds(seconds).min(LONGEST_HOLD));
        let late = |_| Error::of(ErrorKind::Timeout, "Timeout exceeded");
        let pass = timeout_at(until, self.moves.gate.enter(Side::Hold)).await.map_err(late)?;
        let (mut out, partial) = (Vec::new(), wanted.is_some());
        let buckets = match wanted {
            None => {
                let all = self.member.owned_buckets()?;
                out.array(1).int(all.len() as u64);
                all
            }
            Some(wanted) => self.write_moved(&mut out, wanted, true),
        };
        let mut refs = self.refs.0.lock();
        if refs.contains_key(&id) || refs.len() >= MOST_REFS {
            return Ok(refusal(REF_ADD, "the ref exists, or there are too many"));
        }
        if !(partial && buckets.is_empty()) {
            let (term, closed) = (Arc::downgrade(self), caller.closed.clone());
            let expiry = AbortOnDropHandle::new(self.tasks.spawn(async move {
                timeout_at(until, closed.cancelled()).await.ok();
                drop(term.upgrade().map(|term| term.refs.0.lock().remove(&id)));
            }));
            refs.insert(id, Ref { buckets, partial, until, _pass: pass, _expiry: expiry });
        }
        Ok(out)
    }

    fn widen_ref(&self, id: RefId, wanted: Vec<BucketId>) -> Vec<u8> {
        let mut out = Vec::new();
        let here = self.write_moved(&mut out, wanted, false);
        let mut refs = self.refs.0.lock();
        let Some(held) = refs.get_mut(&id) else { return refusal(REF_USE, "no such ref") };
        held.buckets.extend(here);
        held.buckets.sort_unstable();
        held.buckets.dedup();
        out
    }

    /// Answers with those of `wanted` that are elsewhere, and returns the rest.
    fn write_moved(
        &self,
        out: &mut Vec<u8>,
        wanted: Vec<BucketId>,
        tell_done: bool,
    ) -> Vec<BucketId> {
        let (member, config) = (&self.member, &self.member.setup().config);
        let (mut here, mut moved) = (Vec::new(), Vec::new());
        for bucket in wanted {
            let record =
                config.check_bucket(bucket).ok().and_then(|()| member.engine.record(bucket));
            match member.check_owned(bucket, record) {
                Ok(()) => here.push(bucket),
                Err(elsewhere) => moved.push((bucket, elsewhere.redirect().map(str::to_owned))),
            }
        }
        let done = tell_done && !here.is_empty();
        out.array(1).map(1 + usize::from(done)).str("moved").array(moved.len());
        for (bucket, destination) in moved {
            out.map(1 + usize::from(destination.is_some())).str("id").int(bucket);
            if let Some(name) = destination {
                out.str("dst").str(&name);
            }
        }
        if done {
            out.str("is_done").bool(true);
        }
        here
    }

    /// A procedure is of one bucket, so it runs on each, and the result maps buckets to results.
    async fn map(
        &self,
        id: RefId,
        procedure: &str,
        arguments: &[u8],
        role: Role,
    ) -> Result<Vec<u8>> {
        let Some(held) = self.refs.0.lock().remove(&id) else {
            return Ok(refusal(REF_USE, "no such ref"));
        };
        let arguments = call::arguments_or_none(arguments)?;
        let mode = if role >= Role::Write { Mode::Write } else { Mode::Read };
        let mut out = Vec::new();
        out.array(2).bool(true).map(held.buckets.len());
        for &bucket in &held.buckets {
            let timeout = Some(held.until.saturating_duration_since(Instant::now()));
            let extras = Extras { timeout, leader: true, ..Extras::default() };
            let arguments = &own_arguments(arguments, bucket, held.partial)?;
            let call = Call { bucket, mode, procedure, arguments, extras };
            // Some buckets may have run, so no error may look like a reason to run it again.
            let ran = |error: Error| {
                if error.is_transient() { error.as_kind(ErrorKind::Aborted) } else { error }
            };
            out.int(bucket).raw(&self.member.run_call(call, Some(role)).await.map_err(ran)?);
            limits::check_size("result", out.len(), limits::FRAME_BYTES / 2)?;
            tokio::task::coop::consume_budget().await;
        }
        Ok(out)
    }
}

/// With a list of buckets, a last argument that maps bucket ids to values gives each its own.
fn own_arguments(arguments: &[u8], bucket: BucketId, partial: bool) -> Result<Vec<u8>> {
    let mut items: Vec<_> = msgpack::items(arguments)?.collect::<Result<_>>()?;
    let is_own = |(id, _): &(&[u8], &[u8])| Reader::new(id).uint().ok() == Some(bucket);
    if let Some(last) = items.last_mut().filter(|_| partial)
        && let Some((_, own)) =
            msgpack::entries(last).ok().and_then(|e| e.map_while(Result::ok).find(is_own))
    {
        *last = own;
    }
    let mut own = Vec::with_capacity(arguments.len());
    own.array(items.len()).raw(&items.concat());
    Ok(own)
}
