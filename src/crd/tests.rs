use std::path::Path;

use serde_json::{Value, json};

use super::definition::{pool_schema, subscription_schema as schema};
use super::*;
use crate::consumer::Tuning;
use crate::worker::{CONFIG_VERSION, WorkerConfig};

/// The smallest manifest, with these fields of its spec replaced.
fn manifest(changes: Value) -> Value {
    let mut spec = json!({
        "mongodb": {"secretRef": {"name": "mongodb"}},
        "consumerGroup": "billing",
        "topic": "order.created",
        "sink": {"url": "http://billing/events"},
    });
    spec.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let metadata = json!({"name": "orders", "namespace": "shop", "uid": "1", "generation": 1});
    json!({"apiVersion": "pulse-operator.dev/v1alpha1", "kind": "PulseSubscription", "metadata": metadata, "spec": spec})
}

pub fn resource(changes: Value) -> PulseSubscription {
    PulseSubscription::from_manifest(manifest(changes)).unwrap()
}

pub fn pool(spec: Value) -> PulseWorkerPool {
    let metadata = json!({"name": "billing", "namespace": "shop", "uid": "2", "generation": 1});
    let manifest = json!({"apiVersion": "pulse-operator.dev/v1alpha1", "kind": "PulseWorkerPool", "metadata": metadata, "spec": spec});
    PulseWorkerPool::from_manifest(manifest).unwrap()
}

/// Every field under `node`, with whether its parent requires it.
fn fields<'a>(path: &str, node: &'a Value) -> Vec<(String, &'a Value, bool)> {
    let (path, node) =
        node.get("items").map_or((path.to_owned(), node), |items| (format!("{path}[]"), items));
    let properties = node["properties"].as_object().into_iter().flatten();
    let described = properties.flat_map(|(name, field)| {
        let path = format!("{path}.{name}").trim_start_matches('.').to_owned();
        let required =
            node["required"].as_array().is_some_and(|required| required.contains(&json!(name)));
        // The fields of a condition are Kubernetes' own.
        let inner = if name == "conditions" { Vec::new() } else { fields(&path, field) };
        std::iter::once((path, field, required)).chain(inner)
    });
    described.collect()
}

/// For each number in a spec, specs that set it to the extremes and are accepted all the same.
pub fn accepted_extremes() -> Vec<Value> {
    let extremes = json!([i64::MIN, -1, 0, 0.5, 1, i32::MAX, u32::MAX, i64::MAX, u64::MAX, 1e308]);
    let mut accepted = Vec::new();
    for (path, field, _) in fields("", &schema()["properties"]["spec"]) {
        if !matches!(field["type"].as_str(), Some("integer" | "number")) {
            continue;
        }
        for value in extremes.as_array().unwrap().iter().chain(field.get("maximum")) {
            let mut spec = manifest(json!({}))["spec"].take();
            *path.split('.').fold(&mut spec, |parent, name| &mut parent[name]) = value.clone();
            match PulseSubscription::from_manifest(manifest(spec.clone())) {
                Ok(_) => {
                    assert!(value.as_f64().unwrap() >= 0.0, "{path} took {value}");
                    accepted.push(spec);
                }
                Err(error) => {
                    let named = error.to_string().contains(path.rsplit('.').next().unwrap());
                    assert!(named, "{path} = {value}: {error}");
                }
            }
        }
    }
    accepted
}

fn reference() -> String {
    let description = |field: &Value| field["description"].as_str().unwrap().to_owned();
    let kind = |field: &Value| {
        let name = field["type"].as_str().unwrap();
        match (
            field["minimum"].as_i64(),
            field["maximum"].as_i64().filter(|most| *most < i32::MAX.into()),
        ) {
            (Some(least), Some(most)) => format!("{name}, {least} to {most}"),
            (Some(least), None) if least > 0 => format!("{name}, from {least}"),
            _ => name.to_owned(),
        }
    };
    let mut text = String::new();
    // A pool's fields are listed only as far as a subscription does not have them.
    let is_own = |path: &str, part: &str| {
        !path.starts_with("rollout.")
            && (part == "spec"
                || schema()["properties"][part]["properties"]
                    .get(path.split(['.', '[']).next().unwrap())
                    .is_none())
    };
    for (kind_name, schema) in [("a subscription", schema()), ("a pool", pool_schema())] {
        let listed = |part: &str| {
            let mut fields = fields("", &schema["properties"][part]);
            fields.retain(|(path, ..)| kind_name != "a pool" || is_own(path, part));
            fields
        };
        text += &format!("## Fields of {kind_name}'s `spec`\n\n");
        text += "| Field | Type | Default | Meaning |\n|---|---|---|---|\n";
        for (path, field, required) in listed("spec") {
            let default = match &field["default"] {
                Value::Null if required => "required".into(),
                Value::Null | Value::Object(_) => String::new(),
                value => format!("`{}`", value.to_string().trim_matches('"')),
            };
            text +=
                &format!("| `{path}` | {} | {default} | {} |\n", kind(field), description(field));
        }
        text += &format!("\n## Fields of {kind_name}'s `status`\n\n");
        if kind_name == "a pool" {
            text += "It has a subscription's fields on conditions, workers, the backlog and the rollout, and these.\n\n";
        }
        text += "| Field | Type | Meaning |\n|---|---|---|\n";
        for (path, field, _) in listed("status") {
            text += &format!("| `{path}` | {} | {} |\n", kind(field), description(field));
        }
        text += "\n";
    }
    text.trim_end().to_owned() + "\n"
}

