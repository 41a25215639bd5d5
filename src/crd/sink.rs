//! The part of the spec that describes the HTTP sink.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::spec::{OBJECT_NAME, SECRET_KEY, number};
use crate::model::{Envelope, limits};
use crate::sink::Format;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SinkSpec {
    /// Where events are posted. Credentials belong in `headers`, not here.
    #[schemars(length(max = 2048), regex(pattern = r"^https?://[^\s/?#@]+([/?#]\S*)?$"))]
    pub url: String,
    /// How long a call may take.
    #[serde(default = "number::<{ limits::DEFAULT_SINK_TIMEOUT_MS }>")]
    #[schemars(range(min = limits::SINK_TIMEOUT_MS.min, max = limits::SINK_TIMEOUT_MS.max))]
    pub timeout_ms: u64,
    /// `cloudevents` (binary mode), or `pulse`: the object that a Node handler gets.
    #[serde(default)]
    pub format: Format,
    /// `echoes` sends `data.params` in place of `data`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envelope: Option<Envelope>,
    /// Headers added to every call.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub headers: Vec<Header>,
    /// Sign calls as Standard Webhooks, with the `whsec_` key in this Secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signing_secret_ref: Option<SecretKeyRef>,
    /// A Secret with the sink's CA (`ca.crt`), a client certificate (`tls.crt` and `tls.key`), or both.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls_secret_ref: Option<SecretRef>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    /// The header's name.
    #[schemars(length(max = 255), regex(pattern = r"^[-!#$%&'*+.^_`|~0-9A-Za-z]+$"))]
    pub name: String,
    /// Its value, which anyone who can read this resource or its pods can see.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024), regex(pattern = r"^[\t -~]*$"))]
    pub value: Option<String>,
    /// The Secret that holds its value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<SecretKeyRef>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SecretKeyRef {
    /// The Secret's name.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub name: String,
    /// The key in it.
    #[schemars(length(max = 253), regex(pattern = SECRET_KEY))]
    pub key: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SecretRef {
    /// The Secret's name.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub name: String,
}
