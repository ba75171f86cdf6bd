//! The spaces and buckets that a feed delivers. `None` stands for all of them.

use std::collections::BTreeSet;

use bucketry_core::BucketId;
use bucketry_core::internal::InternalSpaces;
use bucketry_core::journal::Origin;
use bucketry_core::space::{Purpose, SpaceDef};
use bucketry_rpc::messages::{BucketSet, LogSelection};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Filter {
    pub spaces: Option<BTreeSet<String>>,
    pub buckets: Option<BucketSet>,
    /// Whether the spaces of request ids and messages are delivered too, as a backup needs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub internal: bool,
}

impl Filter {
    pub fn has_space(&self, space: &SpaceDef) -> bool {
        match (&self.spaces, space.purpose) {
            (None, Purpose::Sharded | Purpose::Shared) => true,
            (Some(names), Purpose::Sharded | Purpose::Shared | Purpose::View) => {
                names.contains(&space.name)
            }
            (None, Purpose::Internal) => {
                self.internal && InternalSpaces::backed_up(&space.name).is_some()
            }
            _ => false,
        }
    }

    /// Whether a change to this space is wanted. It goes by the name and by the transaction's
    /// origin, since the space may have been dropped.
    pub fn has_change(&self, origin: Origin, space: &str) -> bool {
        self.spaces.as_ref().map_or(origin == Origin::User, |names| names.contains(space))
    }

    pub fn has_bucket(&self, bucket: BucketId) -> bool {
        self.buckets.as_ref().is_none_or(|buckets| buckets.contains(bucket))
    }

    pub fn selection(&self) -> LogSelection {
        let spaces = self.spaces.as_ref().map(|names| names.iter().cloned().collect());
        LogSelection::Changes { spaces, buckets: self.buckets.clone() }
    }
}
