//! Reads manifest files, as `helm template`, Kustomize and `kubectl get` print them.

#[cfg(test)]
mod tests;
mod yaml;

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use kube::ResourceExt;
use serde_json::Value;

use self::yaml::Node;
use super::output::printable;
use crate::{
    crd::{InvalidManifest, PulseSubscription, PulseWorkerPool},
    worker::Secrets,
};

/// Of one resource.
const MOST_PROBLEMS: usize = 100;

/// The subscriptions, pools and Secrets of some files. Other kinds are passed over.
#[derive(Default)]
pub struct Manifests {
    pub subscriptions: Vec<Declared<PulseSubscription>>,
    pub pools: Vec<Declared<PulseWorkerPool>>,
    secrets: BTreeMap<Option<String>, Secrets>,
    problems: Vec<Problem>,
}

pub struct Declared<R> {
    pub file: String,
    pub line: u64,
    pub resource: R,
}

#[derive(Debug, PartialEq, serde::Serialize)]
pub struct Problem {
    pub file: String,
    pub line: Option<u64>,
    pub field: Option<String>,
    pub message: String,
}

impl std::fmt::Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        let field = self.field.as_ref().map(|field| format!(" {field}:")).unwrap_or_default();
        f.write_str(&printable(&format!("{}{line}:{field} {}", self.file, self.message)))
    }
}

/// Everything that is wrong with the files, one problem a line.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))]
pub struct Problems(pub Vec<Problem>);

fn read_text(input: impl Read) -> io::Result<String> {
    const MOST_MIB: u64 = 16;
    let mut bounded = input.take((MOST_MIB << 20) + 1);
    let text = io::read_to_string(&mut bounded);
    if bounded.limit() == 0 {
        return Err(io::Error::other(format!("it is larger than {MOST_MIB} MiB; split it")));
    }
    text
}

impl Manifests {
    /// Each path is a file, a folder of `.yaml`, `.yml` and `.json` files, or `-`. Finding no
    /// subscription and no pool is a problem too.
    pub fn read(paths: &[PathBuf]) -> Result<Self, Problems> {
        let mut manifests = Self::default();
        for path in paths {
            if let Err(error) = manifests.add_path(path) {
                manifests.refuse(&path.display().to_string(), None, error);
            }
        }
        manifests.refuse_repeats();
        let is_empty = manifests.subscriptions.is_empty() && manifests.pools.is_empty();
        if is_empty && manifests.problems.is_empty() {
            let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
            manifests.refuse(&names.join(", "), None, "there is no PulseSubscription here");
        }
        if manifests.problems.is_empty() {
            Ok(manifests)
        } else {
            Err(Problems(manifests.problems))
        }
    }

    /// The Secrets that a resource sees: those of its namespace, and those that name none.
    pub fn secrets(&self, resource: &PulseSubscription) -> Secrets {
        let namespace = resource.namespace().or_else(|| Some("default".into()));
        let visible = [None, namespace].into_iter().filter_map(|it| self.secrets.get(&it));
        Secrets(visible.flat_map(|secrets| secrets.0.clone()).collect())
    }

    fn refuse(&mut self, file: &str, line: Option<u64>, message: impl ToString) {
        let (file, message) = (file.into(), message.to_string());
        self.problems.push(Problem { file, line, field: None, message });
    }

    fn refuse_field(&mut self, file: &str, document: &Node, field: &str, message: &str) {
        let line = Some(document.line_of(field));
        let (file, field, message) = (file.into(), Some(field.into()), message.into());
        self.problems.push(Problem { file, line, field, message });
    }

    fn add_path(&mut self, path: &Path) -> io::Result<()> {
        if path == "-" {
            self.add_text("standard input", read_text(io::stdin()));
        } else if path.is_dir() {
            let files = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
            let mut files = files.collect::<io::Result<Vec<_>>>()?;
            files.retain(|file| {
                let hidden =
                    file.file_name().is_some_and(|it| it.to_string_lossy().starts_with('.'));
                let extension = file.extension().unwrap_or_default().to_ascii_lowercase();
                !hidden
                    && file.is_file()
                    && ["yaml", "yml", "json"].iter().any(|it| extension == *it)
            });
            files.sort();
            files.iter().try_for_each(|file| self.add_path(file))?;
        } else {
            self.add_text(&path.display().to_string(), fs::File::open(path).and_then(read_text));
        }
        Ok(())
    }

