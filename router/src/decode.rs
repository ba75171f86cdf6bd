//! Results, as the type that the caller asked for.

pub(crate) use bucketry_core::value::decode_exact as decode;
use bucketry_core::{ErrorKind, Result};
use bucketry_rpc::call::Mode;
use serde::de::DeserializeOwned;

/// After a write, the error must be of the one kind that does not promise that nothing changed.
pub(crate) fn decode_after<T: DeserializeOwned + 'static>(mode: Mode, encoded: &[u8]) -> Result<T> {
    decode(encoded).map_err(|error| match mode {
        Mode::Read => error,
        Mode::Write => error
            .as_kind(ErrorKind::UnknownOutcome)
            .within("the write committed, but its result is not of the type asked for"),
    })
}

#[cfg(test)]
mod tests {
    use bucketry_core::Value;

    use super::*;

    #[test]
    fn a_value_keeps_its_exact_bytes() {
        let wide_seven = [0xcd, 0, 7];
        assert_eq!(decode::<Value>(&wide_seven).unwrap().as_msgpack(), wide_seven);
        assert_eq!(decode::<u8>(&wide_seven).unwrap(), 7);
    }
}
