//! Declaring subscriptions, publishing to them, and watching what becomes of them.

use std::ops::Range;

use bson::{Document, doc};
use serde_json::{Value, json};

use super::{TestEnv, eventually};

impl TestEnv {
    /// The smallest manifest, delivering to `self.sink`, with `spec` merged over it. Its topic is
    /// its name, and its consumer group is `e2e`.
    pub fn manifest(&self, name: &str, spec: Value) -> Value {
        let smallest = json!({
            "mongodb": {"secretRef": {"name": "mongodb"}},
            "consumerGroup": "e2e",
            "topic": name,
            "sink": {"url": self.sink.url()},
        });
        json!({
            "apiVersion": "pulse-operator.dev/v1alpha1",
            "kind": "PulseSubscription",
            "metadata": {"name": name},
            "spec": merged(smallest, spec),
        })
    }

    /// Applies [`Self::manifest`] and waits until it is Ready.
    pub async fn subscribe(&self, name: &str, spec: Value) -> Value {
        self.apply(&self.manifest(name, spec)).await;
        self.wait_ready(name).await
    }

    /// Waits until the status describes the latest spec and `check` holds for the resource.
    pub async fn wait_for(&self, name: &str, what: &str, check: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("{name}: {what}"), async || {
            let psub = self.get(&qualified(name)).await;
            let current = psub["status"]["observedGeneration"] == psub["metadata"]["generation"];
            if current && check(&psub) { Ok(psub) } else { Err(psub["status"].to_string()) }
        })
        .await
    }

    pub async fn wait_ready(&self, name: &str) -> Value {
        self.wait_for(name, "Ready", |psub| condition(psub, "Ready")["status"] == "True").await
    }

    /// Waits for a condition's status (`True` or `False`) and reason, and returns its message.
    pub async fn wait_condition(
        &self,
        name: &str,
        kind: &str,
        status: &str,
        reason: &str,
    ) -> String {
        let matches = |psub: &Value| {
            let found = condition(psub, kind);
            found["status"] == status && found["reason"] == reason
        };
        let psub = self.wait_for(name, &format!("{kind}={status} ({reason})"), matches).await;
        condition(&psub, kind)["message"].as_str().unwrap().to_owned()
    }

    /// The subscription's worker pods, canaries included, that are not being deleted.
    pub async fn worker_pods(&self, name: &str) -> Vec<Value> {
        let selector = format!("--selector=pulse-operator.dev/subscription={name}");
        let list = self.kubectl(&["get", "pods", &selector]).json().await;
        let pods = list["items"].as_array().unwrap().iter();
        pods.filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()).cloned().collect()
    }

    /// The subscription's document in MongoDB.
    pub async fn stored_subscription(&self, topic: &str) -> Option<Document> {
        let subscriptions = self.db.collection("orionjs.pulse.subscriptions");
        subscriptions.find_one(doc! {"topic": topic}).await.unwrap()
    }

    /// Publishes `{"n": N}` for each number in turn, through `pulse publish`.
    pub async fn publish(&self, topic: &str, numbers: Range<u64>) {
        for n in numbers {
            self.pulse(&["publish", topic, "--data", &json!({"n": n}).to_string()]).ok().await;
        }
    }
}

/// A name alone is a subscription's.
pub fn qualified(name: &str) -> String {
    if name.contains('/') { name.into() } else { format!("psub/{name}") }
}

/// The resource's condition of that type, or null.
pub fn condition<'a>(psub: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = psub["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

/// A JSON merge patch: objects merge, null removes, and anything else replaces.
pub fn merged(base: Value, patch: Value) -> Value {
    let Value::Object(patch) = patch else { return patch };
    let mut fields = if let Value::Object(fields) = base { fields } else { Default::default() };
    for (name, value) in patch {
        let old = fields.remove(&name).unwrap_or_default();
        if !value.is_null() {
            fields.insert(name, merged(old, value));
        }
    }
    Value::Object(fields)
}
