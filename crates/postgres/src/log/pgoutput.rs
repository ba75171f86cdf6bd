//! Version 1 of the messages of PostgreSQL's `pgoutput` plugin, with values as text.

use bucketry_core::Result;
use bucketry_core::msgpack::Reader;

/// PostgreSQL's clock starts in 2000, this long after 1970.
const CLOCK_OFFSET_MS: u64 = 946_684_800_000;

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
        /// Each column has its name, its type, and whether old rows include it.
        columns: Vec<(&'a str, u32, bool)>,
    },
    Change(RowChange<'a>),
    Truncate(Vec<u32>),
    Logical {
        prefix: &'a str,
        content: &'a [u8],
    },
    Other,
}

#[derive(Default)]
pub struct RowChange<'a> {
    pub oid: u32,
    pub old: Option<Tuple<'a>>,
    pub new: Option<Tuple<'a>>,
    /// It is an update or a delete, and has only a key or nothing in place of its old row.
    pub lacks_old: bool,
    /// The update left these large values alone, and `old` does not have them either.
    pub unchanged: Vec<usize>,
    /// A value has no UTF-8 form.
    pub not_utf8: bool,
}

/// Gives stored text as UTF-8, if it has such a form.
pub type Decode<'a, 'd> = &'d mut dyn FnMut(&'a [u8]) -> Option<&'a str>;

fn name<'a>(reader: &mut Reader<'a>, decode: Decode<'a, '_>) -> Result<&'a str> {
    let name = reader.take(reader.rest().iter().take_while(|byte| **byte != 0).count())?;
    reader.u8().map(|_| decode(name).unwrap_or_default())
}

impl<'a> RowChange<'a> {
    fn parse(tag: u8, reader: &mut Reader<'a>, decode: Decode<'a, '_>) -> Result<Self> {
        let (oid, kind) = (reader.u32()?, reader.u8()?);
        let mut change = Self { oid, lacks_old: tag != b'I' && kind != b'O', ..Self::default() };
        if kind != b'N' {
            change.old = Some(change.tuple(reader, decode)?);
            if tag == b'D' {
                return Ok(change);
            }
            reader.u8()?;
        }
        change.new = Some(change.tuple(reader, decode)?);
        Ok(change)
    }

    fn tuple(&mut self, reader: &mut Reader<'a>, decode: Decode<'a, '_>) -> Result<Tuple<'a>> {
        let count = usize::from(reader.u16()?);
        let value = |at: usize| {
            Ok(match reader.u8()? {
                b'n' => None,
                b'u' => {
                    let old = self.old.as_ref().and_then(|old| *old.get(at)?);
                    self.unchanged.extend(old.is_none().then_some(at));
                    old
                }
                _ => {
                    let text = decode(reader.long()?);
                    self.not_utf8 |= text.is_none();
                    text
                }
            })
        };
        (0..count).map(value).collect()
    }
}

impl<'a> Message<'a> {
    pub fn parse(bytes: &'a [u8], decode: Decode<'a, '_>) -> Result<Self> {
        let reader = &mut Reader::new(bytes);
        Ok(match reader.u8()? {
            b'B' => Self::Begin {
                commit_lsn: reader.u64()?,
                time_ms: reader.u64()? / 1000 + CLOCK_OFFSET_MS,
            },
            b'C' => Self::Commit { end_lsn: reader.take(9).and_then(|_| reader.u64())? },
            b'O' => Self::Origin(reader.u64().and_then(|_| name(reader, decode))?),
            b'R' => {
                let (oid, schema, table) =
                    (reader.u32()?, name(reader, decode)?, name(reader, decode)?);
                let count = reader.u8().and_then(|_identity| reader.u16())?;
                let columns = (0..count).map(|_| {
                    let (flags, name, oid, _modifier) =
                        (reader.u8()?, name(reader, decode)?, reader.u32()?, reader.u32()?);
                    Ok((name, oid, flags & 1 != 0))
                });
                Self::Relation {
                    oid,
                    schema,
                    name: table,
                    columns: columns.collect::<Result<_>>()?,
                }
            }
            tag @ (b'I' | b'U' | b'D') => Self::Change(RowChange::parse(tag, reader, decode)?),
            b'T' => {
                let (count, _options) = (reader.u32()?, reader.u8()?);
                Self::Truncate((0..count).map(|_| reader.u32()).collect::<Result<_>>()?)
            }
            b'M' => {
                let prefix = reader.take(9).and_then(|_| name(reader, decode))?;
                Self::Logical { prefix, content: reader.long()? }
            }
            _ => Self::Other,
        })
    }
}
