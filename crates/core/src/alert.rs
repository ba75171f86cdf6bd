//! What an operator should know about.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The code of a leader whose report has no sizes, though they were asked for.
pub const ROWS_UNCOUNTED: &str = "rows_uncounted";

/// Something that needs attention. It goes away by itself once its cause has.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Alert {
    /// A stable name such as `member_down`, under which the operator's guide lists it.
    pub code: String,
    /// What is wrong, and where.
    pub cause: String,
    /// What to do about it.
    pub remedy: String,
}

impl Alert {
    #[doc(hidden)]
    pub fn new(code: &str, cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { code: code.to_owned(), cause: cause.into(), remedy: remedy.into() }
    }
}

impl fmt::Display for Alert {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}; {}", self.code, self.cause, self.remedy)
    }
}
