//! Exact decimals, as text and as Tarantool's MessagePack extension.

use std::fmt;

use crate::msgpack::{Reader, Write};

pub const EXTENSION: i8 = 1;
/// Tarantool's precision, which an `i128` just holds.
pub const DIGITS: u32 = 38;

/// The number `units / 10^scale`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decimal {
    units: i128,
    scale: u32,
}

impl Decimal {
    pub fn new(units: i128, scale: u32) -> Option<Self> {
        let fits = units.unsigned_abs() < 10u128.pow(DIGITS) && scale <= 2 * DIGITS;
        fits.then_some(Self { units, scale })
    }

    /// Reads only what [`Display`](fmt::Display) writes, so that `007` and `+1` are not numbers.
    pub fn from_text(text: &str) -> Option<Self> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let number = Self::new([whole, fraction].concat().parse().ok()?, fraction.len() as u32)?;
        (number.to_string() == text).then_some(number)
    }

    /// The extension holds the scale as an int, then a nibble for each digit and one for the sign.
    pub fn from_extension(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader::new(bytes);
        let scale: i32 = reader.uint().ok()?;
        let mut nibbles = reader.rest().iter().flat_map(|byte| [byte >> 4, byte & 0xf]);
        let sign = match nibbles.next_back()? {
            0xb | 0xd => -1,
            0xa.. => 1,
            _ => return None,
        };
        let units = nibbles.try_fold(0i128, |units, digit| {
            units.checked_mul(10)?.checked_add(digit.into()).filter(|_| digit < 10)
        })?;
        let zeros = 10i128.checked_pow(scale.min(0).unsigned_abs())?;
        Self::new(sign * units.checked_mul(zeros)?, scale.max(0).unsigned_abs())
    }

    pub fn to_extension(self) -> Vec<u8> {
        let mut nibbles = Vec::from_iter(self.units.abs().to_string().bytes().map(|it| it - b'0'));
        nibbles.push(if self.units < 0 { 0xd } else { 0xc });
        let pack = |pair: &[u8]| pair.iter().fold(0, |byte, nibble| byte << 4 | nibble);
        let mut bytes = Vec::new();
        bytes.int(self.scale).extend(nibbles.rchunks(2).rev().map(pack));
        bytes
    }

    /// The sum, with the larger of the two scales.
    pub fn checked_add(self, other: Self) -> Option<Self> {
        let scale = self.scale.max(other.scale);
        let units = |it: Self| it.units.checked_mul(10i128.checked_pow(scale - it.scale)?);
        Self::new(units(self)?.checked_add(units(other)?)?, scale)
    }

    /// `None` if it has a fraction.
    pub fn to_int(self) -> Option<i128> {
        let one = 10i128.checked_pow(self.scale)?;
        (self.units % one == 0).then_some(self.units / one)
    }

    pub fn to_float(self) -> f64 {
        self.units as f64 / 10f64.powi(self.scale as i32)
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scale = self.scale as usize;
        let digits = format!("{:01$}", self.units.abs(), scale + 1);
        let (whole, fraction) = digits.split_at(digits.len() - scale);
        let sign = if self.units < 0 { "-" } else { "" };
        write!(f, "{sign}{whole}{}{fraction}", if scale == 0 { "" } else { "." })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_extension_is_tarantools() {
        for (text, bytes) in
            [("-12.34", &[2, 0x01, 0x23, 0x4d][..]), ("0.010", &[3, 0x01, 0x0c]), ("0", &[0, 0x0c])]
        {
            assert_eq!(Decimal::from_text(text).unwrap().to_extension(), bytes);
            assert_eq!(Decimal::from_extension(bytes).unwrap().to_string(), text);
        }
        assert_eq!(Decimal::from_extension(&[0xfe, 0x7c]).unwrap().to_string(), "700");
        for damaged in [&[][..], &[0], &[0, 0x11], &[0, 0xac], &[0x7f, 0x1c], &[0xd0, 0x80, 0x1c]] {
            assert_eq!(Decimal::from_extension(damaged), None, "{damaged:?}");
        }
    }

    #[test]
    fn only_plain_numerals_are_decimals() {
        for text in ["", "007", "+1", "1.", ".5", "1e3", "1.2.3", "1.-2", " 1", "NaN", "2026-01-02"]
        {
            assert_eq!(Decimal::from_text(text), None, "{text}");
        }
    }
}
