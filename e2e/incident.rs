//! The runbook of docs/operating.md, from the first sign to an empty backlog.

use std::ops::Range;

use serde_json::{Value, json};

use crate::support::{Cmd, Prometheus, TestEnv, eventually};

const NAME: &str = "orders";
const TOKEN: &str = "a-token-for-the-incident";

#[tokio::test]
async fn the_alert_rules_fire_when_they_should_and_only_then() {
    Cmd::new("promtool").args(["test", "rules", "e2e/alerts.yaml"]).ok().await;
}

#[tokio::test]
async fn an_incident_is_seen_traced_and_mended_with_these_tools_alone() {
    let env = TestEnv::without_operator("incident").await;
    let gateway = Gateway::install(&env).await;
    env.subscribe(NAME, json!({"pollIntervalMs": 100})).await;
    let prometheus = Prometheus::start(&env).await;
    prometheus.wait_sample("count(up == 1) == 3").await;
    let pulse = |args: &[&str]| {
        Cmd::new(env!("CARGO_BIN_EXE_pulse")).args(args).args([NAME, "--namespace", &env.namespace])
    };

    // A bad release rejects some events, and then fails for all.
    env.sink.answer_with(|call| if call.body["n"] == 3 || call.body["n"] == 7 { 422 } else { 200 });
    gateway.publish(0..10).await;
    env.wait_for(NAME, "two dead letters", |it| it["status"]["backlog"]["deadLetters"] == 2).await;
    prometheus.wait_sample(r#"ALERTS{alertname="PulseDeadLetters", alertstate="firing"}"#).await;
    env.sink.answer(502);
    gateway.publish(10..60).await;

    let message = env.wait_condition(NAME, "BacklogHealthy", "False", "SinkUnavailable").await;
    assert!(message.contains("502"), "{message}");
    assert!(env.wait_event(NAME, "SinkUnavailable").await.contains("502"));
    for query in [
        "pulse_worker_breaker_open == 1",
        "pulse_subscription_backlog_events == 50",
        r#"pulse_subscription_backlog_problem{reason="SinkUnavailable"}"#,
        r#"ALERTS{alertname="PulseBacklogUnhealthy"}"#,
        r#"pulse_gateway_events_total{client="shop"} == 60"#,
    ] {
        prometheus.wait_sample(query).await;
    }
    let status = pulse(&["status"]).ok().await;
    assert!(status.contains("SinkUnavailable") && status.contains("502"), "{status}");
    assert!(status_through_kubectl(&env).await.contains("SinkUnavailable"));
    let history = pulse(&["history", "--status=error", "--since=15m"]).ok().await;
    assert!(history.contains("502") && history.contains("422"), "{history}");

    env.sink.answer(200);
    env.sink.wait_accepted(10..60).await;
    let listed = pulse(&["dead-letters", "list"]).json().await;
    assert_eq!(listed["deadLetters"].as_array().unwrap().len(), 2, "the outage made none");
    let retried = pulse(&["dead-letters", "retry", "--error=HttpStatus: 422", "--yes"]).ok().await;
    assert_eq!(retried, "Retried 2 events.\n");
    env.sink.wait_accepted(0..60).await;
    env.wait_for(NAME, "nothing owed", |psub| {
        let backlog = &psub["status"]["backlog"];
        backlog["total"] == 0 && backlog["deadLetters"] == 0
    })
    .await;
    assert_eq!(env.sink.accepted().len(), 60);

    every_panel_of_the_dashboard_has_data(&env, &prometheus).await;
}

/// Of the whole namespace, with the command linked as a plugin.
async fn status_through_kubectl(env: &TestEnv) -> String {
    let folder = tempfile::tempdir().unwrap();
    let plugin = folder.path().join("kubectl-pulse");
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_pulse"), plugin).unwrap();
    let path = format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap());
    let status = Cmd::new("kubectl").args(["pulse", "status", "--namespace", &env.namespace]);
    status.env("PATH", &path).ok().await
}

async fn every_panel_of_the_dashboard_has_data(env: &TestEnv, prometheus: &Prometheus) {
    let stored = env.operator.kubectl(&["get", "configmap/pulse-dashboard"]).json().await;
    let dashboard: Value =
        serde_json::from_str(stored["data"]["pulse.json"].as_str().unwrap()).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    assert!(panels.len() > 10);
    for target in panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        prometheus.wait_sample(&query.replace("$group", "e2e").replace("$topic", NAME)).await;
    }
}

struct Gateway(String);

impl Gateway {
    async fn install(env: &TestEnv) -> Self {
        let tokens = format!("tokens=shop {TOKEN} {NAME}");
        for (name, key) in [("mongodb", &format!("uri={}", env.uri)), ("pulse-gateway", &tokens)] {
            env.operator
                .kubectl(&["create", "secret", "generic", name, "--from-literal", key])
                .ok()
                .await;
        }
        env.operator
            .install(&["--set=gateway.enabled=true,gateway.replicas=1,monitoring.dashboard=true"])
            .await;
        let service = env.operator.kubectl(&["get", "service/pulse-gateway"]).json().await;
        let root = format!("http://{}/v1", service["spec"]["clusterIP"].as_str().unwrap());
        let description = format!("{root}/openapi.yaml");
        eventually("the gateway's Service", async || crate::support::http_get(&description).await)
            .await;
        Self(format!("{root}/topics/{NAME}/events"))
    }

    async fn publish(&self, numbers: Range<u64>) {
        let lines: String = numbers.map(|n| format!("{}\n", json!({"n": n}))).collect();
        let post = reqwest::Client::builder().no_proxy().build().unwrap().post(&self.0);
        let post = post.bearer_auth(TOKEN).header("content-type", "application/jsonl").body(lines);
        assert_eq!(post.send().await.unwrap().status(), 201);
    }
}
