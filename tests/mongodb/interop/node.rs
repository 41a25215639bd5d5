//! A process of the real Node Pulse.

use std::{fs, ops::Range};

use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::process::{Child, Command};

use crate::support::{GROUP, TOPIC, TestDb, eventually, signal};

/// Dropping it kills it.
pub struct Node {
    child: Child,
    output: NamedTempFile,
}

impl Node {
    fn start(db: &TestDb, mut job: Value) -> Self {
        assert!(std::env::var_os("PULSE_NODE_MODULE").is_some(), "set PULSE_NODE_MODULE");
        job["topic"] = json!(TOPIC);
        job["connect"] = json!({
            "connectionString": db.uri, "consumerGroup": GROUP, "pollIntervalMs": 5,
            "workerCount": 8, "maxPoolSize": 8, "lockTimeoutMs": 3000,
        });
        let output = NamedTempFile::new().unwrap();
        let child = Command::new("node")
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mongodb/interop/node_pulse.mjs"))
            .arg(job.to_string())
            .stdout(output.reopen().unwrap())
            .kill_on_drop(true)
            .spawn();
        Self { child: child.unwrap(), output }
    }

    /// The options of a single receiver and, if this version has them, of a batch receiver.
    pub async fn receivers() -> Vec<Value> {
        let db = TestDb::new().await;
        let mut node = Self::start(&db, json!({}));
        assert!(node.child.wait().await.unwrap().success());
        if node.said("batches") == [true] {
            return vec![json!({}), json!({"batchSize": 20})];
        }
        println!("This Node Pulse has no batch receivers, so only single ones are tried");
        vec![json!({})]
    }

    pub async fn publish(db: &TestDb, numbers: Range<u32>) {
        let mut node = Self::start(db, json!({"publish": [numbers.start, numbers.end]}));
        assert!(node.child.wait().await.unwrap().success());
    }

    /// With the settings of [`crate::support::quick`], and `options` over them.
    pub async fn subscribe(db: &TestDb, options: Value, call_ms: u64) -> Self {
        let mut all = json!({"offsetReset": "earliest", "retryDelayMs": 10});
        all.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
        let mut node = Self::start(db, json!({"subscribe": all, "callMs": call_ms}));
        eventually("Node to subscribe", async || {
            assert_eq!(node.child.try_wait().unwrap(), None, "Node could not subscribe");
            node.said("subscribed").pop().ok_or("nothing")
        })
        .await;
        node
    }

    pub fn said(&self, kind: &str) -> Vec<Value> {
        let output = fs::read_to_string(&self.output).unwrap();
        let lines = output.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines.filter_map(|line| line.get(kind).cloned()).collect()
    }

    /// Each call's number and attempt.
    pub fn calls(&self) -> Vec<(u32, u32)> {
        serde_json::from_value(self.said("call").into()).unwrap()
    }

    pub fn numbers(&self) -> Vec<u32> {
        self.calls().into_iter().map(|(n, _)| n).collect()
    }

    pub async fn wait_number(&self, n: u32) {
        eventually(&format!("event {n} in Node"), async || {
            self.numbers().contains(&n).then_some(()).ok_or(format!("{:?}", self.said("error")))
        })
        .await
    }

    /// Closes gracefully, and returns the numbers that it got.
    pub async fn close(mut self) -> Vec<u32> {
        signal(self.child.id().unwrap(), "TERM");
        assert!(self.child.wait().await.unwrap().success());
        // Until it notices that we have its lease, it tries to insert batches that we have made.
        let mut errors = self.said("error");
        errors.retain(|error| !error.as_str().unwrap().contains("E11000"));
        assert_eq!(errors, Vec::<Value>::new());
        self.numbers()
    }
}
