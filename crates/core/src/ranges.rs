//! Sets of buckets, written as ranges.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::BucketId;

const RANGES_SHOWN: usize = 12;

/// A set of buckets.
///
/// It serializes as inclusive ranges, `[[1, 500], [731, 731]]`, and displays as `1-500, 731`,
/// cut short if there are many.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BucketRanges(Vec<(BucketId, BucketId)>);

impl BucketRanges {
    /// The ranges, in order.
    pub fn ranges(&self) -> impl Iterator<Item = RangeInclusive<BucketId>> {
        self.0.iter().map(|&(first, last)| first..=last)
    }

    /// The buckets, in order.
    pub fn iter(&self) -> impl Iterator<Item = BucketId> {
        self.ranges().flatten()
    }

    /// The number of buckets.
    pub fn len(&self) -> usize {
        self.ranges().map(Iterator::count).sum()
    }

    /// Whether there is no bucket.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `bucket 7` or `buckets 7-9`.
    #[doc(hidden)]
    pub fn named(&self) -> String {
        format!("bucket{} {self}", if self.len() == 1 { "" } else { "s" })
    }
}

impl FromIterator<BucketId> for BucketRanges {
    fn from_iter<I: IntoIterator<Item = BucketId>>(buckets: I) -> Self {
        let mut ranges: Vec<(BucketId, BucketId)> = Vec::new();
        for bucket in BTreeSet::from_iter(buckets) {
            match ranges.last_mut() {
                Some((_, last)) if *last + 1 == bucket => *last = bucket,
                _ => ranges.push((bucket, bucket)),
            }
        }
        Self(ranges)
    }
}

impl fmt::Display for BucketRanges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, (first, last)) in self.0.iter().take(RANGES_SHOWN).enumerate() {
            write!(f, "{}{first}", if at == 0 { "" } else { ", " })?;
            if last != first {
                write!(f, "-{last}")?;
            }
        }
        match self.ranges().skip(RANGES_SHOWN).map(Iterator::count).sum::<usize>() {
            0 => Ok(()),
            hidden => write!(f, " and {hidden} more"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adjacent_buckets_join_whatever_the_order() {
        let set = BucketRanges::from_iter([9, 2, 1, 3, 2, 7, 10]);
        assert_eq!(set.named(), "buckets 1-3, 7, 9-10");
        assert_eq!(set.iter().collect::<Vec<_>>(), [1, 2, 3, 7, 9, 10]);
        assert_eq!(BucketRanges::from_iter([4]).named(), "bucket 4");
    }

    #[test]
    fn a_long_list_says_how_much_it_leaves_out() {
        let set: BucketRanges = (1..=40).step_by(2).collect();
        assert!(set.to_string().ends_with("21, 23 and 8 more"), "{set}");
        assert_eq!(set.len(), 20);
    }
}
