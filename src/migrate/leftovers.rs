//! Advice for the official operator's settings in text that cannot be converted, such as a template.

use crate::crd::names;
use crate::inspect::official::{self, FORWARD, OfficialClasses, POD_LABELS, PREFIX};

pub const SELECTOR_ADVICE: &str = "it selects the official operator's pods; tailport's pods are in tailport's namespace, with the \
                                   labels app.kubernetes.io/name: tailport and tailport.dev/group: <group>";
pub const CLASS_ADVICE: &str =
    "in tailport, only a ProxyGroup has a class; set tailport.dev/proxy-group to a group with this class";

/// What to write in place of each setting in one line.
pub fn in_line(line: &str, classes: &OfficialClasses) -> Vec<String> {
    if line.trim_start().starts_with('#') {
        return Vec::new();
    }
    let mut advice: Vec<_> = official::names_in(line).map(for_name).collect();
    let words: Vec<_> = line
        .split(|c: char| !c.is_ascii_alphanumeric() && !"-_./".contains(c))
        .map(|word| word.trim_start_matches('-'))
        .filter(|word| !word.is_empty())
        .collect();
    // The class may stand later in the line, as a template's default.
    let field =
        words.iter().enumerate().find_map(|(at, word)| Some((at, official::class_field(word, *word == "className")?)));
    advice.extend(field.and_then(|(at, class)| {
        let theirs = words[at + 1..].iter().find(|word| classes.has(class, word))?;
        Some(format!("write the class {} in place of {theirs}", class.ours()))
    }));
    advice
}

fn for_name(name: &str) -> String {
    let ours = match name {
        "expose" | "hostname" | "tags" | "proxy-group" | "funnel" | "v1alpha1" => format!("{}{name}", names::PREFIX),
        "tailnet-ip" | "tailnet-fqdn" | "ts-tailnet-target-ip" => {
            format!("{}, on a ClusterIP Service that lists its ports,", names::TAILNET_TARGET)
        }
        "http-redirect" => format!("{}: redirect", names::HTTP),
        "http-endpoint" => format!("{}: serve", names::HTTP),
        "ts-ingress" => names::INGRESS_CONTROLLER.to_owned(),
        "proxy-class" => return format!("{PREFIX}{name}: {CLASS_ADVICE}"),
        FORWARD => names::IN_CLUSTER.to_owned(),
        _ if POD_LABELS.contains(&name) => return SELECTOR_ADVICE.to_owned(),
        _ => return format!("{PREFIX}{name} has no equivalent; remove it"),
    };
    format!("write {ours} in place of {PREFIX}{name}")
}
