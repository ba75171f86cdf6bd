//! Turns a limit in bytes into a `LIMIT` in rows, by the sizes of the rows seen so far.

#[derive(Clone, Copy, Default)]
pub struct RowSizes {
    rows: usize,
    bytes: usize,
}

impl RowSizes {
    pub fn add(&mut self, bytes: usize) {
        self.rows += 1;
        self.bytes += bytes;
    }

    pub fn row_bytes(&self) -> usize {
        self.bytes.checked_div(self.rows).unwrap_or(128).max(1)
    }

    pub fn rows_for(&self, bytes: usize) -> usize {
        let trusted = (self.rows * 64).clamp(64, 100_000);
        bytes.div_ceil(self.row_bytes()).clamp(1, trusted)
    }
}
