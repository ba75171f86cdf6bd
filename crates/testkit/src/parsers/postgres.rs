//! What comes from PostgreSQL, from its clients and from its users' files.

use bucketry::Migrations;
use bucketry_pg_client::fuzz::read_parameters;
use bucketry_pg_gateway::fuzz::{read_messages, read_sql};
use bucketry_postgres::fuzz::{read_change, read_column};

use super::Parser;

pub const SQL: Parser = Parser { name: "sql", samples: statements, accepts: read_sql };
pub const PG_MESSAGES: Parser =
    Parser { name: "pg_messages", samples: messages, accepts: read_messages };
pub const PGOUTPUT: Parser = Parser { name: "pgoutput", samples: changes, accepts: read_change };
pub const COLUMN: Parser = Parser { name: "column", samples: columns, accepts: accepts_column };
pub const URL: Parser = Parser { name: "url", samples: urls, accepts: accepts_url };
pub const MIGRATION: Parser =
    Parser { name: "migration", samples: migrations, accepts: accepts_migration };

fn texts(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|text| text.as_bytes().into()).collect()
}

fn statements() -> Vec<Vec<u8>> {
    texts(&[
        "BEGIN ISOLATION LEVEL SERIALIZABLE, READ ONLY; SET LOCAL bucketry.key = '42'; COMMIT AND CHAIN",
        "SELECT pg_catalog.set_config('bucketry.key', CAST($1 AS text), true) AS k",
        r#"PREPARE "p""" (int) AS SELECT E'\u00e9\x41', $a$b$a$ /* c */; EXPLAIN (a) EXECUTE p (1)"#,
        "DO $$ BEGIN PERFORM set_config('a.b', 'c', false); CREATE TABLE t (); END $$",
        "DECLARE c CURSOR WITH HOLD FOR SELECT oid::int FROM pg_type; FETCH 1 FROM c; CLOSE c",
        "SAVEPOINT a; ROLLBACK TO a; RELEASE a; RESET ALL; DISCARD ALL; DEALLOCATE p; SHOW a.b",
        "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; END",
    ])
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

fn messages() -> Vec<Vec<u8>> {
    let frame = |tag, body: &[u8]| [&[tag][..], &words(&[body.len() as u32 + 4]), body].concat();
    let result = |oid, value: Vec<u8>| {
        let description = [&b"\0\x01a\0"[..], &[0; 6], &words(&[oid, 0, 1])].concat();
        let row = [&[0, 1][..], &words(&[value.len() as u32]), &value].concat();
        [frame(b'T', &description), frame(b'D', &row)].concat()
    };
    let bind = frame(b'B', b"p\0s\0\0\x01\0\x01\0\x01\0\0\0\x04abcd\0\x01\0\x01");
    vec![
        result(20002, words(&[1, 0, 20001, 1, 1, 16, 1, 20000, 4, 7])),
        result(20005, [words(&[1, 9]), vec![2], words(&[4, 20000])].concat()),
        [bind, frame(b'E', b"p\0\0\0\0\0"), frame(b'C', b"Pp\0")].concat(),
        [words(&[16, 3 << 16]), b"user\0a\0\0".into()].concat(),
    ]
}

fn changes() -> Vec<Vec<u8>> {
    let tuple = b"\0\x03t\0\0\0\x0242nu";
    vec![
        [&b"B"[..], &[1; 20]].concat(),
        [&b"C"[..], &[1; 25]].concat(),
        b"R\0\0\0\x07public\0notes\0f\0\x01\x01id\0\0\0\0\x17\xff\xff\xff\xff".into(),
        [&b"U\0\0\0\x07O"[..], tuple, b"N", tuple].concat(),
        b"T\0\0\0\x01\0\0\0\0\x07".into(),
        [&b"M"[..], &[1; 9], b"bucketry\0\0\0\0\x082 7 true"].concat(),
    ]
}

fn columns() -> Vec<Vec<u8>> {
    texts(&[
        r#"{{"a\"}",NULL},{3,"4"}}"#,
        r#"{"b":1.5e3,"a":[null,"\u00e9",-7]}"#,
        r#"(1,,"","a""b\\,)",)"#,
        r"\x00ff",
    ])
}

fn accepts_column(input: &[u8]) -> bool {
    str::from_utf8(input).map(read_column).is_ok()
}

fn urls() -> Vec<Vec<u8>> {
    texts(&[
        "postgres://app:p%40ss@db1:5432,[::1]/shop?sslmode=verify-full&pool_size=4",
        r"host=db1 password='a \' b' require_auth=!md5 connect_timeout = 3",
    ])
}

fn accepts_url(input: &[u8]) -> bool {
    str::from_utf8(input).is_ok_and(read_parameters)
}

fn migrations() -> Vec<Vec<u8>> {
    texts(&[
        "-- bucketry: first --add-key a,\"b c\"\nBEGIN;\nCREATE TABLE a ();\ncommit; -- é\n",
        "-- +goose Up\n-- no-transaction\nSELECT 1;\nEND;\n-- +goose Down\nDROP TABLE a;",
    ])
}

fn accepts_migration(input: &[u8]) -> bool {
    let is_read = |text: &str| Migrations::new([("1_a.sql", text)]).is_ok();
    let text = String::from_utf8_lossy(input).replace('\r', "");
    assert_eq!(is_read(&text), is_read(&text.replace('\n', "\r\n")), "the line ends matter");
    is_read(&text)
}
