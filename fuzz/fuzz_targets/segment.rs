#![no_main]

use bucketry_fuzz::{SEGMENT, write_corpus};

libfuzzer_sys::fuzz_target!(init: write_corpus(&SEGMENT), |input: &[u8]| {
    (SEGMENT.accepts)(input);
});
