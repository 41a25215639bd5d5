//! The rules that span fields, in CEL for the API server and in Rust for manifests that never meet one.

use super::{PulseSubscriptionSpec, WorkersSpec};
use crate::model::{StoredSettings, limits::DEFAULT_MAX_RETRIES};

pub(super) struct Rule {
    /// The object that the rule is about, as `spec.mongodb`; empty for the resource itself.
    pub path: &'static str,
    pub cel: String,
    pub message: &'static str,
    /// Absent where the model has the rule, or it compares with the previous object or looks outside `spec`.
    pub holds: Option<fn(&PulseSubscriptionSpec) -> bool>,
}

/// Its name becomes a label's value on the pods.
pub(super) const MAX_NAME_LENGTH: usize = 63;
pub(super) const NAME_TOO_LONG: &str = "metadata.name: must be at most 63 characters long";

pub(super) fn short_name() -> Rule {
    let cel = format!("size(self.metadata.name) <= {MAX_NAME_LENGTH}");
    Rule { path: "", cel, message: NAME_TOO_LONG, holds: None }
}

pub(super) fn of_subscriptions() -> Vec<Rule> {
    let rule = |path, cel: &str, message, holds| Rule { path, cel: cel.into(), message, holds };
    vec![
        short_name(),
        rule(
            "",
            &version_is_not_reused(),
            "this configVersion is already stored with other settings: raise spec.configVersion to change them",
            None,
        ),
        rule(
            "spec.consumerGroup",
            "self == oldSelf",
            "consumerGroup is immutable: create another resource",
            None,
        ),
        rule("spec.topic", "self == oldSelf", "topic is immutable: create another resource", None),
        rule(
            "spec.mongodb",
            &format!(
                "{} && self.collectionPrefix == oldSelf.collectionPrefix",
                same_optional("self.database", "oldSelf.database")
            ),
            "database and collectionPrefix are immutable: create another resource",
            None,
        ),
        rule(
            "spec",
            "self.delivery != 'at-most-once' || self.?maxRetries.orValue(0) == 0",
            "at-most-once never retries: leave maxRetries out, or set it to 0",
            None,
        ),
        rule(
            "spec",
            "!has(self.orderingKey) || !self.?ordered.orValue(false)",
            "orderingKey cannot be combined with ordered: true, which orders all events",
            None,
        ),
        rule(
            "spec",
            "!has(self.orderingKey) || !has(self.batchSize)",
            "orderingKey cannot be combined with batchSize",
            None,
        ),
        rule(
            "spec.workers",
            "!has(self.pool) || (self.replicas == 1 && !has(self.image) && !has(self.resources) && !has(self.podTemplate))",
            "a member of a pool has no pods of its own: set replicas, image, resources and podTemplate on the PulseWorkerPool",
            Some(|spec| {
                let only_the_pool =
                    WorkersSpec { pool: spec.workers.pool.clone(), ..Default::default() };
                spec.workers.pool.is_none() || spec.workers == only_the_pool
            }),
        ),
        rule("spec.retryBackoffMultiplier", "self > 0.0", "must be more than 0", None),
        rule(
            "spec.sink.headers",
            "self.all(header, has(header.value) != has(header.secretRef))",
            "each header needs either value or secretRef",
            Some(|spec| {
                let mut headers = spec.sink.iter().flat_map(|sink| &sink.headers);
                headers.all(|header| header.value.is_some() != header.secret_ref.is_some())
            }),
        ),
    ]
}

/// Refuses other settings at the stored version. A resource that is already in conflict may still be
/// scaled, have its status written, or be corrected to the stored settings.
fn version_is_not_reused() -> String {
    let schema = schemars::schema_for!(StoredSettings).to_value();
    let same_as = |other: &str| {
        let settings = schema["properties"].as_object().into_iter().flatten();
        let comparisons = settings.map(|(name, setting)| {
            let value = |of: &str| match name.as_str() {
                "maxRetries" => format!(
                    "{of}.?maxRetries.orValue({of}.delivery == 'at-most-once' ? 0 : {DEFAULT_MAX_RETRIES})"
                ),
                "ordered" => format!("{of}.?ordered.orValue(self.status.settings.ordered)"),
                // The spec may have an integer here, and CEL compares only numbers of one type.
                _ if setting["type"] == "number" => format!("double({of}.{name})"),
                _ => format!("{of}.{name}"),
            };
            let (declared, other) = (value("self.spec"), value(other));
            if schema["required"].as_array().is_some_and(|all| all.iter().any(|it| it == name)) {
                format!("{declared} == {other}")
            } else {
                same_optional(&declared, &other)
            }
        });
        comparisons.collect::<Vec<_>>().join(" && ")
    };
    format!(
        "!has(self.status) || !has(self.status.settings) || self.spec.configVersion != self.status.?configVersion.orValue(0) \
         || ({}) || (self.spec.configVersion == oldSelf.spec.configVersion && {})",
        same_as("self.status.settings"),
        same_as("oldSelf.spec"),
    )
}

/// Compares two optional fields. Through `orValue`, strings lose their bounds, and exceed the cost budget.
fn same_optional(left: &str, right: &str) -> String {
    format!("(has({left}) ? has({right}) && {left} == {right} : !has({right}))")
}
