//! `select` and `call`.

use anyhow::Result;
use bucketry::{BucketId, FieldType, Page, Router, Select, Space, Value};
use bucketry_core::{SHARED_BUCKET, msgpack, value};
use bucketry_formats::{Schema, to_json};
use bucketry_router::member_options;
use futures::{StreamExt, TryStreamExt, stream};

use super::{rows, spaces};
use crate::access::{ClusterAccess, given};
use crate::args::{CallFlags, SelectFlags};
use crate::output::{self, usage};

const PAGE_ROWS: usize = 1000;
const BUCKETS_AT_ONCE: usize = 16;

pub async fn select(flags: SelectFlags, access: &ClusterAccess) -> Result<()> {
    let (router, space) = spaces::open(&flags.space, access).await?;
    let schema = spaces::schema(&space);
    let mut select = Select::new().limit(flags.limit.unwrap_or(PAGE_ROWS).clamp(1, PAGE_ROWS));
    select = given(select, flags.index.as_deref(), Select::index);
    let (mut buckets, mut order) =
        (1..=router.bucket_count(), order(&space, flags.index.as_deref()));
    if space.is_shared() {
        if !flags.shard_key.is_empty() {
            return Err(usage("a shared space has no shard key; find its rows with --eq"));
        }
        buckets = SHARED_BUCKET..=SHARED_BUCKET;
    } else if flags.shard_key.is_empty() {
        select = select.whole_bucket();
    } else {
        let field = |name| schema.key.iter().find(|(own, _)| own == name).cloned();
        let fields = Vec::from_iter(space.shard_key_fields().filter_map(field));
        let key = spaces::key(&flags.shard_key, &fields)?;
        let bucket = router.bucket_id(&key)?;
        order.retain(|field| !fields.contains(field));
        (select, buckets) = (select.shard_key(key), bucket..=bucket);
    }
    if !flags.eq.is_empty() {
        select = select.eq(spaces::key(&flags.eq, &order[..flags.eq.len().min(order.len())])?);
    }

    let (router, space, select) = (&router, &space, &select);
    let first_pages = stream::iter(buckets).map(|bucket| async move {
        let first = page(router, space, bucket, select.clone()).await?;
        let later = stream::try_unfold(first.next, move |next| async move {
            let Some(next) = next else { return bucketry::Result::Ok(None) };
            let page = page(router, space, bucket, select.clone().after(&next)).await?;
            Ok(Some((stream::iter(page.rows).map(Ok), page.next)))
        });
        bucketry::Result::Ok(stream::iter(first.rows).map(Ok).chain(later.try_flatten()))
    });
    let found = first_pages.buffered(BUCKETS_AT_ONCE).try_flatten();
    rows::print_all(found.take(flags.limit.unwrap_or(usize::MAX)), &schema).await
}

/// The fields that order the rows: those of the index, and then the key's.
fn order(space: &Space, index: Option<&str>) -> Vec<(String, FieldType)> {
    let indexed =
        space.indexes().filter(|(name, _)| Some(*name) == index).flat_map(|(_, fields)| fields);
    indexed.chain(space.key_fields()).map(|(name, kind)| (name.to_owned(), kind)).collect()
}

async fn page(
    router: &Router,
    space: &Space,
    bucket: BucketId,
    select: Select,
) -> bucketry::Result<Page<Value>> {
    let mut options = Vec::new();
    select.write(&mut options)?;
    let options = Value::from_msgpack(member_options(&space.clone().into_def(), &options)?)?;
    let page: Value = router.call_ro(bucket, "select", (space.name(), options)).await?;
    // The page is split by hand, since decoding it through serde would not keep the rows' bytes.
    let field = |name| {
        bucketry::Result::Ok(msgpack::field(page.as_msgpack(), name)?.unwrap_or(&[msgpack::NIL]))
    };
    let rows = msgpack::items(field("rows")?)?.map(|row| value::decode_exact(row?));
    Ok(Page::new(rows.collect::<bucketry::Result<_>>()?, value::decode(field("next")?)?))
}

pub async fn call(flags: CallFlags, access: &ClusterAccess) -> Result<()> {
    let router = access.connect().await?;
    let (bucket, procedure) = (router.bucket_id(&flags.key)?, &flags.procedure);
    let router = given(router, flags.request_id, |router, id| router.once(id));
    let result: Value = match flags.read_only {
        true => router.call_ro(bucket, procedure, flags.arguments).await?,
        false => router.call_rw(bucket, procedure, flags.arguments).await?,
    };
    let mut line = Vec::new();
    to_json::row(result.as_msgpack(), &Schema::default(), &mut line)?;
    line.push(b'\n');
    output::write(&line)
}
