//! What is measured: `pulse`, its last release, the library, and Node Pulse through our driver.

use std::{
    io::{BufRead, BufReader, Write},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use pulse::{Listener, Options, Pulse, Received};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    knobs,
    lab::{CALLS, GROUP, Handled, PAYLOAD_BYTES, payload},
};

pub const OURS: &str = "Ours";
pub const RELEASE: &str = "The last release";
pub const NODE: &str = "Node Pulse";

/// Dropping it kills it.
pub struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    /// The most memory that has been resident, in MB.
    pub fn peak_megabytes(&self) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
    }
}

pub fn merged(mut object: Value, more: &Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

/// A `pulse` program.
pub struct Binary {
    pub name: &'static str,
    path: PathBuf,
}

impl Binary {
    pub fn ours() -> Self {
        Self { name: OURS, path: env!("CARGO_BIN_EXE_pulse").into() }
    }

    /// Ours, and then the last release if there is one.
    pub fn all() -> Vec<Self> {
        let release =
            knobs::contender(knobs::RELEASE_BINARY).map(|path| Self { name: RELEASE, path });
        [Self::ours()].into_iter().chain(release).collect()
    }

    pub fn command(&self, uri: &str, args: &[&str]) -> Command {
        let mut command = Command::new(&self.path);
        command.args(args).env("PULSE_MONGODB_URI", uri).env("RUST_LOG", "warn");
        command
    }

    /// `pulse worker -f` on these topics, with defaults for all that `spec` leaves out.
    pub fn worker(&self, uri: &str, topics: &[&str], spec: &Value) -> Process {
        self.worker_with_secret(uri, topics, spec, &json!({}))
    }

    /// `sink_secret` is the data of a Secret named `sink`.
    pub fn worker_with_secret(
        &self,
        uri: &str,
        topics: &[&str],
        spec: &Value,
        sink_secret: &Value,
    ) -> Process {
        let secrets = [("db", &json!({"uri": uri})), ("sink", sink_secret)].map(|(name, data)| {
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})
        });
        let subscriptions = topics.iter().map(|topic| {
            let base = json!({"mongodb": {"secretRef": {"name": "db"}}, "consumerGroup": GROUP, "topic": topic, "offsetReset": "earliest"});
            json!({"apiVersion": "pulse-operator.dev/v1alpha1", "kind": "PulseSubscription", "metadata": {"name": topic}, "spec": merged(base, spec)})
        });
        let list = json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(subscriptions.chain(secrets))});
        let mut command = self.command(uri, &["worker", "-f", "-"]);
        let mut worker = Process::spawn(command.stdin(Stdio::piped()));
        worker.0.stdin.take().unwrap().write_all(list.to_string().as_bytes()).unwrap();
        worker
    }
}

#[derive(serde::Deserialize)]
#[expect(dead_code, reason = "decoding it is the work")]
struct Payload {
    n: i64,
    text: String,
}

pub fn listener(topic: &str) -> Listener {
    Listener::new(topic).from_earliest().max_concurrency(CALLS)
}

/// A library consumer in this process. Its handler gets a typed payload, and only counts it.
pub async fn library(uri: &str, listener: Listener, handled: Handled) -> Pulse {
    let pulse = Pulse::connect(Options::new(uri, GROUP)).await.unwrap();
    let count = move |events| {
        handled.add(events);
        std::future::ready(Ok(()))
    };
    match listener.settings.batch_size {
        Some(size) => {
            let handler = move |batch: Vec<Received<Payload>>| count(batch.len());
            pulse.subscribe_batch(listener, size, handler).await
        }
        None => pulse.subscribe(listener, move |_: Received<Payload>| count(1)).await,
    }
    .unwrap();
    pulse
}

/// Node on a script of this folder, with `job` as its argument.
pub fn script(name: &str, job: &Value) -> Command {
    let mut command = Command::new("node");
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/speed").join(name));
    command.arg(job.to_string());
    command
}

pub fn json_output<T: DeserializeOwned>(mut command: Command) -> T {
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{command:?} failed");
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The settings here are the best of the scenario `node-settings`.
fn node_command(uri: &str, topic: &str, job: &Value) -> Option<Command> {
    knobs::contender(knobs::NODE_MODULE)?;
    let best = json!({"replicas": 4, "workerCount": 16, "maxPoolSize": 16, "pollIntervalMs": 50});
    let settings = job.get("settings").unwrap_or(&best);
    let connect = merged(json!({"connectionString": uri, "consumerGroup": GROUP}), settings);
    let base = json!({"topic": topic, "replicas": settings["replicas"], "connect": connect});
    Some(script("node_driver.mjs", &merged(base, job)))
}

/// A Node consumer. `job` may hold the fields of a Job in `node_driver.mjs`, and `settings` in place
/// of the best. If it has a `count`, that is added to `handled` once so many events are handled.
pub fn node(uri: &str, topic: &str, job: &Value, handled: &Handled) -> Option<Process> {
    let mut node = Process::spawn(node_command(uri, topic, job)?.stdout(Stdio::piped()));
    let (output, handled) = (BufReader::new(node.0.stdout.take().unwrap()), handled.clone());
    let counts = output.lines().map_while(Result::ok).filter_map(|line| line.parse().ok());
    std::thread::spawn(move || counts.for_each(|count| handled.add(count)));
    Some(node)
}

/// Node's publishes a second, when each of `tasks` publishes `each` events.
pub fn node_publish_rate(uri: &str, tasks: usize, each: usize) -> Option<f64> {
    let count = tasks * each;
    let publish = json!({"tasks": tasks, "count": count, "data": payload(0, PAYLOAD_BYTES)});
    let job = json!({"publish": publish, "settings": {"replicas": 1, "maxPoolSize": tasks}});
    Some(count as f64 / json_output::<f64>(node_command(uri, "node", &job)?))
}
