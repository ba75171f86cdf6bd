//! The parsers of what a database sends, as fuzzers and tests call them.

use bucketry_core::limits;
use bucketry_core::msgpack::{self, Reader};
use serde::de::IgnoredAny;

use crate::log::{Label, Message};
use crate::rows::{Kind, split_row};

/// Says whether the bytes are a message of `pgoutput`.
pub fn read_change(bytes: &[u8]) -> bool {
    let message = Message::parse(bytes, &mut |text| str::from_utf8(text).ok());
    if let Ok(Message::Logical { content, .. }) = message {
        Label::parse(content);
    }
    message.is_ok()
}

/// Reads `text` as a row, and as a value of each kind of column.
pub fn read_column(text: &str) {
    assert!(split_row(text).count() <= text.len());
    for name in ["bool", "int", "float", "bytea", "uuid", "json", "jsonb", "text[]", "bytea[]"] {
        let kind = Kind::from(name.to_owned());
        let pack = |text: &str| {
            let mut packed = Vec::new();
            kind.pack(&mut packed, text);
            packed
        };
        let packed = pack(text);
        msgpack::check(&packed, limits::NESTING - 1).expect(name);
        let back = kind.unpack(&mut Reader::new(&packed)).expect(name).unwrap_or_default();
        match name {
            "json" if serde_json::from_str::<IgnoredAny>(text).is_ok() => assert_eq!(back, text),
            "text[]" => assert_eq!(pack(&back), packed),
            _ => {}
        }
    }
}
