#![no_main]

use bucketry_fuzz::{JOURNAL, write_corpus};

libfuzzer_sys::fuzz_target!(init: write_corpus(&JOURNAL), |input: &[u8]| {
    (JOURNAL.accepts)(input);
});
