//! The functions beside `call` that vshard's routers expect of a storage. Our routers use them too.

mod map;
mod refs;

use std::sync::Arc;

use bucketry_core::access::{Role, require};
use bucketry_core::msgpack::{self, NIL, Reader, Write};
use bucketry_core::{BucketId, CATALOG_BUCKET, Error, ErrorKind, Result};
use bucketry_rpc::call::{self, Call, ErrorContext, Mode, STORAGE_CALL};
use bucketry_rpc::wire::Request;
use bytes::Bytes;
pub(crate) use refs::Refs;

use crate::calls::{CallRunner, TRUE};
use crate::member::LocalMember;
use crate::term::ServingTerm;

const DISCOVERY_PAGE: u32 = 1000;
/// The most ids that one page of discovery looks at.
const DISCOVERY_SPAN: u32 = 50_000;

/// A function's arguments, in order. Those left out read as nil.
struct Arguments<'a>(Reader<'a>, u32);

impl<'a> Arguments<'a> {
    fn of(array: &'a [u8]) -> Result<Self> {
        let mut reader = Reader::new(array);
        let count = reader.array()?;
        Ok(Self(reader, count))
    }

    fn next(&mut self) -> Result<Reader<'a>> {
        let value = if self.1 == 0 { &[NIL] } else { self.0.value()? };
        self.1 = self.1.saturating_sub(1);
        Ok(Reader::new(value))
    }
}

fn option<'a>(options: Reader<'a>, name: &str) -> Option<Reader<'a>> {
    let value = msgpack::field(options.rest(), name).ok().flatten();
    value.filter(|value| *value != [NIL]).map(Reader::new)
}

pub(crate) fn no_such_function(name: &[u8]) -> Error {
    let name = String::from_utf8_lossy(&name[..name.len().min(100)]);
    let message = format!("Procedure '{name}' is not defined; on a storage, use {STORAGE_CALL}");
    Error::of(ErrorKind::NoSuchProcedure, message)
}

pub(crate) struct VshardFunctions<'a> {
    pub member: &'a LocalMember,
    pub serving: &'a ServingTerm,
    pub calls: &'a CallRunner,
}

