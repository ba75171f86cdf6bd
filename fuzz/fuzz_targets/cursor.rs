#![no_main]

use bucketry_fuzz::{CURSOR, write_corpus};

libfuzzer_sys::fuzz_target!(init: write_corpus(&CURSOR), |input: &[u8]| {
    (CURSOR.accepts)(input);
});
