//! A member's current alerts. Each source replaces its own, and leaves the others alone.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketry_core::alert::Alert;
use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct AlertSet(Arc<Mutex<BTreeMap<String, Vec<Alert>>>>);

impl AlertSet {
    pub fn set(&self, source: &str, alerts: impl IntoIterator<Item = Alert>) {
        match Vec::from_iter(alerts) {
            alerts if alerts.is_empty() => self.0.lock().remove(source),
            alerts => self.0.lock().insert(source.to_owned(), alerts),
        };
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }

    pub fn current(&self) -> Vec<Alert> {
        self.0.lock().values().flatten().cloned().collect()
    }
}
