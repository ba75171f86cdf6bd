//! `uuid::Uuid` and `Vec<u8>` in the fields that are declared `uuid` and `bytes`.

use std::collections::BTreeMap;

use bucketry::FieldType::{Bytes, Uuid as UuidField};
use bucketry::{Batch, LocalCopy, Select, Space, Txn, Update, Value, View};
use bucketry_testkit::{Lab, LabBuilder};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::views;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct File<U = Uuid, B = Vec<u8>> {
    owner: U,
    digest: B,
    editor: U,
}

/// The same row, in the types that other languages and the command line store.
type Stored = File<bucketry::Uuid, bytes::Bytes>;

const OWNER: Uuid = Uuid::from_u128(0x67e5_5044_10b1_426f_9247_bb68_0e5f_e0c8);
const EDITOR: Uuid = Uuid::from_u128(0xf47a_c10b_58cc_4372_a567_0e02_b2c3_d479);

fn own(id: Uuid) -> bucketry::Uuid {
    bucketry::Uuid::from_bytes(id.into_bytes())
}

fn stored(file: &File) -> Stored {
    File { owner: own(file.owner), digest: file.digest.clone().into(), editor: own(file.editor) }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_has_the_bucket_of_its_row_in_any_rust_type() {
    #[derive(Serialize)]
    struct Wrapped<T>(T);
    impl<T: Serialize> bucketry::ShardKey for Wrapped<T> {}
    let lab = Lab::builder().replicasets(1).buckets(3000).start().await;
    macro_rules! assert_same {
        ($($given:expr => $stored:expr,)*) => {$(
            let expected = lab.router().bucket_id(&Value::new(&$stored).unwrap()).unwrap();
            assert_eq!(lab.router().bucket_id(&$given).unwrap(), expected, stringify!($given));
        )*};
    }
    let raw = |bytes: &[u8]| bytes::Bytes::copy_from_slice(bytes);
    assert_same! {
        OWNER => own(OWNER),
        Wrapped(Some(OWNER)) => own(OWNER),
        (7, OWNER, "x") => (7, own(OWNER), "x"),
        OWNER.into_bytes() => raw(OWNER.as_bytes()),
        raw(OWNER.as_bytes()) => raw(OWNER.as_bytes()),
        vec![1u8, 200] => raw(&[1, 200]),
        Wrapped([1u8, 200]) => raw(&[1, 200]),
        (7, vec![200u8], [1u8, 200], vec![0u8; 0]) => (7, raw(&[200]), raw(&[1, 200]), raw(&[])),
        (1u8, 200u8) => (1, 200),
        vec![1u32, 200] => (1, 200),
    }
}

pub async fn uuids_and_byte_vectors_work_as_keys(plan: LabBuilder) {
    let files = Space::disk("files").key("owner", UuidField).key("digest", Bytes);
    let files = files.shard_key(["owner"]).index("by_editor", [("editor", UuidField)]);
    let blobs = Space::memory("blobs").key("digest", Bytes);
    let find = async |tx: Txn, key: (Uuid, Vec<u8>)| Ok(tx.get::<File>("files", key).await?);
    let plan = plan.replicasets(1).buckets(7);
    let plan = plan.each(move |it| it.space(files.clone()).space(blobs.clone()));
    let lab = plan.each(move |member| member.procedure("find", find)).start().await;
    let (router, file) = (lab.router(), |digest: &[u8]| File {
        owner: OWNER,
        digest: digest.to_vec(),
        editor: OWNER,
    });
    let (files, blobs) = (router.space("files"), router.space("blobs"));

    let (first, empty) = (file(&[1, 200, 255]), file(&[]));
    files.insert(&first).await.unwrap();
    let bucket = router.bucket_id(&OWNER).unwrap();
    router.batch(bucket, &Batch::new().replace("files", &empty)).await.unwrap();
    let key = (OWNER, &first.digest);
    assert_eq!(files.get(key).await.unwrap(), Value::new(&stored(&first)).ok());
    assert_eq!(router.call_ro::<File>(bucket, "find", key).await.unwrap(), first);
    let edited: File = files.update(key, &Update::new().set("editor", EDITOR)).await.unwrap();
    assert_eq!(edited, File { editor: EDITOR, ..first.clone() });
    for (select, expected) in [
        (Select::new().eq(&first.digest), &edited),
        (Select::new().eq(&empty.digest), &empty),
        (Select::new().index("by_editor").eq(EDITOR), &edited),
    ] {
        let page = files.select::<File>(OWNER, &select).await.unwrap();
        assert_eq!(page.rows, std::slice::from_ref(expected));
    }

    for blob in [&first, &empty] {
        blobs.insert(blob).await.unwrap();
        let (bucket, arguments) =
            (router.bucket_id(&blob.digest).unwrap(), ("blobs", &blob.digest));
        assert_eq!(router.call_ro::<File>(bucket, "get", arguments).await.unwrap(), *blob);
    }
    blobs.delete(&empty.digest).await.unwrap();
    let by_editor = View::new("by_editor", "blobs").key("editor", UuidField);
    let views = views::build(&lab, by_editor, "by_editor").await;
    let found = views.get::<File>("by_editor", OWNER).await.unwrap();
    assert_eq!(found, std::slice::from_ref(&first));
    let copy = LocalCopy::space(router, "files").subscribe().await.unwrap();
    assert_eq!(copy.get(key).unwrap(), Some(edited));
}

#[tokio::test(flavor = "multi_thread")]
async fn uuids_and_byte_vectors_work_in_keys_indexes_and_views() {
    uuids_and_byte_vectors_work_as_keys(Lab::builder()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_that_an_earlier_release_took_keep_their_bytes_and_their_bucket() {
    let lab = Lab::builder().replicasets(1).start().await;
    let space = Space::disk("files").key("owner", Bytes);
    lab.admin().create_space(space).await.unwrap();
    let files = lab.router().space("files");
    let file = File { owner: OWNER, digest: vec![1, 200], editor: EDITOR };
    files.insert(&file).await.unwrap();
    assert_eq!(files.get(OWNER).await.unwrap(), Some(file.clone()));
    let bucket = lab.router().bucket_id(OWNER.as_bytes()).unwrap();
    let row: Value = lab.router().call_ro(bucket, "get", ("files", OWNER)).await.unwrap();
    let bin = |id: Uuid| [&[0xc4, 16][..], id.as_bytes()].concat();
    let as_released: [&[u8]; 4] =
        [b"\x83\xa5owner", &bin(OWNER), b"\xa6digest\x92\x01\xcc\xc8\xa6editor", &bin(EDITOR)];
    assert_eq!(row.as_msgpack(), as_released.concat());
}

#[test]
fn a_stored_uuid_reads_as_either_type_and_stays_a_uuid_in_a_value() {
    #[derive(Deserialize)]
    struct Owner {
        owner: Uuid,
    }
    #[derive(Deserialize)]
    struct Open {
        #[serde(flatten)]
        key: Owner,
        #[serde(flatten)]
        rest: BTreeMap<String, Value>,
    }
    let file = File { owner: OWNER, digest: vec![1, 200], editor: EDITOR };
    let row = Value::new(&stored(&file)).unwrap();
    assert_eq!(row.decode::<File>().unwrap(), file);
    let open: Open = row.decode().unwrap();
    assert_eq!((open.key.owner, &open.rest["editor"]), (OWNER, &Value::new(&own(EDITOR)).unwrap()));
    let plain = Value::new(&EDITOR).unwrap();
    assert_eq!(plain.decode::<bucketry::Uuid>().unwrap(), own(EDITOR));
    assert_eq!(plain.decode::<Value>().unwrap(), plain);
}
