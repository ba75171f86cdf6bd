#![no_main]

use bucketry_fuzz::{CHECKPOINT, sow};

libfuzzer_sys::fuzz_target!(init: sow(&CHECKPOINT), |input: &[u8]| {
    (CHECKPOINT.accepts)(input);
});
