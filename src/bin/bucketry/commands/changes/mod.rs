//! `log` and `feed`, which print changes as JSON Lines.

mod debezium;
mod delivery;
mod feed;
mod log;
mod sinks;

use std::collections::BTreeMap;

use bucketry::{ErrorKind, Router};
use bucketry_formats::Schema;
pub use feed::{feed, named_feeds};
pub use log::log;

use super::spaces::schema;

/// Schemas by space name. A dropped or local space gets an empty one, so its values are tagged.
struct Schemas<'a> {
    router: &'a Router,
    known: BTreeMap<String, Schema>,
}

impl<'a> Schemas<'a> {
    fn new(router: &'a Router) -> Self {
        Self { router, known: BTreeMap::new() }
    }

    async fn of(&mut self, name: &str) -> bucketry::Result<&Schema> {
        if !self.known.contains_key(name) {
            let found = match self.router.space(name).declaration().await {
                Err(error) if error.is_transient() || error.kind() == ErrorKind::Timeout => {
                    return Err(error);
                }
                space => space.as_ref().map(schema).unwrap_or_default(),
            };
            self.known.insert(name.to_owned(), found);
        }
        Ok(&self.known[name])
    }
}

fn put<'a>(out: &'a mut Vec<u8>, text: &str) -> &'a mut Vec<u8> {
    out.extend_from_slice(text.as_bytes());
    out
}
