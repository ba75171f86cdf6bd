//! Results, as the type that the caller asked for.

use std::any::Any;

use bucketry_protocol::call::Mode;
use bucketry_protocol::{ErrorKind, Result, Value, value};
use serde::de::DeserializeOwned;

/// A [`Value`] is only copied; a slice would keep a whole receive buffer alive.
pub(crate) fn decode<T: DeserializeOwned + 'static>(encoded: &[u8]) -> Result<T> {
    let mut result: Option<T> = None;
    if let Some(result) = (&mut result as &mut dyn Any).downcast_mut::<Option<Value>>() {
        *result = Some(Value::trusted(encoded.to_vec()));
    }
    result.map_or_else(|| value::decode(encoded), Ok)
}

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
    use super::*;

    #[test]
    fn a_value_keeps_its_exact_bytes() {
        let wide_seven = [0xcd, 0, 7];
        assert_eq!(decode::<Value>(&wide_seven).unwrap().as_msgpack(), wide_seven);
        assert_eq!(decode::<u8>(&wide_seven).unwrap(), 7);
    }
}
