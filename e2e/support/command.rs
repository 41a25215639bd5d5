//! Runs kubectl, helm and pulse as a user would, from the repository's root.

use std::{ffi::OsStr, process::Stdio};

use serde_json::Value;
use tokio::{
    io::AsyncWriteExt,
    process::{Child, Command},
};

#[derive(Debug)]
pub struct Output {
    pub success: bool,
    pub stdout: String,
    pub stderr: String,
}

#[must_use]
pub struct Cmd {
    command: Command,
    stdin: String,
}

impl Cmd {
    pub fn new(program: &str) -> Self {
        // Without this, a stray `cargo test` would run kubectl against the developer's own cluster.
        assert!(
            std::env::var_os("CLUSTER_STATE").is_some_and(|state| {
                let kubeconfig = std::env::var_os("KUBECONFIG").unwrap_or_default();
                std::path::Path::new(&kubeconfig).starts_with(state)
            }),
            "these tests run inside the local cluster: start them with e2e/run.sh"
        );
        let mut command = Command::new(program);
        command.current_dir(env!("CARGO_MANIFEST_DIR")).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self { command, stdin: String::new() }
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn stdin(mut self, text: impl ToString) -> Self {
        self.stdin = text.to_string();
        self
    }

    pub async fn output(mut self) -> Output {
        let mut child = self.command.spawn().unwrap_or_else(|e| panic!("{}: {e}", self.line()));
        let mut stdin = child.stdin.take().unwrap();
        // A program may exit without reading its input; its status tells the rest.
        let write = async move { stdin.write_all(self.stdin.as_bytes()).await.ok() };
        let output = tokio::join!(write, child.wait_with_output()).1.unwrap();
        Output {
            success: output.status.success(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    /// Starts a program that runs until it is dropped. Its log goes to the test's.
    pub fn spawn(mut self) -> Child {
        self.command.stderr(Stdio::inherit()).spawn().unwrap()
    }

    /// Asserts that the command succeeds, and returns its standard output.
    pub async fn ok(self) -> String {
        let line = self.line();
        let output = self.output().await;
        assert!(output.success, "`{line}` failed:\n{}{}", output.stdout, output.stderr);
        output.stdout
    }

    /// Asserts that the command fails, and returns its standard error.
    pub async fn fails(self) -> String {
        let line = self.line();
        let output = self.output().await;
        assert!(!output.success, "`{line}` succeeded:\n{}", output.stdout);
        output.stderr
    }

    /// Runs it with `-o json`. No output, as from `--ignore-not-found`, is null.
    pub async fn json(self) -> Value {
        let stdout = self.args(["-o", "json"]).ok().await;
        if stdout.is_empty() { Value::Null } else { serde_json::from_str(&stdout).unwrap() }
    }

    /// Everything that it prints, whatever its status. This blocks, so `Drop` can use it.
    pub(super) fn transcript(self) -> String {
        let line = self.line();
        match self.command.into_std().output() {
            Ok(output) => {
                let text = [output.stdout, output.stderr].concat();
                format!("$ {line}\n{}", String::from_utf8_lossy(&text))
            }
            Err(error) => format!("$ {line}\n{error}\n"),
        }
    }

    fn line(&self) -> String {
        let command = self.command.as_std();
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
    }
}
