//! A place in the feed, and its stored form.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bucketry_core::{BucketId, Error, Result, SpaceId, value};
use bucketry_files::FileFormat;
use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::merge::{MergeState, Positions};

const FORMAT: FileFormat = FileFormat { magic: b"BKcu", version: 1 };

/// A place in a cluster's feed: everything up to here has been given, and nothing after.
///
/// It is opaque. Store it with your own state, in the same transaction, as bytes, as text or
/// through serde, and pass it to [`resume`](crate::FeedBuilder::resume). It remembers its cluster,
/// its filters and how far its snapshot has come.
#[derive(Clone, PartialEq, Eq)]
pub struct Cursor(pub(crate) MergeState);

impl Cursor {
    /// The stored form, which has a version and a checksum.
    pub fn to_bytes(&self) -> Vec<u8> {
        // A state holds only numbers, strings and collections of them, which always encode.
        FORMAT.seal(&self.0).map(|(bytes, _)| bytes).unwrap_or_default()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::from_unchecked_body(FORMAT.open("the cursor", bytes, malformed)?.0)
    }

    /// Reads a cursor without its header and checksum, so that a fuzzer can reach the decoder.
    #[doc(hidden)]
    pub fn from_unchecked_body(body: &[u8]) -> Result<Self> {
        value::decode(body).map(Self).map_err(|_| malformed())
    }
}

#[doc(hidden)]
impl Cursor {
    pub fn positions(&self) -> Positions {
        self.0.positions()
    }

    pub fn buckets_scanned(&self) -> BucketId {
        self.0.buckets_scanned()
    }

    pub fn is_scanning(&self) -> bool {
        self.0.is_scanning()
    }

    /// Whether the feed delivers this space, and no log has reported it dropped. A scan finds no
    /// rows in a dropped space, so only while this is true is the space's snapshot complete.
    pub fn has_space(&self, space: SpaceId) -> bool {
        self.0.schema.is_alive(space)
    }

    pub fn has_bucket(&self, bucket: BucketId) -> bool {
        self.0.filter.has_bucket(bucket)
    }
}

fn malformed() -> Error {
    Error::invalid(
        "this is not a feed cursor, or a damaged one; pass it back exactly as it was given",
    )
}

impl fmt::Debug for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut cursor = f.debug_struct("Cursor");
        cursor.field("cluster", &self.0.cluster).field("logs", &self.0.positions());
        cursor.finish_non_exhaustive()
    }
}

/// One line of URL-safe text.
impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&URL_SAFE_NO_PAD.encode(self.to_bytes()))
    }
}

impl FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_bytes(&URL_SAFE_NO_PAD.decode(text.trim()).map_err(|_| malformed())?)
    }
}

/// As text in readable formats, and as bytes in others.
impl Serialize for Cursor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true => serializer.collect_str(self),
            false => serializer.serialize_bytes(&self.to_bytes()),
        }
    }
}

impl<'de> Deserialize<'de> for Cursor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Serde's buffering, as in untagged enums, does not keep `is_human_readable`.
        let bytes = Bytes::deserialize(deserializer)?;
        let cursor = match str::from_utf8(&bytes) {
            Ok(text) if !bytes.starts_with(FORMAT.magic) => text.parse(),
            _ => Self::from_bytes(&bytes),
        };
        cursor.map_err(de::Error::custom)
    }
}
