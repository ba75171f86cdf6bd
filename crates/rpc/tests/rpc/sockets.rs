//! Loopback TCP, TLS, and calls inside one process.

use std::sync::Arc;

use bucketry_core::ErrorKind;
use bucketry_core::access::Identity;
use bucketry_rpc::wire::{Credentials, Dialer, Limits, Link, Listener, Peer, Server, Tls};
use bytes::Bytes;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

use crate::lab::{Toy, ann, call};

async fn serve(link: &Link, limits: Limits) -> (String, Arc<Toy>, Server) {
    let (listener, toy) = (Listener::bind("127.0.0.1:0", link).await.unwrap(), Toy::new());
    (listener.address().to_owned(), toy.clone(), listener.serve(toy, limits))
}

fn over(tls: Option<&Tls>) -> Link {
    Link { tls: tls.cloned(), always_socket: true, ..Link::default() }
}

fn dial(link: Link, address: &str) -> Arc<Peer> {
    Dialer::new(link, ann()).peer(address)
}

/// A new authority, with the files `ca`, `cert` and `key` for a server at `host`.
fn authority(host: &str) -> tempfile::TempDir {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let cert = CertificateParams::new([host.to_owned()]).unwrap().signed_by(&key, &ca).unwrap();
    let dir = tempfile::tempdir().unwrap();
    for (name, pem) in [("ca", ca.pem()), ("cert", cert.pem()), ("key", key.serialize_pem())] {
        std::fs::write(dir.path().join(name), pem).unwrap();
    }
    dir
}

/// For a client without a certificate, and for a member.
fn tls(host: &str) -> (Tls, Tls) {
    let dir = authority(host);
    let path = |name| dir.path().join(name);
    let client = Tls::trusting(path("ca")).unwrap();
    (client.clone(), client.with_certificate(path("cert"), path("key")).unwrap())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn many_tasks_share_a_connection_and_each_gets_its_own_reply() {
    let (client, member) = tls("127.0.0.1");
    for (ours, theirs) in [(None, None), (Some(&client), Some(&member))] {
        let (address, toy, _server) = serve(&over(theirs), Limits::default()).await;
        toy.gate.add_permits(1 << 20);
        let peer = dial(over(ours), &address);
        let mut tasks = tokio::task::JoinSet::new();
        for task in 0..16u8 {
            let peer = peer.clone();
            tasks.spawn(async move {
                for round in 0..100 {
                    let sent = (Bytes::from(vec![task; if round == 9 { 1 << 20 } else { round }]),);
                    let reply = call(&peer, ["echo", "wait"][round % 2], &sent).await.unwrap();
                    assert!(bucketry_core::value::encode(&sent).unwrap() == reply);
                }
            });
        }
        assert_eq!(tasks.join_all().await.len(), 16);
    }
}

#[tokio::test]
async fn a_server_that_cannot_prove_its_name_gets_no_call() {
    let ((trusting, _), (elsewhere, misnamed)) = (tls("127.0.0.1"), tls("db.example"));
    let stranger = tls("127.0.0.1").1;
    for (ours, theirs) in
        [(&trusting, Some(&stranger)), (&elsewhere, Some(&misnamed)), (&trusting, None)]
    {
        let link = |tls| Link { always_socket: false, ..over(tls) };
        let (address, toy, _server) = serve(&link(theirs), Limits::default()).await;
        let refusal = call(&dial(link(Some(ours)), &address), "echo", ()).await.unwrap_err();
        assert_eq!(
            (refusal.kind(), *toy.started.borrow()),
            (ErrorKind::AccessDenied, 0),
            "{refusal}"
        );
    }
}

#[tokio::test]
async fn only_a_trusted_certificate_certifies_a_member() {
    let (ours, foreign) = (authority("127.0.0.1"), authority("127.0.0.1"));
    let client = Tls::trusting(ours.path().join("ca")).unwrap();
    let showing = |dir: &tempfile::TempDir| {
        client.clone().with_certificate(dir.path().join("cert"), dir.path().join("key")).unwrap()
    };
    let member = showing(&ours).require_member_certificates();
    let (address, toy, _server) = serve(&over(Some(&member)), Limits::default()).await;
    for (tls, succeeds) in [(&member, true), (&client, true), (&showing(&foreign), false)] {
        assert_eq!(call(&dial(over(Some(tls)), &address), "echo", ()).await.is_ok(), succeeds);
    }
    let certified: Vec<_> = toy.callers.lock().iter().map(|caller| caller.certified).collect();
    assert_eq!(certified, [true, false]);
}

#[tokio::test]
async fn unusable_tls_files_are_named_and_never_quoted() {
    let (ours, other) = (authority("127.0.0.1"), authority("127.0.0.1"));
    let path = |name| ours.path().join(name);
    let client = Tls::trusting(path("ca")).unwrap();
    let failures = [
        (Tls::trusting(path("absent")), path("absent")),
        (Tls::trusting(path("key")), path("key")),
        (client.clone().with_certificate(path("cert"), path("ca")), path("ca")),
        (
            client.clone().with_certificate(path("cert"), other.path().join("key")),
            other.path().join("key"),
        ),
    ];
    for (failure, culprit) in failures {
        let text = failure.unwrap_err().to_string();
        assert!(text.contains(culprit.to_str().unwrap()) && !text.contains("BEGIN"), "{text}");
    }
    let bare = Listener::bind("127.0.0.1:0", &over(Some(&client))).await.err().unwrap();
    assert!(bare.to_string().contains("needs a certificate"), "{bare}");
}

#[tokio::test]
async fn a_server_in_this_process_takes_no_connection_but_still_a_login() {
    let (address, toy, server) = serve(&Link::default(), Limits::default().connections(1)).await;
    let peers = [(); 3].map(|()| dial(Link::default(), &address));
    for peer in &peers {
        call(peer, "echo", ()).await.unwrap();
    }
    assert!(toy.callers.lock().iter().all(|caller| caller.identity == Identity::Member));
    let wrong = Dialer::new(Link::default(), Some(Credentials::new("ann", "guess")));
    let refusal = call(&wrong.peer(&address), "echo", ()).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::AccessDenied);
    server.shutdown().await;
    drop(server);
    assert_eq!(Arc::strong_count(&toy), 1);
}

#[tokio::test(start_paused = true)]
async fn a_call_in_this_process_outlives_its_deadline_but_not_its_server() {
    let (address, toy, server) =
        serve(&Link::default(), Limits::default().calls_in_flight(2)).await;
    let peer = dial(Link::default(), &address);
    assert_eq!(call(&peer, "wait", ()).await.unwrap_err().kind(), ErrorKind::UnknownOutcome);
    let crash = async {
        assert_eq!(call(&peer, "echo", ()).await.unwrap_err().kind(), ErrorKind::Busy);
        toy.gate.add_permits(1);
        toy.ended.subscribe().wait_for(|ended| *ended == 1).await.unwrap();
        drop(server);
    };
    let (cut, ()) = tokio::join!(biased; call(&peer, "wait", ()), crash);
    assert!(cut.unwrap_err().to_string().contains("was lost"));
}

#[tokio::test]
async fn loopback_is_told_from_the_address_alone() {
    let link = Link::default();
    for (address, inside) in
        [("127.0.0.1:1", true), ("[::1]:1", true), ("0.0.0.0:1", false), ("[::]:1", false)]
    {
        assert_eq!(link.is_loopback(address).await.unwrap(), inside, "{address}");
    }
    assert_eq!(link.is_loopback("3311").await.unwrap_err().kind(), ErrorKind::InvalidInput);
}
