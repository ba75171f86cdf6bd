//! Reads MessagePack in place, and writes it to a `Vec`.

use rmp::Marker;

use crate::{Error, Result, limits};

pub const NIL: u8 = 0xc0;
/// An empty CSV cell, which only a column of an attached table can tell as null or as text. It is
/// the empty string in a long form that encoders do not choose, so any member can read it.
pub const EMPTY_CELL: &[u8] = &[0xda, 0, 0];
pub const UUID_EXTENSION: i8 = 2;

/// One value, or the header of an array or map.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Token<'a> {
    Nil,
    Bool(bool),
    Int(i128),
    Float(f64),
    /// Not checked to be UTF-8: Lua sends any bytes as a string.
    Str(&'a [u8]),
    Bin(&'a [u8]),
    Ext(i8, &'a [u8]),
    Array(u32),
    Map(u32),
}

impl Token<'_> {
    pub fn type_name(&self) -> &'static str {
        match self {
            Token::Nil => "null",
            Token::Bool(_) => "a bool",
            Token::Int(_) => "an int",
            Token::Float(_) => "a float",
            Token::Str(_) => "a string",
            Token::Bin(_) => "bytes",
            Token::Ext(UUID_EXTENSION, _) => "a uuid",
            Token::Ext(..) => "an extension value",
            Token::Array(_) => "an array",
            Token::Map(_) => "a map",
        }
    }

    fn children(&self) -> u64 {
        match *self {
            Token::Array(len) => len.into(),
            Token::Map(len) => 2 * u64::from(len),
            _ => 0,
        }
    }
}

/// The value of a float without a fraction, if MessagePack has such an int.
pub fn whole(n: f64) -> Option<i128> {
    (n.fract() == 0.0 && (-(2f64.powi(63))..2f64.powi(64)).contains(&n)).then_some(n as i128)
}

/// Like [`whole`], but only below 2^53, where the float cannot be another int that was rounded.
pub fn exact(n: f64) -> Option<i128> {
    whole(n).filter(|n| n.abs() < 1 << f64::MANTISSA_DIGITS)
}

/// A cursor over bytes that may be hostile: every read is checked.
#[derive(Clone, Copy)]
pub struct Reader<'a>(&'a [u8]);

#[cold]
fn truncated() -> Error {
    Error::invalid("the data ends in the middle of a value")
}

#[cold]
fn unexpected(wanted: &str, found: Token<'_>) -> Error {
    Error::invalid(format!("expected {wanted}, found {}", found.type_name()))
}

