//! Logins, the cluster's secret, TLS, and where a server will listen.

use std::io;
use std::sync::Arc;

use bucketry::{
    Cluster, Credentials, Error, ErrorKind, Gateway, Result, Role, Router, Storage, StorageBuilder,
    Tls,
};
use bucketry_core::value;
use bucketry_rpc::call::read_result;
use bucketry_rpc::wire::{Acceptor, Dialer, Link, Network, Peer, Socket};
use bucketry_tasks::deadline_in;
use bucketry_testkit::{Lab, Row, TIME_LIMIT, eventually, files};

const SECRET: &str = "the-secret-of-the-cluster";

fn member() -> Credentials {
    Credentials::new("cluster", SECRET)
}

fn socket(tls: Option<&Tls>) -> Link {
    Link { always_socket: true, tls: tls.cloned(), ..Link::default() }
}

fn dial(address: &str, link: Link, credentials: Option<Credentials>) -> Arc<Peer> {
    Dialer::new(link, credentials).peer(address)
}

async fn call(peer: &Peer, function: &str, arguments: impl serde::Serialize) -> Result<()> {
    let reply = peer.call(function, &value::encode(&arguments)?, deadline_in(TIME_LIMIT)).await?;
    read_result(&reply).map(drop)
}

async fn get(gateway: &Peer) -> Result<()> {
    call(gateway, "bucketry.get", ("kv", 1)).await
}

fn is_denied<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::AccessDenied)
}

async fn gateway(router: Router) -> Gateway {
    Gateway::builder(&router).listen("127.0.0.1:0").start().await.unwrap()
}

/// Forms `rs1` and `rs2` as the user `cluster`.
async fn form(lab: &mut Lab, link: Link) -> Router {
    let replicasets =
        [("rs1", lab.start_replicaset("rs1").await), ("rs2", lab.start_replicaset("rs2").await)];
    let cluster = Cluster::builder(replicasets).bucket_count(30).credentials(member());
    cluster.link(link.clone()).timeout(TIME_LIMIT).init().await.unwrap();
    let router = Router::builder([lab.address("rs1", 0)]).credentials(member());
    router.link(link).timeout(TIME_LIMIT).connect().await.unwrap()
}

#[tokio::test]
async fn user_changes_apply_to_open_connections() {
    let lab = Lab::start().await;
    let own = lab.storage("rs1", 0).router().await.unwrap();
    let (admin, gateway) =
        (own.admin(), gateway(lab.storage("rs2", 0).router().await.unwrap()).await);
    let read_everywhere = async |router: &Router| router.space("kv").count().await;
    read_everywhere(lab.router()).await.unwrap();
    admin.add_user("root", "root's", Role::Admin).await.unwrap();
    assert!(is_denied(&read_everywhere(lab.router()).await));

    admin.add_user("ann", "first", Role::Read).await.unwrap();
    for (password, next) in [("first", Some("second")), ("second", None)] {
        let ann = Credentials::new("ann", password);
        let connect = || {
            Router::builder([lab.address("rs2", 0)])
                .credentials(ann.clone())
                .link(socket(None))
                .connect()
        };
        let (router, client) =
            (connect().await.unwrap(), dial(gateway.address(), socket(None), Some(ann.clone())));
        read_everywhere(&router).await.map(drop).and(get(&client).await).unwrap();
        match next {
            Some(next) => admin.set_password("ann", next).await.unwrap(),
            None => admin.remove_user("ann").await.unwrap(),
        }
        assert!(is_denied(&read_everywhere(&router).await) && is_denied(&connect().await));
        eventually("the gateway follows", async || is_denied(&get(&client).await).then_some(()))
            .await;
    }
    admin.move_bucket(1, "rs2").await.unwrap();
}

#[tokio::test]
async fn a_gateway_admits_guests_only_without_credentials_and_users() {
    let lab = Lab::start().await;
    let own = lab.storage("rs1", 0).router().await.unwrap();
    let (open, locked) = (gateway(lab.router().clone()).await, gateway(own.clone()).await);
    let guest = dial(open.address(), socket(None), None);
    get(&guest).await.unwrap();
    assert!(is_denied(&get(&dial(locked.address(), socket(None), None)).await));

    own.admin().add_user("root", "root's", Role::Admin).await.unwrap();
    assert!(is_denied(&get(&guest).await));
    let root = || Some(Credentials::new("root", "root's"));
    get(&dial(locked.address(), socket(None), root())).await.unwrap();
    let refusal = get(&dial(open.address(), socket(None), root())).await.unwrap_err();
    assert!(refusal.to_string().contains("restart it with credentials"), "{refusal}");
}

