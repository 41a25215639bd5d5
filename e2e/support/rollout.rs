//! Watching rollouts and the operator that makes them.

use std::collections::BTreeSet;

use bson::{Document, doc};
use serde_json::{Value, json};

use super::{Cmd, TestEnv, eventually, merged, subscription::qualified};

/// `spec`, with a canary that is judged in seconds and is never taken for idle.
pub fn quick(spec: Value) -> Value {
    let canary = json!({"durationSeconds": 2, "minDeliveries": 3, "idleSeconds": 600});
    merged(json!({"rollout": {"canary": canary}, "pollIntervalMs": 100}), spec)
}

/// `spec`, with a canary that passes at once and then waits for a person.
pub fn manual(spec: Value) -> Value {
    merged(
        json!({"rollout": {"canary": {"manual": true, "durationSeconds": 0, "idleSeconds": 0}}}),
        spec,
    )
}

pub async fn http_get(url: &str) -> reqwest::Result<String> {
    let client = reqwest::Client::builder().no_proxy().build()?;
    client.get(url).send().await?.error_for_status()?.text().await
}

impl TestEnv {
    /// A spec's `sink`, on another path of the test's sink.
    pub fn sink_at(&self, path: &str) -> Value {
        json!({"url": format!("http://{}{path}", self.sink.address)})
    }

    /// Applies [`Self::manifest`], and does not wait.
    pub async fn declare(&self, name: &str, spec: Value) {
        self.apply(&self.manifest(name, spec)).await;
    }

    /// Waits for `status.rollout`'s phase or reason to be `step`, and returns that object.
    pub async fn wait_rollout(&self, name: &str, step: &str) -> Value {
        let reached = |psub: &Value| {
            ["phase", "reason"].iter().any(|field| psub["status"]["rollout"][field] == step)
        };
        self.wait_for(name, step, reached).await["status"]["rollout"].take()
    }

    /// Runs `pulse rollout VERB NAME`.
    pub fn rollout(&self, verb: &str, name: &str) -> Cmd {
        let command = self.pulse(&["rollout", verb, name, "--namespace", &self.namespace]);
        command.args((verb == "status").then_some("--timeout=180"))
    }

    pub async fn pod_names(&self, name: &str) -> BTreeSet<String> {
        let pods = self.worker_pods(name).await;
        pods.iter().map(|pod| pod["metadata"]["name"].as_str().unwrap().to_owned()).collect()
    }

    pub async fn wait_pods(&self, name: &str, expected: &BTreeSet<String>) {
        eventually(&format!("{name} to have the pods {expected:?}"), async || {
            let pods = self.pod_names(name).await;
            if pods == *expected { Ok(()) } else { Err(format!("{pods:?}")) }
        })
        .await
    }

    pub async fn stored_version(&self, topic: &str) -> i32 {
        self.stored_subscription(topic).await.unwrap().get_i32("configVersion").unwrap()
    }

    pub async fn count_deliveries(&self, filter: Document) -> u64 {
        self.db.collection::<()>("orionjs.pulse.deliveries").count_documents(filter).await.unwrap()
    }

    pub async fn dead_letters(&self) -> u64 {
        self.count_deliveries(doc! {"status": "v2-error"}).await
    }

    /// The resource's Kubernetes Events, oldest first, as reason and message.
    pub async fn events(&self, name: &str) -> Vec<(String, String)> {
        let only = format!(
            "--field-selector=involvedObject.kind=PulseSubscription,involvedObject.name={name}"
        );
        let list = self.kubectl(&["get", "events", &only, "--sort-by=.eventTime"]).json().await;
        let text = |event: &Value, field| event[field].as_str().unwrap().to_owned();
        list["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(|event| (text(event, "reason"), text(event, "message")))
            .collect()
    }

    /// Waits for an Event with this reason, and returns its message.
    pub async fn wait_event(&self, name: &str, reason: &str) -> String {
        eventually(&format!("the Event {reason} on {name}"), async || {
            let events = self.events(name).await;
            events
                .iter()
                .find(|event| event.0 == reason)
                .map(|event| event.1.clone())
                .ok_or(format!("{events:?}"))
        })
        .await
    }

    /// Where the operator's only pod serves its metrics.
    pub async fn metrics_address(&self) -> String {
        format!("{}:8080", self.operator.pods().await[0]["status"]["podIP"].as_str().unwrap())
    }

    pub async fn operator_metrics(&self) -> String {
        http_get(&format!("http://{}/metrics", self.metrics_address().await)).await.unwrap()
    }

    /// Waits until the operator has reconciled this many more times, to show that something stays put.
    pub async fn let_reconcile(&self, times: u64) {
        let count = async || {
            let metrics = self.operator_metrics().await;
            let mut samples = metrics.lines().filter_map(|line| {
                line.strip_prefix("pulse_operator_reconciles_total{result=\"ok\"} ")
            });
            samples.next().map_or(0, |count| count.parse::<u64>().unwrap())
        };
        let goal = count().await + times;
        eventually("more reconciles", async || {
            let count = count().await;
            if count >= goal { Ok(()) } else { Err(format!("{count} of {goal}")) }
        })
        .await
    }

    /// What Argo CD's health check makes of the resource as it now is. Like Argo CD, this gives the
    /// script no string library.
    pub async fn argo_health(&self, name: &str) -> String {
        let object = lua(&self.get(&qualified(name)).await);
        let check = "assert(loadfile('examples/gitops/argocd/health.lua'))";
        let script = format!(
            "local health = setfenv({check}, {{obj = {object}, ipairs = ipairs}})() \
             assert(#health.message > 0) io.write(health.status)"
        );
        Cmd::new("lua").args(["-"]).stdin(script).ok().await
    }
}

fn lua(value: &Value) -> String {
    let table = |entries: Vec<String>| format!("{{{}}}", entries.join(","));
    match value {
        Value::Null => "nil".into(),
        Value::String(text) => format!("[=====[{text}]=====]"),
        Value::Array(items) => table(items.iter().map(lua).collect()),
        Value::Object(fields) => {
            table(fields.iter().map(|(key, value)| format!("[{key:?}]={}", lua(value))).collect())
        }
        other => other.to_string(),
    }
}
