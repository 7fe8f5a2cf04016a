//! Converts a set of files, and lists what the user must still do.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::Value;

use super::convert::{self, Converted, Facts};
use super::yaml::{self, Edit, Outline};
use super::{Comment, Options, leftovers};
use crate::inspect::manifests::{self, Manifest, title_of};

pub struct Input {
    pub name: String,
    pub bytes: Vec<u8>,
    /// Whether the user named the file. Otherwise it was found in a directory, and may be anything.
    pub is_named: bool,
}

#[derive(Default, Serialize)]
pub struct Migration {
    /// The converted documents.
    pub objects: Vec<Value>,
    /// What has no equivalent, or could not be converted.
    pub unsupported: Vec<Remark>,
    /// What `check` finds wrong with the result.
    pub problems: Vec<Remark>,
    /// What must be done besides applying the objects.
    pub notes: Vec<Remark>,
    pub unreadable: Vec<Remark>,
    pub changed: Vec<Change>,
    /// The converted documents as YAML, with their comments.
    #[serde(skip)]
    pub texts: Vec<String>,
    /// All documents after the conversion, and whether it has changed each.
    #[serde(skip)]
    pub(super) results: Vec<(Manifest, bool)>,
    /// The titles of the Ingresses.
    #[serde(skip)]
    pub(super) moved_from_nginx: BTreeSet<String>,
}

#[derive(Default, Serialize)]
pub struct Remark {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub file: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<usize>,
    pub object: String,
    pub message: String,
}

#[derive(Serialize)]
pub struct Change {
    pub file: String,
    /// Its position among the inputs.
    #[serde(skip)]
    pub input: usize,
    #[serde(skip)]
    pub before: String,
    #[serde(skip)]
    pub after: String,
}

const BYTE_ORDER_MARK: char = '\u{feff}';

/// A file that is YAML or JSON.
struct File<'a> {
    index: usize,
    input: &'a Input,
    text: String,
    documents: Vec<Value>,
}

impl Migration {
    pub fn of_files(inputs: &[Input], options: &Options) -> Self {
        let (mut migration, mut files, mut others) = (Self::default(), Vec::new(), Vec::new());
        for (index, input) in inputs.iter().enumerate() {
            match manifests::text_of(&input.bytes).map(|text| (manifests::documents(&text), text)) {
                Ok((Ok(documents), text)) => files.push(File { index, input, text, documents }),
                Ok((Err(cause), text)) => others.push((input, text, cause)),
                Err(_) if !input.is_named && input.bytes.starts_with(b"\0GITCRYPT") => {
                    let message =
                        "it is encrypted with git-crypt, so it was not read; unlock it if it has routes".to_owned();
                    migration.notes.push(Remark { file: input.name.clone(), message, ..Remark::default() });
                }
                Err(message) => migration.add_unreadable(&input.name, message),
            }
        }
        let facts = Facts::of(files.iter().flat_map(|file| &file.documents), options);
        for file in &files {
            migration.add_file(file, &facts, options.in_place);
        }
        for (input, text, cause) in others {
            migration.add_template(input, &text, cause, &facts);
        }
        migration.add_needs(&facts);
        migration
    }

    pub fn of_objects(objects: &[Value], options: &Options) -> Self {
        let (mut migration, facts) = (Self::default(), Facts::of(objects, options));
        for object in objects {
            let converted = convert::document(object, &facts);
            migration.add_results("", object, &converted);
            let Converted { documents, comments, .. } = converted;
            for comment in comments {
                migration.add_comment("", None, comment);
            }
            migration.add_documents(&documents.unwrap_or_default(), None);
        }
        migration.add_needs(&facts);
        migration
    }

    pub fn add_unreadable(&mut self, file: &str, message: String) {
        self.unreadable.push(Remark { file: file.to_owned(), message, ..Remark::default() });
    }

    fn add_comment(&mut self, file: &str, line: Option<usize>, comment: Comment) {
        let Comment { is_unsupported, inner_line, object, message, .. } = comment;
        let remark = Remark { file: file.to_owned(), line: line.map(|line| line + inner_line), object, message };
        if is_unsupported { self.unsupported.push(remark) } else { self.notes.push(remark) }
    }

    fn add_needs(&mut self, facts: &Facts) {
        let notes = facts.unmet_needs().map(|(object, message)| Remark { object, message, ..Remark::default() });
        self.notes.extend(notes);
        self.moved_from_nginx.clone_from(&facts.needs.moved_from_nginx);
    }

