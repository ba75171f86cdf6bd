#![no_main]

use bucketry_fuzz::{FRAMES, sow};

libfuzzer_sys::fuzz_target!(init: sow(&FRAMES), |input: &[u8]| {
    (FRAMES.accepts)(input);
});
