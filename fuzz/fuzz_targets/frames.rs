#![no_main]

use bucketry_fuzz::{FRAMES, write_corpus};

libfuzzer_sys::fuzz_target!(init: write_corpus(&FRAMES), |input: &[u8]| {
    (FRAMES.accepts)(input);
});
