//! From a request's headers and body to its events.

use axum::http::{HeaderMap, HeaderValue, StatusCode, header::CONTENT_TYPE};
use percent_encoding::percent_decode;
use serde_json::{Map, Value, value::RawValue};
use sha2::{Digest, Sha256};

use super::refusal::Refusal;
use crate::{
    consumer::TRACE_HEADERS,
    model::{
        EventId, Headers, Lines, NewEvent,
        json::{field_name, parse, to_bson},
    },
};

const MOST_EVENTS: usize = 1000;
/// A sink sees Pulse's own values under these names, so a CloudEvent's are kept as `originalid`…
const REPLACED_ATTRIBUTES: [&str; 4] = ["id", "source", "type", "time"];

pub(super) struct Request<'a> {
    pub client: Option<&'a str>,
    pub topic: &'a str,
    pub headers: &'a HeaderMap,
}

impl Request<'_> {
    pub fn events(&self, body: &[u8]) -> Result<Vec<NewEvent>, Refusal> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let form = self.headers.get(CONTENT_TYPE).map(text).transpose()?.map(media_type);
        let binary = self.headers.contains_key("ce-specversion");
        let mut events = match form.as_deref().unwrap_or_default() {
            "application/cloudevents+json" => vec![self.structured(body)?],
            "application/cloudevents-batch+json" => self.cloud_batch(body)?,
            _ if binary && body.is_empty() => vec![self.binary(&Value::Null)?],
            form if binary && is_json(form) => vec![self.binary(&parse(body)?)?],
            form if is_json(form) => vec![self.plain(&parse(body)?)?],
            "application/jsonl" | "application/x-ndjson" if !binary => self.lines(body)?,
            _ => return Err(not_json("Content-Type")),
        };
        let shared = self.shared_headers()?;
        let key = self.headers.get("idempotency-key").map(text).transpose()?;
        if key.is_some_and(|key| key.trim().is_empty()) {
            return Err(Refusal::malformed("Idempotency-Key must not be empty"));
        }
        for (index, event) in events.iter_mut().enumerate() {
            for (name, value) in &shared {
                event.headers.entry(name.clone()).or_insert_with(|| value.clone());
            }
            if let Some(key) = key {
                event.id = self.id_for(["key", key, &index.to_string()]);
            }
        }
        Ok(events)
    }

    /// The same client, topic and parts give the same id, so no client's keys can hide another's.
    fn id_for(&self, parts: [&str; 3]) -> EventId {
        let digest =
            Sha256::digest(serde_json::json!([self.client, self.topic, parts]).to_string());
        let uuid = uuid::Builder::from_custom_bytes(std::array::from_fn(|index| digest[index]));
        uuid.into_uuid().to_string().as_str().into()
    }

    fn shared_headers(&self) -> Result<Headers, Refusal> {
        let mut shared = self.headers_after("pulse-header-")?;
        for name in TRACE_HEADERS {
            if let Some(value) = self.headers.get(name) {
                shared.insert(name.into(), text(value)?.into());
            }
        }
        Ok(shared)
    }

    /// Values are percent-encoded, as the CloudEvents binding has them.
    fn headers_after(&self, prefix: &str) -> Result<Headers, Refusal> {
        let own = self.headers.iter().filter_map(|(name, value)| {
            let value = percent_decode(value.as_bytes()).decode_utf8();
            let value = value.map_err(|_| Refusal::malformed(format_args!("{name} is not UTF-8")));
            let name = name.as_str().strip_prefix(prefix)?;
            Some(value.map(|value| (name.into(), value.into())))
        });
        own.collect()
    }

    fn plain(&self, data: &Value) -> Result<NewEvent, Refusal> {
        Ok(NewEvent::from_bson(self.topic, to_bson(data)?))
    }

    fn lines(&self, body: &[u8]) -> Result<Vec<NewEvent>, Refusal> {
        let (mut lines, mut events) = (Lines::new(body), Vec::new());
        loop {
            let event = match lines.read() {
                Ok(None) => return Ok(events),
                Ok(Some(line)) => parse(line.as_bytes()).map_err(Refusal::from),
                Err(error) => Err(Refusal::malformed(error)),
            };
            let event = event.and_then(|data| self.plain(&data));
            events.push(event.map_err(|refusal| refusal.at("line", lines.number()))?);
            check_count(events.len())?;
        }
    }

    fn cloud_batch(&self, body: &[u8]) -> Result<Vec<NewEvent>, Refusal> {
        let items: Vec<&RawValue> = serde_json::from_slice(body)?;
        check_count(items.len())?;
        let event = |(number, item): (usize, &RawValue)| {
            self.structured(item.get().as_bytes()).map_err(|refusal| refusal.at("event", number))
        };
        (1..).zip(items).map(event).collect()
    }

    fn structured(&self, json: &[u8]) -> Result<NewEvent, Refusal> {
        let mut fields: Map<String, Value> = parse(json)?;
        fields.retain(|_, value| !value.is_null());
        let form = fields.remove("datacontenttype");
        if fields.contains_key("data_base64")
            || form.is_some_and(|form| !is_json(&media_type(form.as_str().unwrap_or_default())))
        {
            return Err(not_json("datacontenttype"));
        }
        let data = fields.remove("data").unwrap_or_default();
        let as_text = |(name, value)| match value {
            Value::String(text) => (name, text),
            other => (name, other.to_string()),
        };
        self.cloud_event(fields.into_iter().map(as_text).collect(), &data)
    }

    fn binary(&self, data: &Value) -> Result<NewEvent, Refusal> {
        self.cloud_event(self.headers_after("ce-")?, data)
    }

    /// The specification makes `source` and `id` together an idempotency key.
    fn cloud_event(&self, mut attributes: Headers, data: &Value) -> Result<NewEvent, Refusal> {
        if attributes.remove("specversion").as_deref() != Some("1.0") {
            return Err(Refusal::malformed("specversion must be 1.0"));
        }
        let required = |name| {
            let value = attributes.get(name).filter(|value| !value.is_empty());
            value.ok_or_else(|| Refusal::malformed(format_args!("a CloudEvent needs its {name}")))
        };
        required("type")?;
        attributes.keys().try_for_each(|name| field_name("attributes", name).map(drop))?;
        let id = self.id_for(["cloudevent", required("source")?, required("id")?]);
        for name in REPLACED_ATTRIBUTES {
            if let Some(value) = attributes.remove(name) {
                attributes.insert(format!("original{name}"), value);
            }
        }
        Ok(NewEvent { id, headers: attributes, ..self.plain(data)? })
    }
}

