//! Checks a manifest as the API server would, for `pulse worker -f` and `pulse validate`.
//!
//! Bounds, patterns and field names are read from the CRD's own schema, so the two cannot disagree.

use std::collections::HashMap;
use std::sync::LazyLock;

use kube::api::ObjectMeta;
use parking_lot::Mutex;
use regex_lite::Regex;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    PulseResource, PulseSubscription, PulseSubscriptionSpec, PulseWorkerPool,
    definition::{pool_schema, subscription_schema},
    rules,
    spec::OBJECT_NAME,
};

/// Everything that is wrong with a manifest, each problem starting with its field.
#[derive(Debug, thiserror::Error)]
#[error("{}", problems.join("; "))]
pub struct InvalidManifest {
    pub problems: Vec<String>,
}

fn verdict(problems: Vec<String>) -> Result<(), InvalidManifest> {
    if problems.is_empty() { Ok(()) } else { Err(InvalidManifest { problems }) }
}

impl PulseSubscription {
    /// Reads and validates a manifest, refusing unknown fields. Any `status` in it is ignored.
    ///
    /// Plain deserialization lets unknown fields pass, because the CRD is upgraded before the operator.
    pub fn from_manifest(manifest: Value) -> Result<Self, InvalidManifest> {
        let (metadata, spec) = read::<Self, _>(manifest, subscription_schema())?;
        PulseSubscriptionSpec::validate(&spec)?;
        Ok(Self { metadata, spec, status: None })
    }
}

impl PulseWorkerPool {
    /// As [`PulseSubscription::from_manifest`].
    pub fn from_manifest(manifest: Value) -> Result<Self, InvalidManifest> {
        let (metadata, spec): (_, Option<_>) = read::<Self, _>(manifest, pool_schema())?;
        Ok(Self { metadata, spec: spec.unwrap_or_default(), status: None })
    }
}

fn read<R: PulseResource, Spec: DeserializeOwned>(
    mut manifest: Value,
    schema: &Value,
) -> Result<(ObjectMeta, Spec), InvalidManifest> {
    let mut problems = Vec::new();
    for (field, expected) in [("apiVersion", R::api_version(&())), ("kind", R::kind(&()))] {
        if manifest[field] != *expected {
            problems.push(format!("{field}: must be {expected}"));
        }
    }
    match manifest["metadata"]["name"].as_str() {
        None | Some("") => problems.push("metadata.name: is required".into()),
        Some(name) if name.len() > rules::MAX_NAME_LENGTH => {
            problems.push(rules::NAME_TOO_LONG.into())
        }
        Some(name) if !matches(OBJECT_NAME, name) => {
            problems.push(format!("metadata.name: must match {OBJECT_NAME}"))
        }
        Some(_) => {}
    }
    let mut metadata = Value::Null;
    if let Value::Object(fields) = &mut manifest {
        metadata = fields.shift_remove("metadata").unwrap_or_default();
        fields.retain(|field, _| !["apiVersion", "kind", "status"].contains(&field.as_str()));
    }
    check(schema, &mut manifest, "", &mut problems);
    verdict(problems)?;

    let unreadable =
        |part: &str, error| InvalidManifest { problems: vec![format!("{part}: {error}")] };
    Ok((
        serde_json::from_value(metadata).map_err(|error| unreadable("metadata", error))?,
        serde_json::from_value(manifest["spec"].take())
            .map_err(|error| unreadable("spec", error))?,
    ))
}

