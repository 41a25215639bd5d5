//! The CustomResourceDefinition: the schema derived from the types, with the rules and the columns.

use std::sync::LazyLock;

use kube::CustomResourceExt;
use serde_json::{Value, json};

use super::{PulseSubscription, rules};

static DEFINITION: LazyLock<Value> = LazyLock::new(|| {
    let mut definition = json!(PulseSubscription::crd());
    let version = &mut definition["spec"]["versions"][0];
    version["additionalPrinterColumns"] = columns();
    let root = &mut version["schema"]["openAPIV3Schema"];
    tidy(root);
    // With no status at all, Helm and Flux would take a new resource for ready.
    root["properties"]["status"]["default"] = json!({"observedGeneration": -1});
    for rule in rules::all() {
        let fields = rule.path.split('.').filter(|field| !field.is_empty());
        let node = fields.fold(&mut *root, |node, field| &mut node["properties"][field]);
        let entry = json!({"rule": rule.cel, "message": rule.message});
        match &mut node["x-kubernetes-validations"] {
            Value::Array(rules) => rules.push(entry),
            none => *none = json!([entry]),
        }
    }
    definition
});

/// The definition, as `crds/pulsesubscriptions.yaml` holds it.
pub fn definition_yaml() -> Result<String, impl std::error::Error + Send + Sync> {
    let header = "# Generated from the types in src/crd by `make generate`.\n";
    serde_saphyr::to_string(&*DEFINITION).map(|yaml| format!("{header}{yaml}"))
}

/// The OpenAPI schema of the whole resource.
pub(super) fn schema() -> &'static Value {
    &DEFINITION["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
}

fn columns() -> Value {
    let columns = [
        ("Topic", "string", ".spec.topic", 0),
        ("Group", "string", ".spec.consumerGroup", 0),
        ("Version", "integer", ".status.configVersion", 0),
        ("Ready", "string", r#".status.conditions[?(@.type=="Ready")].status"#, 0),
        ("Workers", "integer", ".status.readyReplicas", 0),
        ("Backlog", "integer", ".status.backlog.total", 0),
        ("Oldest", "date", ".status.backlog.oldestEventTime", 0),
        ("Dead", "integer", ".status.backlog.deadLetters", 0),
        ("Reason", "string", r#".status.conditions[?(@.type=="Ready")].reason"#, 0),
        ("Age", "date", ".metadata.creationTimestamp", 0),
        ("Rollout", "string", ".status.rollout.phase", 1),
        ("Message", "string", r#".status.conditions[?(@.type=="Ready")].message"#, 1),
    ];
    let column = |(name, kind, path, priority)| json!({"name": name, "type": kind, "jsonPath": path, "priority": priority});
    columns.into_iter().map(column).collect()
}

/// Turns what schemars says of Rust's types into what Kubernetes expects of a resource's.
fn tidy(node: &mut Value) {
    let Value::Object(schema) = node else { return };
    // The API server then reads `field: null` as an absent field.
    schema.shift_remove("nullable");
    if let Some(Value::Array(choices)) = schema.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
    }
    if schema.get("type").is_some_and(|kind| kind == "integer") {
        schema.insert("format".into(), "int64".into());
    }
    for bound in ["minimum", "maximum"] {
        if let Some(value) =
            schema.get(bound).and_then(Value::as_f64).filter(|value| value.fract() == 0.0)
        {
            schema.insert(bound.into(), json!(value as i64));
        }
    }
    // An object's fields bring their own defaults.
    if let Some(Value::Object(default)) = schema.get_mut("default") {
        default.clear();
    }
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        properties.values_mut().for_each(tidy);
    }
    schema.get_mut("items").map(tidy);
}
