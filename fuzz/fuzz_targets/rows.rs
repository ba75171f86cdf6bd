#![no_main]

use bucketry_fuzz::{ROWS, sow};

libfuzzer_sys::fuzz_target!(init: sow(&ROWS), |input: &[u8]| {
    (ROWS.accepts)(input);
});
