//! Sorted entries in one allocation, which is copied on write.
//!
//! ```text
//! page  = count:u16 shared:u16 start:u32 dead:u32  prefix  slot*  free  entry*
//! slot  = head:u32 offset:u32
//! entry = key_length value_length key value        a length is one byte, or FF and a u32
//! ```
//!
//! Every key begins with the `shared` bytes of `prefix`. A slot's head is the next four, which decide
//! most comparisons without a look at the entry. Entries lie in any order from `start` to the end,
//! and no slot points to `dead` bytes of them.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

/// The `Arc`'s two counts share a page's allocation.
const COUNTS_BYTES: usize = 2 * size_of::<usize>();
/// A page splits once it takes more than this.
pub const PAGE_BYTES: usize = 4096 - COUNTS_BYTES;

const COUNT: usize = 0;
const SHARED: usize = 2;
const START: usize = 4;
const DEAD: usize = 8;
const PREFIX: usize = 12;
const MOST_SHARED: usize = 64;
const HEAD_BYTES: usize = 4;
const SLOTS_PER_LINE: usize = 64 / size_of::<Slot>();
const LONG: u8 = 0xff;

type Slot = [u8; 8];

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

fn set_u32(bytes: &mut [u8], at: usize, value: usize) {
    bytes[at..at + 4].copy_from_slice(&(value as u32).to_le_bytes());
}

fn set_u16(bytes: &mut [u8], at: usize, value: usize) {
    bytes[at..at + 2].copy_from_slice(&(value as u16).to_le_bytes());
}

#[inline]
fn head(rest: &[u8]) -> u32 {
    let short = || (0..).zip(rest).fold(0, |sum, (at, b)| sum | u32::from(*b) << (24 - 8 * at));
    rest.first_chunk().map_or_else(short, |bytes| u32::from_be_bytes(*bytes))
}

fn length_bytes(length: usize) -> usize {
    if length < LONG.into() { 1 } else { 5 }
}

#[inline]
fn read_length(bytes: &[u8]) -> (usize, &[u8]) {
    match bytes[0] {
        LONG => (u32_at(bytes, 1) as usize, &bytes[5..]),
        short => (short.into(), &bytes[1..]),
    }
}

fn write_length(out: &mut [u8], length: usize) -> &mut [u8] {
    out[0] = length.min(LONG.into()) as u8;
    if out[0] == LONG {
        set_u32(out, 1, length);
    }
    &mut out[length_bytes(length)..]
}

fn entry_bytes((key, value): (&[u8], &[u8])) -> usize {
    length_bytes(key.len()) + length_bytes(value.len()) + key.len() + value.len()
}

/// What an entry adds to a page.
fn cost(entry: (&[u8], &[u8])) -> usize {
    size_of::<Slot>() + entry_bytes(entry)
}

fn common<'a>(a: &'a [u8], b: &[u8]) -> &'a [u8] {
    &a[..a.iter().zip(b).take_while(|(a, b)| a == b).count()]
}

/// Few sizes are used, so that the allocator can give one page's memory to another.
fn capacity_for(bytes: usize) -> usize {
    let step = if bytes < 512 { 128 } else { 512 };
    (bytes + COUNTS_BYTES).next_multiple_of(step) - COUNTS_BYTES
}

#[derive(Clone)]
pub struct MapPage(Arc<[u8]>);

impl MapPage {
    fn empty(prefix: &[u8], bytes: usize) -> Self {
        let mut page = vec![0; capacity_for(PREFIX + prefix.len() + bytes)];
        let end = page.len();
        set_u16(&mut page, SHARED, prefix.len());
        set_u32(&mut page, START, end);
        page[PREFIX..][..prefix.len()].copy_from_slice(prefix);
        Self(page.into())
    }

    /// A page of one entry, with room for at least `bytes`.
    pub fn of(key: &[u8], value: &[u8], bytes: usize) -> Self {
        let mut page = Self::empty(&[], cost((key, value)).max(bytes));
        page.insert(0, key, value);
        page
    }

    #[inline]
    pub fn len(&self) -> usize {
        u16::from_le_bytes([self.0[COUNT], self.0[COUNT + 1]]).into()
    }

    #[inline]
    fn prefix(&self) -> &[u8] {
        &self.0[PREFIX..][..u16::from_le_bytes([self.0[SHARED], self.0[SHARED + 1]]).into()]
    }

