#![no_main]

use bucketry_fuzz::{ROWS, write_corpus};

libfuzzer_sys::fuzz_target!(init: write_corpus(&ROWS), |input: &[u8]| {
    (ROWS.accepts)(input);
});
