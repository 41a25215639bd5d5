//! Standard Webhooks signatures.

use base64::{Engine, prelude::BASE64_STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use reqwest::header::HeaderMap;
use sha2::{Digest, Sha256};

use super::format::encoded;
use crate::{consumer::Call, model::Invalid};

pub(super) struct Signer(Vec<Hmac<Sha256>>);

impl Signer {
    pub(super) fn new(keys: &str) -> Result<Self, Invalid> {
        let mac = |key: &str| {
            let key = BASE64_STANDARD.decode(key.strip_prefix("whsec_").unwrap_or(key)).ok()?;
            Hmac::new_from_slice(&key).ok().filter(|_| !key.is_empty())
        };
        let macs: Option<Vec<_>> = keys.split_whitespace().map(mac).collect();
        macs.filter(|macs| !macs.is_empty()).map(Self).ok_or_else(|| {
            let form = "must hold whsec_ and a key in base64; separate two keys with a space";
            Invalid::new("sink.signingSecretRef", form)
        })
    }

    pub(super) fn sign(&self, call: Call, timestamp: i64, body: &[u8], headers: &mut HeaderMap) {
        let id = match call.events {
            [event] => encoded(event.id.as_str()),
            // The same on every attempt, and different for any other set of events.
            events => {
                let add = |hash: Sha256, id: &str| hash.chain_update(id).chain_update([0]);
                let hash = events.iter().map(|event| event.id.as_str()).fold(Sha256::new(), add);
                encoded(&format!("batch-{}", hex::encode(&hash.finalize()[..16])))
            }
        };
        let signatures = self.0.iter().map(|mac| {
            let mac = mac.clone().chain_update(&id).chain_update(format!(".{timestamp}."));
            format!("v1,{}", BASE64_STANDARD.encode(mac.chain_update(body).finalize().into_bytes()))
        });
        if let Ok(signatures) = signatures.collect::<Vec<_>>().join(" ").try_into() {
            headers.insert("webhook-signature", signatures);
        }
        headers.insert("webhook-timestamp", timestamp.into());
        headers.insert("webhook-id", id);
    }
}