    fn add_text(&mut self, file: &str, text: io::Result<String>) {
        match text.map(|text| yaml::parse(&text)) {
            Ok(Ok(documents)) => documents.iter().for_each(|it| self.add_document(file, it)),
            Ok(Err(error)) => self.refuse(file, error.location().map(|it| it.line()), error),
            Err(error) => self.refuse(file, None, error),
        }
    }

    fn add_document(&mut self, file: &str, document: &Node) {
        let (kind, version) = (document.text("kind"), document.text("apiVersion"));
        if kind.ends_with("List") {
            document.items("items").iter().for_each(|item| self.add_document(file, item));
        } else if (kind, version) == ("Secret", "v1") {
            self.add_secret(file, document);
        } else if kind == "PulseWorkerPool" {
            let pool = self.declared(file, document, PulseWorkerPool::from_manifest);
            self.pools.extend(pool);
        // Either is enough, so that a slip in the other is refused and not passed over.
        } else if kind == "PulseSubscription" || version.starts_with("pulse-operator.dev") {
            let subscription = self.declared(file, document, PulseSubscription::from_manifest);
            self.subscriptions.extend(subscription);
        }
    }

    fn declared<R>(
        &mut self,
        file: &str,
        document: &Node,
        read: fn(Value) -> Result<R, InvalidManifest>,
    ) -> Option<Declared<R>> {
        let first_problem = self.problems.len();
        for (line, name) in document.repeated_keys() {
            self.refuse(file, Some(line), format!("the field {name} is given twice"));
        }
        let resource = read(document.value());
        // Finding a line takes a walk through the document.
        for problem in
            resource.as_ref().err().iter().flat_map(|it| &it.problems).take(MOST_PROBLEMS)
        {
            let (field, message) = problem.split_once(": ").unwrap_or(("spec", problem));
            self.refuse_field(file, document, field, message);
        }
        self.problems[first_problem..].sort_by_key(|problem| problem.line);
        Some(Declared { file: file.into(), line: document.line, resource: resource.ok()? })
    }

    /// A Secret that cannot be read may be sealed or another program's, so it is left for
    /// whatever needs it to miss.
    fn add_secret(&mut self, file: &str, document: &Node) {
        let secret = document.value();
        let entries = |part: &str| secret[part].as_object().into_iter().flatten();
        let mut data = BTreeMap::new();
        for (key, value) in entries("data") {
            let encoded = value.as_str().unwrap_or_default().replace(['\r', '\n'], "");
            match BASE64_STANDARD.decode(encoded) {
                Ok(bytes) => _ = data.insert(key.clone(), bytes),
                Err(_) => tracing::warn!(
                    "{}:{}: data.{}: is not base64, so this key of the Secret is left out",
                    printable(file),
                    document.line_of(&format!("data.{key}")),
                    printable(key),
                ),
            }
        }
        for (key, value) in entries("stringData") {
            let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
            data.insert(key.clone(), text.into_bytes());
        }
        if let Value::String(name) = &secret["metadata"]["name"] {
            let namespace = secret["metadata"]["namespace"].as_str().map(Into::into);
            self.secrets.entry(namespace).or_default().0.insert(name.clone(), data);
        }
    }

    /// In a cluster the second of one name would replace the first, and the second for one
    /// subscription would stall.
    fn refuse_repeats(&mut self) {
        let (mut names, mut pairs) = (HashMap::new(), HashMap::new());
        for Declared { file, line, resource } in &self.subscriptions {
            let (namespace, mongodb) = (resource.namespace(), &resource.spec.mongodb);
            let secret = (&mongodb.secret_ref.name, &mongodb.secret_ref.key);
            let place = (namespace.clone(), secret, &mongodb.database, &mongodb.collection_prefix);
            let here = format!("{file}:{line}");
            let name = names.insert((namespace, resource.name_any()), here.clone());
            let pair = pairs.insert((place, resource.spec.key()), here);
            let (field, message) = match (name, pair) {
                (Some(other), _) => {
                    ("metadata.name", format!("is also the name of the resource at {other}"))
                }
                (_, Some(other)) => {
                    ("spec.topic", format!("the resource at {other} has the same group and topic"))
                }
                _ => continue,
            };
            let (file, line, field) = (file.clone(), Some(*line), Some(field.into()));
            self.problems.push(Problem { file, line, field, message });
        }
        names.clear();
        for Declared { file, line, resource } in &self.pools {
            let name = (resource.namespace(), resource.name_any());
            if let Some(other) = names.insert(name, format!("{file}:{line}")) {
                let (file, line, field) = (file.clone(), Some(*line), Some("metadata.name".into()));
                let message = format!("is also the name of the pool at {other}");
                self.problems.push(Problem { file, line, field, message });
            }
        }
    }
}
