#![no_main]

use bucketry_fuzz::{CURSOR, sow};

libfuzzer_sys::fuzz_target!(init: sow(&CURSOR), |input: &[u8]| {
    (CURSOR.accepts)(input);
});
