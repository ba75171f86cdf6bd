//! The parsers of the seeded tests, and that of `bucketry import`.

mod import;

use std::fs;
use std::path::Path;

pub use bucketry_testkit::parsers::*;
pub use import::IMPORT;

/// Puts the parser's samples into the corpus that `cargo fuzz run` starts from.
pub fn write_corpus(parser: &Parser) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(parser.name);
    fs::create_dir_all(&corpus).unwrap();
    for (number, sample) in (parser.samples)().into_iter().enumerate() {
        assert!((parser.accepts)(&sample), "sample {number} is refused");
        fs::write(corpus.join(format!("sample-{number}")), sample).unwrap();
    }
}
