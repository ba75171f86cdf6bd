//! Files for `bucketry import`. An input's first byte chooses the flags.

use std::io::{self, Read};

use bucketry_core::msgpack;
use bucketry_core::space::FieldType;
use bucketry_formats::{CellType, Ragged, ReadOptions, Schema, to_json};

use super::Parser;

pub const IMPORT: Parser = Parser { name: "import", samples, accepts };

fn samples() -> Vec<Vec<u8>> {
    let wide = "\u{feff}id\tname\r\n1\tÅsa\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    let texts = [
        "id,name,price\n1,\"a, \"\"b\"\"\n\",2.5\n2,,\n",
        "sep=;\r\nReport\r\n\r\nid;name\r\n1;é\r\n",
        "{\"id\":1,\"a\":[1.5e3,null,{\"b\":\"\\u00e9\"}]}\n{\"id\":2}\n",
        "[{\"id\":1},\n {\"id\":-2,\"a\":true}]",
    ];
    let files = texts.map(Vec::from).into_iter().chain([wide.collect()]);
    files.map(|file| [vec![0], file].concat()).collect()
}

fn options(flags: u8) -> ReadOptions {
    let is_set = |bit: u8| flags >> bit & 1 == 1;
    let indexed = vec![("u".into(), FieldType::Uuid), ("b".into(), FieldType::Bytes)];
    ReadOptions {
        schema: Schema { key: vec![("id".into(), FieldType::Int)], indexed },
        types: Vec::from_iter(is_set(0).then(|| ("price".into(), CellType::Float))),
        columns: is_set(1).then(|| vec!["id".into(), "price".into()]),
        has_header: (is_set(1) && is_set(2)).then_some(false),
        no_quotes: is_set(3),
        ragged: is_set(4).then_some(if is_set(5) { Ragged::Fit } else { Ragged::Skip }),
        decimal_comma: is_set(6),
        null: is_set(7).then(|| "NA".into()),
        ..ReadOptions::default()
    }
}

/// Hands out a few bytes at a time, as a slow pipe may.
struct SlowReader<'a>(&'a [u8]);

impl Read for SlowReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.by_ref().take(3).read(buffer)
    }
}

fn rows(source: impl Read, options: ReadOptions) -> Option<Vec<Vec<u8>>> {
    let mut rows = Vec::new();
    let mut keep = |_, row| {
        rows.push(row);
        Ok(())
    };
    bucketry_formats::read(source, &options, &mut keep).ok()?;
    Some(rows)
}

fn accepts(input: &[u8]) -> bool {
    let Some((&flags, file)) = input.split_first() else { return false };
    let read = rows(file, options(flags));
    assert_eq!(read, rows(SlowReader(file), options(flags)), "the size of the reads matters");
    for row in read.iter().flatten() {
        assert_eq!(msgpack::Reader::new(row).value().unwrap(), row);
        let (mut exported, plain) = (Vec::new(), options(0));
        to_json::row(row, &plain.schema, &mut exported).unwrap();
        assert_eq!(rows(&exported[..], plain), Some(vec![row.clone()]), "its export differs");
    }
    read.is_some()
}