    #[inline]
    fn slots(&self) -> &[Slot] {
        &self.0[PREFIX + self.prefix().len()..].as_chunks().0[..self.len()]
    }

    fn slot_offset(&self, at: usize) -> usize {
        PREFIX + self.prefix().len() + at * size_of::<Slot>()
    }

    fn free(&self) -> usize {
        u32_at(&self.0, START) as usize - self.slot_offset(self.len())
    }

    /// The size that it would have with no room to spare.
    pub fn bytes(&self) -> usize {
        self.0.len() - self.free() - u32_at(&self.0, DEAD) as usize
    }

    #[cfg(test)]
    pub fn allocation(&self) -> usize {
        COUNTS_BYTES + self.0.len()
    }

    pub fn fits(&self, key: &[u8], value: &[u8]) -> bool {
        self.bytes() + cost((key, value)) <= PAGE_BYTES
    }

    #[inline]
    fn parts(&self, slot: &Slot) -> (&[u8], &[u8]) {
        let (key, rest) = read_length(&self.0[u32_at(slot, HEAD_BYTES) as usize..]);
        let (value, rest) = read_length(rest);
        rest[..key + value].split_at(key)
    }

    #[inline]
    pub fn entry(&self, at: usize) -> (&[u8], &[u8]) {
        self.parts(&self.slots()[at])
    }

    /// Where the key is, or else where it belongs.
    #[inline]
    pub fn search(&self, key: &[u8]) -> Result<usize, usize> {
        let (prefix, slots) = (self.prefix(), self.slots());
        let (start, rest) = key.split_at(prefix.len().min(key.len()));
        match if prefix.is_empty() { Ordering::Equal } else { start.cmp(prefix) } {
            Ordering::Less => return Err(0),
            Ordering::Greater => return Err(slots.len()),
            Ordering::Equal => {}
        }
        // A binary search would wait for one cache line after another; these loads overlap.
        let (head, samples) = (head(rest), slots.iter().step_by(SLOTS_PER_LINE));
        let below = samples.filter(|slot| u32_at(*slot, 0) < head).count();
        let first = below.saturating_sub(1) * SLOTS_PER_LINE;
        let end = match slots.get(below * SLOTS_PER_LINE) {
            Some(next) if u32_at(next, 0) > head => below * SLOTS_PER_LINE,
            _ => slots.len(),
        };
        let compare =
            |slot: &Slot| u32_at(slot, 0).cmp(&head).then_with(|| self.parts(slot).0.cmp(key));
        slots[first..end].binary_search_by(compare).map(|at| first + at).map_err(|at| first + at)
    }

    /// Like [`search`](Self::search), and quicker for a key behind all others, as in a move or a
    /// restart.
    #[inline]
    pub fn search_from_end(&self, key: &[u8]) -> Result<usize, usize> {
        let (prefix, slots) = (self.prefix(), self.slots());
        let rest = if prefix.is_empty() { Some(key) } else { key.strip_prefix(prefix) };
        match slots.last().zip(rest).is_some_and(|(last, rest)| u32_at(last, 0) < head(rest)) {
            true => Err(slots.len()),
            false => self.search(key),
        }
    }

    #[inline]
    pub fn insert(&mut self, at: usize, key: &[u8], value: &[u8]) {
        let needed = cost((key, value));
        if self.free() < needed || !key.starts_with(self.prefix()) {
            // Keys that arrive in order, as in a move, fill a page in few steps.
            let spare = if at == self.len() { self.bytes() } else { 0 };
            let spare = spare.min(PAGE_BYTES.saturating_sub(self.bytes() + needed));
            *self = match u32_at(&self.0, DEAD) == 0
                && self.prefix() == self.prefix_with(self.slots(), key)
            {
                true => self.grown(needed + spare),
                false => self.copy(0..self.len(), key, needed + spare),
            };
        }
        let (count, slot, end) = (self.len(), self.slot_offset(at), self.slot_offset(self.len()));
        let head = head(&key[self.prefix().len()..]);
        let page = Arc::make_mut(&mut self.0);
        let start = u32_at(page, START) as usize - entry_bytes((key, value));
        let entry = write_length(write_length(&mut page[start..], key.len()), value.len());
        entry[..key.len()].copy_from_slice(key);
        entry[key.len()..][..value.len()].copy_from_slice(value);
        page.copy_within(slot..end, slot + size_of::<Slot>());
        set_u32(page, slot, head as usize);
        set_u32(page, slot + HEAD_BYTES, start);
        set_u32(page, START, start);
        set_u16(page, COUNT, count + 1);
    }

