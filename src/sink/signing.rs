//! Standard Webhooks signatures.

use base64::{Engine, prelude::BASE64_STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use sha2::{Digest, Sha256};

use super::format::encoded;
use crate::{consumer::Call, model::Invalid};

const WEBHOOK_ID: HeaderName = HeaderName::from_static("webhook-id");
const WEBHOOK_TIMESTAMP: HeaderName = HeaderName::from_static("webhook-timestamp");
const WEBHOOK_SIGNATURE: HeaderName = HeaderName::from_static("webhook-signature");
/// A space, `v1,` and 32 bytes in base64.
const SIGNATURE_LENGTH: usize = 48;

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
        let timestamp = HeaderValue::from(timestamp);
        let mut signatures = String::with_capacity(self.0.len() * SIGNATURE_LENGTH);
        for mac in &self.0 {
            let signed = [id.as_bytes(), b".", timestamp.as_bytes(), b".", body];
            let digest = signed.into_iter().fold(mac.clone(), Mac::chain_update).finalize();
            signatures.push_str(if signatures.is_empty() { "v1," } else { " v1," });
            BASE64_STANDARD.encode_string(digest.into_bytes(), &mut signatures);
        }
        headers.insert(WEBHOOK_SIGNATURE, signatures.try_into().expect("base64 is visible ASCII"));
        headers.insert(WEBHOOK_TIMESTAMP, timestamp);
        headers.insert(WEBHOOK_ID, id);
    }
}
