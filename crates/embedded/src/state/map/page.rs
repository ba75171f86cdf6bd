//! Sorted entries, packed into two allocations.

use std::cmp::Ordering;
use std::ops::Range;

/// A page splits once its entries take more than this.
pub const PAGE_BYTES: usize = 4096;
const KEY_LEN: usize = size_of::<u16>();
const SLOTS_PER_LINE: usize = 64 / size_of::<Slot>();

#[derive(Clone, Copy)]
struct Slot {
    /// The start of the key, which decides most comparisons without a look at the data.
    prefix: u64,
    at: u32,
    len: u32,
}

impl Slot {
    fn range(self) -> Range<usize> {
        self.at as usize..self.at as usize + self.len as usize
    }
}

#[derive(Clone, Copy)]
pub struct PageKey<'a> {
    prefix: u64,
    pub bytes: &'a [u8],
}

impl<'a> PageKey<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        let short =
            || (0..).zip(bytes).fold(0, |sum, (at, b)| sum | u64::from(*b) << (56 - 8 * at));
        Self { prefix: bytes.first_chunk().map_or_else(short, |b| u64::from_be_bytes(*b)), bytes }
    }
}

#[derive(Clone, Default)]
pub struct MapPage {
    slots: Vec<Slot>,
    /// For each entry, in any order: the key's length, the key, the value.
    data: Vec<u8>,
    /// The bytes of `data` that no slot points to.
    dead: usize,
}

impl MapPage {
    /// An empty page with room for as much as this one holds.
    pub fn successor(&self) -> Self {
        let slots = Vec::with_capacity(self.len());
        Self { slots, data: Vec::with_capacity(PAGE_BYTES.min(self.bytes() * 9 / 8)), dead: 0 }
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn bytes(&self) -> usize {
        self.data.len() - self.dead
    }

    /// The heap memory that it takes.
    #[cfg(test)]
    pub fn allocations(&self) -> [usize; 2] {
        [self.slots.capacity() * size_of::<Slot>(), self.data.capacity()]
    }

    pub fn fits(&self, key: PageKey<'_>, value: &[u8]) -> bool {
        self.bytes() + KEY_LEN + key.bytes.len() + value.len() <= PAGE_BYTES
    }

    #[inline]
    fn parts(&self, slot: Slot) -> (&[u8], &[u8]) {
        let entry = &self.data[slot.range()];
        entry[KEY_LEN..].split_at(u16::from_le_bytes([entry[0], entry[1]]).into())
    }

    #[inline]
    pub fn entry(&self, at: usize) -> (&[u8], &[u8]) {
        self.parts(self.slots[at])
    }

    #[inline]
    fn compare(&self, slot: Slot, key: PageKey<'_>) -> Ordering {
        slot.prefix.cmp(&key.prefix).then_with(|| self.parts(slot).0.cmp(key.bytes))
    }

    /// Where the key is, or else where it belongs.
    #[inline]
    pub fn search(&self, key: PageKey<'_>) -> Result<usize, usize> {
        // A binary search would wait for one cache line after another; these loads overlap.
        let samples = self.slots.iter().step_by(SLOTS_PER_LINE);
        let below = samples.filter(|slot| slot.prefix < key.prefix).count();
        let start = below.saturating_sub(1) * SLOTS_PER_LINE;
        let end = match self.slots.get(below * SLOTS_PER_LINE) {
            Some(next) if next.prefix > key.prefix => below * SLOTS_PER_LINE,
            _ => self.len(),
        };
        let found = self.slots[start..end].binary_search_by(|slot| self.compare(*slot, key));
        found.map(|at| start + at).map_err(|at| start + at)
    }

    /// Like [`search`](Self::search), and quicker for a key behind all others, as in a move or a
    /// restart.
    #[inline]
    pub fn search_from_end(&self, key: PageKey<'_>) -> Result<usize, usize> {
        match self.slots.last().is_none_or(|last| self.compare(*last, key).is_lt()) {
            true => Err(self.len()),
            false => self.search(key),
        }
    }

    /// Grows in small steps: spare capacity is most of what a row costs beyond its bytes.
    #[inline]
    pub fn insert(&mut self, at: usize, key: PageKey<'_>, value: &[u8]) {
        let len = KEY_LEN + key.bytes.len() + value.len();
        if self.data.capacity() - self.data.len() < len {
            let spare = (self.bytes() / 8).min(PAGE_BYTES / 8);
            let free = PAGE_BYTES.saturating_sub(self.bytes() + len);
            match self.dead {
                0 => self.data.reserve_exact(len + spare.min(free)),
                _ => *self = self.packed(0..self.len(), len + spare),
            }
        }
        if self.slots.len() == self.slots.capacity() {
            self.slots.reserve_exact(2 + self.len() / 8);
        }
        let slot = Slot { prefix: key.prefix, at: self.data.len() as u32, len: len as u32 };
        self.slots.insert(at, slot);
        self.data.extend_from_slice(&(key.bytes.len() as u16).to_le_bytes());
        self.data.extend_from_slice(key.bytes);
        self.data.extend_from_slice(value);
    }

    /// Returns the length of the value that was there.
    pub fn replace(&mut self, at: usize, key: PageKey<'_>, value: &[u8]) -> usize {
        let old = self.entry(at).1.len();
        if old == value.len() {
            let end = self.slots[at].range().end;
            self.data[end - old..end].copy_from_slice(value);
        } else {
            self.remove(at);
            self.insert(at, key, value);
        }
        old
    }

    /// Returns the length of the value that was there.
    pub fn remove(&mut self, at: usize) -> usize {
        let old = self.entry(at).1.len();
        self.dead += self.slots.remove(at).len as usize;
        if self.dead > self.bytes() {
            *self = self.packed(0..self.len(), 0);
        }
        old
    }

    /// The place, never the first, before which about half of the bytes lie.
    pub fn middle(&self) -> usize {
        let mut sum = 0;
        let before = self.slots.iter().take_while(|slot| {
            sum += slot.len as usize;
            sum <= self.bytes() / 2
        });
        before.count().max(1)
    }

    /// A copy of some entries, with `room` bytes to spare.
    pub fn packed(&self, entries: Range<usize>, room: usize) -> Self {
        let mut slots = self.slots[entries].to_vec();
        let bytes: usize = slots.iter().map(|slot| slot.len as usize).sum();
        let mut data = Vec::with_capacity(bytes + room);
        for slot in &mut slots {
            let entry = &self.data[slot.range()];
            slot.at = data.len() as u32;
            data.extend_from_slice(entry);
        }
        Self { slots, data, dead: 0 }
    }
}