fn text(value: &HeaderValue) -> Result<&str, Refusal> {
    value.to_str().map_err(|_| Refusal::malformed("a header holds more than visible ASCII"))
}

fn media_type(content_type: &str) -> String {
    content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

fn is_json(media_type: &str) -> bool {
    media_type == "application/json" || media_type.ends_with("+json")
}

fn not_json(field: &str) -> Refusal {
    let detail = format!("an event's data is JSON; set {field} to application/json");
    Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, detail)
}

fn check_count(events: usize) -> Result<(), Refusal> {
    let detail = format_args!("a request may hold {MOST_EVENTS} events");
    if events > MOST_EVENTS {
        Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, detail))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::{damaged, json::Plain};

    const BATCH: &str =
        r#"[{"specversion":"1.0","id":"a","source":"/s","type":"t","x":1,"data":{"a":[1,"é"]}}]"#;

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn a_damaged_body_is_refused_or_gives_events_that_can_be_sent(
            body in prop_oneof![damaged(BATCH), damaged("{\"a\":1}\n[2]\n")],
            form in "application/(json|jsonl|cloudevents\\+json|cloudevents-batch\\+json)",
        ) {
            let headers = HeaderMap::from_iter([(CONTENT_TYPE, form.parse().unwrap())]);
            match (Request { client: None, topic: "t", headers: &headers }).events(&body) {
                Err(refusal) => prop_assert!(refusal.status.is_client_error()),
                Ok(events) => for event in events {
                    prop_assert!(serde_json::to_vec(&Plain(event.data.as_raw_bson_ref())).is_ok());
                    prop_assert!(event.headers.keys().all(|name| !name.contains('\0')));
                },
            }
        }
    }
}
