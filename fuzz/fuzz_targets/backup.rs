#![no_main]

use bucketry_fuzz::{BACKUP, write_corpus};

libfuzzer_sys::fuzz_target!(init: write_corpus(&BACKUP), |input: &[u8]| {
    (BACKUP.accepts)(input);
});
