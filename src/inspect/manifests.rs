//! Files of Kubernetes objects, read as `kubectl apply` reads them.

use serde_json::Value;
use serde_saphyr::Options;

/// Far more than the Services of a whole cluster need.
pub const MAX_FILE_SIZE: usize = 32 << 20;

pub struct Manifest {
    pub file: String,
    pub object: Value,
}

impl Manifest {
    pub fn text(&self, pointer: &str) -> &str {
        self.object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    /// The API group, which is empty for the core kinds, and the kind.
    pub fn kind(&self) -> (&str, &str) {
        (self.text("/apiVersion").rsplit_once('/').map_or("", |(group, _)| group), self.text("/kind"))
    }

    /// As in `Service data/postgres`.
    pub fn title(&self) -> String {
        let [kind, namespace, name] = ["/kind", "/metadata/namespace", "/metadata/name"].map(|at| self.text(at));
        if namespace.is_empty() { format!("{kind} {name}") } else { format!("{kind} {namespace}/{name}") }
    }
}

pub fn parse(file: &str, bytes: &[u8]) -> Result<Vec<Manifest>, String> {
    if bytes.len() > MAX_FILE_SIZE {
        return Err(format!("it is larger than {} MiB; split it", MAX_FILE_SIZE >> 20));
    }
    let text = decode(bytes).ok_or("it is not text; save it as UTF-8")?;
    // Concatenated files may each start with a byte order mark.
    let text = text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n");
    let json = serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<Vec<Value>, _>>();
    let mut pending = json.or_else(|_| yaml(&text))?;
    pending.reverse();

    let mut manifests = Vec::new();
    while let Some(mut object) = pending.pop() {
        let kind = object.get("kind").and_then(Value::as_str).map(str::to_owned);
        match (kind, object.get_mut("items").map(Value::take)) {
            (Some(kind), Some(items)) if kind.ends_with("List") => {
                pending.extend(items.as_array().into_iter().flatten().rev().cloned());
            }
            (Some(_), _) if object["apiVersion"].is_string() => {
                manifests.push(Manifest { file: file.to_owned(), object });
            }
            _ if object.is_null() => {}
            _ => {
                let number = manifests.len() + 1;
                return Err(format!("object {number} lacks apiVersion or kind; give whole Kubernetes objects"));
            }
        }
    }
    Ok(manifests)
}

/// Also accepts UTF-16, which PowerShell writes when output is redirected.
fn decode(bytes: &[u8]) -> Option<String> {
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes.to_vec()).ok(),
    };
    char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
}

fn yaml(text: &str) -> Result<Vec<Value>, String> {
    let mut options = Options::default();
    options.with_snippet = false; // the lines around an error could be a Secret's
    if let Some(budget) = &mut options.budget {
        (budget.max_documents, budget.max_nodes, budget.max_events) = (100_000, 4_000_000, 8_000_000);
    }
    serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| format!("it is not valid YAML or JSON: {error}"))
}
