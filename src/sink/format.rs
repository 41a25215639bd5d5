//! Requests' headers and bodies.

use std::collections::BTreeMap;

use bson::RawBson;
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

use crate::{
    consumer::{Call, current_trace_headers},
    model::{
        Envelope, Event, Headers,
        json::{Plain, rfc3339},
    },
};

/// What the CloudEvents HTTP binding escapes in a header, besides all that is not ASCII.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');
const ESCAPED_IN_SOURCE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "kubernetes", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// Binary mode; a batch is `application/cloudevents-batch+json`.
    #[default]
    CloudEvents,
    /// The object that a Node handler gets.
    Pulse,
}

pub(super) struct Encoder {
    pub format: Format,
    pub envelope: Option<Envelope>,
    pub batch: bool,
}

#[derive(Serialize)]
struct CloudEvent<'a> {
    #[serde(flatten)]
    attributes: BTreeMap<String, String>,
    datacontenttype: &'static str,
    data: Plain<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NodeEvent<'a> {
    id: &'a str,
    topic: &'a str,
    data: Plain<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    publisher: Option<&'a str>,
    #[serde(skip_serializing_if = "Headers::is_empty")]
    headers: &'a Headers,
    created_at: Plain<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expires_at: Option<Plain<'a>>,
    consumer_group: &'a str,
    attempt: u32,
}

impl Encoder {
    pub(super) fn encode(&self, call: Call) -> serde_json::Result<(HeaderMap, Vec<u8>)> {
        let mut headers = HeaderMap::with_capacity(12);
        let mut content_type = "application/json";
        let events = call.events.iter();
        let room = events.clone().map(|event| expected_length(event)).sum();
        let body = match (self.format, call.events) {
            (Format::CloudEvents, [event]) if !self.batch => {
                for (name, value) in attributes(event) {
                    if let Ok(name) = HeaderName::try_from(format!("ce-{name}")) {
                        headers.insert(name, encoded(&value));
                    }
                }
                to_body(room, &Plain(event.payload(self.envelope)))?
            }
            (Format::Pulse, [event]) if !self.batch => {
                to_body(room, &self.node_event(event, call))?
            }
            (Format::CloudEvents, _) => {
                content_type = "application/cloudevents-batch+json";
                to_body(room, &events.map(|it| self.cloud_event(it)).collect::<Vec<_>>())?
            }
            (Format::Pulse, _) => {
                to_body(room, &events.map(|it| self.node_event(it, call)).collect::<Vec<_>>())?
            }
        };
        for (name, value) in current_trace_headers() {
            if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), value.try_into()) {
                headers.insert(name, value);
            }
        }
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        headers.insert("pulse-attempt", call.attempt.into());
        headers.insert("pulse-consumer-group", encoded(call.consumer_group));
        Ok((headers, body))
    }

    fn cloud_event<'a>(&self, event: &'a Event) -> CloudEvent<'a> {
        let data = Plain(event.payload(self.envelope));
        CloudEvent { attributes: attributes(event), datacontenttype: "application/json", data }
    }

    fn node_event<'a>(&self, event: &'a Event, call: Call<'a>) -> NodeEvent<'a> {
        NodeEvent {
            id: event.id.as_str(),
            topic: &event.topic,
            data: Plain(event.payload(self.envelope)),
            publisher: event.publisher.as_deref(),
            headers: &event.headers,
            created_at: Plain(event.created_at.into()),
            expires_at: event.expires_at.map(|time| Plain(time.into())),
            consumer_group: call.consumer_group,
            attempt: call.attempt,
        }
    }
}

/// A buffer that grows doubles, which for a large event would take up to three times its size.
fn to_body(room: usize, value: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let mut body = Vec::with_capacity(room);
    serde_json::to_writer(&mut body, value).map(|()| body)
}

/// About how long the event is as JSON.
fn expected_length(event: &Event) -> usize {
    const ATTRIBUTES: usize = 512;
    let data = match &event.data {
        RawBson::String(text) => text.len(),
        RawBson::Document(document) => document.as_bytes().len(),
        RawBson::Array(array) => array.as_bytes().len(),
        _ => 0,
    };
    data + ATTRIBUTES
}

/// An event's headers become extension attributes, never bare HTTP headers: a publisher must not
/// be able to set `Authorization` or `Host`. An extension's name may hold only `a-z` and `0-9`,
/// so if any header cannot keep its exact name, all of them also go in `pulseheaders` as JSON.
fn attributes(event: &Event) -> BTreeMap<String, String> {
    const RESERVED: [&str; 9] = [
        "",
        "id",
        "source",
        "specversion",
        "type",
        "time",
        "data",
        "datacontenttype",
        "pulseheaders",
    ];
    let source = match &event.publisher {
        Some(group) => format!("/pulse/{}", utf8_percent_encode(group, ESCAPED_IN_SOURCE)),
        None => "/pulse".into(),
    };
    let mut attributes = BTreeMap::from([
        ("specversion".into(), "1.0".into()),
        ("id".into(), event.id.to_string()),
        ("type".into(), event.topic.clone()),
        ("source".into(), source),
    ]);
    attributes.extend(rfc3339(event.created_at).map(|time| ("time".into(), time)));
    let mut all_exact = true;
    for (name, value) in &event.headers {
        let mut extension = name.to_ascii_lowercase();
        extension.retain(|character| character.is_ascii_alphanumeric());
        let usable = !RESERVED.contains(&extension.as_str()) && extension.len() <= 200;
        all_exact &= usable && extension == *name;
        if usable && (extension == *name || !attributes.contains_key(&extension)) {
            attributes.insert(extension, value.clone());
        }
    }
    if !all_exact {
        attributes.insert("pulseheaders".into(), serde_json::json!(event.headers).to_string());
    }
    attributes
}

pub(super) fn encoded(text: &str) -> HeaderValue {
    let escaped = utf8_percent_encode(text, ESCAPED).to_string();
    HeaderValue::try_from(escaped).expect("only visible ASCII is left")
}

/// Headers that frame the request or carry the event, which `sink.headers` may not replace.
pub(super) fn is_ours(name: &HeaderName) -> bool {
    let name = name.as_str();
    matches!(name, "content-type" | "content-length" | "transfer-encoding" | "connection")
        || ["ce-", "pulse-", "webhook-"].iter().any(|prefix| name.starts_with(prefix))
}
