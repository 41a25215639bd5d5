//! A test's own release of the chart.

use serde_json::Value;

use super::Cmd;

pub struct Operator {
    pub namespace: String,
    /// Helm options that every install and upgrade of this release gets.
    options: Vec<String>,
}

impl Operator {
    /// The name of the release, and of its Deployment and service account.
    pub const RELEASE: &str = "pulse";
    pub const PODS: &str = "--selector=app.kubernetes.io/name=pulse-operator";

    /// Serves one namespace, with Roles only, from another.
    pub(super) fn serving(namespace: &str) -> Self {
        let values = format!("--set=watchNamespaces={{{namespace}}},clusterName=e2e");
        let options = vec![values, "--set=crds.install=false".into()];
        Self { namespace: format!("{namespace}-operator"), options }
    }

    /// The chart's defaults. The release that `run.sh` made the CRD with had this name.
    pub(super) fn cluster_wide() -> Self {
        Self { namespace: "pulse-system".into(), options: Vec::new() }
    }

    /// Installs or upgrades the release, and waits for it. Values of earlier calls are not kept.
    pub async fn install(&self, helm_args: &[&str]) {
        self.install_chart("charts/pulse-operator", helm_args).ok().await;
    }

    pub fn install_chart(&self, chart: &str, helm_args: &[&str]) -> Cmd {
        self.helm(&["upgrade", "--install", Self::RELEASE, chart, "--values=e2e/values.yaml"])
            .args(["--wait", "--timeout=3m", "--force-conflicts"])
            .args(&self.options)
            .args(helm_args)
    }

    pub async fn uninstall(&self) {
        for command in self.uninstall_commands() {
            command.ok().await;
        }
    }

    /// Not `--cascade=foreground`: Helm may return while the Deployment lingers, and the next
    /// install would adopt it just before it goes.
    pub(super) fn uninstall_commands(&self) -> [Cmd; 2] {
        [
            self.helm(&["uninstall", Self::RELEASE, "--ignore-not-found"]),
            self.kubectl(&["wait", "pods", Self::PODS, "--for=delete", "--timeout=3m"]),
        ]
    }

    /// Ends its pods without notice, as a crash would. The Deployment starts new ones.
    pub async fn kill(&self) {
        self.kubectl(&["delete", "pods", Self::PODS, "--grace-period=0", "--force"]).ok().await;
    }

    pub async fn pods(&self) -> Value {
        self.kubectl(&["get", "pods", Self::PODS]).json().await["items"].take()
    }

    pub async fn logs(&self) -> String {
        self.kubectl(&["logs", Self::PODS, "--tail=-1"]).ok().await
    }

    pub fn kubectl(&self, args: &[&str]) -> Cmd {
        Cmd::new("kubectl").args(["--namespace", &self.namespace]).args(args)
    }

    pub fn helm(&self, args: &[&str]) -> Cmd {
        Cmd::new("helm").args(["--namespace", &self.namespace]).args(args)
    }
}
