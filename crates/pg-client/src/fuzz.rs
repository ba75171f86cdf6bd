//! The parsers of libpq's texts, as fuzzers and tests call them.

use crate::parameters::{keywords, parse, section};
use crate::passfile;

/// Reads `text` as a service file, a password file and a URL, and says whether it is the last.
pub fn read_parameters(text: &str) -> bool {
    section(&format!("[a]\n{text}"), "a");
    passfile::entry(text, [["a"; 2]; 4]);
    let Ok(parameters) = parse(text) else { return false };
    let written = keywords(parameters.iter().map(|(name, value)| (*name, value.as_str())));
    assert_eq!(parse(&written).ok(), Some(parameters), "{written}");
    true
}
