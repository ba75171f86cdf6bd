//! What a member last ran with, kept beside its data so that no restart is less safe by accident.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Safeguards {
    pub secret: bool,
    pub tls: bool,
    pub member_certificates: bool,
    /// This is the address of the member that owns the data. A shared database has none.
    pub address: Option<String>,
}
