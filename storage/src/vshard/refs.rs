//! vshard's `map_callrw`: a ref keeps a replicaset's buckets from moving until a map has run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::access::Role;
use bucketry_core::limits::BUCKETS;
use bucketry_core::msgpack::{self, Reader, Write};
use bucketry_core::{BucketId, Error, ErrorKind, Result};
use bucketry_rpc::call;
use bucketry_rpc::wire::Caller;
use bucketry_tasks::{Tasks, deadline_in};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::{Arguments, VshardFunctions, owned_buckets};
use crate::member::LocalMember;
use crate::moves::{RefLock, RefLockGuard, Side};

const LONGEST_REF: Duration = Duration::from_secs(60);
const MOST_REFS: usize = 4096;
const REF_ADD: (u32, &str) = (27, "STORAGE_REF_ADD");
const REF_USE: (u32, &str) = (28, "STORAGE_REF_USE");
const REF_DEL: (u32, &str) = (29, "STORAGE_REF_DEL");

/// A ref belongs to its connection.
type RefId = (u64, u64);

pub(crate) struct Ref {
    /// What the map runs on: all that is here, or those of a list.
    pub buckets: Vec<BucketId>,
    pub partial: bool,
    pub until: Instant,
    _guard: RefLockGuard,
    _expiry: AbortOnDropHandle<Option<()>>,
}

fn refusal((code, name): (u32, &str), why: &str) -> Vec<u8> {
    let mut out = Vec::new();
    out.array(2).nil().map(5).str("type").str("ShardingError").str("reason").str(why);
    out.str("code").int(code).str("name").str(name).str("message").str(why);
    out
}

fn bucket_list(list: Reader<'_>) -> Result<Vec<BucketId>> {
    if { list }.array()? > BUCKETS {
        return Err(Error::invalid("the list names more buckets than a cluster can have"));
    }
    let ids = msgpack::items(list.rest())?.map(|id| Reader::new(id?).uint());
    let mut ids: Vec<_> = ids.collect::<Result<_>>()?;
    ids.sort_unstable();
    ids.dedup();
    Ok(ids)
}

impl VshardFunctions<'_> {
    pub(super) async fn ref_service(
        &self,
        service: &str,
        mut arguments: Arguments<'_>,
        caller: &Caller,
        role: Role,
        refs: Result<Arc<Refs>>,
    ) -> Result<Vec<u8>> {
        let served = async {
            let refs = refs?;
            let id = (caller.connection, arguments.next()?.uint()?);
            match service {
                "storage_ref" => refs.make_ref(id, caller, arguments.next()?.number()?, None).await,
                "storage_ref_make_with_buckets" => {
                    let seconds = arguments.next()?.number()?;
                    refs.make_ref(id, caller, seconds, Some(bucket_list(arguments.next()?)?)).await
                }
                "storage_ref_check_with_buckets" => {
                    Ok(refs.widen_ref(id, bucket_list(arguments.next()?)?))
                }
                "storage_map" => {
                    let (procedure, given) = (arguments.next()?.str()?, arguments.next()?.rest());
                    let Some(held) = refs.open.lock().remove(&id) else {
                        return Ok(refusal(REF_USE, "no such ref"));
                    };
                    self.map(&held, procedure, call::arguments_or_none(given)?, role).await
                }
                "storage_unref" => Ok(match refs.open.lock().remove(&id) {
                    Some(_) => vec![0x91, 0xc3],
                    None => refusal(REF_DEL, "no such ref"),
                }),
                _ => Err(Error::of(
                    ErrorKind::NoSuchProcedure,
                    format!("there is no service {service:?}"),
                )),
            }
        };
        Ok(served.await.unwrap_or_else(|error| call::write_result(Err(&error), self.context(None))))
    }
}

/// The refs that are open in one term.
pub(crate) struct Refs {
    pub member: LocalMember,
    pub tasks: Tasks,
    pub ref_lock: Arc<RefLock>,
    pub open: Mutex<BTreeMap<RefId, Ref>>,
}

impl Refs {
    async fn make_ref(
        self: &Arc<Self>,
        id: RefId,
        caller: &Caller,
        seconds: f64,
        wanted: Option<Vec<BucketId>>,
    ) -> Result<Vec<u8>> {
        let until = deadline_in(call::seconds(seconds).min(LONGEST_REF));
        let late = |_| Error::of(ErrorKind::Timeout, "Timeout exceeded");
        let guard = timeout_at(until, self.ref_lock.acquire(Side::Ref)).await.map_err(late)?;
        let (mut out, partial) = (Vec::new(), wanted.is_some());
        let buckets = match wanted {
            None => {
                let all = owned_buckets(&self.member)?;
                out.array(1).int(all.len() as u64);
                all
            }
            Some(wanted) => self.write_moved(&mut out, wanted, true),
        };
        let mut refs = self.open.lock();
        if refs.contains_key(&id) || refs.len() >= MOST_REFS {
            return Ok(refusal(REF_ADD, "the ref exists, or there are too many"));
        }
        if !(partial && buckets.is_empty()) {
            let (this, closed) = (Arc::downgrade(self), caller.closed.clone());
            let expiry = AbortOnDropHandle::new(self.tasks.spawn(async move {
                timeout_at(until, closed.cancelled()).await.ok();
                drop(this.upgrade().map(|refs| refs.open.lock().remove(&id)));
            }));
            refs.insert(id, Ref { buckets, partial, until, _guard: guard, _expiry: expiry });
        }
        Ok(out)
    }

    fn widen_ref(&self, id: RefId, wanted: Vec<BucketId>) -> Vec<u8> {
        let mut out = Vec::new();
        let here = self.write_moved(&mut out, wanted, false);
        let mut refs = self.open.lock();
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
}
