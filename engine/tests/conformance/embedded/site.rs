//! Members' directories, and a network in memory between them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use async_trait::async_trait;
use bucketry_engine::embedded::{self, Options};
use bucketry_engine::{Engine, Peers};
use bucketry_protocol::{Error, Result};
use bytes::Bytes;
use tempfile::TempDir;

use crate::suite::Lab;
use crate::suite::fixture::address;

#[derive(Default)]
struct Network {
    members: BTreeMap<String, Weak<dyn Engine>>,
    cut_off: BTreeSet<String>,
}

struct Port {
    address: String,
    network: Arc<Mutex<Network>>,
}

#[async_trait]
impl Peers for Port {
    async fn send(&self, to: &str, message: Bytes) -> Result<Bytes> {
        let member = {
            let network = self.network.lock().unwrap();
            let is_cut = network.cut_off.contains(to) || network.cut_off.contains(&self.address);
            network.members.get(to).filter(|_| !is_cut).and_then(Weak::upgrade)
        };
        member.ok_or_else(|| Error::unavailable("no route"))?.peer_message(message).await
    }
}

pub struct Site {
    root: TempDir,
    options: Options,
    network: Arc<Mutex<Network>>,
}

impl Site {
    pub fn new() -> Self {
        Self { root: TempDir::new().unwrap(), options: Options::new(""), network: Arc::default() }
    }

    pub fn with(mut self, edit: impl FnOnce(&mut Options)) -> Self {
        edit(&mut self.options);
        self
    }

    pub fn dir(&self, member: &str) -> PathBuf {
        self.root.path().join(member)
    }

    pub async fn try_open(&self, member: &str) -> Result<Arc<dyn Engine>> {
        let options = Options { dir: self.dir(member), ..self.options.clone() };
        let port = Port { address: address(member), network: self.network.clone() };
        let engine = embedded::open(options, Arc::new(port)).await?;
        self.network.lock().unwrap().members.insert(address(member), Arc::downgrade(&engine));
        Ok(engine)
    }
}

#[async_trait]
impl Lab for Site {
    async fn open(&self, member: &str) -> Arc<dyn Engine> {
        self.try_open(member).await.unwrap()
    }
}
