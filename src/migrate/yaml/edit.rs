//! Finds the smallest changes to a document's text that give it a new value. Comments, order and layout stay.

use std::collections::HashMap;
use std::ops::Range;

use serde_json::{Map, Value};
use serde_saphyr::granit_parser::ScalarStyle;

use super::{Document, Entry, Node, Outline, Shape, render};
use crate::inspect::manifests;

const MERGE_KEY: &str = "<<";

pub struct Edit {
    span: Range<usize>,
    /// With line feeds, whatever the file's line ends are.
    text: String,
}

/// A part of a text after the edits inside it, which are in order. None if two of them overlap.
pub fn apply(text: &str, part: Range<usize>, edits: &[Edit]) -> Option<String> {
    let line_end = if text.split_once('\n').is_some_and(|(first, _)| first.ends_with('\r')) { "\r\n" } else { "\n" };
    let (mut result, mut done) = (String::new(), part.start);
    for edit in edits {
        result += text.get(done..edit.span.start)?;
        // An earlier edit may have removed a last line that had no line end.
        let is_ended = edit.span.start == text.len() && result.ends_with('\n') && !text.ends_with('\n');
        result += &edit.text.strip_prefix('\n').filter(|_| is_ended).unwrap_or(&edit.text).replace('\n', line_end);
        done = edit.span.end;
    }
    Some(result + text.get(done..part.end)?)
}

impl Outline<'_> {
    /// The edits that turn a document into the `new` ones. None unless the edited text reads back as exactly those.
    pub fn edits(&self, document: &Document, old: &Value, new: &[Value]) -> Option<Vec<Edit>> {
        let mut editor = Editor { outline: self, text: self.text, anchors: HashMap::new(), edits: Vec::new() };
        let root = &document.root;
        match new.first() {
            Some(first) => editor.node(root, None, old, first),
            None if quoting(root.entries()) == ScalarStyle::DoubleQuoted => return None, // JSON has no comments
            None => editor.comment_out(root),
        }
        for added in new.iter().skip(1) {
            let text = if quoting(root.entries()) == ScalarStyle::DoubleQuoted {
                serde_json::to_string_pretty(added).ok()? + "\n"
            } else {
                format!("---\n{}", serde_saphyr::to_string(added).ok()?)
            };
            editor.add_lines(root.span.end, &text);
        }
        let mut edits = editor.edits;
        edits.sort_by_key(|edit| (edit.span.start, edit.span.end));
        (manifests::documents(&apply(self.text, document.span.clone(), &edits)?).ok()? == new).then_some(edits)
    }
}

/// What becomes of an entry: its name, and its old and new values. None if it is deleted.
type Fate<'a> = Option<(&'a str, &'a Value, &'a Value)>;

struct Editor<'a> {
    outline: &'a Outline<'a>,
    text: &'a str,
    /// The new values of the anchors that remain.
    anchors: HashMap<usize, Value>,
    edits: Vec<Edit>,
}

