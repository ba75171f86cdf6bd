//! The functions beside `call` that vshard's routers expect of a storage. Ours use them too.

mod refs;

use std::sync::Arc;

use bucketry_protocol::access::{Role, require};
use bucketry_protocol::call::{self, Place};
use bucketry_protocol::msgpack::{self, NIL, Reader, Write};
use bucketry_protocol::wire::Request;
use bucketry_protocol::{BucketId, CATALOG_BUCKET, Error, Result};
pub(crate) use refs::Refs;

use crate::member::Member;
use crate::service::no_such_function;

const DISCOVERY_PAGE: u32 = 1000;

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

impl Member {
    pub(crate) async fn vshard_function(self: Arc<Self>, request: Request) -> Result<Vec<u8>> {
        let function = String::from_utf8_lossy(&request.function);
        let role = require(self.role(&request.caller), Role::Read, "a storage's function")?;
        let mut arguments = Arguments::of(&request.arguments)?;
        let mut out = Vec::new();
        match function.strip_prefix("vshard.storage.") {
            Some("_call") => match arguments.next()?.str()? {
                "info" => self.write_info(out.array(1), arguments.next()?),
                service => {
                    return self.ref_service(service, arguments, &request.caller, role).await;
                }
            },
            Some("buckets_discovery") => self.write_discovery(out.array(1), arguments.next()?)?,
            Some("bucket_stat") => return self.bucket_stat(arguments.next()?.uint()?),
            Some("buckets_count") => drop(out.array(1).int(self.owned_buckets()?.len() as u64)),
            Some("bucket_force_create") => {
                require(Some(role), Role::Admin, "creating buckets")?;
                return Err(Error::invalid("buckets are dealt out by `bucketry init`; run that"));
            }
            None if function == "box.info" => {
                out.array(1)
                    .map(2)
                    .str("status")
                    .str("running")
                    .str("ro")
                    .bool(self.term().is_err());
            }
            _ => return Err(no_such_function(&request.function)),
        }
        Ok(out)
    }

    fn owned_buckets(&self) -> Result<Vec<BucketId>> {
        self.ready_setup()?;
        let records = self.engine.records().into_iter();
        let owned =
            records.filter(|(bucket, record)| *bucket != CATALOG_BUCKET && record.is_owned());
        Ok(owned.map(|(bucket, _)| bucket).collect())
    }

    fn write_info(&self, out: &mut Vec<u8>, options: Reader<'_>) {
        let with_health =
            option(options, "with_health").is_some_and(|value| value.rest() == [0xc3]);
        out.map(2 + usize::from(with_health)).str("is_master").bool(self.term().is_ok());
        out.str("bucketry").str(env!("CARGO_PKG_VERSION"));
        if with_health {
            out.str("health").map(1).str("master_upstream");
            out.map(3).str("status").str("follow").str("lag").int(0).str("idle").int(0);
        }
    }

    fn write_discovery(&self, out: &mut Vec<u8>, options: Reader<'_>) -> Result<()> {
        let write_ids = |out: &mut Vec<u8>, ids: &[BucketId]| {
            out.array(ids.len());
            for id in ids {
                out.int(*id);
            }
        };
        let owned = self.owned_buckets()?;
        if options.rest() == [NIL] {
            write_ids(out, &owned);
            return Ok(());
        }
        let number =
            |name, default| option(options, name).map_or(Ok(default), |mut value| value.uint());
        let (from, limit) = (number("from", 1)?, number("limit", DISCOVERY_PAGE)?.max(1));
        let rest = &owned[owned.partition_point(|bucket| *bucket < from)..];
        let (page, rest) = rest.split_at(rest.len().min(limit as usize));
        write_ids(out.map(1 + usize::from(!rest.is_empty())).str("buckets"), page);
        if let Some(next) = rest.first() {
            out.str("next_from").int(*next);
        }
        Ok(())
    }

    fn bucket_stat(&self, bucket: BucketId) -> Result<Vec<u8>> {
        let known = bucket <= self.ready_setup()?.config.bucket_count;
        let record = known.then(|| self.engine.record(bucket)).flatten();
        let mut stat = Vec::new();
        if let Some(record) = record {
            let status = if record.pinned { "pinned".to_owned() } else { record.state.to_string() };
            stat.map(2).str("id").int(bucket).str("status").str(&status);
        }
        let owned = self.check_owned(bucket, record);
        let place = Place { bucket: Some(bucket), replicaset: &self.name };
        Ok(call::write_result(owned.as_ref().map(|()| &stat[..]), place))
    }
}
