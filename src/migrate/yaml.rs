//! Where each value of a YAML text stands, so that the text can be edited and not written anew.

mod edit;
mod render;

use std::collections::HashMap;
use std::ops::Range;

use serde_json::Value;
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, Span, StructureStyle};

pub use edit::{Edit, apply};

pub struct Outline<'a> {
    text: &'a str,
    /// Without the empty ones.
    pub documents: Vec<Document>,
    comments: Vec<Range<usize>>,
    /// The offset of each line feed.
    line_ends: Vec<usize>,
}

pub struct Document {
    /// From the `---` before it to the `---` after it, without either.
    pub span: Range<usize>,
    root: Node,
}

struct Node {
    /// Without the anchor.
    span: Range<usize>,
    /// 0 if it has none.
    anchor: usize,
    shape: Shape,
}

enum Shape {
    Scalar(String, ScalarStyle),
    Alias(usize),
    Collection { is_flow: bool, entries: Vec<Entry> },
}

struct Entry {
    /// A key's text, or an item's index.
    name: String,
    key: Option<Node>,
    value: Node,
}

impl Entry {
    fn start(&self) -> usize {
        self.key.as_ref().unwrap_or(&self.value).span.start
    }
}

impl<'a> Outline<'a> {
    /// `values` are the text's documents from `manifests::documents`, which has limited their depth. None unless each of
    /// them is found.
    pub fn of(text: &'a str, values: &[Value]) -> Option<Self> {
        let mut reader =
            EventReader { text, events: Parser::new_from_str(text), comments: Vec::new(), scalars: HashMap::new() };
        let mut documents = Vec::<Document>::new();
        loop {
            match reader.next()? {
                (Event::DocumentStart(is_explicit, _), marker) => {
                    let start = if is_explicit {
                        marker.end
                    } else if documents.is_empty() {
                        0
                    } else {
                        marker.start
                    };
                    if let Some(previous) = documents.last_mut() {
                        previous.span.end = marker.start;
                    }
                    let first = reader.next()?;
                    documents.push(Document { span: start..text.len(), root: reader.node(first)? });
                }
                (Event::StreamEnd, _) => break,
                _ => {}
            }
        }
        documents.retain(|document| !document.root.is_null());
        let line_ends = text.match_indices('\n').map(|(at, _)| at).collect();
        (documents.len() == values.len()).then_some(Self { text, documents, comments: reader.comments, line_ends })
    }

    /// The line of a place, or of the nearest place around it that is written out.
    pub fn line(&self, document: &Document, path: &[String]) -> usize {
        let (mut node, mut offset) = (&document.root, document.root.span.start);
        for name in path {
            let Some(entry) = node.entries().iter().find(|entry| entry.name == *name) else { break };
            (node, offset) = (&entry.value, entry.start());
        }
        self.line_ends.partition_point(|end| *end < offset) + 1
    }

    fn line_start(&self, offset: usize) -> usize {
        let earlier = &self.line_ends[..self.line_ends.partition_point(|end| *end < offset)];
        earlier.last().map_or(0, |end| end + 1)
    }

    fn next_line(&self, offset: usize) -> usize {
        self.line_ends.get(self.line_ends.partition_point(|end| *end < offset)).map_or(self.text.len(), |end| end + 1)
    }

    /// The comments that start in a part of the text, as lines with the indentation of its first line.
    fn comments_in(&self, part: &Range<usize>) -> String {
        let [first, last] =
            [part.start, part.end].map(|at| self.comments.partition_point(|comment| comment.start < at));
        let line = &self.text[self.line_start(part.start)..];
        let indent = &line[..line.len() - line.trim_start_matches(' ').len()];
        self.comments[first..last]
            .iter()
            .flat_map(|comment| [indent, self.text[comment.clone()].trim_end(), "\n"])
            .collect()
    }
}

impl Node {
    fn entries(&self) -> &[Entry] {
        if let Shape::Collection { entries, .. } = &self.shape { entries } else { &[] }
    }

    fn is_null(&self) -> bool {
        matches!(&self.shape, Shape::Scalar(text, ScalarStyle::Plain) if ["", "~", "null", "Null", "NULL"].contains(&text.as_str()))
    }
}

type Located<'a> = (Event<'a>, Range<usize>);

struct EventReader<'a, P> {
    text: &'a str,
    events: P,
    comments: Vec<Range<usize>>,
    /// The anchored scalars, since an alias may be a key.
    scalars: HashMap<usize, String>,
}

impl<'a, E, P: Iterator<Item = Result<(Event<'a>, Span), E>>> EventReader<'a, P> {
    fn next(&mut self) -> Option<Located<'a>> {
        loop {
            let (event, span) = self.events.next()?.ok()?;
            let span = span.byte_range()?;
            match event {
                Event::Comment(..) => self.comments.push(span),
                Event::Anchor(..) => {}
                _ => return Some((event, span)),
            }
        }
    }

    fn node(&mut self, (event, span): Located<'a>) -> Option<Node> {
        match event {
            Event::Scalar(value, style, anchor, _) => {
                self.scalars.extend((anchor != 0).then(|| (anchor, value.to_string())));
                let end = span.start + self.text.get(span.clone())?.trim_end().len();
                Some(Node { span: span.start..end, anchor, shape: Shape::Scalar(value.into_owned(), style) })
            }
            Event::Alias(anchor) => Some(Node { span, anchor: 0, shape: Shape::Alias(anchor) }),
            Event::MappingStart(style, anchor, _) => self.collection(span.start, style, anchor, true),
            Event::SequenceStart(style, anchor, _) => self.collection(span.start, style, anchor, false),
            _ => None,
        }
    }

    fn collection(&mut self, start: usize, style: StructureStyle, anchor: usize, has_keys: bool) -> Option<Node> {
        let (is_flow, mut entries) = (style == StructureStyle::Flow, Vec::new());
        let closing = loop {
            let first = match self.next()? {
                (Event::MappingEnd | Event::SequenceEnd, span) => break span,
                first => self.node(first)?,
            };
            entries.push(if has_keys {
                self.entry(first)?
            } else {
                Entry { name: entries.len().to_string(), key: None, value: first }
            });
        };
        let span = match (entries.first(), entries.last()) {
            (Some(first), Some(last)) if !is_flow => first.start()..last.value.span.end,
            _ => start..(closing.start + 1).min(closing.end),
        };
        Some(Node { span, anchor, shape: Shape::Collection { is_flow, entries } })
    }

    fn entry(&mut self, key: Node) -> Option<Entry> {
        let name = match &key.shape {
            Shape::Scalar(text, _) => text.clone(),
            Shape::Alias(anchor) => self.scalars.get(anchor)?.clone(),
            Shape::Collection { .. } => return None,
        };
        let event = self.next()?;
        let mut value = self.node(event)?;
        // A value that is left out has no place of its own.
        if value.is_null() && !self.text[value.span.clone()].starts_with(['~', 'n', 'N']) {
            let after_colon = key.span.end + self.text[key.span.end..].find(':').map_or(0, |at| at + 1);
            value.span = after_colon..after_colon;
        }
        Some(Entry { name, key: Some(key), value })
    }
}
