//! Fuzzes the parser that `BUCKETRY_FUZZ` names, starting from its samples.

#![no_main]

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use bucketry_testkit::parsers::{ALL, Parser};

static PARSER: LazyLock<&Parser> = LazyLock::new(|| {
    let name = std::env::var("BUCKETRY_FUZZ").unwrap_or_default();
    ALL.iter().find(|parser| parser.name == name).expect("BUCKETRY_FUZZ names no parser")
});

fn write_corpus() {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(PARSER.name);
    fs::create_dir_all(&corpus).unwrap();
    for (number, sample) in (PARSER.samples)().into_iter().enumerate() {
        fs::write(corpus.join(format!("sample-{number}")), sample).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(init: write_corpus(), |input: &[u8]| {
    (PARSER.accepts)(input);
});
