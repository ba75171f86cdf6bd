#![no_main]

use bucketry_fuzz::{SEGMENT, sow};

libfuzzer_sys::fuzz_target!(init: sow(&SEGMENT), |input: &[u8]| {
    (SEGMENT.accepts)(input);
});
