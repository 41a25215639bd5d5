//! The rules that span fields, in CEL for the API server and in Rust for manifests that never meet one.

use super::PulseSubscriptionSpec;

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

pub(super) fn all() -> Vec<Rule> {
    let rule = |path, cel: &str, message, holds| Rule { path, cel: cel.into(), message, holds };
    vec![
        rule("", &format!("size(self.metadata.name) <= {MAX_NAME_LENGTH}"), NAME_TOO_LONG, None),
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
                same_text("self.database", "oldSelf.database")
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
    let same_as = |other: &str| {
        let value = |of: &str, field: &str| match field {
            "maxRetries" => {
                format!("{of}.?maxRetries.orValue({of}.delivery == 'at-most-once' ? 0 : 3)")
            }
            "ordered" => format!("{of}.?ordered.orValue(self.status.settings.ordered)"),
            "batchSize" => format!("{of}.?batchSize.orValue(0)"),
            _ => format!("{of}.{field}"),
        };
        let fields =
            "offsetReset delivery maxRetries retryDelayMs retryBackoffMultiplier ordered batchSize";
        let equal = |field| format!("{} == {}", value("self.spec", field), value(other, field));
        let key = same_text("self.spec.orderingKey", &format!("{other}.orderingKey"));
        fields.split(' ').map(equal).chain([key]).collect::<Vec<_>>().join(" && ")
    };
    format!(
        "!has(self.status) || !has(self.status.settings) || self.spec.configVersion != self.status.?configVersion.orValue(0) \
         || ({}) || (self.spec.configVersion == oldSelf.spec.configVersion && {})",
        same_as("self.status.settings"),
        same_as("oldSelf.spec"),
    )
}

/// Compares two optional strings. Through `orValue` they lose their bounds, and exceed the cost budget.
fn same_text(left: &str, right: &str) -> String {
    format!("(has({left}) ? has({right}) && {left} == {right} : !has({right}))")
}
