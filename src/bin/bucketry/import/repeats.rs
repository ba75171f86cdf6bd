//! Finds repeated keys, in memory that does not grow with the file.
//!
//! Keys and rows stand as hashes. Keys that do not fit are dealt out to temporary files by their
//! hash, and at the end each of those is checked in the same way.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

/// This many keys fill a hash table of 32 MiB.
const KEYS_IN_MEMORY: usize = 900_000;

#[derive(Default)]
pub struct Repeats {
    /// The hash and the line of each key's first row.
    first: HashMap<u128, (u64, u64)>,
    spilled: [Option<BufWriter<File>>; 16],
    /// How many rows had a key that came before.
    pub count: u64,
    /// The lines of two different rows with one key.
    pub conflict: Option<(u64, u64)>,
}

impl Repeats {
    pub fn add(&mut self, key: &[u8], row: &[u8], line: u64) -> io::Result<()> {
        self.insert(xxh3_128(key), (xxh3_64(row), line), KEYS_IN_MEMORY)
    }

    fn insert(&mut self, key: u128, (row, line): (u64, u64), room: usize) -> io::Result<()> {
        if let Some(&(first_row, first_line)) = self.first.get(&key) {
            self.count += 1;
            self.conflict = self.conflict.or((row != first_row).then_some((first_line, line)));
        } else if self.first.len() < room {
            self.first.insert(key, (row, line));
        } else {
            let file = match &mut self.spilled[key as usize % 16] {
                Some(file) => file,
                none => none.insert(BufWriter::new(tempfile::tempfile()?)),
            };
            // The rotation lets the next pass deal by other bits.
            let entry = [key.rotate_right(4), row.into(), line.into()];
            file.write_all(entry.map(u128::to_le_bytes).as_flattened())?;
        }
        Ok(())
    }

    /// Checks the keys that did not fit in memory.
    pub fn finish(&mut self) -> io::Result<()> {
        let room = std::mem::take(&mut self.first).len();
        for file in self.spilled.iter_mut().filter_map(Option::take) {
            let (mut file, mut part) = (BufReader::new(file.into_inner()?), Self::default());
            file.rewind()?;
            while !file.fill_buf()?.is_empty() {
                let mut entry = [[0; 16]; 3];
                file.read_exact(entry.as_flattened_mut())?;
                let [key, row, line] = entry.map(u128::from_le_bytes);
                part.insert(key, (row as u64, line as u64), room)?;
            }
            part.finish()?;
            (self.count, self.conflict) =
                (self.count + part.count, self.conflict.or(part.conflict));
        }
        Ok(())
    }
}

#[test]
fn repeats_and_conflicts_are_found_however_few_keys_fit_in_memory() {
    for room in [20, 1500, KEYS_IN_MEMORY] {
        let mut repeats = Repeats::default();
        for n in 0..4001u64 {
            let key = xxh3_128(&(n * n % 4001).to_le_bytes());
            repeats.insert(key, ((n == 2001).into(), n), room).unwrap();
        }
        repeats.finish().unwrap();
        // Modulo a prime p, n and p - n have the same square, and no others do.
        assert_eq!((repeats.count, repeats.conflict), (2000, Some((2000, 2001))));
    }
}