impl VshardFunctions<'_> {
    /// `refs` returns the open refs of the term that serves.
    pub(crate) async fn call(
        &self,
        request: Request,
        role: Option<Role>,
        refs: impl FnOnce() -> Result<Arc<Refs>>,
    ) -> Result<Vec<u8>> {
        let function = String::from_utf8_lossy(&request.function);
        let role = require(role, Role::Read, "a storage's function")?;
        let mut arguments = Arguments::of(&request.arguments)?;
        let mut out = Vec::new();
        match function.strip_prefix("vshard.storage.") {
            Some("_call") => match arguments.next()?.str()? {
                "info" => self.write_info(out.array(1), arguments.next()?),
                service => {
                    return self
                        .ref_service(service, arguments, &request.caller, role, refs())
                        .await;
                }
            },
            Some("buckets_discovery") => self.write_discovery(out.array(1), arguments.next()?)?,
            Some("bucket_stat") => return self.bucket_stat(arguments.next()?.uint()?),
            Some("buckets_count") => {
                out.array(1).int(owned_buckets(self.member)?.len() as u64);
            }
            Some("bucket_force_create") => {
                require(Some(role), Role::Admin, "creating buckets")?;
                return self.confirm_buckets(arguments.next()?.uint()?, arguments.next()?);
            }
            None if function == "box.info" => {
                out.array(1).map(2).str("status").str("running");
                out.str("ro").bool(self.serving.records().is_err());
            }
            _ => return Err(no_such_function(&request.function)),
        }
        Ok(out)
    }

    /// The reply to `vshard.storage.call`.
    pub(crate) fn call_reply(&self, call: &Call<'_>, outcome: Result<Bytes>) -> Result<Vec<u8>> {
        let any_member = call.mode == Mode::Read && !call.extras.leader;
        match outcome {
            // These go out as STORAGE_IS_DISABLED. NON_MASTER on a read would crash a Lua router.
            Err(error) if error.kind() == ErrorKind::NotInitialized => Err(error),
            Err(error) if error.kind() == ErrorKind::NotLeader && any_member => {
                Err(error.as_kind(ErrorKind::Unavailable))
            }
            _ => Ok(call::write_outcome(outcome.as_deref(), self.context(Some(call.bucket)))),
        }
    }

    pub(crate) fn context(&self, bucket: Option<BucketId>) -> ErrorContext<'_> {
        ErrorContext { bucket, replicaset: &self.member.replicaset, member: &self.member.address }
    }

    /// Only `init` creates buckets, so this succeeds only where there is nothing to do.
    fn confirm_buckets(&self, first: BucketId, mut count: Reader<'_>) -> Result<Vec<u8>> {
        let count = if count.rest() == [NIL] { 1 } else { count.uint()? };
        let config = &self.member.ready_setup()?.config;
        let is_here = |bucket| config.check_bucket(bucket).is_ok() && self.member.owns(bucket);
        let result = match (first..first.saturating_add(count)).all(is_here) {
            true => Ok(TRUE),
            false => {
                Err(&Error::blocked("buckets are dealt out by `bucketry init`; move them instead"))
            }
        };
        Ok(call::write_result(result, self.context(None)))
    }

    /// A member's name is its address. Replicas do not measure their lag.
    fn write_info(&self, out: &mut Vec<u8>, options: Reader<'_>) {
        let with_health = option(options, "with_health").is_some_and(|value| value.rest() == TRUE);
        let term = self.serving.records();
        out.map(3 + usize::from(with_health)).str("is_master").bool(term.is_ok());
        out.str("name").str(&self.member.address).str("bucketry").str(env!("CARGO_PKG_VERSION"));
        if with_health {
            let is_leaderless = term.is_err_and(|refusal| refusal.redirect().is_none());
            out.str("health").map(1).str("master_upstream").map(3);
            out.str("status").str(if is_leaderless { "disconnected" } else { "follow" });
            out.str("lag").int(0).str("idle").int(0);
        }
    }

    fn write_discovery(&self, out: &mut Vec<u8>, options: Reader<'_>) -> Result<()> {
        self.serving.check_not_rolled_back()?;
        let write_ids = |out: &mut Vec<u8>, ids: &[BucketId]| {
            out.array(ids.len());
            for id in ids {
                out.int(*id);
            }
        };
        if options.rest() == [NIL] {
            write_ids(out, &owned_buckets(self.member)?);
            return Ok(());
        }
        let number =
            |name, default| option(options, name).map_or(Ok(default), |mut value| value.uint());
        let (from, limit) = (number("from", 1)?.max(1), number("limit", DISCOVERY_PAGE)?.max(1));
        let end = self.member.ready_setup()?.config.bucket_count + 1;
        let mut ids = from..end.min(from.saturating_add(DISCOVERY_SPAN));
        let page: Vec<_> =
            ids.by_ref().filter(|id| self.member.owns(*id)).take(limit as usize).collect();
        let more = ids.start < end;
        write_ids(out.map(1 + usize::from(more)).str("buckets"), &page);
        if more {
            out.str("next_from").int(ids.start);
        }
        Ok(())
    }

    fn bucket_stat(&self, bucket: BucketId) -> Result<Vec<u8>> {
        let known = bucket <= self.member.ready_setup()?.config.bucket_count;
        let record = known.then(|| self.member.engine.record(bucket)).flatten();
        let mut stat = Vec::new();
        if let Some(record) = record {
            let status = if record.pinned { "pinned".to_owned() } else { record.state.to_string() };
            stat.map(2).str("id").int(bucket).str("status").str(&status);
        }
        let owned = self.member.check_owned(bucket, record);
        Ok(call::write_result(owned.as_ref().map(|()| &stat[..]), self.context(Some(bucket))))
    }
}

fn owned_buckets(member: &LocalMember) -> Result<Vec<BucketId>> {
    member.ready_setup()?;
    let records = member.engine.records().into_iter();
    let owned = records.filter(|(bucket, record)| *bucket != CATALOG_BUCKET && record.is_owned());
    Ok(owned.map(|(bucket, _)| bucket).collect())
}
