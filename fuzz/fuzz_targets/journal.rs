#![no_main]

use bucketry_fuzz::{JOURNAL, sow};

libfuzzer_sys::fuzz_target!(init: sow(&JOURNAL), |input: &[u8]| {
    (JOURNAL.accepts)(input);
});