impl PulseSubscriptionSpec {
    /// Applies the schema's bounds, the CEL rules, and the rules that CEL cannot express.
    pub fn validate(&self) -> Result<(), InvalidManifest> {
        let mut problems = Vec::new();
        check(
            &subscription_schema()["properties"]["spec"],
            &mut json!(self),
            "spec",
            &mut problems,
        );
        static RULES: LazyLock<Vec<rules::Rule>> = LazyLock::new(rules::of_subscriptions);
        let broken = RULES.iter().filter(|rule| rule.holds.is_some_and(|holds| !holds(self)));
        problems.extend(broken.map(|rule| format!("{}: {}", rule.path, rule.message)));
        verdict(problems)?;
        let runtime =
            [self.declared_settings().validate(), self.worker_config(None, false).validate()];
        verdict(
            runtime
                .into_iter()
                .filter_map(Result::err)
                .map(|invalid| format!("spec.{invalid}"))
                .collect(),
        )
    }
}

/// Checks `value` against `schema`, and normalises it as the API server does: a null field is an
/// absent one, and `3.0` is an integer. No message repeats a text value, which may be a credential.
fn check(schema: &Value, value: &mut Value, path: &str, problems: &mut Vec<String>) {
    let kind = schema["type"].as_str().unwrap_or_default();
    if let Some(whole) =
        value.as_f64().filter(|number| kind == "integer" && value.is_f64() && number.fract() == 0.0)
    {
        *value = json!(whole as i64);
    }
    let mut refuse = |problem: String| {
        problems.push(format!("{}: {problem}", if path.is_empty() { "manifest" } else { path }))
    };
    let mut bound = |size: f64, least: &str, most: &str, unit: &str| {
        if schema[least].as_f64().is_some_and(|least| size < least) {
            refuse(format!("must be at least {}{unit}", schema[least]));
        }
        if schema[most].as_f64().is_some_and(|most| size > most) {
            refuse(format!("must be at most {}{unit}", schema[most]));
        }
    };
    match (kind, value) {
        ("boolean", Value::Bool(_)) => {}
        ("integer" | "number", Value::Number(number)) if kind == "number" || !number.is_f64() => {
            bound(number.as_f64().unwrap_or_default(), "minimum", "maximum", "");
        }
        ("string", Value::String(text)) => {
            bound(text.chars().count() as f64, "minLength", "maxLength", " characters long");
            if schema["enum"]
                .as_array()
                .is_some_and(|choices| choices.iter().all(|choice| choice != text.as_str()))
            {
                refuse(format!("must be one of {}", schema["enum"]));
            }
            if let Some(pattern) =
                schema["pattern"].as_str().filter(|pattern| !matches(pattern, text))
            {
                refuse(format!("must match {pattern}"));
            }
        }
        ("array", Value::Array(items)) => {
            bound(items.len() as f64, "minItems", "maxItems", " items long");
            for (index, item) in items.iter_mut().enumerate() {
                check(&schema["items"], item, &format!("{path}[{index}]"), problems);
            }
        }
        ("object", Value::Object(fields)) => {
            let Some(known) = schema["properties"].as_object() else { return };
            let path_of = |field: &str| {
                format!("{path}.{}", field.escape_debug()).trim_start_matches('.').to_owned()
            };
            fields.retain(|field, value| !value.is_null() || !known.contains_key(field));
            let required =
                schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
            let missing = required.filter(|field| !fields.contains_key(*field));
            problems.extend(missing.map(|field| format!("{}: is required", path_of(field))));
            for (field, value) in fields {
                if let Some(schema) = known.get(field) {
                    check(schema, value, &path_of(field), problems);
                } else {
                    let names = known.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
                    problems.push(format!(
                        "{}: unknown field (the known ones are {names})",
                        path_of(field)
                    ));
                }
            }
        }
        _ => refuse(format!("must be of type {kind}")),
    }
}

fn matches(pattern: &str, text: &str) -> bool {
    static COMPILED: LazyLock<Mutex<HashMap<String, Option<Regex>>>> =
        LazyLock::new(Mutex::default);
    let mut compiled = COMPILED.lock();
    let regex = compiled.entry(pattern.to_owned()).or_insert_with(|| Regex::new(pattern).ok());
    regex.as_ref().is_some_and(|regex| regex.is_match(text))
}
