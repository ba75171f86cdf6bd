//! `feed`: the cluster's user changes.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use bucketry::{Change, Event, Feed, FeedBuilder};
use bucketry_formats::Schema;
use bucketry_formats::to_json::{self, plain};
use futures::{FutureExt, StreamExt};
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use super::delivery::Destination;
use super::{Schemas, debezium, put};
use crate::access::{ClusterAccess, given, when};
use crate::args::{self, FeedCommand, FeedFormat};
use crate::commands::rows::row_or_null;
use crate::commands::spaces::{describe, schema};
use crate::commands::status;
use crate::output::{Lines, Printer};
use crate::signals::Stop;

/// An acknowledgement is a write to the catalog, so not every line gets its own.
const ACK_DELAY: Duration = Duration::from_millis(200);

pub async fn named_feeds(
    command: FeedCommand,
    access: &ClusterAccess,
    printer: Printer,
) -> Result<()> {
    let router = access.connect().await?;
    match command {
        FeedCommand::List => {
            let (names, mut feeds) =
                (Feed::names(&router).await?, router.admin().status().await?.feeds);
            feeds.retain(|feed| names.contains(&feed.name));
            printer.result(&feeds, status::feeds(&feeds))
        }
        FeedCommand::Drop { name } => {
            Feed::drop_named(&router, &name).await?;
            printer.done(format!("dropped feed {name}"))
        }
    }
}

pub async fn feed(flags: args::FeedFlags, access: &ClusterAccess) -> Result<()> {
    let router = access.connect().await?;
    let destination =
        if flags.name.is_some() { Destination::of_stdout()? } else { Destination::Unchecked };
    let spaces = Some(flags.spaces.clone()).filter(|spaces| !spaces.is_empty());
    let mut builder = given(Feed::builder(&router), spaces, |builder, names| builder.spaces(names));
    builder = given(builder, flags.name.clone(), |builder, name| builder.name(name));
    builder = when(builder, flags.snapshot, FeedBuilder::snapshot);
    builder = when(builder, !flags.follow, FeedBuilder::once);
    if let Some(url) = &flags.to {
        return super::sinks::deliver(builder, url, &flags, &router, access).await;
    }
    let mut feed = builder.start().await?;

    let (stop, mut schemas) = (Stop::if_following(flags.follow)?, Schemas::new(&router));
    let (mut lines, mut ack_at) = (Lines::default(), None);
    // The one place that moves a named feed's cursor: never past a line that has not arrived.
    let acknowledge = async |feed: &mut Feed, lines: &mut Lines| -> Result<()> {
        destination.write(lines, &stop).await?;
        destination.confirm(&stop).await?;
        Ok(feed.ack().await?)
    };
    let ending = loop {
        let ready = feed.next().now_or_never();
        if ready.is_none() {
            destination.write(&mut lines, &stop).await?;
        }
        let next = match ready {
            Some(next) => next,
            None => tokio::select! {
                next = feed.next() => next,
                () = stop.asked() => None,
                () = sleep_until(ack_at.unwrap_or_else(Instant::now)), if ack_at.is_some() => {
                    acknowledge(&mut feed, &mut lines).await?;
                    ack_at = None;
                    continue;
                }
            },
        };
        match next {
            Some(Ok(next)) => event(next, flags.format, &mut schemas, &mut lines.0).await?,
            ending => break ending.transpose(),
        }
        let due = *ack_at.get_or_insert_with(|| Instant::now() + ACK_DELAY);
        if lines.is_full() {
            destination.write(&mut lines, &stop).await?;
            if stop.is_asked() {
                break Ok(None);
            } else if due <= Instant::now() {
                acknowledge(&mut feed, &mut lines).await?;
                ack_at = None;
            }
        }
    };
    let acknowledged = acknowledge(&mut feed, &mut lines).await;
    ending?;
    acknowledged
}

async fn event(
    event: Event,
    format: FeedFormat,
    schemas: &mut Schemas<'_>,
    out: &mut Vec<u8>,
) -> Result<()> {
    if let Event::CreateSpace { space, .. } = &event {
        schemas.known.insert(space.name().to_owned(), schema(space));
    }
    match (event, format) {
        (Event::Change(change), FeedFormat::Json) => {
            change_line(&change, schemas.of(change.space()).await?, out)?;
        }
        (Event::Change(change), FeedFormat::Debezium) => debezium::change(&change, out)?,
        (Event::CreateSpace { space, .. }, FeedFormat::Json) => {
            plain(
                &json!({"space": space.name(), "op": "create_space", "definition": describe(&space)}),
                out,
            )?;
        }
        (Event::DropSpace { name, .. }, FeedFormat::Json) => {
            plain(&json!({"space": name, "op": "drop_space"}), out)?
        }
        (Event::DropSpace { name, .. }, FeedFormat::Debezium) => {
            debezium::dropped_space(&name, out)?
        }
        (Event::AlterSpace { name, .. }, FeedFormat::Json) => {
            plain(&json!({"space": name, "op": "alter_space"}), out)?
        }
        (Event::AlterSpace { name, .. }, FeedFormat::Debezium) => {
            debezium::altered_space(&name, out)?
        }
        _ => return Ok(()),
    }
    put(out, "\n");
    Ok(())
}

fn change_line(change: &Change, schema: &Schema, out: &mut Vec<u8>) -> Result<()> {
    plain(change.space(), put(out, "{\"space\":"))?;
    write!(out, ",\"op\":\"{}\",\"bucket\":{},\"key\":", change.kind(), change.bucket())?;
    to_json::key(change.key()?.as_msgpack(), schema, out)?;
    row_or_null(change.before(), schema, put(out, ",\"before\":"))?;
    row_or_null(change.after(), schema, put(out, ",\"after\":"))?;
    plain(&change.stamp(), put(out, ",\"stamp\":"))?;
    put(out, "}");
    Ok(())
}
