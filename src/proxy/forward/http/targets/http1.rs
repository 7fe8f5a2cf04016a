//! Finds the request lines of HTTP/1.1. At anything unusual it stops, and the rest of the connection passes as it is.

const EVERYTHING: u64 = u64::MAX;
/// More of a line says nothing about the framing, unless it is padded.
const KEPT: usize = 64;

#[derive(Default)]
pub struct Lines {
    expected: Line,
    /// The start of the current line, in lower case.
    line: Vec<u8>,
    escaper: Escaper,
    length: u64,
    is_chunked: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Line {
    #[default]
    Request,
    Header,
    ChunkSize,
    Trailer,
}

/// For one target.
#[derive(Default)]
pub struct Escaper {
    in_query: bool,
}

impl Escaper {
    pub fn escape(&mut self, target: &[u8], output: &mut Vec<u8>) {
        for &byte in target {
            self.in_query |= byte == b'?';
            match (byte, self.in_query) {
                (b'<' | b'>', _) | (b'`', false) | (b'"', true) => {
                    output.extend(percent_encoding::percent_encode_byte(byte).bytes());
                }
                _ => output.push(byte),
            }
        }
    }
}

impl Lines {
    /// Takes up to one line. Returns how many bytes of a body follow, or None at the start of HTTP/2.
    pub fn scan(&mut self, input: &mut &[u8], output: &mut Vec<u8>) -> Option<u64> {
        let end = input.iter().position(|byte| *byte == b'\n');
        let part = input.split_off(..end.map_or(input.len(), |end| end + 1)).unwrap_or_default();
        if self.expected == Line::Request {
            self.escaper.escape(part, output);
        } else {
            output.extend_from_slice(part);
        }
        self.line.extend(part.iter().take(KEPT - self.line.len()).map(u8::to_ascii_lowercase));
        if end.is_none() {
            return Some(0);
        }
        if self.expected == Line::Request && self.line == b"pri * http/2.0\r\n" {
            return None;
        }
        let body = self.end_line().unwrap_or(EVERYTHING);
        self.line.clear();
        Some(body)
    }

    fn end_line(&mut self) -> Option<u64> {
        let (line, is_whole) = (self.line.trim_ascii(), self.line.ends_with(b"\n"));
        let number = |digits: &[u8], radix| u64::from_str_radix(str::from_utf8(digits.trim_ascii()).ok()?, radix).ok();
        match self.expected {
            Line::Request if line.is_empty() => {}
            Line::Request | Line::Header if line.starts_with(b"connect ") || line.starts_with(b"upgrade:") => {
                return None;
            }
            Line::Request => (self.expected, self.escaper) = (Line::Header, Escaper::default()),
            Line::Header if let Some(length) = line.strip_prefix(b"content-length:") => {
                self.length = number(length, 10).filter(|_| is_whole)?;
            }
            Line::Header if line.starts_with(b"transfer-encoding:") => self.is_chunked = true,
            Line::Header | Line::Trailer if !line.is_empty() || !is_whole => {}
            Line::Header if self.is_chunked => self.expected = Line::ChunkSize,
            Line::Header | Line::Trailer => {
                let length = if self.is_chunked { 0 } else { self.length };
                (self.expected, self.length, self.is_chunked) = (Line::Request, 0, false);
                return Some(length);
            }
            Line::ChunkSize => match number(line.split(|byte| *byte == b';').next()?, 16).filter(|_| is_whole)? {
                0 => self.expected = Line::Trailer,
                size => return size.checked_add(2),
            },
        }
        Some(0)
    }
}
