//! One-off requests to the operator, made by annotation since the operator never writes `spec`.

use kube::ResourceExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const PROMOTE: &str = "pulse-operator.dev/promote";
pub const ABORT: &str = "pulse-operator.dev/abort";
pub const RETRY: &str = "pulse-operator.dev/retry";
pub const TAKE_OVER: &str = "pulse-operator.dev/take-over";

/// The values of the annotations. The first three are `REVISION`, or `REVISION/ANYTHING` to ask again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Requests {
    /// The value of `pulse-operator.dev/promote`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub promote: Option<String>,
    /// The value of `pulse-operator.dev/abort`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub abort: Option<String>,
    /// The value of `pulse-operator.dev/retry`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<String>,
    /// The value of `pulse-operator.dev/take-over`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub take_over: Option<String>,
}

impl Requests {
    /// Every request on the resource, acted on or not.
    pub fn on(resource: &impl kube::Resource) -> Self {
        let value = |name| resource.annotations().get(name).cloned();
        Self {
            promote: value(PROMOTE),
            abort: value(ABORT),
            retry: value(RETRY),
            take_over: value(TAKE_OVER),
        }
    }
}