    fn add_results(&mut self, file: &str, old: &Value, Converted { documents, apart, .. }: &Converted) {
        let all = documents.as_deref().unwrap_or(std::slice::from_ref(old)).iter().chain(apart);
        let result = |object: &Value| (Manifest { file: file.to_owned(), object: object.clone() }, documents.is_some());
        self.results.extend(all.flat_map(items_of).filter(|object| object["kind"].is_string()).map(result));
        self.add_documents(apart, None);
    }

    /// `text` has all of the documents, in the user's own layout.
    fn add_documents(&mut self, documents: &[Value], text: Option<String>) {
        let flattened: Vec<_> = documents.iter().flat_map(items_of).cloned().collect();
        match text {
            Some(text) => self.texts.push(text),
            None => self.texts.extend(flattened.iter().filter_map(|object| serde_saphyr::to_string(object).ok())),
        }
        self.objects.extend(flattened);
    }

    fn add_file(&mut self, file: &File, facts: &Facts, in_place: bool) {
        let converted: Vec<_> = file.documents.iter().map(|document| convert::document(document, facts)).collect();
        for (old, converted) in file.documents.iter().zip(&converted) {
            self.add_results(&file.input.name, old, converted);
        }
        if converted.iter().all(|one| one.documents.is_none() && one.comments.is_empty()) {
            return;
        }
        let (name, text) = (&file.input.name, file.text.trim_start_matches(BYTE_ORDER_MARK));
        let outline = Outline::of(text, &file.documents);
        let mut all_edits = Vec::<Edit>::new();
        for (index, (old, Converted { documents, comments, .. })) in file.documents.iter().zip(converted).enumerate() {
            let place = outline.as_ref().map(|outline| (outline, &outline.documents[index]));
            let line = |path: &[String]| place.map(|(outline, document)| outline.line(document, path));
            for comment in comments {
                self.add_comment(name, line(&comment.path), comment);
            }
            let Some(new) = documents else { continue };
            let edits = place.and_then(|(outline, document)| outline.edits(document, old, &new));
            let obstacle = match &edits {
                _ if old["sops"]["mac"].is_string() => {
                    Some("it is encrypted with SOPS; migrate it while it is decrypted")
                }
                _ if file.input.bytes != file.text.as_bytes() => Some("it is UTF-16; save it as UTF-8"),
                None => {
                    Some("it cannot be edited in place; run migrate without --write and --diff, and copy the result")
                }
                Some(_) => None,
            };
            let edited =
                place.zip(edits.as_ref()).and_then(|((_, it), edits)| yaml::apply(text, it.span.clone(), edits));
            self.add_documents(&new, edited.filter(|text| !text.trim_start().starts_with('{')));
            match obstacle {
                None => all_edits.extend(edits.into_iter().flatten()),
                Some(message) if in_place => {
                    let object = if old["kind"].is_string() { title_of(old) } else { String::new() };
                    self.unsupported.push(Remark {
                        file: name.clone(),
                        line: line(&[]),
                        object,
                        message: message.to_owned(),
                    });
                }
                Some(_) => {}
            }
        }
        if let Some(after) = yaml::apply(text, 0..text.len(), &all_edits).filter(|after| after != text) {
            let after = file.text[..file.text.len() - text.len()].to_owned() + &after;
            self.changed.push(Change { file: name.clone(), input: file.index, before: file.text.clone(), after });
        }
    }

    /// For a text that is not YAML. `cause` says why not.
    fn add_template(&mut self, input: &Input, text: &str, cause: String, facts: &Facts) {
        // An ACME solver names ingress-nginx's class too, and must keep it.
        let (count, classes) =
            (self.unsupported.len(), if text.contains("http01") { &facts.official } else { &facts.moving });
        for (line, number) in text.lines().zip(1..) {
            let remark =
                |message| Remark { file: input.name.clone(), line: Some(number), message, ..Remark::default() };
            self.unsupported.extend(leftovers::in_line(line, classes).into_iter().map(remark));
        }
        let is_template = text.contains("{{") || text.contains("{%");
        let is_meant_as_yaml = [".yaml", ".yml"].iter().any(|end| input.name.to_ascii_lowercase().ends_with(end));
        if !is_template && (input.is_named || is_meant_as_yaml && self.unsupported.len() > count) {
            self.add_unreadable(&input.name, cause);
        }
    }
}

fn items_of(document: &Value) -> &[Value] {
    let is_list = manifests::kind_of(document).1.ends_with("List");
    document["items"].as_array().filter(|_| is_list).map_or(std::slice::from_ref(document), Vec::as_slice)
}