    /// Returns the length of the value that was there.
    pub fn replace(&mut self, at: usize, key: &[u8], value: &[u8]) -> usize {
        let old = self.entry(at).1.len();
        if old == value.len() {
            let end = u32_at(&self.slots()[at], HEAD_BYTES) as usize + entry_bytes((key, value));
            Arc::make_mut(&mut self.0)[end - old..end].copy_from_slice(value);
        } else {
            self.remove(at);
            self.insert(at, key, value);
        }
        old
    }

    /// Returns the length of the value that was there.
    pub fn remove(&mut self, at: usize) -> usize {
        let (count, slot, end) = (self.len(), self.slot_offset(at), self.slot_offset(self.len()));
        let dead = u32_at(&self.0, DEAD) as usize + entry_bytes(self.entry(at));
        let old = self.entry(at).1.len();
        let page = Arc::make_mut(&mut self.0);
        page.copy_within(slot + size_of::<Slot>()..end, slot);
        set_u32(page, DEAD, dead);
        set_u16(page, COUNT, count - 1);
        if dead > self.bytes() {
            *self = self.packed(0..self.len());
        }
        old
    }

    /// The place, never the first, before which about half of the bytes lie.
    pub fn middle(&self) -> usize {
        let (mut sum, half) = (0, self.bytes() / 2);
        let before = self.slots().iter().take_while(|slot| {
            sum += cost(self.parts(slot));
            sum <= half
        });
        before.count().clamp(1, self.len() - 1)
    }

    pub fn packed(&self, entries: Range<usize>) -> Self {
        let first = if entries.is_empty() { &[] } else { self.entry(entries.start).0 };
        self.copy(entries, first, 0)
    }

    /// The prefix that `key` shares with the keys of these slots, short of its last `HEAD_BYTES`.
    fn prefix_with<'a>(&self, slots: &[Slot], key: &'a [u8]) -> &'a [u8] {
        let ends = [slots.first(), slots.last()].into_iter().flatten();
        let longest = &key[..key.len().saturating_sub(HEAD_BYTES).min(MOST_SHARED)];
        ends.fold(longest, |prefix, slot| common(prefix, self.parts(slot).0))
    }

    /// A copy with `room` bytes to spare. It moves the entries as one block, which is quick.
    fn grown(&self, room: usize) -> Self {
        let (start, slots) =
            (u32_at(&self.0, START) as usize, self.slot_offset(0)..self.slot_offset(self.len()));
        let added = capacity_for(self.bytes() + room).saturating_sub(self.0.len());
        let mut page = Vec::with_capacity(self.0.len() + added);
        page.extend_from_slice(&self.0[..slots.end]);
        page.resize(start + added, 0);
        page.extend_from_slice(&self.0[start..]);
        for at in slots.step_by(size_of::<Slot>()).map(|slot| slot + HEAD_BYTES).chain([START]) {
            set_u32(&mut page, at, u32_at(&self.0, at) as usize + added);
        }
        Self(page.into())
    }

    /// A copy of some entries, with `room` bytes to spare and a prefix that `key` has too.
    fn copy(&self, entries: Range<usize>, key: &[u8], room: usize) -> Self {
        let slots = &self.slots()[entries];
        let prefix = self.prefix_with(slots, key);
        let bytes: usize = slots.iter().map(|slot| cost(self.parts(slot))).sum();
        let mut copy = Self::empty(prefix, bytes + room);
        let page = Arc::make_mut(&mut copy.0);
        let mut start = page.len();
        for (slot, at) in slots.iter().zip((PREFIX + prefix.len()..).step_by(size_of::<Slot>())) {
            let (entry, from) = (self.parts(slot), u32_at(slot, HEAD_BYTES) as usize);
            let length = entry_bytes(entry);
            start -= length;
            page[start..][..length].copy_from_slice(&self.0[from..][..length]);
            set_u32(page, at, head(&entry.0[prefix.len()..]) as usize);
            set_u32(page, at + HEAD_BYTES, start);
        }
        set_u32(page, START, start);
        set_u16(page, COUNT, slots.len());
        copy
    }
}
