//! Discovery, routing, cluster-wide calls, the admin client and the gateway.
//!
//! This crate is internal and may change in any release. Use the `bucketry` crate.

#![warn(missing_docs)]

mod admin;
mod builder;
mod decode;
mod gateway;
mod log;
mod map;
mod ranges;
mod router;
mod routing;
mod scan;
mod space;
#[cfg(feature = "postgres")]
mod sql;

pub use admin::{
    Admin, BucketInfo, Check, Cluster, ClusterBuilder, FeedStatus, MemberStatus, MoveStatus, Plan,
    PlannedMove, Problem, ProblemKind, Progress, RebalancerOption, RebalancerStatus, Recovery,
    Repair, RepairKind, ReplicasetStatus, Status,
};
pub use builder::{RouterBuilder, VshardCluster};
pub use gateway::{Gateway, GatewayBuilder};
pub use log::{LogBuilder, LogOp, LogOpKind, LogReader, LogTransaction};
pub use ranges::BucketRanges;
pub use router::{ReadFrom, Router};
#[doc(hidden)]
pub use routing::Routing;
pub use space::SpaceHandle;