impl<'a> Reader<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub fn rest(&self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let (taken, rest) = self.0.split_at_checked(len).ok_or_else(truncated)?;
        self.0 = rest;
        Ok(taken)
    }

    #[inline]
    pub fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (taken, rest) = self.0.split_first_chunk().ok_or_else(truncated)?;
        self.0 = rest;
        Ok(*taken)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8> {
        self.fixed().map(u8::from_be_bytes)
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16> {
        self.fixed().map(u16::from_be_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64> {
        self.fixed().map(u64::from_be_bytes)
    }

    #[inline]
    fn short(&mut self) -> Result<&'a [u8]> {
        let len = self.u8()?;
        self.take(len.into())
    }

    /// Bytes behind a two-byte length.
    #[inline]
    pub fn medium(&mut self) -> Result<&'a [u8]> {
        let len = self.u16()?;
        self.take(len.into())
    }

    /// Bytes behind a four-byte length.
    #[inline]
    pub fn long(&mut self) -> Result<&'a [u8]> {
        let len = self.u32()?;
        self.take(len as usize)
    }

    fn ext(&mut self, len: usize) -> Result<Token<'a>> {
        Ok(Token::Ext(self.u8()? as i8, self.take(len)?))
    }

    /// Inlined, it becomes a jump straight to what the caller does with each kind of token.
    #[inline(always)]
    pub fn token(&mut self) -> Result<Token<'a>> {
        Ok(match Marker::from_u8(self.u8()?) {
            Marker::Null => Token::Nil,
            Marker::True => Token::Bool(true),
            Marker::False => Token::Bool(false),
            Marker::FixPos(n) => Token::Int(n.into()),
            Marker::FixNeg(n) => Token::Int(n.into()),
            Marker::U8 => Token::Int(self.u8()?.into()),
            Marker::U16 => Token::Int(self.u16()?.into()),
            Marker::U32 => Token::Int(self.u32()?.into()),
            Marker::U64 => Token::Int(self.u64()?.into()),
            Marker::I8 => Token::Int((self.u8()? as i8).into()),
            Marker::I16 => Token::Int((self.u16()? as i16).into()),
            Marker::I32 => Token::Int((self.u32()? as i32).into()),
            Marker::I64 => Token::Int((self.u64()? as i64).into()),
            Marker::F32 => Token::Float(f32::from_bits(self.u32()?).into()),
            Marker::F64 => Token::Float(f64::from_bits(self.u64()?)),
            Marker::FixStr(len) => Token::Str(self.take(len.into())?),
            Marker::Str8 => Token::Str(self.short()?),
            Marker::Str16 => Token::Str(self.medium()?),
            Marker::Str32 => Token::Str(self.long()?),
            Marker::Bin8 => Token::Bin(self.short()?),
            Marker::Bin16 => Token::Bin(self.medium()?),
            Marker::Bin32 => Token::Bin(self.long()?),
            Marker::FixArray(len) => Token::Array(len.into()),
            Marker::Array16 => Token::Array(self.u16()?.into()),
            Marker::Array32 => Token::Array(self.u32()?),
            Marker::FixMap(len) => Token::Map(len.into()),
            Marker::Map16 => Token::Map(self.u16()?.into()),
            Marker::Map32 => Token::Map(self.u32()?),
            Marker::FixExt1 => self.ext(1)?,
            Marker::FixExt2 => self.ext(2)?,
            Marker::FixExt4 => self.ext(4)?,
            Marker::FixExt8 => self.ext(8)?,
            Marker::FixExt16 => self.ext(16)?,
            Marker::Ext8 => self.u8().and_then(|len| self.ext(len.into()))?,
            Marker::Ext16 => self.u16().and_then(|len| self.ext(len.into()))?,
            Marker::Ext32 => self.u32().and_then(|len| self.ext(len as usize))?,
            Marker::Reserved => return Err(Error::invalid("byte 0xc1 is not MessagePack")),
        })
    }

    pub fn peek(&self) -> Result<Token<'a>> {
        { *self }.token()
    }

    /// Passes one whole value and returns its bytes. Any depth costs no memory.
    pub fn value(&mut self) -> Result<&'a [u8]> {
        let start = self.0;
        let mut owed = 1;
        while owed > 0 {
            owed += self.token()?.children();
            owed -= 1;
        }
        Ok(&start[..start.len() - self.0.len()])
    }

    pub fn array(&mut self) -> Result<u32> {
        match self.token()? {
            Token::Array(len) => Ok(len),
            other => Err(unexpected("an array", other)),
        }
    }

    /// Lua sends an empty map as an empty array.
    pub fn map(&mut self) -> Result<u32> {
        match self.token()? {
            Token::Map(len) => Ok(len),
            Token::Array(0) => Ok(0),
            other => Err(unexpected("a map", other)),
        }
    }

    pub fn str(&mut self) -> Result<&'a str> {
        match self.token()? {
            Token::Str(bytes) => {
                str::from_utf8(bytes).map_err(|_| Error::invalid("a name is not UTF-8"))
            }
            other => Err(unexpected("a string", other)),
        }
    }

    pub fn uint<T: TryFrom<i128>>(&mut self) -> Result<T> {
        let n = match self.token()? {
            Token::Int(n) => n,
            Token::Float(n) if let Some(n) = exact(n) => n,
            other => return Err(unexpected("an int", other)),
        };
        T::try_from(n).map_err(|_| Error::invalid(format!("{n} is out of range")))
    }

    /// A number of either kind: Lua sends a whole float as an integer.
    pub fn number(&mut self) -> Result<f64> {
        match self.token()? {
            Token::Int(n) => Ok(n as f64),
            Token::Float(n) => Ok(n),
            other => Err(unexpected("a number", other)),
        }
    }
}

/// Checks that `bytes` are exactly one value, nested no deeper than `depth`.
pub fn check(bytes: &[u8], depth: usize) -> Result<()> {
    fn descend(reader: &mut Reader<'_>, depth: usize) -> Result<()> {
        let token = reader.token()?;
        if depth == 0 && matches!(token, Token::Array(_) | Token::Map(_)) {
            return Err(limits::too_deep());
        }
        (0..token.children()).try_for_each(|_| descend(reader, depth - 1))
    }
    let mut reader = Reader::new(bytes);
    descend(&mut reader, depth)?;
    match reader.rest() {
        [] => Ok(()),
        _ => Err(Error::invalid("bytes follow the end of the value")),
    }
}

