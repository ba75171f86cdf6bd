//! The builders' alerts. Each version of a view has at most one.

use std::collections::BTreeMap;

use bucketry_core::SpaceId;
use bucketry_core::alert::Alert;
use tokio::sync::watch;

/// The alert of one version.
pub(crate) struct VersionAlert {
    /// The alerts of all versions, by the id of each version's space.
    pub all: watch::Sender<BTreeMap<SpaceId, Alert>>,
    pub view: String,
    pub space: SpaceId,
}

impl VersionAlert {
    /// Raises the alert, or clears it if there is no cause.
    pub fn set(&self, code: &str, cause: Option<&str>, remedy: &str) {
        let alert =
            cause.map(|cause| Alert::new(code, format!("view {:?}: {cause}", self.view), remedy));
        self.all.send_if_modified(|alerts| {
            let earlier = alerts.remove(&self.space);
            alerts.extend(alert.clone().map(|alert| (self.space, alert)));
            earlier != alert
        });
    }
}
