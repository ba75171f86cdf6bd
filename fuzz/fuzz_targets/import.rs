#![no_main]

use bucketry_fuzz::{IMPORT, write_corpus};

libfuzzer_sys::fuzz_target!(init: write_corpus(&IMPORT), |input: &[u8]| {
    (IMPORT.accepts)(input);
});