/// The encoded names and values of a map.
pub fn entries(map: &[u8]) -> Result<impl Iterator<Item = Result<(&[u8], &[u8])>>> {
    let mut reader = Reader::new(map);
    Ok((0..reader.map()?).map(move |_| Ok((reader.value()?, reader.value()?))))
}

/// The encoded items of an array.
pub fn items(array: &[u8]) -> Result<impl Iterator<Item = Result<&[u8]>>> {
    let mut reader = Reader::new(array);
    Ok((0..reader.array()?).map(move |_| reader.value()))
}

pub fn is_str(encoded: &[u8], text: &str) -> bool {
    matches!(Reader::new(encoded).token(), Ok(Token::Str(bytes)) if bytes == text.as_bytes())
}

/// The encoded value of a map's field.
pub fn field<'a>(map: &'a [u8], name: &str) -> Result<Option<&'a [u8]>> {
    for entry in entries(map)? {
        let (found, value) = entry?;
        if is_str(found, name) {
            return Ok(Some(value));
        }
    }
    Ok(None)
}

/// Returns `None` if nothing was replaced, or the bytes are malformed.
pub fn replace_tokens<'a>(
    encoded: &'a [u8],
    mut replacement: impl FnMut(Token<'a>) -> Option<Token<'a>>,
) -> Option<Vec<u8>> {
    let (mut reader, mut out, mut uncopied) = (Reader::new(encoded), Vec::new(), encoded);
    while !reader.rest().is_empty() {
        let before = &uncopied[..uncopied.len() - reader.rest().len()];
        if let Some(token) = replacement(reader.token().ok()?) {
            out.raw(before).token(token);
            uncopied = reader.rest();
        }
    }
    (!out.is_empty()).then(|| [&out, uncopied].concat())
}

/// Appends MessagePack. Writing to a `Vec` cannot fail, so rmp's results are dropped.
pub trait Write {
    fn token(&mut self, token: Token<'_>) -> &mut Self;
    /// Appends bytes that are MessagePack already.
    fn raw(&mut self, encoded: &[u8]) -> &mut Self;

    #[inline]
    fn nil(&mut self) -> &mut Self {
        self.token(Token::Nil)
    }
    #[inline]
    fn bool(&mut self, value: bool) -> &mut Self {
        self.token(Token::Bool(value))
    }
    #[inline]
    fn int(&mut self, value: impl Into<i128>) -> &mut Self {
        self.token(Token::Int(value.into()))
    }
    #[inline]
    fn str(&mut self, value: &str) -> &mut Self {
        self.token(Token::Str(value.as_bytes()))
    }
    #[inline]
    fn array(&mut self, len: usize) -> &mut Self {
        self.token(Token::Array(len as u32))
    }
    #[inline]
    fn map(&mut self, len: usize) -> &mut Self {
        self.token(Token::Map(len as u32))
    }
}

impl Write for Vec<u8> {
    #[inline(always)]
    fn token(&mut self, token: Token<'_>) -> &mut Self {
        use rmp::encode as e;
        match token {
            // The one-byte forms make up most of a call, and rmp is slow to find them.
            Token::Int(n @ 0..128) => self.push(n as u8),
            Token::Array(len @ ..16) => self.push(Marker::FixArray(len as u8).to_u8()),
            Token::Map(len @ ..16) => self.push(Marker::FixMap(len as u8).to_u8()),
            Token::Str(bytes) if bytes.len() < 32 => {
                self.push(Marker::FixStr(bytes.len() as u8).to_u8());
                self.extend_from_slice(bytes);
            }
            Token::Nil => self.push(NIL),
            Token::Bool(value) => drop(e::write_bool(self, value)),
            Token::Int(n) if n < 0 => drop(e::write_sint(self, n as i64)),
            Token::Int(n) => drop(e::write_uint(self, n as u64)),
            Token::Float(n) => drop(e::write_f64(self, n)),
            Token::Str(bytes) => {
                drop(e::write_str_len(self, bytes.len() as u32));
                self.extend_from_slice(bytes);
            }
            Token::Bin(bytes) => drop(e::write_bin(self, bytes)),
            Token::Ext(tag, bytes) => {
                drop(e::write_ext_meta(self, bytes.len() as u32, tag));
                self.extend_from_slice(bytes);
            }
            Token::Array(len) => drop(e::write_array_len(self, len)),
            Token::Map(len) => drop(e::write_map_len(self, len)),
        }
        self
    }

    #[inline]
    fn raw(&mut self, encoded: &[u8]) -> &mut Self {
        self.extend_from_slice(encoded);
        self
    }
}
