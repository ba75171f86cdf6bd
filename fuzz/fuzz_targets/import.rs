#![no_main]

use bucketry_fuzz::{IMPORT, sow};

libfuzzer_sys::fuzz_target!(init: sow(&IMPORT), |input: &[u8]| {
    (IMPORT.accepts)(input);
});
