//! Bucketry's router against real vshard storages.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bucketry_core::hash::BucketHash;
use bucketry_core::{ErrorKind, value};
use bucketry_needs::needs;
use bucketry_router::{ReadFrom, Router, VshardCluster};
use bucketry_rpc::call;
use bucketry_rpc::wire::{Credentials, Dialer, Link};
use bucketry_tasks::deadline_in;
use serde::Serialize;
use serde_json::{Value as Json, json};

use crate::programs::{Program, lua};

const BUCKETS: u32 = 3000;
/// The replicaset of each instance. Instance 0 is a replica, and is listed before its master.
const REPLICASET_OF: [usize; 3] = [0, 0, 1];

fn uuid(kind: char, number: usize) -> String {
    format!("{kind}0000000-0000-4000-8000-00000000000{number}")
}

struct LuaCluster {
    addresses: [String; 3],
    dialer: Dialer,
    _programs: Vec<Program>,
}

impl LuaCluster {
    async fn start() -> Self {
        let (mut addresses, mut programs) = (<[String; 3]>::default(), Vec::new());
        for instance in [1, 2, 0] {
            let mut command = lua("vshard_storage.lua");
            command.args([uuid('a', REPLICASET_OF[instance]), uuid('b', instance)]);
            let mut program = Program::start(command.args((instance == 0).then(|| &addresses[1])));
            addresses[instance] = program.line().await;
            programs.push(program);
        }
        let dialer = Dialer::new(Link::default(), Some(Credentials::new("app", "secret")));
        let cluster = Self { addresses, dialer, _programs: programs };
        cluster.configure(1).await;
        cluster.ask(1, "vshard.storage.bucket_force_create", (1, 1500)).await;
        cluster.ask(2, "vshard.storage.bucket_force_create", (1501, 1500)).await;
        cluster.ask(1, "vshard.storage.sync", (60,)).await;
        cluster
    }

    async fn configure(&self, first_master: usize) {
        let mut sharding = json!({});
        for (instance, address) in self.addresses.iter().enumerate() {
            sharding[uuid('a', REPLICASET_OF[instance])]["replicas"][uuid('b', instance)] = json!({
                "uri": format!("app:secret@{address}"),
                "master": instance == first_master || instance == 2,
            });
        }
        for instance in [1, 0, 2] {
            self.ask(instance, "app.configure", (&sharding, BUCKETS)).await;
        }
        for master in [first_master, 2] {
            self.ask(master, "app.await_sync", ()).await;
        }
    }

    async fn ask(&self, instance: usize, function: &str, arguments: impl Serialize) -> Json {
        let (peer, arguments) =
            (self.dialer.peer(&self.addresses[instance]), value::encode_arguments(&arguments));
        let reply =
            peer.call(function, &arguments.unwrap(), deadline_in(Duration::from_secs(90))).await;
        value::decode(call::read_result(&reply.unwrap()).unwrap()).unwrap()
    }

    async fn router(&self, hash: BucketHash) -> Router {
        let cluster = VshardCluster::new(BUCKETS).hash(hash);
        let cluster = cluster.replicaset(uuid('a', 0), &self.addresses[..2]);
        let cluster = cluster.replicaset(uuid('a', 1), &self.addresses[2..]);
        Router::vshard(cluster)
            .credentials(Credentials::new("app", "secret"))
            .connect()
            .await
            .unwrap()
    }
}

#[needs(tarantool, vshard)]
#[tokio::test]
async fn calls_reach_lua_storages_under_either_hash() {
    let cluster = LuaCluster::start().await;
    for (hash, name) in [(BucketHash::Mpcrc32, "mpcrc32"), (BucketHash::Strcrc32, "strcrc32")] {
        let router = cluster.router(hash).await;
        let keys = [json!("ann"), json!(-70_000), json!(1.5), json!(["a", 2, true])];
        for key in keys.into_iter().chain((0..50).map(Json::from)) {
            let (bucket, row) = (router.bucket_id(&key).unwrap(), format!("{name} {key}"));
            assert_eq!(cluster.ask(2, "app.bucket_id", (name, &key, BUCKETS)).await, bucket);
            assert_eq!(router.call_rw::<u64>(bucket, "app.bump", (&row, bucket)).await.unwrap(), 1);
            assert_eq!(router.call_ro::<u64>(bucket, "app.count", (&row,)).await.unwrap(), 1);
        }
    }
    let router = cluster.router(BucketHash::Mpcrc32).await;
    for (function, kind, text) in [
        ("app.raise", ErrorKind::Aborted, "boom"),
        ("app.decline", ErrorKind::Aborted, "no funds"),
        ("absent", ErrorKind::NoSuchProcedure, "absent"),
    ] {
        let error = router.call_rw::<Json>(1, function, ()).await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
    }
}

#[needs(tarantool, vshard)]
#[tokio::test]
async fn each_write_runs_once_while_lua_storages_move_its_bucket_and_change_master() {
    let cluster = LuaCluster::start().await;
    let (router, done) = (cluster.router(BucketHash::Mpcrc32).await, AtomicBool::new(false));
    let write = async |bucket: u32| {
        for expected in 1.. {
            let last = done.load(SeqCst);
            let count = router.call_rw::<u64>(bucket, "app.bump", (bucket.to_string(), bucket));
            assert_eq!(count.await.unwrap(), expected);
            if last {
                break;
            }
        }
    };
    let move_away = async {
        for (from, bucket, to) in [(1, 7, 1), (2, 2000, 0)] {
            let arguments = (bucket, uuid('a', to), json!({"timeout": 60}));
            cluster.ask(from, "vshard.storage.bucket_send", arguments).await;
        }
        done.store(true, SeqCst);
    };
    tokio::join!(write(7), write(2000), move_away);
    let server = async |router: &Router, bucket| {
        router.call_ro::<String>(bucket, "app.whoami", ()).await.unwrap()
    };
    assert_eq!(
        (server(&router, 7).await, server(&router, 2000).await),
        (uuid('b', 2), uuid('b', 1))
    );

    let replicas = router.with_reads(ReadFrom::Replica);
    assert_eq!(server(&replicas, 1).await, uuid('b', 0));
    cluster.ask(0, "vshard.storage.disable", ()).await;
    assert_eq!(server(&replicas, 1).await, uuid('b', 1));
    cluster.ask(0, "vshard.storage.enable", ()).await;

    cluster.configure(0).await;
    assert_eq!(router.call_rw::<String>(1, "app.whoami", ()).await.unwrap(), uuid('b', 0));
}
