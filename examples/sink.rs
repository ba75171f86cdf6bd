//! Mirrors a cluster into a map: every existing row, then every change, however buckets move.
//!
//! Start a cluster with `bucketry dev --dir data`, run `cargo run --example sink`, and write to it.

use std::collections::HashMap;

use bucketry::{Event, Feed, Router};
use futures::TryStreamExt;

#[tokio::main]
async fn main() -> bucketry::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3311".into());
    let router = Router::connect([address]).await?;
    // A sink that outlives its process names its feed, and stores `feed.cursor()` with its rows.
    let mut feed = Feed::builder(&router).snapshot().start().await?;
    let mut sink = HashMap::new();
    while let Some(event) = feed.try_next().await? {
        match event {
            Event::Change(change) => {
                let key = (change.space().to_owned(), change.key()?);
                println!("{} {key:?}", change.kind());
                match change.after() {
                    Some(row) => sink.insert(key, row.as_msgpack().to_vec()),
                    None => sink.remove(&key),
                };
            }
            Event::DropSpace { name, .. } => sink.retain(|(space, _), _| *space != name),
            // A PostgreSQL table was altered, and no change says what became of its rows.
            Event::AlterSpace { .. } => {
                sink.clear();
                feed = Feed::builder(&router).snapshot().start().await?;
            }
            Event::CaughtUp => println!("caught up with {} rows", sink.len()),
            _ => {}
        }
    }
    Ok(())
}
