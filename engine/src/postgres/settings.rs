//! The settings that Bucketry fixes, so that no writer, role or database changes a value's text.

/// Every setting that changes what a type prints. Quote a value as one literal to `SET` it.
///
/// `search_path` decides how `regclass` and its kin print. The member's connections keep the
/// role's, on which procedures and triggers rely, and narrow it only to print such a value.
pub const TEXT_SETTINGS: &[(&str, &str)] = &[
    ("DateStyle", "ISO,MDY"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
    ("quote_all_identifiers", "off"),
    ("search_path", "pg_catalog"),
];
