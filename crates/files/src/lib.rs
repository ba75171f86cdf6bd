//! Files as Bucketry stores them, and the system's limits on them.
//!
//! This crate is internal and may change in any release. Use the `bucketry` crate.

mod limits;
mod private;

pub use limits::{free_bytes, open_files, raise_open_files};
pub use private::{make_private, private_dir, private_file};
