//! What a local copy holds, wherever it is stored.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketry_core::{BucketId, Result, SpaceId};
use bucketry_rpc::messages::BucketSet;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// For each bucket and stored key, the last row that a batch of changes leaves.
pub(crate) type CopyWrites = BTreeMap<(BucketId, Bytes), Option<Box<[u8]>>>;

/// What a build was made from. Its rows can be kept only while all of this stays the same.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CopyDefinition {
    pub cluster: String,
    pub space: SpaceId,
    pub buckets: Option<BucketSet>,
    pub transform: Option<u32>,
}

type TransformFn = dyn Fn(&[u8]) -> Result<Option<Vec<u8>>> + Send + Sync;

/// The application's function, on encoded rows.
#[derive(Clone)]
pub(crate) struct Transform {
    pub version: u32,
    pub map: Arc<TransformFn>,
}
