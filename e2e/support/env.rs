//! One test's share of the cluster.

use std::any::Any;

use mongodb::{Client, Database};
use serde_json::{Value, json};
use tokio::sync::RwLock;

use super::{Cmd, Operator, Sink};

/// An operator that serves every namespace would act on other tests' resources, so it runs alone.
static CLUSTER: RwLock<()> = RwLock::const_new(());

/// Dropping it deletes its namespaces, after printing their state if the test has failed.
pub struct TestEnv {
    /// Enforces the `restricted` Pod Security level, and holds the Secret `mongodb`.
    pub namespace: String,
    /// What the Secret's key `uri` holds: the shared replica set, and this test's database.
    pub uri: String,
    pub db: Database,
    pub sink: Sink,
    pub operator: Operator,
    _turn: Box<dyn Any + Send + Sync>,
}

impl TestEnv {
    /// With an operator that serves this namespace alone. `name` is a short DNS label.
    pub async fn start(name: &str) -> Self {
        let env = Self::without_operator(name).await;
        env.operator.install(&[]).await;
        env
    }

    /// As [`Self::start`], but the test calls `operator.install` itself, if at all.
    pub async fn without_operator(name: &str) -> Self {
        let turn = Box::new(CLUSTER.read().await);
        Self::create(name, Operator::serving, turn).await
    }

    /// As [`Self::start`], for a test that needs all the machine's CPU. No other test runs meanwhile.
    pub async fn start_alone(name: &str) -> Self {
        let env = Self::create(name, Operator::serving, Box::new(CLUSTER.write().await)).await;
        env.operator.install(&[]).await;
        env
    }

    /// With the chart's defaults, a ClusterRole and the CRD among them. No other test runs meanwhile.
    pub async fn cluster_wide(name: &str) -> Self {
        let env = Self::alone(name).await;
        env.operator.install(&[]).await;
        env
    }

    /// With no operator, in this namespace or any other.
    pub async fn alone(name: &str) -> Self {
        let turn = Box::new(CLUSTER.write().await);
        Self::create(name, |_| Operator::cluster_wide(), turn).await
    }

    async fn create(
        name: &str,
        operator: fn(&str) -> Operator,
        turn: Box<dyn Any + Send + Sync>,
    ) -> Self {
        let namespace = format!("{name}-{:04x}", fastrand::u16(..));
        let server = std::env::var("PULSE_TEST_MONGODB_URI").expect("start these with e2e/run.sh");
        let uri = server.replace("/?", &format!("/{namespace}?"));
        let db = Client::with_uri_str(&uri).await.unwrap().database(&namespace);
        let (operator, sink) = (operator(&namespace), Sink::start().await);
        let env = Self { namespace, uri, db, sink, operator, _turn: turn };

        let mut items: Vec<_> = env.own_namespaces().map(restricted_namespace).collect();
        items.push(secret("mongodb", &[("uri", &env.uri)]));
        env.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items})).await;
        env
    }

    fn has_own_operator_namespace(&self) -> bool {
        self.operator.namespace.starts_with(&self.namespace)
    }

    fn own_namespaces(&self) -> impl Iterator<Item = &str> {
        let operator = self.has_own_operator_namespace().then_some(&*self.operator.namespace);
        std::iter::once(&*self.namespace).chain(operator)
    }

    pub fn kubectl(&self, args: &[&str]) -> Cmd {
        Cmd::new("kubectl").args(["--namespace", &self.namespace]).args(args)
    }

    pub fn helm(&self, args: &[&str]) -> Cmd {
        Cmd::new("helm").args(["--namespace", &self.namespace]).args(args)
    }

    /// The binary under test, with `PULSE_MONGODB_URI` set to this test's database.
    pub fn pulse(&self, args: &[&str]) -> Cmd {
        Cmd::new(env!("CARGO_BIN_EXE_pulse")).env("PULSE_MONGODB_URI", &self.uri).args(args)
    }

    pub fn apply_command(&self, manifest: &Value) -> Cmd {
        self.kubectl(&["apply", "--filename=-"]).stdin(manifest)
    }

    pub async fn apply(&self, manifest: &Value) {
        self.apply_command(manifest).ok().await;
    }

    /// Creates the Secret, or replaces its keys.
    pub async fn put_secret(&self, name: &str, keys: &[(&str, &str)]) {
        self.apply(&secret(name, keys)).await;
    }

    /// The object `KIND/NAME`, or null if there is none.
    pub async fn get(&self, object: &str) -> Value {
        self.kubectl(&["get", object, "--ignore-not-found"]).json().await
    }

    fn print_state(&self) {
        let logs = ["logs", "--selector=app.kubernetes.io/name", "--all-containers", "--prefix"];
        let commands = [
            self.kubectl(&["get", "ppool,psub", "--output=yaml"]),
            self.kubectl(&["get", "deployments,pods", "--output=wide"]),
            self.kubectl(&["events"]),
            self.kubectl(&logs).args(["--tail=40", "--ignore-errors"]),
            self.operator.kubectl(&["get", "pods"]),
            self.operator.kubectl(&logs).args(["--tail=80", "--ignore-errors"]),
        ];
        for command in commands {
            eprintln!("{}", command.transcript());
        }
    }
}

impl Drop for TestEnv {
    fn drop(&mut self) {
        let failed = std::thread::panicking();
        if failed {
            self.print_state();
        }
        if !self.has_own_operator_namespace() {
            for command in self.operator.uninstall_commands() {
                eprint!("{}", command.transcript());
            }
        }
        if !(failed && std::env::var("KEEP").is_ok_and(|keep| keep == "1")) {
            let delete = self.kubectl(&["delete", "namespace", "--wait=false"]);
            eprint!("{}", delete.args(self.own_namespaces()).transcript());
        }
    }
}

fn restricted_namespace(name: &str) -> Value {
    let labels =
        json!({"pod-security.kubernetes.io/enforce": "restricted", "pulse-operator.dev/e2e": ""});
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
}

fn secret(name: &str, keys: &[(&str, &str)]) -> Value {
    use base64::prelude::*;
    // Not `stringData`: a later apply would not remove its keys.
    let data: Value = keys.iter().map(|(key, text)| (*key, BASE64_STANDARD.encode(text))).collect();
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data})
}
