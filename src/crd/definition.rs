//! The CustomResourceDefinitions: the schemas derived from the types, with the rules and the columns.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::{PulseResource, PulseSubscription, PulseWorkerPool, rules};

/// A column's name, its type, its path, and 1 if only `-o wide` shows it.
type Column = (&'static str, &'static str, &'static str, u8);

const READY: Column = ("Ready", "string", r#".status.conditions[?(@.type=="Ready")].status"#, 0);
const LAST_COLUMNS: [Column; 8] = [
    ("Workers", "integer", ".status.readyReplicas", 0),
    ("Backlog", "integer", ".status.backlog.total", 0),
    ("Oldest", "date", ".status.backlog.oldestEventTime", 0),
    ("Dead", "integer", ".status.backlog.deadLetters", 0),
    ("Reason", "string", ".status.reason", 0),
    ("Age", "date", ".metadata.creationTimestamp", 0),
    ("Rollout", "string", ".status.rollout.phase", 1),
    ("Message", "string", ".status.message", 1),
];

static SUBSCRIPTION: LazyLock<Value> = LazyLock::new(|| {
    let columns = [
        ("Topic", "string", ".spec.topic", 0),
        ("Group", "string", ".spec.consumerGroup", 0),
        ("Pool", "string", ".spec.workers.pool", 1),
        ("Version", "integer", ".status.configVersion", 0),
    ];
    define::<PulseSubscription>(&columns, rules::of_subscriptions(), &["members", "readyMembers"])
});

static POOL: LazyLock<Value> = LazyLock::new(|| {
    let of_subscriptions = [
        "database",
        "configVersion",
        "settings",
        "pools",
        "nodeConsumerActive",
        "nodeLastSeen",
        "provenSink",
        "position",
    ];
    let columns = [("Members", "integer", ".status.members", 0)];
    let mut definition =
        define::<PulseWorkerPool>(&columns, vec![rules::short_name()], &of_subscriptions);
    // All of its fields are optional, so the spec is too.
    let root = &mut definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    root["properties"]["spec"]["default"] = json!({});
    root.as_object_mut().map(|root| root.shift_remove("required"));
    definition
});

fn define<R: PulseResource>(
    first_columns: &[Column],
    rules: Vec<rules::Rule>,
    unused_status: &[&str],
) -> Value {
    let mut definition = json!(R::crd());
    let version = &mut definition["spec"]["versions"][0];
    let column = |(name, kind, path, priority): &Column| json!({"name": name, "type": kind, "jsonPath": path, "priority": priority});
    version["additionalPrinterColumns"] =
        first_columns.iter().chain([&READY]).chain(&LAST_COLUMNS).map(column).collect();
    let root = &mut version["schema"]["openAPIV3Schema"];
    tidy(root);
    let status = &mut root["properties"]["status"];
    // With no status at all, Helm and Flux would take a new resource for ready.
    status["default"] = json!({"observedGeneration": -1});
    if let Value::Object(fields) = &mut status["properties"] {
        fields.retain(|field, _| !unused_status.contains(&field.as_str()));
    }
    for rule in rules {
        let fields = rule.path.split('.').filter(|field| !field.is_empty());
        let node = fields.fold(&mut *root, |node, field| &mut node["properties"][field]);
        let entry = json!({"rule": rule.cel, "message": rule.message});
        match &mut node["x-kubernetes-validations"] {
            Value::Array(rules) => rules.push(entry),
            none => *none = json!([entry]),
        }
    }
    definition
}

/// Both definitions, as `crds/pulsesubscriptions.yaml` holds them.
pub fn definitions_yaml() -> Result<String, impl std::error::Error + Send + Sync> {
    let header = "# Generated from the types in src/crd by `make generate`.\n";
    let [subscription, pool] = [&SUBSCRIPTION, &POOL].map(|it| serde_saphyr::to_string(&**it));
    subscription.and_then(|subscription| Ok(format!("{header}{subscription}---\n{}", pool?)))
}

/// The OpenAPI schema of a whole subscription.
pub(super) fn subscription_schema() -> &'static Value {
    schema_of(&SUBSCRIPTION)
}

pub(super) fn pool_schema() -> &'static Value {
    schema_of(&POOL)
}

fn schema_of(definition: &Value) -> &Value {
    &definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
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
