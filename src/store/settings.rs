//! How a subscription's settings are stored in its document: each under its own name, but for the
//! exceptions that are named here.

use bson::{Bson, DateTime, Document, RawBsonRef, RawDocument, doc};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    Error, Result,
    query::{field, merged, node_number, number, text},
};
use crate::model::{Settings, StoredSettings};

/// Node stores a size of 1 on a single receiver too, and tells the two apart by `receiverMode`.
const BATCH_SIZE: &str = "batchSize";
const RECEIVER_MODE: &str = "receiverMode";

/// A program that does not know this setting leaves it in place when it stores a higher version.
/// So it is stored with the version that set it, and counts only at that version.
const MAX_DELAY: &str = "retryMaxDelayMs";
const MAX_DELAY_VERSION: &str = "retryMaxDelayVersion";

pub(super) fn decode_settings(document: &RawDocument) -> Result<Settings> {
    let unreadable = |name: &str| Error::Undecodable(format!("the subscription's {name}"));
    let number = |name| {
        field(document, name).map(|it| number(it).ok_or_else(|| unreadable(name))).transpose()
    };
    let version = number("configVersion")?.unwrap_or(0.0);
    let batch = field(document, RECEIVER_MODE).is_some_and(|mode| text(mode) == "batch");
    let batch_size = batch.then_some(number(BATCH_SIZE)?.unwrap_or(1.0).max(1.0) as u32);
    let max_delay_is_current = number(MAX_DELAY_VERSION)? == Some(version);

    let defaults = Settings::default().fields();
    let mut fields = defaults.clone();
    for (name, value) in &mut fields {
        match (name.as_str(), field(document, name)) {
            (BATCH_SIZE, _) => *value = json!(batch_size),
            (MAX_DELAY, _) if !max_delay_is_current => {}
            (_, Some(stored)) => *value = to_json(stored),
            (_, None) => {}
        }
    }
    let stored = StoredSettings::deserialize(&fields)
        .map_err(|_| unreadable(first_unreadable(&fields, defaults)))?;
    let mut settings = stored.at_version(version as u64);
    if settings.at_most_once() {
        settings.retry.max_retries = 0;
    }
    Ok(settings)
}

/// A whole number becomes an integer, whichever of BSON's three types holds it.
fn to_json(value: RawBsonRef) -> Value {
    match (number(value), value.as_bool()) {
        (Some(number), _) if number as i64 as f64 == number => json!(number as i64),
        (Some(number), _) => json!(number),
        (_, Some(flag)) => json!(flag),
        _ => json!(text(value)),
    }
}

/// serde's error does not name the field, so the fields replace the defaults one at a time.
fn first_unreadable(fields: &Map<String, Value>, mut readable: Map<String, Value>) -> &str {
    let found = fields.iter().find(|&(name, value)| {
        readable.insert(name.clone(), value.clone());
        StoredSettings::deserialize(&readable).is_err()
    });
    found.map_or("settings", |(name, _)| name)
}

/// Every field that holds a setting, with `None` for those that must be absent.
fn document_fields(settings: &Settings) -> Vec<(String, Option<Bson>)> {
    let mut fields = settings.fields();
    let mode = if settings.batch_size.is_some() { "batch" } else { "single" };
    let version = settings.config_version;
    fields.insert("configVersion".into(), json!(version));
    fields.insert(RECEIVER_MODE.into(), json!(mode));
    fields.insert(BATCH_SIZE.into(), json!(settings.batch_size.unwrap_or(1)));
    fields.insert(MAX_DELAY_VERSION.into(), json!(settings.retry.max_delay_ms.map(|_| version)));
    let to_bson = |value| match value {
        Value::Bool(flag) => Some(flag.into()),
        Value::String(text) => Some(text.into()),
        other => other.as_f64().map(node_number),
    };
    fields.into_iter().map(|(name, value)| (name, to_bson(value))).collect()
}

pub(super) fn encode_settings(settings: &Settings) -> Document {
    document_fields(settings).into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

/// The update that replaces the stored settings with these.
pub(super) fn settings_update(settings: &Settings, now: DateTime) -> Document {
    let absent = document_fields(settings).into_iter().filter(|(_, value)| value.is_none());
    doc! {
        "$set": merged(encode_settings(settings), doc! {"updatedAt": now}),
        "$unset": absent.map(|(name, _)| (name, "".into())).collect::<Document>(),
    }
}

#[cfg(test)]
mod tests {
    use bson::{RawDocumentBuf, rawdoc};

    use super::*;
    use crate::model::{OffsetReset, RetryPolicy};

    #[test]
    fn settings_are_read_as_they_were_written() {
        let retry = RetryPolicy {
            max_retries: 70,
            delay_ms: 0.5,
            backoff_multiplier: 3.0,
            max_delay_ms: Some(3e12),
        };
        let base = Settings { config_version: 1 << 40, retry, ..Default::default() };
        for settings in [
            Settings::default(),
            Settings { ordering_key: "data.id".parse().ok(), ..base.clone() },
            Settings { ordered: true, batch_size: Some(1), ..base.clone() },
            Settings { offset_reset: OffsetReset::Earliest, ..base },
        ] {
            let document = RawDocumentBuf::try_from(&encode_settings(&settings)).unwrap();
            assert_eq!(decode_settings(&document).unwrap(), settings);
        }
    }

    #[test]
    fn an_unreadable_setting_is_named() {
        for (name, document) in [
            ("maxRetries", rawdoc! {"maxRetries": "three"}),
            ("delivery", rawdoc! {"maxRetries": 1e15, "delivery": "twice"}),
            ("orderingKey", rawdoc! {"orderingKey": "id"}),
        ] {
            let error = decode_settings(&document).unwrap_err().to_string();
            assert!(error.contains(name), "{error}");
        }
    }
}