#[tokio::test]
async fn a_secret_shuts_out_guests_and_members_that_lack_it() {
    let lab = Lab::builder().each_by_name(|member, replicaset, _| {
        member.secret(if replicaset == "stranger" { "another-secret" } else { SECRET })
    });
    let mut lab = lab.empty();
    let waiting = lab.start_member("rs9", 0).await;
    let mut refusals: Vec<Error> = vec![Cluster::init([("rs9", [&waiting])]).await.unwrap_err()];
    let router = form(&mut lab, socket(None)).await;
    let address = lab.address("rs1", 0);
    refusals.push(Router::connect([&address]).await.unwrap_err());
    let guess = Credentials::new("cluster", "a-wrong-secret");
    refusals.push(Router::builder([&address]).credentials(guess).connect().await.unwrap_err());
    assert!(refusals.iter().all(|error| error.kind() == ErrorKind::AccessDenied), "{refusals:?}");
    let stranger = lab.start_replicaset("stranger").await;
    refusals.push(router.admin().add_replicaset("stranger", stranger).await.unwrap_err());
    assert!(refusals[3].to_string().contains("has another secret"), "{refusals:?}");

    let builders = (
        lab.member_builder("rs1", 0),
        Router::builder([&address]).credentials(member()),
        Cluster::builder([("rs1", [&address])]).credentials(member()),
        Gateway::builder(&router),
    );
    let status = router.admin().status().await.unwrap();
    let shown =
        format!("{refusals:?} {builders:#?} {router:?} {:?} {status:?}", lab.storage("rs1", 0));
    assert!(!shown.contains(SECRET) && !shown.contains("-secret"), "{shown}");
}

/// For a client without a certificate, and for a member.
fn certificates(host: &str) -> (Tls, Tls) {
    let (client, server) = files::tls(host);
    (client, server.require_member_certificates())
}

#[tokio::test]
async fn every_link_works_under_tls_and_members_must_show_certificates() {
    let (client, server) = certificates("127.0.0.1");
    let lab = Lab::builder().members(2).link(socket(Some(&server)));
    let mut lab = lab.each(|member| member.secret(SECRET).listen("127.0.0.1:0")).empty();
    let router = form(&mut lab, socket(Some(&client))).await;
    router.space("kv").insert(Row::of(1)).await.unwrap();
    let bucket = router.bucket_id(&1).unwrap();
    for to in ["rs1", "rs2", "rs1"] {
        router.admin().move_bucket(bucket, to).await.unwrap();
    }
    router.admin().promote_member(&lab.address("rs1", 1)).await.unwrap();
    assert_eq!(router.space("kv").get(1).await.unwrap(), Some(Row::of(1)));

    let gateway =
        Gateway::builder(&router).listen("127.0.0.1:0").tls(server.clone()).start().await.unwrap();
    get(&dial(gateway.address(), socket(Some(&client)), Some(member()))).await.unwrap();
    let (address, distrustful) = (lab.address("rs1", 1), certificates("127.0.0.1").0);
    for address in [&*address, gateway.address()] {
        assert!(is_denied(&get(&dial(address, socket(Some(&distrustful)), Some(member()))).await));
    }
    let as_member = async |tls| {
        let peer = dial(&address, socket(Some(tls)), Some(member()));
        call(&peer, "bucketry._push", [true]).await
    };
    assert!(is_denied(&as_member(&client).await) && !is_denied(&as_member(&server).await));
}

/// Takes every address for one beyond loopback, and binds none.
struct Outside;

#[async_trait::async_trait]
impl Network for Outside {
    async fn connect(&self, _: &str) -> io::Result<Socket> {
        Err(io::Error::other("it tried to dial"))
    }

    async fn listen(&self, _: &str) -> io::Result<Box<dyn Acceptor>> {
        Err(io::Error::other("it tried to bind"))
    }

    async fn is_loopback(&self, _: &str) -> io::Result<bool> {
        Ok(false)
    }
}

fn outside() -> Link {
    Link { network: Some(Arc::new(Outside)), ..Link::default() }
}

#[tokio::test]
async fn beyond_loopback_nothing_is_bound_or_dialled_without_tls_unless_it_is_declined() {
    let lab = Lab::builder().replicasets(1).start().await;
    let (own, tls) = (lab.storage("rs1", 0).router().await.unwrap(), certificates("db.invalid").1);
    let (address, soon) = ("db.invalid:1", std::time::Duration::from_millis(200));
    let storage = || {
        Storage::builder("rs2")
            .dir(lab.dir("rs2", 0))
            .listen(address)
            .secret(SECRET)
            .link(outside())
    };
    let gateway = || Gateway::builder(&own).listen(address).link(outside());
    let router = || Router::builder([address]).link(outside());
    let cluster = || Cluster::builder([("rs1", [address])]).link(outside());
    for refusal in [
        storage().start().await.unwrap_err(),
        gateway().start().await.unwrap_err(),
        router().connect().await.unwrap_err(),
        cluster().init().await.unwrap_err(),
    ] {
        assert_eq!(refusal.kind(), ErrorKind::AccessDenied);
        assert!(refusal.to_string().contains("allow_plaintext"), "{refusal}");
    }
    for allowed in [
        storage().tls(tls.clone()).start().await.unwrap_err(),
        storage().allow_plaintext().start().await.unwrap_err(),
        gateway().tls(tls.clone()).start().await.unwrap_err(),
        gateway().allow_plaintext().start().await.unwrap_err(),
        router().tls(tls).timeout(soon).connect().await.unwrap_err(),
        router().allow_plaintext().timeout(soon).connect().await.unwrap_err(),
        cluster().allow_plaintext().timeout(soon).init().await.unwrap_err(),
    ] {
        assert!(!allowed.to_string().contains("without TLS"), "{allowed}");
        assert_ne!(allowed.kind(), ErrorKind::AccessDenied, "{allowed}");
    }
}

