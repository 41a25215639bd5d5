//! The chart's own promises: what it refuses, and how little it grants.

use crate::support::{Operator, TestEnv};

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
