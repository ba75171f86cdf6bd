//! The PostgreSQL engine, on real servers.

pub mod server;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use bucketry_engine::Engine;
use parking_lot::Mutex;

use self::server::Server;
use crate::suite::Lab;
use crate::suite::fixture::address;

/// A database for each replicaset.
struct Databases {
    server: &'static Server,
    urls: Mutex<BTreeMap<String, String>>,
}

impl Databases {
    fn on(version: u32) -> Option<Self> {
        Some(Self { server: Server::shared(version)?, urls: Mutex::default() })
    }

    fn url(&self, replicaset: &str) -> String {
        self.urls
            .lock()
            .entry(replicaset.into())
            .or_insert_with(|| self.server.new_database())
            .clone()
    }
}

#[async_trait]
impl Lab for Databases {
    async fn open(&self, replicaset: &str) -> Arc<dyn Engine> {
        let url = self.url(replicaset);
        bucketry_engine::postgres::open(&url, replicaset, &address(replicaset)).await.unwrap()
    }
}

mod version_15 {
    async fn lab() -> Option<super::Databases> {
        super::Databases::on(15)
    }

    crate::run_on!(lab);
}

mod version_17 {
    async fn lab() -> Option<super::Databases> {
        super::Databases::on(17)
    }

    crate::run_on!(lab);
}
