use std::{fs, process::ExitStatus};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::{GROUP, TOPIC, TestDb, eventually};

impl TestDb {
    /// A subscription of [`GROUP`] to [`TOPIC`] from the earliest event. The fields of `spec` replace these.
    pub fn manifest(&self, spec: Value) -> Value {
        let mut whole = json!({
            "mongodb": {"secretRef": {"name": "mongodb"}},
            "consumerGroup": GROUP, "topic": TOPIC, "offsetReset": "earliest", "pollIntervalMs": 50,
        });
        whole.as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
        let name = format!(
            "{}-{}",
            whole["consumerGroup"].as_str().unwrap(),
            whole["topic"].as_str().unwrap()
        );
        json!({
            "apiVersion": "pulse-operator.dev/v1alpha1", "kind": "PulseSubscription",
            "metadata": {"name": name}, "spec": whole,
        })
    }

    /// `pulse worker -f` on [`Self::manifest`].
    pub fn worker(&self, spec: Value) -> WorkerProcess {
        WorkerProcess::start(&[self.manifest(spec)], &[("mongodb/uri", &self.uri)], |_| {})
    }
}

/// A `pulse worker -f` or `pulse gateway` process. Dropping it kills it.
pub struct WorkerProcess {
    child: Child,
    dir: TempDir,
}

impl WorkerProcess {
    /// Each secret is a `NAME/KEY` and its value.
    pub fn start(
        manifests: &[Value],
        secrets: &[(&str, &str)],
        adjust: impl FnOnce(&mut Command),
    ) -> Self {
        let dir = TempDir::new().unwrap();
        let list = json!({"apiVersion": "v1", "kind": "List", "items": manifests});
        fs::write(dir.path().join("manifests.json"), list.to_string()).unwrap();
        let args =
            ["worker", "-f", "manifests.json", "--secrets-dir=secrets", "--listen=127.0.0.1:0"];
        Self::run(dir, &args, secrets, adjust)
    }

    /// With the secrets `mongodb/uri` and `gateway/tokens`.
    pub fn gateway(uri: &str, tokens: &str, more: &[&str]) -> Self {
        let files =
            ["--mongodb-uri-file=secrets/mongodb/uri", "--tokens-file=secrets/gateway/tokens"];
        let addresses = ["--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0"];
        let args = [&["gateway"], &files[..], &addresses, more].concat();
        let secrets = [("mongodb/uri", uri), ("gateway/tokens", tokens)];
        Self::run(TempDir::new().unwrap(), &args, &secrets, |_| {})
    }

    fn run(
        dir: TempDir,
        args: &[&str],
        secrets: &[(&str, &str)],
        adjust: impl FnOnce(&mut Command),
    ) -> Self {
        secrets.iter().for_each(|(path, value)| write_secret(&dir, path, value));
        let mut command = Command::new(env!("CARGO_BIN_EXE_pulse"));
        command
            .args(args)
            .arg("--log-format=json")
            .current_dir(&dir)
            .env_remove("RUST_LOG")
            .stderr(fs::File::create(dir.path().join("log")).unwrap())
            .kill_on_drop(true);
        adjust(&mut command);
        Self { child: command.spawn().unwrap(), dir }
    }

    pub fn pid(&self) -> u32 {
        self.child.id().expect("the worker has exited")
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap()
    }

    pub fn set_secret(&self, path: &str, value: &str) {
        write_secret(&self.dir, path, value);
    }

    /// Where it serves `the API`, or `health and metrics`.
    pub async fn address_of(&self, what: &str) -> String {
        eventually(what, async || {
            let log = self.log();
            let mut lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
            let line = lines.find(|line| line["message"] == format!("serving {what}"));
            line.map(|line| line["address"].as_str().unwrap().to_owned()).ok_or(log.clone())
        })
        .await
    }

    /// The status and body of `/readyz`, `/healthz` or `/metrics`.
    pub async fn get(&self, path: &str) -> (u16, String) {
        let address = self.address_of("health and metrics");
        let response = reqwest::get(format!("http://{}{path}", address.await)).await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    pub async fn wait_ready(&self) {
        super::until_equal("/readyz", (200, "ok\n".into()), async || self.get("/readyz").await)
            .await
    }

    /// `name` is such as `STOP`.
    pub fn signal(&self, name: &str) {
        super::servers::signal(self.pid(), name);
    }

    pub async fn exit(&mut self) -> ExitStatus {
        eventually("the worker to exit", async || self.child.try_wait().unwrap().ok_or("it runs"))
            .await
    }

    pub async fn terminate(&mut self) {
        self.signal("TERM");
        assert!(self.exit().await.success(), "{}", self.log());
    }
}

fn write_secret(dir: &TempDir, path: &str, value: &str) {
    let (path, draft) = (dir.path().join("secrets").join(path), dir.path().join("draft"));
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&draft, value).unwrap();
    fs::rename(draft, path).unwrap();
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let last: Vec<_> = log.lines().rev().take(30).collect();
            last.iter().rev().for_each(|line| eprintln!("worker: {line}"));
        }
    }
}
