//! Finds `:path` in the HEADERS frames of HTTP/2.
//!
//! An escaped path is longer, and would push other fields out of HPACK's table before the client expects that. So the
//! frame gets a short stand-in, `?<number>`, and the request gets its real target after hyper has read it.

use std::collections::VecDeque;
use std::ops::Range;

use httlib_huffman::DecoderSpeed;
use hyper::Uri;
use hyper::http::uri::PathAndQuery;
use parking_lot::Mutex;

use super::http1::Escaper;

/// `\r\nSM\r\n\r\n`.
pub const REST_OF_PREFACE: u64 = 8;
const HEAD: usize = 9;
const HEADERS: u8 = 1;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;
/// hyper refuses a larger frame.
const MAX_FRAME: usize = 16 << 10;
/// The entries for `:path` in HPACK's static table.
const PATH_INDEXES: [usize; 2] = [4, 5];
/// Much more than HPACK's table holds, from which a client can repeat a stand-in.
const MAX_SAVED_BYTES: usize = 128 << 10;

#[derive(Default)]
pub struct Frames {
    /// What has come of a frame's head, or of a HEADERS frame.
    frame: Vec<u8>,
}

/// The targets that stand-ins stand for, each with its number, the oldest first.
#[derive(Default)]
pub struct SavedTargets(Mutex<VecDeque<(u64, PathAndQuery)>>);

impl Frames {
    /// Takes a part of one frame. Returns how many bytes of another frame than HEADERS follow.
    pub fn scan(&mut self, input: &mut &[u8], output: &mut Vec<u8>, saved: &SavedTargets) -> u64 {
        let wanted = HEAD + self.headers_length().unwrap_or(0) - self.frame.len();
        self.frame.extend_from_slice(input.split_off(..wanted.min(input.len())).unwrap_or_default());
        let Some(length) = self.length() else { return 0 };
        let rest = match self.headers_length() {
            Some(_) if self.frame.len() < HEAD + length => return 0,
            Some(_) => {
                self.replace_path(saved);
                0
            }
            None => length as u64,
        };
        output.append(&mut self.frame);
        rest
    }

    fn length(&self) -> Option<usize> {
        Some(self.frame.get(..HEAD)?.iter().take(3).fold(0, |length, byte| length << 8 | usize::from(*byte)))
    }

    fn headers_length(&self) -> Option<usize> {
        self.length().filter(|length| *length <= MAX_FRAME && self.frame.get(3) == Some(&HEADERS))
    }

    fn replace_path(&mut self, saved: &SavedTargets) -> Option<()> {
        let (field, path) = find_path(&self.frame)?;
        let mut escaped = Vec::with_capacity(path.len());
        Escaper::default().escape(&path, &mut escaped);
        let stand_in = saved.save(Some(escaped).filter(|escaped| *escaped != path)?.try_into().ok()?);
        self.frame.splice(field, [u8::try_from(stand_in.len()).ok()?].into_iter().chain(stand_in.bytes()));
        let length = u32::try_from(self.frame.len() - HEAD).ok()?;
        self.frame.splice(..3, length.to_be_bytes().into_iter().skip(1));
        Some(())
    }
}

impl SavedTargets {
    fn save(&self, target: PathAndQuery) -> String {
        let mut all = self.0.lock();
        let number = all.back().map_or(0, |(last, _)| last + 1);
        all.push_back((number, target));
        while all.iter().map(|(_, target)| target.as_str().len() + 128).sum::<usize>() > MAX_SAVED_BYTES {
            all.pop_front();
        }
        format!("?{number}")
    }

    /// None if `uri` has a stand-in that is not known.
    pub fn restore(&self, uri: &mut Uri) -> Option<()> {
        let Some(number) = uri.path_and_query().and_then(|target| target.as_str().strip_prefix('?')) else {
            return Some(());
        };
        let (number, mut parts) = (number.parse::<u64>().ok()?, uri.clone().into_parts());
        parts.path_and_query = Some(self.0.lock().iter().find(|(own, _)| *own == number)?.1.clone());
        *uri = Uri::from_parts(parts).ok()?;
        Some(())
    }
}

/// Where a frame has the value of `:path`, with its length, and that value. RFC 7541 has the format.
fn find_path(frame: &[u8]) -> Option<(Range<usize>, Vec<u8>)> {
    let has = |flag: u8| frame.get(4).is_some_and(|flags| flags & flag != 0);
    let padding = if has(PADDED) { usize::from(*frame.get(HEAD)?) } else { 0 };
    let (start, end) =
        (HEAD + usize::from(has(PADDED)) + 5 * usize::from(has(PRIORITY)), frame.len().checked_sub(padding)?);
    let mut block = frame.get(start..end)?;
    loop {
        let (bits, has_value) = match block.first()? {
            0x80.. => (7, false),
            0x40.. => (6, true),
            0x20.. => (5, false),
            _ => (4, true),
        };
        let index = read_integer(&mut block, bits)?;
        if !has_value {
            continue;
        }
        if index == 0 {
            read_string(&mut block)?;
        }
        let (start, is_huffman, value) = (end - block.len(), *block.first()? >= 0x80, read_string(&mut block)?);
        if PATH_INDEXES.contains(&index) {
            let mut path = if is_huffman { Vec::new() } else { value.to_vec() };
            if is_huffman {
                httlib_huffman::decode(value, &mut path, DecoderSpeed::FiveBits).ok()?;
            }
            return Some((start..end - block.len(), path));
        }
    }
}

fn read_integer(block: &mut &[u8], bits: u8) -> Option<usize> {
    let most = (1 << bits) - 1;
    let mut value = usize::from(*block.split_off_first()?) & most;
    if value < most {
        return Some(value);
    }
    for shift in [0, 7, 14] {
        let byte = *block.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

fn read_string<'a>(block: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = read_integer(block, 7)?;
    block.split_off(..length)
}
