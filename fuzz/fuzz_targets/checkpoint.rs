#![no_main]

use bucketry_fuzz::{CHECKPOINT, write_corpus};

libfuzzer_sys::fuzz_target!(init: write_corpus(&CHECKPOINT), |input: &[u8]| {
    (CHECKPOINT.accepts)(input);
});