impl Editor<'_> {
    /// The comments in the span move to the next line.
    fn replace(&mut self, span: Range<usize>, text: impl Into<String>) {
        let comments = self.outline.comments_in(&span);
        if !comments.is_empty() {
            self.add_lines(span.end, &comments);
        }
        self.edits.push(Edit { span, text: text.into() });
    }

    /// Adds whole lines after the line of `offset`.
    fn add_lines(&mut self, offset: usize, lines: &str) {
        let at = self.outline.next_line(offset);
        let is_line_start = self.text[..at].ends_with('\n');
        self.replace(at..at, if is_line_start { lines.to_owned() } else { format!("\n{}", lines.trim_end()) });
    }

    fn comment_out(&mut self, root: &Node) {
        let mut at = self.outline.line_start(root.span.start);
        while at < root.span.end {
            self.replace(at..at, "# ");
            at = self.outline.next_line(at);
        }
    }

    fn node(&mut self, node: &Node, key: Option<&Node>, old: &Value, new: &Value) {
        let is_edited = match (&node.shape, old, new) {
            (Shape::Alias(anchor), ..) => self.anchors.get(anchor) == Some(new),
            (Shape::Collection { is_flow, entries }, Value::Object(old), Value::Object(new)) => {
                self.mapping(entries, *is_flow, old, new)
            }
            (Shape::Collection { is_flow, entries }, Value::Array(old), Value::Array(new)) => {
                self.sequence(entries, *is_flow, old, new)
            }
            _ if old == new => true,
            (Shape::Scalar(_, ScalarStyle::Literal), Value::String(old), Value::String(new)) => {
                self.literal(node, old, new).is_some()
            }
            (Shape::Scalar(_, style), ..) if !node.span.is_empty() && !is_block(*style) => {
                self.replace(node.span.clone(), render::flow(new, *style));
                true
            }
            _ => false,
        };
        if is_edited {
            self.anchors.extend((node.anchor != 0).then(|| (node.anchor, new.clone())));
            return;
        }
        match key {
            Some(key) => {
                let style = if let Shape::Scalar(_, style) = key.shape { style } else { ScalarStyle::Plain };
                self.replace(key.span.end..node.span.end, format!(": {}", render::flow(new, style)));
            }
            None => self.replace(node.span.clone(), render::flow(new, ScalarStyle::Plain)),
        }
    }

    /// Replaces the lines of a `|` string.
    fn literal(&mut self, node: &Node, old: &str, new: &str) -> Option<()> {
        let start = node.span.start + self.text[node.span.clone()].find(old.trim_start().lines().next()?)?;
        let indent = " ".repeat(start - self.outline.line_start(start));
        let lines = new.trim().lines().map(|line| if line.is_empty() { String::new() } else { indent.clone() + line });
        self.replace(start..node.span.end, lines.collect::<Vec<_>>().join("\n").trim_start());
        Some(())
    }

    /// Returns false, and edits nothing, if the mapping must be replaced whole.
    fn mapping(
        &mut self,
        entries: &[Entry],
        is_flow: bool,
        old: &Map<String, Value>,
        new: &Map<String, Value>,
    ) -> bool {
        let inherited = self.inherited(entries);
        let is_written = |key: &str| entries.iter().any(|entry| entry.name == key);
        let mut added: Vec<_> =
            new.iter().filter(|(key, value)| !is_written(key) && inherited.get(*key) != Some(value)).collect();
        let fates: Vec<Fate> = (entries.iter().map(|entry| {
            let name = entry.name.as_str();
            let Some(old) = old.get(name) else { return Some((name, &Value::Null, &Value::Null)) };
            let successor = new.get(name).map(|value| (name, value)).or_else(|| {
                let last_part = |key: &'_ str| key.split_once('/').map(|(_, rest)| rest.to_owned());
                let by_name =
                    added.iter().position(|(key, _)| last_part(key).is_some_and(|part| Some(part) == last_part(name)));
                let (key, value) = added.remove(by_name.or_else(|| added.iter().position(|(_, value)| *value == old))?);
                Some((key.as_str(), value))
            });
            successor.map(|(name, new)| (name, old, new))
        }))
        .collect();
        if new.is_empty() || !self.entries(entries, is_flow, &fates, !added.is_empty()) {
            return entries.is_empty() && new.is_empty();
        }
        let Some((first, last)) = entries.first().zip(entries.last()) else { return false };
        let (end, indent) = (last.value.span.end, first.start() - self.outline.line_start(first.start()));
        for (key, value) in added {
            if is_flow {
                self.replace(end..end, format!(", {}", render::flow_entry(key, value, quoting(entries))));
            } else {
                self.add_lines(end, &render::block_entry(key, value, indent));
            }
        }
        true
    }

    /// What a merge key brings into a mapping, after the edits so far.
    fn inherited(&self, entries: &[Entry]) -> Map<String, Value> {
        let merged = entries.iter().filter(|entry| entry.name == MERGE_KEY).map(|entry| &entry.value);
        let aliases = merged.flat_map(|node| [node].into_iter().chain(node.entries().iter().map(|entry| &entry.value)));
        let value_of =
            |node: &Node| if let Shape::Alias(anchor) = node.shape { self.anchors.get(&anchor) } else { None };
        aliases.rev().filter_map(|node| value_of(node)?.as_object().cloned()).flatten().collect()
    }

    fn sequence(&mut self, entries: &[Entry], is_flow: bool, old: &[Value], new: &[Value]) -> bool {
        let (mut rest, mut surplus) = (new.iter().peekable(), old.len().saturating_sub(new.len()));
        let mut fates: Vec<Fate> = Vec::new();
        for (index, (entry, item)) in entries.iter().zip(old).enumerate() {
            let mut later = old.iter().skip(index + 1).take(surplus);
            let is_deleted =
                rest.peek().is_none_or(|next| later.any(|other| likeness(other, next) > likeness(item, next)));
            surplus = surplus.saturating_sub(is_deleted.into());
            fates.push(rest.next_if(|_| !is_deleted).map(|next| (entry.name.as_str(), item, next)));
        }
        new.len() <= old.len() && (old.is_empty() || self.entries(entries, is_flow, &fates, false))
    }

    /// Edits, renames and deletes the entries that are there.
    fn entries(&mut self, entries: &[Entry], is_flow: bool, fates: &[Fate], has_additions: bool) -> bool {
        let last_kept = fates.iter().rposition(Option::is_some);
        if last_kept.is_none() && (is_flow || !has_additions) {
            return false;
        }
        for (index, (entry, fate)) in entries.iter().zip(fates).enumerate() {
            let Some((name, old, new)) = fate else {
                let (start, end) = (entry.start(), entry.value.span.end);
                let next = entries.get(index + 1).filter(|_| Some(index) < last_kept).map(Entry::start);
                let shares_line =
                    entry.key.is_some() && !self.text[self.outline.line_start(start)..start].trim().is_empty();
                match next {
                    Some(next) if is_flow || shares_line => self.replace(start..next, ""),
                    None if is_flow => self.replace(entries[index - 1].value.span.end..end, ""),
                    _ => self.delete_lines(start..end),
                }
                continue;
            };
            if let Some(key @ Node { shape: Shape::Scalar(_, style), .. }) = &entry.key {
                self.anchors.extend((key.anchor != 0).then(|| (key.anchor, Value::from(*name))));
                if *name != entry.name {
                    self.replace(key.span.clone(), render::string(name, *style));
                }
            }
            if entry.name != MERGE_KEY {
                self.node(&entry.value, entry.key.as_ref(), old, new);
            }
        }
        true
    }

    /// The comments in those lines stay.
    fn delete_lines(&mut self, span: Range<usize>) {
        let lines = self.outline.line_start(span.start)..self.outline.next_line(span.end);
        self.edits.push(Edit { text: self.outline.comments_in(&lines), span: lines });
    }
}

/// How alike two items of a list are.
fn likeness(one: &Value, other: &Value) -> usize {
    match one.as_object() {
        _ if one == other => usize::MAX,
        Some(fields) => fields.iter().filter(|(key, value)| other.get(key) == Some(value)).count(),
        None => 0,
    }
}

fn is_block(style: ScalarStyle) -> bool {
    [ScalarStyle::Literal, ScalarStyle::Folded].contains(&style)
}

/// A mapping whose first key has double quotes may be JSON, so new entries get them too.
fn quoting(entries: &[Entry]) -> ScalarStyle {
    match entries.first().and_then(|entry| entry.key.as_ref()).map(|key| &key.shape) {
        Some(Shape::Scalar(_, ScalarStyle::DoubleQuoted)) => ScalarStyle::DoubleQuoted,
        _ => ScalarStyle::Plain,
    }
}
