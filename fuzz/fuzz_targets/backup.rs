#![no_main]

use bucketry_fuzz::{BACKUP, sow};

libfuzzer_sys::fuzz_target!(init: sow(&BACKUP), |input: &[u8]| {
    (BACKUP.accepts)(input);
});
