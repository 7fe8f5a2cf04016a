//! Finds, reads and replaces the files of a migration.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use walkdir::{DirEntry, WalkDir};

use crate::cli::check::read_at_most;
use crate::inspect::manifests::MAX_FILE_SIZE;
use crate::migrate::Options;
use crate::migrate::migration::{Input, Migration};

/// The files that are read in a directory: manifests, and the templates that people make them from.
const EXTENSIONS: [&str; 13] = [
    "yaml",
    "yml",
    "json",
    "tpl",
    "tmpl",
    "gotmpl",
    "j2",
    "jinja",
    "tf",
    "cue",
    "jsonnet",
    "libsonnet",
    "kustomization",
];

/// A file that cannot be read or written is reported, and stops no other.
pub fn migrate(arguments: &[PathBuf], options: &Options, write: bool) -> Migration {
    let (mut inputs, mut paths, mut failures, mut seen) = (Vec::new(), Vec::new(), Vec::new(), BTreeSet::new());
    for argument in arguments {
        for (path, found) in find(argument) {
            let name = if path == Path::new("-") { "standard input".to_owned() } else { path.display().to_string() };
            // A link is followed, so that it stays a link and its file is converted once.
            let real = fs::canonicalize(&path).unwrap_or_else(|_| path.clone());
            match found.and_then(|()| read_at_most(&path, MAX_FILE_SIZE)) {
                Ok(bytes) if seen.insert(real.clone()) => {
                    inputs.push(Input { name, bytes, is_named: path == *argument });
                    paths.push(real);
                }
                Ok(_) => {}
                Err(error) => failures.push((name, format!("it cannot be read: {error}"))),
            }
        }
    }
    let mut migration = Migration::of_files(&inputs, options);
    migration.changed.retain(|change| {
        let written = if write { replace(&paths[change.input], &change.after) } else { Ok(()) };
        written.map_err(|error| failures.push((change.file.clone(), format!("it cannot be written: {error}")))).is_ok()
    });
    for (file, message) in failures {
        migration.add_unreadable(&file, message);
    }
    migration
}

/// The file itself, or the files under a directory.
fn find(argument: &Path) -> Vec<(PathBuf, io::Result<()>)> {
    if !argument.is_dir() {
        return vec![(argument.to_owned(), Ok(()))];
    }
    let is_read = |entry: &DirEntry| {
        let extension = entry.path().extension().unwrap_or(entry.file_name());
        EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)) && entry.path().is_file()
    };
    let entries =
        WalkDir::new(argument).sort_by_file_name().into_iter().filter_entry(|entry| entry.file_name() != ".git");
    entries
        .filter_map(|entry| match entry {
            Ok(entry) => is_read(&entry).then(|| (entry.into_path(), Ok(()))),
            Err(error) => Some((error.path().unwrap_or(argument).to_owned(), Err(error.into()))),
        })
        .collect()
}

/// Replaces a file in one step, so that a full disk or an interruption leaves it whole.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(text.as_bytes())?;
    file.as_file().set_permissions(fs::metadata(path)?.permissions())?;
    file.persist(path).map(drop).map_err(io::Error::from)
}
