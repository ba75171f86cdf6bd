//! `log` and `feed`, which print changes as JSON Lines.

mod feed;
mod log;

use std::collections::BTreeMap;

use bucketry::Router;
pub use feed::{feed, named_feeds};
pub use log::log;

use super::spaces::schema;
use crate::formats::Schema;

/// Spaces by name. One that is gone or local declares nothing, so its values are tagged.
struct Schemas<'a> {
    router: &'a Router,
    known: BTreeMap<String, Schema>,
}

impl<'a> Schemas<'a> {
    fn new(router: &'a Router) -> Self {
        Self { router, known: BTreeMap::new() }
    }

    async fn of(&mut self, name: &str) -> &Schema {
        if !self.known.contains_key(name) {
            let space = self.router.space(name).declaration().await;
            self.known.insert(name.to_owned(), space.as_ref().map(schema).unwrap_or_default());
        }
        &self.known[name]
    }
}

fn put<'a>(out: &'a mut Vec<u8>, text: &str) -> &'a mut Vec<u8> {
    out.extend_from_slice(text.as_bytes());
    out
}