/// `make generate` sets `REGENERATE`.
fn assert_current(file: &str, expected: impl Fn(&str) -> String) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(file);
    let actual = std::fs::read_to_string(&path).unwrap();
    if std::env::var_os("REGENERATE").is_some() {
        std::fs::write(&path, expected(&actual)).unwrap();
    } else {
        assert!(
            actual == expected(&actual),
            "{file} differs from the Rust types: run `make generate`"
        );
    }
}

#[test]
fn the_generated_files_are_current() {
    // The chart has a copy, since Flux and others drop a link that leads out of its folder.
    for folder in ["crds", "charts/pulse-operator/files"] {
        assert_current(&format!("{folder}/pulsesubscriptions.yaml"), |_| {
            definitions_yaml().unwrap()
        });
    }
    assert_current("docs/resource.md", |page| {
        let marker = "<!-- The rest is generated by `make generate`. -->\n\n";
        format!("{}{marker}{}", page.split_once(marker).unwrap().0, reference())
    });
}

#[test]
fn the_schema_and_serde_have_the_same_defaults() {
    let spec = json!(resource(json!({})).spec);
    let mut compared = 0;
    for (path, field, _) in fields("", &schema()["properties"]["spec"]) {
        if let Some(default) = field.get("default").filter(|default| !default.is_object()) {
            assert_eq!(
                spec.pointer(&format!("/{}", path.replace('.', "/"))),
                Some(default),
                "{path}"
            );
            compared += 1;
        }
    }
    assert!(compared > 20);
}

/// The cluster tests put the same table to a real API server.
#[test]
fn specs_are_accepted_and_refused_as_the_table_says() {
    let table: Vec<Value> = serde_saphyr::from_str(include_str!("../../tests/specs.yaml")).unwrap();
    for row in table {
        let outcome = PulseSubscription::from_manifest(manifest(row["spec"].clone()));
        match row["refused"].as_str() {
            None => drop(outcome.unwrap()),
            Some(cause) => {
                let error = outcome.expect_err(cause).to_string();
                assert!(error.contains(cause) && !error.contains("hunter2"), "{row}: {error}");
            }
        }
    }
}

#[test]
fn an_impossible_retry_schedule_is_refused() {
    let error = PulseSubscription::from_manifest(manifest(json!({"maxRetries": 500}))).unwrap_err();
    assert!(error.to_string().contains("maxRetries"), "{error}");
}

#[test]
fn something_that_is_no_manifest_is_refused() {
    let wrong_kind =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "a"}, "data": {}});
    for value in [json!(null), json!("text"), json!([1]), json!({}), wrong_kind] {
        assert!(
            PulseSubscription::from_manifest(value)
                .unwrap_err()
                .to_string()
                .contains("kind: must be")
        );
    }
}

#[test]
fn the_resource_and_the_library_have_the_same_defaults() {
    let spec = resource(json!({})).spec;
    assert_eq!(spec.declared_settings().resolve(None), crate::model::Settings::default());
    assert_eq!(spec.worker_config(None, false).tuning(), Tuning::default());
}

#[test]
fn worker_fields_reach_the_runtime() {
    let fields = json!({
        "maxConcurrency": 3, "pollIntervalMs": 70, "changeStream": true, "lockTimeoutMs": 4000,
        "historyRetentionMs": 0,
    });
    let ms = std::time::Duration::from_millis;
    let expected = Tuning {
        max_concurrency: 3,
        poll_interval: ms(70),
        change_stream: true,
        lock_timeout: ms(4000),
        history_retention: None,
        settle_lag: ms(120_000),
        cleanup_interval: ms(60_000),
    };
    assert_eq!(resource(fields).spec.worker_config(None, false).tuning(), expected);
}

#[test]
fn a_worker_refuses_a_configuration_of_another_version() {
    let mut config = json!(resource(json!({})).spec.worker_config(None, false));
    assert!(WorkerConfig::from_json(&config.to_string()).is_ok());
    config["version"] = json!(CONFIG_VERSION + 1);
    let refusal = WorkerConfig::from_json(&config.to_string()).unwrap_err();
    assert!(refusal.problem.contains("matches the operator"), "{refusal}");
}
