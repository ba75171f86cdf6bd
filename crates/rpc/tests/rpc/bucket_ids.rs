//! Bucket ids recorded from Tarantool.

use bucketry_core::ErrorKind;
use bucketry_core::hash::{BucketHash, Hasher};

#[test]
fn bucket_ids_are_those_of_vshard() {
    let mut compared = 0;
    for line in include_str!("../bucket_ids.jsonl").lines() {
        let case: serde_json::Value = serde_json::from_str(line).unwrap();
        let hex = case["key_msgpack"].as_str().unwrap();
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        let key: Vec<_> = (0..hex.len()).step_by(2).map(byte).collect();
        for (hash, name) in [(BucketHash::Mpcrc32, "mpcrc32"), (BucketHash::Strcrc32, "strcrc32")] {
            let hasher = Hasher::of_key(hash, &key);
            let Some(checksum) = case[name].as_u64() else {
                // No id is promised, and for an int a guess could be wrong.
                if case["key"].as_str().unwrap().parse::<i128>().is_ok() {
                    assert_eq!(hasher.err().unwrap().kind(), ErrorKind::InvalidInput, "{line}");
                }
                continue;
            };
            let hasher = hasher.unwrap();
            assert_eq!(u64::from(hasher.checksum()), checksum, "{name} of {line}");
            assert_eq!(case[format!("bucket_of_3000_{name}")], hasher.bucket(3000), "{line}");
            compared += 1;
        }
    }
    assert!(compared > 250, "only {compared} ids were compared");
}