/// `member` describes a member on the same data each time, with neither a secret nor TLS.
pub async fn a_restart_is_less_safe_only_by_name(member: impl Fn() -> StorageBuilder) {
    let plain = files::tls("127.0.0.1").1;
    let strict = plain.clone().require_member_certificates();
    let start = async |builder: StorageBuilder| builder.start().await?.shutdown().await;
    let refused = async |builder, remedy: &str| {
        let refusal = start(builder).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::AccessDenied);
        assert!(refusal.to_string().contains(remedy), "{refusal}");
    };
    start(member().secret(SECRET).tls(strict.clone())).await.unwrap();
    refused(member().tls(strict.clone()), "allow_open_access").await;
    refused(member().secret(SECRET), "--no-tls,").await;
    refused(member().secret(SECRET).tls(plain), "require_member_certificates").await;
    start(member().secret(SECRET).tls(strict)).await.unwrap();
    start(member().secret(SECRET).allow_plaintext()).await.unwrap();
    refused(member().allow_plaintext(), "allow_open_access").await;
    start(member().allow_open_access()).await.unwrap();
    start(member()).await.unwrap();
}

#[tokio::test]
async fn a_member_restarts_without_its_secret_or_tls_only_when_told_to() {
    let lab = Lab::builder().empty();
    a_restart_is_less_safe_only_by_name(|| lab.member_builder("rs1", 0)).await;

    let sample = "tests/fixtures/2/servers/safeguards";
    std::fs::copy(sample, lab.dir("rs1", 0).join("safeguards")).unwrap();
    assert!(is_denied(&lab.member_builder("rs1", 0).start().await));
}

#[cfg(unix)]
#[tokio::test]
async fn what_the_library_stores_is_closed_to_other_users() {
    let lab = Lab::builder().replicasets(1).start().await;
    let copy = bucketry::LocalCopy::space(lab.router(), "kv").dir(lab.dir("copy", 0));
    let _copy = copy.subscribe().await.unwrap();
    bucketry::Backup::take(lab.router(), lab.dir("backup", 0)).await.unwrap();
    for name in ["rs1", "copy", "backup"] {
        let mut open = files::open_to_others(&lab.dir(name, 0));
        // The LSM tree adds files under the application's umask, in a directory that is closed.
        open.retain(|path| !path.contains("/keyspaces/"));
        assert_eq!(open, [""; 0], "{name}");
    }
}

#[cfg(feature = "http")]
#[tokio::test]
async fn mounted_routes_ask_for_a_login_if_any_member_is_locked() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let lab = Lab::builder().each_by_name(|member, replicaset, _| match replicaset {
        "rs2" => member.secret(SECRET),
        _ => member,
    });
    let mut lab = lab.empty();
    let mut members = Vec::new();
    for name in ["rs2", "rs1"] {
        members.push((name, lab.start_replicaset(name).await));
    }
    Cluster::builder(members).bucket_count(4).credentials(member()).init().await.unwrap();
    lab.stop("rs1", 0).await;
    let _open = lab.member_builder("rs1", 0).allow_open_access().start().await.unwrap();
    let router = lab.storage("rs2", 0).router().await.unwrap();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, bucketry::http::routes::<()>(&router)).into_future());
    for path in ["/", "/status.json", "/metrics"].repeat(5) {
        let mut stream = tokio::net::TcpStream::connect(address).await.unwrap();
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await.unwrap();
        assert!(answer.starts_with("HTTP/1.0 401"), "{answer}");
    }
}

#[tokio::test]
async fn beyond_loopback_a_server_binds_only_with_credentials_or_when_told_to() {
    let lab = Lab::builder().replicasets(1).start().await;
    let outside = || Link { allow_plaintext: true, ..outside() };
    let storage =
        || Storage::builder("rs2").dir(lab.dir("rs2", 0)).listen("db.invalid:1").link(outside());
    let gateway = |router| Gateway::builder(&router).listen("db.invalid:1").link(outside());
    let guest = || lab.router().clone();
    for refusal in
        [storage().start().await.unwrap_err(), gateway(guest()).start().await.unwrap_err()]
    {
        assert_eq!(refusal.kind(), ErrorKind::AccessDenied);
        assert!(refusal.to_string().contains("open access"), "{refusal}");
    }
    let own = lab.storage("rs1", 0).router().await.unwrap();
    assert!(is_denied(&gateway(own.clone()).admit_guests().start().await));
    for allowed in [
        storage().secret(SECRET).start().await.unwrap_err(),
        storage().allow_open_access().start().await.unwrap_err(),
        gateway(own).start().await.unwrap_err(),
        gateway(guest()).allow_open_access().start().await.unwrap_err(),
    ] {
        assert!(allowed.to_string().contains("it tried to bind"), "{allowed}");
    }
}
