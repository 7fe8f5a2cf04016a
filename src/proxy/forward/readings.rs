//! The ways in which backends read a path. A backend gets the path unchanged, so the proxy must consider all of them.

use std::borrow::Cow;

use percent_encoding::percent_decode;

type Normalization = fn(&[u8]) -> Vec<u8>;

/// What backends do to a path before they look at it. Each does some of these, in this order.
const STEPS: [Normalization; 7] = [
    without_parameters,
    decoded,
    fully_decoded,
    with_slashes,
    without_parameters,
    without_empty_segments,
    without_dot_segments,
];

/// Every reading of a path, or nothing if it has only one.
pub fn readings(path: &[u8]) -> Vec<Vec<u8>> {
    let mut all = Vec::from_iter(is_unusual(path).then(|| path.to_vec()));
    for step in STEPS {
        all.extend(all.iter().map(|path| step(path)).collect::<Vec<_>>());
        all.sort();
        all.dedup();
    }
    all
}

/// Every reading of a path, folded, and also without a slash at its end. A pattern may name escapes or letters outside
/// ASCII, so the path is there as a rule sees it too.
pub fn folded_readings(path: &str) -> Vec<String> {
    let mut all: Vec<_> =
        readings(path.as_bytes()).iter().map(|path| fold(path)).chain([fold(path.as_bytes())]).collect();
    let trimmed = all.iter().filter(|path| path.ends_with('/')).map(|path| path.trim_end_matches('/').to_owned());
    all.extend(trimmed.collect::<Vec<_>>());
    all.extend(
        path.contains(|one: char| one == '%' || !one.is_ascii())
            .then(|| String::from_utf8_lossy(&canonical(path.as_bytes())).into_owned()),
    );
    all
}

/// Decodes a path, and removes its letter case. Upper case comes first, so that `ſ` and `ı` become `s` and `i`.
pub fn fold(path: &[u8]) -> String {
    percent_decode(path).decode_utf8_lossy().to_uppercase().to_lowercase()
}

/// Decodes the spaces and the text outside ASCII, which clients must encode and a rule need not.
pub fn canonical(path: &[u8]) -> Cow<'_, [u8]> {
    if !path.contains(&b'%') {
        return path.into();
    }
    let escapes = path.chunk_by(|_, next| *next != b'%').flat_map(|chunk| {
        let (escape, rest) = chunk.split_at(chunk.len().min(3));
        let first =
            percent_decode(escape).next().filter(|byte| escape.starts_with(b"%") && matches!(byte, b' ' | 0x80..));
        first.into_iter().chain(if first.is_some() { rest } else { chunk }.iter().copied())
    });
    escapes.collect()
}

/// Whether a backend could read `..` as one of the path's segments.
pub fn may_climb(path: &str) -> bool {
    segments(&without_parameters(&with_slashes(&fully_decoded(path.as_bytes())))).any(|segment| segment == b"..")
}

fn is_unusual(path: &[u8]) -> bool {
    path.iter().any(|byte| b"%\\;".contains(byte)) || path.windows(2).any(|pair| pair == b"//" || pair == b"/.")
}

fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/')
}

fn decoded(path: &[u8]) -> Vec<u8> {
    percent_decode(path).collect()
}

/// A gateway or a framework may decode a path again. Nothing is known to do that more often.
fn fully_decoded(path: &[u8]) -> Vec<u8> {
    decoded(&decoded(&decoded(path)))
}

fn with_slashes(path: &[u8]) -> Vec<u8> {
    path.iter().map(|byte| if *byte == b'\\' { b'/' } else { *byte }).collect()
}

/// Servlet containers read `/a;b/c` as `/a/c`.
fn without_parameters(path: &[u8]) -> Vec<u8> {
    segments(path).filter_map(|segment| segment.split(|byte| *byte == b';').next()).collect::<Vec<_>>().join(&b'/')
}

fn without_empty_segments(path: &[u8]) -> Vec<u8> {
    let mut path = path.to_vec();
    path.dedup_by(|a, b| *a == b'/' && *b == b'/');
    path
}

fn without_dot_segments(path: &[u8]) -> Vec<u8> {
    let (mut kept, mut ends_in_dots) = (vec![&b""[..]], false);
    for segment in segments(path).skip(1) {
        ends_in_dots = matches!(segment, b"." | b"..");
        if !ends_in_dots {
            kept.push(segment);
        } else if segment == b".." && kept.len() > 1 {
            kept.pop();
        }
    }
    kept.extend(ends_in_dots.then_some(&b""[..]));
    kept.join(&b'/')
}
