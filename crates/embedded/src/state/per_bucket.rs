//! A value for each bucket, found without a lock.

use std::sync::OnceLock;

use bucketry_core::{BucketId, Error, LOCAL_BUCKET, Result};

const BLOCK: usize = 256;

/// Allocates a block of values when one of them is first asked for.
pub struct PerBucket<T>(Box<[OnceLock<Box<[T]>>]>);

pub fn check_bucket(bucket: BucketId) -> Result<()> {
    match bucket <= LOCAL_BUCKET {
        true => Ok(()),
        false => Err(Error::invalid(format!("there is no bucket {bucket}; use a lower number"))),
    }
}

impl<T: Default> Default for PerBucket<T> {
    fn default() -> Self {
        Self((0..=LOCAL_BUCKET as usize / BLOCK).map(|_| OnceLock::new()).collect())
    }
}

impl<T: Default> PerBucket<T> {
    /// The bucket has passed [`check_bucket`].
    pub fn get(&self, bucket: BucketId) -> &T {
        let block = &self.0[bucket as usize / BLOCK];
        &block.get_or_init(|| (0..BLOCK).map(|_| T::default()).collect())[bucket as usize % BLOCK]
    }

    /// In order, every value that has been asked for, and some that have not.
    pub fn iter(&self) -> impl Iterator<Item = (BucketId, &T)> {
        let blocks = self.0.iter().enumerate().filter_map(|(at, block)| Some((at, block.get()?)));
        blocks.flat_map(|(at, block)| ((at * BLOCK) as BucketId..).zip(block.iter()))
    }
}
