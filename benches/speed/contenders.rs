//! The processes that are measured: `pulse`, and Node Pulse through our driver.

use std::{
    io::Write,
    process::{Child, Command, Stdio},
};

use serde_json::{Value, json};

use crate::lab::GROUP;

/// Dropping it kills it.
pub struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

impl Process {
    /// The most memory that has been resident, in MB.
    pub fn peak_megabytes(&self) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
    }
}

pub fn pulse(uri: &str, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pulse"));
    command.args(args).env("PULSE_MONGODB_URI", uri).env("RUST_LOG", "warn");
    command
}

pub fn spawn(command: &mut Command) -> Process {
    Process(command.spawn().unwrap())
}

fn merged(mut object: Value, more: &Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

/// `pulse worker -f` on these topics, with defaults for all that `spec` leaves out.
pub fn worker(uri: &str, topics: &[&str], spec: &Value) -> Process {
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "db"}, "stringData": {"uri": uri}});
    let subscriptions = topics.iter().map(|topic| {
        let base = json!({"mongodb": {"secretRef": {"name": "db"}}, "consumerGroup": GROUP, "topic": topic, "offsetReset": "earliest"});
        json!({"apiVersion": "pulse-operator.dev/v1alpha1", "kind": "PulseSubscription", "metadata": {"name": topic}, "spec": merged(base, spec)})
    });
    let list = json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(subscriptions.chain([secret]))});
    let mut worker = spawn(pulse(uri, &["worker", "-f", "-"]).stdin(Stdio::piped()));
    worker.0.stdin.take().unwrap().write_all(list.to_string().as_bytes()).unwrap();
    worker
}

pub fn has_node() -> bool {
    std::env::var_os("PULSE_NODE_MODULE").is_some()
}

/// The settings here are the best of the scenario `node-settings`.
fn node_command(uri: &str, topic: &str, job: &Value) -> Option<Command> {
    let best = json!({"replicas": 4, "workerCount": 16, "maxPoolSize": 16, "pollIntervalMs": 50});
    let settings = job.get("settings").unwrap_or(&best);
    let connect = merged(json!({"connectionString": uri, "consumerGroup": GROUP}), settings);
    let job =
        merged(json!({"topic": topic, "replicas": settings["replicas"], "connect": connect}), job);
    let mut command = Command::new("node");
    command
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/speed/node_driver.mjs"))
        .arg(job.to_string());
    has_node().then_some(command)
}

/// A Node consumer. `job` may hold `sinkUrl`, `batchSize`, and `settings` in place of the best.
pub fn node(uri: &str, topic: &str, job: &Value) -> Option<Process> {
    node_command(uri, topic, job).as_mut().map(spawn)
}

/// Node's publishes a second, from this many tasks.
pub fn node_publish_rate(uri: &str, tasks: usize, count: usize) -> Option<f64> {
    let publish = json!({"tasks": tasks, "count": count, "data": crate::lab::payload(0, crate::lab::PAYLOAD_BYTES)});
    let job = json!({"publish": publish, "settings": {"replicas": 1, "maxPoolSize": tasks}});
    let output = node_command(uri, "node", &job)?.stderr(Stdio::inherit()).output().unwrap();
    Some(count as f64 / String::from_utf8(output.stdout).unwrap().trim().parse::<f64>().unwrap())
}
