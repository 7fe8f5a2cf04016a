//! Consecutive ports.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{parse_port, quote};

/// The first port and the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PortSpan(pub u16, pub u16);

impl PortSpan {
    pub const ALL: Self = Self(1, u16::MAX);

    pub fn one(port: u16) -> Self {
        Self(port, port)
    }

    pub fn contains(self, port: u16) -> bool {
        (self.0..=self.1).contains(&port)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.0 <= other.1 && other.0 <= self.1
    }
}

/// Reads `5060`, `30000-30100` or `all`.
impl FromStr for PortSpan {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("all") {
            return Ok(Self::ALL);
        }
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (parse_port(first)?, parse_port(last)?) {
            (first, last) if first > last => {
                Err(format!("{} runs backwards; write {last}-{first}", quote(text.trim())))
            }
            (first, last) => Ok(Self(first, last)),
        }
    }
}

impl fmt::Display for PortSpan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == self.1 { self.0.fmt(f) } else { write!(f, "{}-{}", self.0, self.1) }
    }
}
