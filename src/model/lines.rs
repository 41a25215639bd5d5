//! The lines of a text that hold something, in bounded memory, however the text was saved.

use std::io::{self, BufRead, BufReader, Read};

/// No event is larger.
const MAX_LINE_BYTES: u64 = 16 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct Lines<R> {
    input: R,
    line: Vec<u8>,
    number: u64,
}

impl<R: Read> Lines<BufReader<R>> {
    /// Whether `read` can answer without waiting for more input.
    pub fn is_ready(&self) -> bool {
        self.input.buffer().trim_ascii_start().contains(&b'\n')
    }
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R) -> Self {
        Self { input, line: Vec::new(), number: 0 }
    }

    /// Of the line last read, counting blank ones.
    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn read(&mut self) -> io::Result<Option<&str>> {
        loop {
            self.line.clear();
            self.number += 1;
            let mut bounded = self.input.by_ref().take(MAX_LINE_BYTES + 1);
            match bounded.read_until(b'\n', &mut self.line)? as u64 {
                0 => return Ok(None),
                1..=MAX_LINE_BYTES => {}
                _ => return Err(io::Error::other(format!("longer than {MAX_LINE_BYTES} bytes"))),
            }
            // On any line, since files get joined.
            let start =
                if self.line.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
            if !self.line[start..].trim_ascii().is_empty() {
                let line = str::from_utf8(self.line[start..].trim_ascii_end());
                let not_text = |_| io::Error::other("not UTF-8; save the file in that encoding");
                return line.map(Some).map_err(not_text);
            }
        }
    }
}
