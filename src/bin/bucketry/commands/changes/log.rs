//! `log`: one replicaset's raw transactions.

use std::io::Write;

use anyhow::Result;
use bucketry::{LogBuilder, LogTransaction};
use bucketry_formats::to_json::{self, plain};
use futures::StreamExt;

use super::{Schemas, put};
use crate::access::{ClusterAccess, when};
use crate::output;
use crate::signals::Stop;

pub async fn log(
    replicaset: &str,
    follow: bool,
    skip_marked: bool,
    markers: Vec<String>,
    access: &ClusterAccess,
) -> Result<()> {
    let router = access.connect().await?;
    let mut builder = markers.into_iter().fold(router.log(replicaset), LogBuilder::skip_marked_by);
    builder = when(builder, follow, LogBuilder::follow);
    builder = when(builder, skip_marked, LogBuilder::skip_marked);
    let (transactions, mut schemas) = (builder.start().await?, Schemas::new(&router));
    let stop = Stop::if_following(follow)?;
    let render = async |txn, out: &mut _| transaction(&txn, &mut schemas, out).await;
    output::stream_lines(transactions.take_until(stop.asked()), render).await
}

async fn transaction(
    txn: &LogTransaction,
    schemas: &mut Schemas<'_>,
    out: &mut Vec<u8>,
) -> Result<()> {
    plain(&txn.position(), put(out, "{\"position\":"))?;
    put(out, ",\"ops\":[");
    for (at, op) in txn.ops().enumerate() {
        let op = op?;
        let schema = schemas.of(op.space()).await?;
        plain(op.space(), put(out, if at == 0 { "{\"space\":" } else { ",{\"space\":" }))?;
        write!(out, ",\"engine\":\"{}\",\"op\":\"{}\"", op.engine(), op.kind())?;
        if let Some(bucket) = op.bucket() {
            write!(out, ",\"bucket\":{bucket}")?;
        }
        if let Some(key) = op.key()? {
            to_json::key(key.as_msgpack(), schema, put(out, ",\"key\":"))?;
        }
        if let Some(row) = op.row() {
            to_json::row(row.as_msgpack(), schema, put(out, ",\"row\":"))?;
        }
        put(out, "}");
    }
    put(out, "]}");
    Ok(())
}
