//! Discovery, routing, cluster-wide calls, the admin client and the gateway.
//!
//! This crate is internal and may change in any release. Use the `bucketry` crate.
