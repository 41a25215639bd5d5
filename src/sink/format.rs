//! Requests' headers and bodies.

use std::{borrow::Cow, collections::BTreeMap};

use bson::RawBson;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use opentelemetry::{Context, trace::TraceContextExt};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};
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

const CE_SPECVERSION: HeaderName = HeaderName::from_static("ce-specversion");
const CE_ID: HeaderName = HeaderName::from_static("ce-id");
const CE_TYPE: HeaderName = HeaderName::from_static("ce-type");
const CE_SOURCE: HeaderName = HeaderName::from_static("ce-source");
const CE_TIME: HeaderName = HeaderName::from_static("ce-time");
const PULSE_ATTEMPT: HeaderName = HeaderName::from_static("pulse-attempt");
const PULSE_CONSUMER_GROUP: HeaderName = HeaderName::from_static("pulse-consumer-group");
const JSON: HeaderValue = HeaderValue::from_static("application/json");
const JSON_BATCH: HeaderValue = HeaderValue::from_static("application/cloudevents-batch+json");
const SPEC_VERSION: &str = "1.0";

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
    attributes: Attributes<'a>,
    datacontenttype: &'static str,
    data: Plain<'a>,
}

#[derive(Serialize)]
struct Attributes<'a> {
    specversion: &'static str,
    id: &'a str,
    r#type: &'a str,
    source: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    time: Option<String>,
    #[serde(flatten)]
    extensions: BTreeMap<String, Cow<'a, str>>,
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
    /// Adds the call's headers, and returns its body.
    pub(super) fn encode(
        &self,
        call: Call,
        headers: &mut HeaderMap,
    ) -> serde_json::Result<Vec<u8>> {
        let mut content_type = JSON;
        let events = call.events.iter();
        let room = events.clone().map(|event| expected_length(event)).sum();
        let body = match (self.format, call.events) {
            (Format::CloudEvents, [event]) if !self.batch => {
                Attributes::of(event).add_to(headers);
                to_body(room, &Plain(event.payload(self.envelope)))?
            }
            (Format::Pulse, [event]) if !self.batch => {
                to_body(room, &self.node_event(event, call))?
            }
            (Format::CloudEvents, _) => {
                content_type = JSON_BATCH;
                to_body(room, &events.map(|it| self.cloud_event(it)).collect::<Vec<_>>())?
            }
            (Format::Pulse, _) => {
                to_body(room, &events.map(|it| self.node_event(it, call)).collect::<Vec<_>>())?
            }
        };
        add_trace_context(headers);
        headers.insert(CONTENT_TYPE, content_type);
        headers.insert(PULSE_ATTEMPT, call.attempt.into());
        headers.insert(PULSE_CONSUMER_GROUP, encoded(call.consumer_group));
        Ok(body)
    }

    fn cloud_event<'a>(&self, event: &'a Event) -> CloudEvent<'a> {
        let data = Plain(event.payload(self.envelope));
        CloudEvent { attributes: Attributes::of(event), datacontenttype: "application/json", data }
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

/// A header of the same name in `sink.headers` is kept.
fn add_trace_context(headers: &mut HeaderMap) {
    if !Context::map_current(Context::has_active_span) {
        return;
    }
    for (name, value) in current_trace_headers() {
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), value.try_into()) {
            headers.entry(name).or_insert(value);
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

impl<'a> Attributes<'a> {
    fn of(event: &'a Event) -> Self {
        let source = match &event.publisher {
            Some(group) => ["/pulse/", &escaped(group, ESCAPED_IN_SOURCE)].concat(),
            None => "/pulse".into(),
        };
        Self {
            specversion: SPEC_VERSION,
            id: event.id.as_str(),
            r#type: &event.topic,
            source,
            time: rfc3339(event.created_at),
            extensions: extensions(&event.headers),
        }
    }

    /// Binary mode sends each attribute as a header.
    fn add_to(self, headers: &mut HeaderMap) {
        headers.insert(CE_SPECVERSION, const { HeaderValue::from_static(SPEC_VERSION) });
        headers.insert(CE_ID, encoded(self.id));
        headers.insert(CE_TYPE, encoded(self.r#type));
        headers.insert(CE_SOURCE, encoded(&self.source));
        if let Some(time) = self.time {
            headers.insert(CE_TIME, encoded(&time));
        }
        for (name, value) in self.extensions {
            if let Ok(name) = HeaderName::try_from(["ce-", &name].concat()) {
                headers.insert(name, encoded(&value));
            }
        }
    }
}

/// An event's headers become extension attributes, never bare HTTP headers: a publisher must not
/// be able to set `Authorization` or `Host`. An extension's name may hold only `a-z` and `0-9`,
/// so if any header cannot keep its exact name, all of them also go in `pulseheaders` as JSON.
fn extensions(headers: &Headers) -> BTreeMap<String, Cow<'_, str>> {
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
    let (mut extensions, mut all_exact) = (BTreeMap::new(), true);
    for (name, value) in headers {
        let mut extension = name.to_ascii_lowercase();
        extension.retain(|character| character.is_ascii_alphanumeric());
        let usable = !RESERVED.contains(&extension.as_str()) && extension.len() <= 200;
        all_exact &= usable && extension == *name;
        if usable && (extension == *name || !extensions.contains_key(&extension)) {
            extensions.insert(extension, value.into());
        }
    }
    if !all_exact {
        extensions.insert("pulseheaders".into(), serde_json::json!(headers).to_string().into());
    }
    extensions
}

fn escaped<'a>(text: &'a str, characters: &'static AsciiSet) -> Cow<'a, str> {
    utf8_percent_encode(text, characters).into()
}

pub(super) fn encoded(text: &str) -> HeaderValue {
    HeaderValue::from_str(&escaped(text, ESCAPED)).expect("only visible ASCII is left")
}

/// Headers that frame the request or carry the event, which `sink.headers` may not replace.
pub(super) fn is_ours(name: &HeaderName) -> bool {
    let name = name.as_str();
    matches!(name, "content-type" | "content-length" | "transfer-encoding" | "connection")
        || ["ce-", "pulse-", "webhook-"].iter().any(|prefix| name.starts_with(prefix))
}
