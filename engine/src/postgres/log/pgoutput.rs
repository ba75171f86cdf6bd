//! Version 1 of the messages of PostgreSQL's `pgoutput` plugin, with values as text.

use bucketry_protocol::msgpack::Reader;
use bucketry_protocol::{Error, Result};

/// From 1970 to 2000, where PostgreSQL's clock starts.
const EPOCH_MS: u64 = 946_684_800_000;

pub type Tuple<'a> = Vec<Option<&'a str>>;

pub enum Message<'a> {
    Begin {
        commit_lsn: u64,
        time_ms: u64,
    },
    Commit {
        end_lsn: u64,
    },
    Origin(&'a str),
    /// Comes before a table's first change, and again after its columns have changed.
    Relation {
        oid: u32,
        schema: &'a str,
        name: &'a str,
        columns: Vec<(&'a str, u32)>,
    },
    Change {
        oid: u32,
        old: Option<Tuple<'a>>,
        new: Option<Tuple<'a>>,
    },
    /// An update or delete without its old row, or a truncation.
    Untold {
        oid: u32,
    },
    Logical {
        prefix: &'a str,
        content: &'a [u8],
    },
    Other,
}

fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes)
        .map_err(|_| Error::protocol("the change log holds text that is not UTF-8"))
}

fn name<'a>(reader: &mut Reader<'a>) -> Result<&'a str> {
    let name = reader.take(reader.rest().iter().take_while(|byte| **byte != 0).count())?;
    reader.u8().and_then(|_| text(name))
}

/// A large value that an update left alone is only in the `old` row.
fn tuple<'a>(reader: &mut Reader<'a>, old: &[Option<&'a str>]) -> Result<Tuple<'a>> {
    (0..usize::from(reader.u16()?))
        .map(|at| match reader.u8()? {
            b'n' => Ok(None),
            b'u' => Ok(old.get(at).copied().flatten()),
            _ => text(reader.long()?).map(Some),
        })
        .collect()
}

impl<'a> Message<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let reader = &mut Reader::new(bytes);
        Ok(match reader.u8()? {
            b'B' => {
                Self::Begin { commit_lsn: reader.u64()?, time_ms: reader.u64()? / 1000 + EPOCH_MS }
            }
            b'C' => Self::Commit { end_lsn: reader.take(9).and_then(|_| reader.u64())? },
            b'O' => Self::Origin(reader.u64().and_then(|_| name(reader))?),
            b'R' => {
                let (oid, schema, table) = (reader.u32()?, name(reader)?, name(reader)?);
                let count = reader.u8().and_then(|_identity| reader.u16())?;
                let columns = (0..count).map(|_| {
                    let (_flags, name, oid, _modifier) =
                        (reader.u8()?, name(reader)?, reader.u32()?, reader.u32()?);
                    Ok((name, oid))
                });
                Self::Relation {
                    oid,
                    schema,
                    name: table,
                    columns: columns.collect::<Result<_>>()?,
                }
            }
            tag @ (b'I' | b'U' | b'D') => match (reader.u32()?, reader.u8()?) {
                (oid, b'N') if tag == b'I' => {
                    Self::Change { oid, old: None, new: Some(tuple(reader, &[])?) }
                }
                (oid, b'O') => {
                    let old = tuple(reader, &[])?;
                    let new = (tag == b'U').then(|| reader.u8().and_then(|_| tuple(reader, &old)));
                    Self::Change { oid, new: new.transpose()?, old: Some(old) }
                }
                (oid, _) => Self::Untold { oid },
            },
            b'T' => Self::Untold { oid: reader.take(5).and_then(|_| reader.u32())? },
            b'M' => {
                let prefix = reader.take(9).and_then(|_| name(reader))?;
                Self::Logical { prefix, content: reader.long()? }
            }
            _ => Self::Other,
        })
    }
}
