//! A real Prometheus, which scrapes what the chart's PodMonitors select.

use std::process::Stdio;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::{Operator, TestEnv, eventually, http_get};

pub struct Prometheus {
    address: String,
    _server: Child,
    _folder: TempDir,
}

impl Prometheus {
    /// Scrapes the pods that exist now, each second, and evaluates the chart's alerts.
    pub async fn start(env: &TestEnv) -> Self {
        let values = [
            "--values=e2e/values.yaml",
            "--set=monitoring.podMonitors=true,monitoring.alerts=true",
        ];
        let render = env.operator.helm(&["template", Operator::RELEASE, "charts/pulse-operator"]);
        let rendered =
            render.args(values).args(["--show-only=templates/monitoring.yaml"]).ok().await;
        let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered).unwrap();
        let of_kind = |kind: &'static str| objects.iter().filter(move |it| it["kind"] == kind);
        let mut targets = Vec::new();
        for monitor in of_kind("PodMonitor") {
            targets.extend(selected_by(env, &monitor["spec"]).await);
        }

        let folder = TempDir::new().unwrap();
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": "pulse", "static_configs": [{"targets": targets}]}],
        });
        let rules = &of_kind("PrometheusRule").next().unwrap()["spec"];
        std::fs::write(folder.path().join("rules.yaml"), rules.to_string()).unwrap();
        std::fs::write(folder.path().join("prometheus.yaml"), config.to_string()).unwrap();
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let server = Command::new("prometheus")
            .args([
                "--config.file=prometheus.yaml",
                "--storage.tsdb.path=data",
                "--log.level=error",
            ])
            .arg(format!("--web.listen-address={address}"))
            .current_dir(&folder)
            .stdout(Stdio::null())
            .kill_on_drop(true)
            .spawn();
        Self { address: address.to_string(), _server: server.unwrap(), _folder: folder }
    }

    /// Waits until the query has had a sample in the last ten minutes, and returns its last.
    pub async fn wait_sample(&self, query: &str) -> f64 {
        let mut url =
            reqwest::Url::parse(&format!("http://{}/api/v1/query", self.address)).unwrap();
        // The comparison drops NaN, which a quantile of no calls is.
        let recent = format!("last_over_time((({query}) >= 0)[10m:1s])");
        url.query_pairs_mut().append_pair("query", &recent);
        eventually(query, async || {
            let answer = http_get(url.as_str()).await.map_err(|error| error.to_string())?;
            let answer: Value = serde_json::from_str(&answer).unwrap();
            let sample = answer["data"]["result"][0]["value"][1].as_str();
            sample.map(|value| value.parse().unwrap()).ok_or(answer.to_string())
        })
        .await
    }
}

async fn selected_by(env: &TestEnv, monitor: &Value) -> Vec<String> {
    let selector = &monitor["selector"];
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let labels = selector["matchLabels"].as_object().unwrap().iter();
    let mut terms: Vec<_> = labels.map(|(key, value)| format!("{key}={}", text(value))).collect();
    for term in selector["matchExpressions"].as_array().into_iter().flatten() {
        let values: Vec<_> = term["values"].as_array().unwrap().iter().map(text).collect();
        terms.push(format!("{} in ({})", text(&term["key"]), values.join(",")));
    }
    let get = ["get", "pods", "--selector", &terms.join(",")];
    let elsewhere = monitor["namespaceSelector"].is_object();
    let pods = if elsewhere { env.kubectl(&get) } else { env.operator.kubectl(&get) }.json().await;
    let address = |pod: &Value| {
        let mut ports = pod["spec"]["containers"][0]["ports"].as_array().unwrap().iter();
        let port = ports.find(|port| port["name"] == monitor["podMetricsEndpoints"][0]["port"]);
        format!("{}:{}", text(&pod["status"]["podIP"]), port.unwrap()["containerPort"])
    };
    pods["items"].as_array().unwrap().iter().map(address).collect()
}
