//! How a subscription's settings are stored in its document.

use bson::{DateTime, Document, RawDocument, doc};

use super::{
    Error, Result,
    query::{field, merged, node_number, number, text},
};
use crate::model::{DeclaredSettings, DeliveryMode, OffsetReset, Settings};

pub(super) fn decode_settings(document: &RawDocument) -> Result<Settings> {
    let unreadable = |name: &str| Error::Undecodable(format!("the subscription's {name}"));
    let number = |name| {
        field(document, name).map(|it| number(it).ok_or_else(|| unreadable(name))).transpose()
    };
    let word = |name| field(document, name).map(text);
    let batch = word("receiverMode").is_some_and(|mode| mode == "batch");
    let stored = DeclaredSettings {
        config_version: number("configVersion")?.unwrap_or(0.0) as i64,
        offset_reset: match word("offsetReset").as_deref() {
            None | Some("latest") => OffsetReset::Latest,
            Some("earliest") => OffsetReset::Earliest,
            Some(_) => return Err(unreadable("offsetReset")),
        },
        delivery: match word("delivery").as_deref() {
            None | Some("at-least-once") => DeliveryMode::AtLeastOnce,
            Some("at-most-once") => DeliveryMode::AtMostOnce,
            Some(_) => return Err(unreadable("delivery")),
        },
        max_retries: number("maxRetries")?.map(|retries| retries as u32),
        retry_delay_ms: number("retryDelayMs")?,
        retry_backoff_multiplier: number("retryBackoffMultiplier")?,
        ordered: document.get_bool("ordered").ok(),
        ordering_key: word("orderingKey")
            .map(|key| key.parse())
            .transpose()
            .map_err(|_| unreadable("orderingKey"))?,
        batch_size: batch.then_some(number("batchSize")?.unwrap_or(1.0).max(1.0) as u32),
    };
    Ok(stored.resolve(None))
}

pub(super) fn encode_settings(settings: &Settings) -> Document {
    let mut document = doc! {
        "configVersion": node_number(settings.config_version as f64),
        "offsetReset": settings.offset_reset.as_str(),
        "delivery": settings.delivery.as_str(),
        "maxRetries": node_number(settings.retry.max_retries.into()),
        "retryDelayMs": node_number(settings.retry.delay_ms),
        "retryBackoffMultiplier": node_number(settings.retry.backoff_multiplier),
        "receiverMode": if settings.batch_size.is_some() { "batch" } else { "single" },
        "batchSize": node_number(settings.batch_size.unwrap_or(1).into()),
        "ordered": settings.ordered,
    };
    if let Some(key) = &settings.ordering_key {
        document.insert("orderingKey", key.to_string());
    }
    document
}

/// The update that replaces the stored settings with these.
pub(super) fn settings_update(settings: &Settings, now: DateTime) -> Document {
    let mut update = doc! {"$set": merged(encode_settings(settings), doc! {"updatedAt": now})};
    if settings.ordering_key.is_none() {
        update.insert("$unset", doc! {"orderingKey": ""});
    }
    update
}
