//! The chart's own promises: what it refuses, and how little it grants.

use serde_json::json;

use crate::support::{NEXT_IMAGE, Operator, TestEnv, condition};

async fn can(env: &TestEnv, request: &str) -> bool {
    let account = format!("system:serviceaccount:{}:{}", env.operator.namespace, Operator::RELEASE);
    let ask = env.kubectl(&["auth", "can-i", "--as", &account]).args(request.split(' '));
    let answer = ask.output().await;
    assert!(answer.success || answer.stdout.starts_with("no"), "{answer:?}");
    answer.success
}

#[tokio::test]
async fn with_named_namespaces_the_operator_has_no_rights_elsewhere() {
    let env = TestEnv::without_operator("roles").await;
    env.operator.install(&["--set=replicas=0"]).await;

    let manifest = env.operator.helm(&["get", "manifest", Operator::RELEASE]).ok().await;
    assert!(!manifest.contains("ClusterRole"), "{manifest}");
    assert!(can(&env, "get secrets").await);
    for request in [
        "list secrets",
        "watch secrets",
        "create pods",
        "delete psub",
        "get secrets --namespace=default",
        "list psub --all-namespaces",
    ] {
        assert!(!can(&env, request).await, "the operator may {request}");
    }
}

#[tokio::test]
async fn the_chart_can_pin_the_workers_image_and_allow_a_uri_to_name_files() {
    let env = TestEnv::without_operator("pinned").await;
    env.operator
        .install(&["--set", &format!("workerImage={NEXT_IMAGE},allowAmbientCredentials=true")])
        .await;
    env.subscribe("orders", json!({})).await;
    assert_eq!(env.worker_pods("orders").await[0]["spec"]["containers"][0]["image"], NEXT_IMAGE);

    env.put_secret("files", &[("uri", &format!("{}&tlsCAFile=/absent.pem", env.uri))]).await;
    env.declare("files", json!({"mongodb": {"secretRef": {"name": "files"}}})).await;
    let psub =
        env.wait_for("files", "a problem", |it| condition(it, "Ready")["status"] == "False").await;
    let message = condition(&psub, "Ready")["message"].as_str().unwrap();
    assert!(message.contains("No such file"), "the operator did not try the file: {message}");
}

#[tokio::test]
async fn values_that_cannot_work_are_refused_by_name() {
    let env = TestEnv::without_operator("values").await;
    for (value, complaint) in [
        ("image.repository=", "No image is published"),
        ("clusterName=", "Set clusterName"),
        ("log.format=xml", "/log/format"),
        ("maxConcurrentRollouts=0", "/maxConcurrentRollouts"),
        ("watchNamespace=shop", "watchNamespace"),
    ] {
        let install = env.operator.install_chart("charts/pulse-operator", &["--set", value]);
        let error = install.fails().await;
        assert!(error.contains(complaint), "{value}: {error}");
    }
}
