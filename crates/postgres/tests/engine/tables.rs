//! An application's own tables: attaching them, their rows as maps, and moving them.

use std::ops::Bound;

use bucketry_conformance::fixture::{until, *};
use bucketry_core::msgpack::Token;
use bucketry_core::record::{BucketState, Record};
use bucketry_core::{ErrorKind, key, value};
use bucketry_engine::Scan;
use bucketry_needs::needs;
use serde_json::json;

use super::{AppDatabase, PostgresEngines, json};

async fn pair() -> (AppDatabase, AppDatabase, i64) {
    let engines = PostgresEngines::on(15);
    let (source, target) =
        tokio::join!(AppDatabase::start(&engines, 1), AppDatabase::start(&engines, 2));
    target.member.start_receiving(1).await;
    let tenant = source.tenant_in(1).await;
    (source, target, tenant)
}

async fn digest(database: &AppDatabase, table: &str, columns: &str) -> String {
    let rows = format!("ROW({columns})::text");
    database
        .sql(&format!(
            "SELECT count(*), md5(string_agg({rows}, '' ORDER BY {rows})) FROM {table} t"
        ))
        .await
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn the_sql_function_gives_vshards_bucket_ids() {
    let engines = PostgresEngines::on(15);
    let database = AppDatabase::start(&engines, 1).await;
    fn literal(part: &rmpv::Value) -> String {
        let hex = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
        match part {
            rmpv::Value::String(text) if text.as_bytes().contains(&0) => {
                format!("bytea '\\x{}'", hex(text.as_bytes()))
            }
            rmpv::Value::String(text) => format!("$s${}$s$", text.as_str().unwrap()),
            rmpv::Value::F32(_) | rmpv::Value::F64(_) => {
                format!("float8 '{:e}'", part.as_f64().unwrap())
            }
            rmpv::Value::Array(parts) => {
                let parts =
                    parts.iter().map(|part| format!(" || bucketry.key_part({})", literal(part)));
                format!("bytea ''{}", String::from_iter(parts))
            }
            other => other.to_string(),
        }
    }
    for line in include_str!("../../../rpc/tests/bucket_ids.jsonl").lines() {
        let case: serde_json::Value = serde_json::from_str(line).unwrap();
        let encoded = hex::decode(case["key_msgpack"].as_str().unwrap()).unwrap();
        let key = literal(&rmpv::decode::read_value(&mut &encoded[..]).unwrap());
        let bucket = database.sql(&format!("SELECT bucketry.bucket_id({key}, 3000)")).await;
        assert_eq!(bucket, case["bucket_of_3000_mpcrc32"].to_string(), "{key}");
    }
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn a_table_is_attached_as_it_is_unless_it_has_rows_of_other_buckets() {
    let engines = PostgresEngines::on(15);
    let database = AppDatabase::start(&engines, 1).await;
    let (own, foreign) = (database.tenant_in(1).await, database.tenant_in(3).await);
    let create = format!(
        "CREATE TABLE users (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), tenant int);
        CREATE TABLE posts (id serial PRIMARY KEY, tenant int, author uuid REFERENCES users ON DELETE SET NULL);
        INSERT INTO users (tenant) VALUES ({own}); INSERT INTO posts SELECT 1, tenant, id FROM users"
    );
    database.sql(&create).await;
    for table in ["users", "posts"] {
        database.attach(table).await.unwrap();
        let tied = database.member.leader.shapes().await.err().map(|error| error.to_string());
        assert_eq!(tied.is_some_and(|error| error.contains("public.posts")), table == "users");
    }
    let key = Vec::from_iter(
        database.member.space("users").key.iter().map(|f| format!("{} {}", f.name, f.kind)),
    );
    assert_eq!(key, ["tenant int", "id uuid"]);
    assert_eq!(database.sql("DELETE FROM users; SELECT id, author FROM posts").await, "1|");

    database.sql(&format!("CREATE TABLE notes AS SELECT {foreign} AS tenant")).await;
    let stray = database.attach("notes").await.unwrap_err().to_string();
    assert!(stray.contains("rows of bucket 3"), "{stray}");

    database.member.reconfigure(|config| config.spaces.retain(|space| space.table.is_none())).await;
    assert_eq!(database.sql("SELECT count(*) FROM posts").await, "1");
    database.sql(&format!("INSERT INTO posts VALUES (2, {foreign}); TRUNCATE posts")).await;
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn columns_are_fields_and_strings_are_read_by_the_columns_type() {
    let engines = PostgresEngines::on(15);
    let database = AppDatabase::start(&engines, 1).await;
    let columns =
        "price numeric, qty int DEFAULT 5, ok bool, tags text[], doc jsonb, at timestamptz,
        serial int GENERATED ALWAYS AS IDENTITY, twice int GENERATED ALWAYS AS (qty * 2) STORED";
    database.table("items", columns).await;
    let (tenant, space) = (database.tenant_in(1).await, database.member.space("items"));
    let put = async |row: serde_json::Value| {
        let row = value::encode(&row).unwrap();
        let key = space.check_row(&row).unwrap().stored();
        let mut txn = database.member.begin(1, WRITE).await;
        txn.write(&space, key.clone(), Some(row.into())).await?;
        let stored = txn.get(&space, &key).await?.unwrap();
        txn.commit().await.map(|()| json(&stored))
    };
    let imported = json!({"tenant": tenant, "id": 1, "price": "1.10", "qty": "7", "ok": "no",
        "tags": "{a,b}", "doc": "{\"n\": [1]}", "at": "2020-01-01 02:00+02"});
    let typed = json!({"tenant": tenant, "id": 1, "price": "1.10", "qty": 7, "ok": false,
        "tags": ["a", "b"], "doc": {"n": [1]}, "at": "2020-01-01 00:00:00+00", "serial": 1});
    assert_eq!(put(imported).await.unwrap(), typed);
    assert_eq!(put(typed.clone()).await.unwrap(), typed);
    assert_eq!(database.sql("SELECT bucket_id, twice FROM items").await, "1|14");
    let replaced = put(json!({"tenant": tenant, "id": 1})).await.unwrap();
    assert_eq!(
        [&replaced["qty"], &replaced["price"], &replaced["serial"]],
        [&json!(5), &json!(null), &json!(1)]
    );

    let extra = json!({"tenant": tenant, "id": 1, "colour": "red"});
    assert_eq!(put(extra.clone()).await.unwrap_err().kind(), ErrorKind::SchemaMismatch);
    for qty in ["many", ""] {
        let unreadable = put(json!({"tenant": tenant, "id": 1, "qty": qty})).await;
        assert_eq!(unreadable.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    database.sql("ALTER TABLE items ADD colour text").await;
    assert_eq!(again_if_busy(async || put(extra.clone()).await).await["colour"], "red");
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn an_attached_table_scans_in_stored_order_whatever_its_collation() {
    let engines = PostgresEngines::on(15);
    let database = AppDatabase::start(&engines, 1).await;
    let tenant = database.tenant_in(1).await;
    let create = format!(
        "CREATE TABLE words (bucket_id int, tenant int, word text COLLATE \"und-x-icu\", day date,
            PRIMARY KEY (bucket_id, tenant, word, day));
        ALTER TABLE words REPLICA IDENTITY FULL;
        INSERT INTO words SELECT 1, {tenant}, word, date '2020-01-01' + n
        FROM unnest('{{b,B,a,é}}'::text[]) word, generate_series(1, 50) n"
    );
    database.sql(&create).await;
    database.attach("words").await.unwrap();
    let all = database.member.scan(1, "words", &everything()).await;
    assert!(all.len() == 200 && all.is_sorted_by(|a, b| a.key < b.key));
    let word =
        |word: &'static str| key::of(&[Token::Int(tenant.into()), Token::Str(word.as_bytes())]);
    let (lower, upper) = (Bound::Excluded(word("B")), Bound::Included(word("b")));
    let mut found = database
        .member
        .scan(1, "words", &Scan { lower, upper, descending: true, ..everything() })
        .await;
    found.reverse();
    assert_eq!(found, all[50..150]);
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn every_column_type_moves_unchanged_and_no_trigger_or_cascade_fires() {
    let (source, target, tenant) = pair().await;
    let types =
        "CREATE TYPE mood AS ENUM ('sad', 'fine'); CREATE DOMAIN small AS int CHECK (VALUE < 9);
        CREATE TYPE pair AS (m mood, n small[]); CREATE TABLE fired (n serial)";
    let mut columns = vec![
        "moods mood[]",
        "p pair",
        "doc json",
        "exact numeric",
        "f float4",
        "big text",
        "raw bytea",
        "span tstzrange",
        "gap interval",
        "serial bigint GENERATED ALWAYS AS IDENTITY",
        "twice int GENERATED ALWAYS AS (id * 2) STORED",
    ];
    for database in [&source, &target] {
        database.sql(types).await;
        database.table("parents", &columns.join(", ")).await;
        columns.reverse();
        let link = "class regclass, acl aclitem[], note text,
            FOREIGN KEY (bucket_id, tenant, id) REFERENCES parents ON DELETE CASCADE";
        database.table("children", link).await;
    }
    let insert = format!(
        r#"INSERT INTO parents (tenant, id, moods, p, doc, exact, f, big, raw, span, gap)
        SELECT {tenant}, n, '[0:1]={{sad,NULL}}', '(fine,"{{1,2}}")', '{{"a":  1, "a": 2}}', 1e-30 * n, 'NaN',
            (SELECT string_agg(md5(i::text), '') FROM generate_series(1, n * 200) i), '\x00ff', '[2020-01-01,)', '1 mon 3 s'
        FROM generate_series(1, 20) n;
        INSERT INTO children SELECT bucket_id, tenant, id, 'fired', '{{postgres=r/postgres}}', E'\t\\N\n' FROM parents"#
    );
    source.sql(&insert).await;
    let mut outgoing = source.member.start_sending(1).await;
    let trigger = "CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO fired DEFAULT VALUES; RETURN NULL; END';
        CREATE TRIGGER own AFTER INSERT OR DELETE ON parents FOR EACH ROW EXECUTE FUNCTION fire()";
    tokio::join!(source.sql(trigger), target.sql(trigger));
    target.member.receive(1, outgoing.as_mut(), 100_000).await;
    source
        .sql(
            "UPDATE parents SET f = 0.1 WHERE id < 5; UPDATE children SET note = NULL WHERE id = 9",
        )
        .await;
    target.member.receive(1, outgoing.as_mut(), 100_000).await;

    let named = "id, moods, p, doc, exact, f, big, raw, span, gap, serial, twice";
    for (table, columns) in [("parents", named), ("children", "t.*")] {
        let expected = digest(&source, table, columns).await;
        assert!(
            expected.starts_with("20|") && digest(&target, table, columns).await == expected,
            "{table}"
        );
    }
    source.member.change(1, Record::new(BucketState::Garbage, 2, 2)).await;
    source.member.clean_up(1).await;
    let left = "SELECT (SELECT count(*) FROM parents), (SELECT count(*) FROM fired)";
    assert_eq!([source.sql(left).await, target.sql(left).await], ["0|0", "20|0"]);
    target.member.change(1, active(2)).await;
    let next = format!("INSERT INTO parents (tenant, id) VALUES ({tenant}, 99) RETURNING serial");
    assert_eq!(target.sql(&next).await, "21", "the sequence is past the moved rows");
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn a_unique_value_may_pass_between_rows_during_a_copy_of_a_partitioned_table() {
    let (source, target, tenant) = pair().await;
    let create = "CREATE TABLE seats (bucket_id int, tenant int, id int, PRIMARY KEY (id, bucket_id, tenant),
            holder varchar(9)) PARTITION BY LIST (tenant);
        CREATE TABLE other_seats PARTITION OF seats DEFAULT;
        CREATE UNIQUE INDEX ON seats (bucket_id, tenant, lower(holder)) WHERE id > 0;
        CREATE INDEX ON seats (bucket_id);
        ALTER TABLE seats REPLICA IDENTITY FULL; ALTER TABLE other_seats REPLICA IDENTITY FULL";
    for database in [&source, &target] {
        database.sql(create).await;
        database.attach("seats").await.unwrap();
    }
    let start = source.member.log_end().await;
    source
        .sql(&format!(
            "INSERT INTO seats SELECT NULL, {tenant}, n, 'h' || n FROM generate_series(1, 3) n"
        ))
        .await;
    let mut outgoing = source.member.start_sending(1).await;
    target.member.store(1, outgoing.next(1).await.unwrap().unwrap()).await;
    source.sql("UPDATE seats SET holder = 'x' WHERE id = 1; UPDATE seats SET holder = 'H1', id = 4 WHERE id = 3").await;
    target.member.receive(1, outgoing.as_mut(), 1).await;
    let rows = "SELECT string_agg(id || holder, ' ' ORDER BY id) FROM seats";
    assert_eq!(target.sql(rows).await, "1x 2h2 4H1");
    let logged = source.member.log(Some(start)).await;
    assert_eq!(logged.iter().flat_map(|txn| &txn.ops).filter(|op| op.0 == "seats").count(), 6);
    assert!(source.app.script("TRUNCATE other_seats").await.is_err());
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn unlike_or_missing_tables_stop_a_move_until_they_are_mended() {
    let (source, target, tenant) = pair().await;
    source.table("items", "n int").await;
    source
        .sql(&format!("INSERT INTO items SELECT NULL, {tenant}, n, n FROM generate_series(1, 2) n"))
        .await;
    target.member.reconfigure(|config| *config = (*source.member.setup().config).clone()).await;
    let missing = target.member.leader.shapes().await.unwrap_err().to_string();
    assert!(missing.contains("rs2") && missing.contains("no table public.items"), "{missing}");
    until(async || target.member.engine.alerts().iter().any(|a| a.code == "postgres_table_unfit"))
        .await;

    let create = "CREATE TABLE items (n float4, bucket_id int, tenant bigint, id int, PRIMARY KEY (bucket_id, tenant, id));
        ALTER TABLE items REPLICA IDENTITY FULL";
    target.sql(create).await;
    target.await_guards().await;
    let shapes = async |database: &AppDatabase| database.member.leader.shapes().await.unwrap();
    assert_ne!(shapes(&source).await, shapes(&target).await);
    let mut outgoing = source.member.start_sending(1).await;
    let chunk = outgoing.next(1).await.unwrap().unwrap();
    let refusal = target.member.begin(1, MOVE).await.store(chunk, 1).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::SchemaMismatch);
    target.sql("ALTER TABLE items ALTER n TYPE int").await;
    assert_eq!(shapes(&source).await, shapes(&target).await);

    source.sql("ALTER TABLE items ADD late int DEFAULT 1").await;
    assert_eq!(outgoing.next(1).await.unwrap_err().kind(), ErrorKind::SchemaMismatch);
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn rows_that_are_written_past_the_guard_abort_their_move() {
    let engines = PostgresEngines::on(15);
    let database = AppDatabase::start(&engines, 1).await;
    let tenant = database.tenant_in(1).await;
    database.table("items", "n int").await;
    database.sql(&format!("INSERT INTO items VALUES (1, {tenant}, 1, 1)")).await;
    for (generation, (ddl, aborts)) in (2..).zip([
        ("CREATE INDEX ON items (n); CREATE TYPE mood AS ENUM ('sad'); ANALYZE items", false),
        ("ALTER TABLE items ALTER n TYPE int USING n + 1", true),
        ("ALTER TABLE items DISABLE TRIGGER ALL; UPDATE items SET n = 7; ALTER TABLE items ENABLE TRIGGER ALL", true),
        ("ALTER TABLE items RENAME id TO a; UPDATE items SET n = 8; ALTER TABLE items RENAME a TO id", true),
    ]) {
        let sending = Record::new(BucketState::Sending, generation, 2);
        database.member.change(1, sending).await;
        let mut outgoing = database.member.leader.outgoing(1, sending).await.unwrap();
        outgoing.next(1000).await.unwrap().unwrap();
        // A new session has no plan from before the DDL.
        super::connect(&database.url).await.script(ddl).await.unwrap();
        let refusal = outgoing.next(1000).await.err().map(|error| error.to_string());
        assert_eq!(refusal.is_some_and(|error| error.contains("was altered")), aborts, "{ddl}");
        database.member.change(1, active(generation)).await;
    }
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn hundreds_of_tables_move_and_are_inspected_only_after_a_change() {
    let (source, target, tenant) = pair().await;
    let count = 300;
    for database in [&source, &target] {
        let create = |n| {
            format!(
                "CREATE TABLE t{n} (bucket_id int, tenant int, PRIMARY KEY (bucket_id, tenant));
                ALTER TABLE t{n} REPLICA IDENTITY FULL;"
            )
        };
        database.sql(&String::from_iter((0..count).map(create))).await;
        let first = database.prepare("t0").await.unwrap();
        let add = |config: &mut bucketry_core::config::Config| {
            for n in 0..count {
                let mut space = first.clone();
                (space.id, space.name) = (config.next_space, format!("t{n}"));
                space.table = Some(format!("public.t{n}"));
                config.next_space += 1;
                config.spaces.push(space.into());
            }
        };
        database.member.reconfigure(add).await;
        database.await_guards().await;
        database.sql("ALTER FUNCTION bucketry._describe RENAME TO kept").await;
        database.sql(
            "CREATE FUNCTION bucketry._describe(relation regclass) RETURNS text LANGUAGE plpgsql
            AS $$ BEGIN ASSERT relation = 't7'::regclass, relation; RETURN bucketry.kept(relation); END $$;
            ALTER TABLE t7 ADD n int",
        )
        .await;
        assert!(database.member.leader.shapes().await.unwrap()["t7"].contains(" n integer"));
    }
    let filled = || (0..count).step_by(2);
    let insert = |n| format!("INSERT INTO t{n} (tenant) VALUES ({tenant});");
    source.sql(&String::from_iter(filled().map(insert))).await;
    let mut read = source.member.begin(1, bucketry_engine::Access::Read).await;
    source.sql(&insert(count - 1)).await;
    for n in 0..count {
        let rows = read.scan(&source.member.space(&format!("t{n}")), &everything()).await.unwrap();
        assert_eq!(rows.len(), usize::from(n % 2 == 0), "t{n} is read in one snapshot");
    }
    let locked = "SELECT count(*) FROM pg_locks JOIN pg_class c ON c.oid = relation AND relname ~ '^t[0-9]+$'
        WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    assert!(source.sql(locked).await.parse::<u32>().unwrap() < 50, "a read keeps few locks");
    read.commit().await.unwrap();
    let mut outgoing = source.member.start_sending(1).await;
    target.member.receive(1, outgoing.as_mut(), 1 << 20).await;
    source.member.change(1, Record::new(BucketState::Garbage, 2, 2)).await;
    source.member.clean_up(1).await;
    let rows = Vec::from_iter(filled().map(|n| format!("(SELECT count(*) FROM t{n})")));
    let rows = format!("SELECT {}", rows.join(" + "));
    assert_eq!([source.sql(&rows).await, target.sql(&rows).await], ["0", "150"]);
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn a_clean_up_spares_the_rows_of_a_child_table_and_says_so() {
    let engines = PostgresEngines::on(15);
    let database = AppDatabase::start(&engines, 1).await;
    database.table("orders", "n int").await;
    let tenant = database.tenant_in(1).await;
    database.member.change(1, Record::new(BucketState::Garbage, 2, 2)).await;
    let archive = format!(
        "ALTER EVENT TRIGGER bucketry_repair DISABLE; CREATE TABLE archive () INHERITS (orders);
        INSERT INTO archive VALUES (1, {tenant}, 1)"
    );
    database.sql(&archive).await;
    let orders = database.member.space("orders");
    let mut txn = database.member.begin_marked(1, orders.engine).await;
    let error = txn.clear(&[orders]).await.unwrap_err();
    assert!(error.to_string().contains("NO INHERIT"), "{error}");
    assert_eq!(database.sql("SELECT count(*) FROM archive").await, "1");
}
