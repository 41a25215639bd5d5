//! Connections to the API server stall without closing.

use serde_json::json;
use tokio::time::timeout;

use crate::support::{ApiProxy, IMAGE, PATIENCE, TestEnv, eventually, http_get};

#[tokio::test]
async fn the_operator_goes_on_without_a_restart_after_all_its_connections_stall() {
    let (env, proxy) = tokio::join!(TestEnv::without_operator("stall"), ApiProxy::start());
    let listen = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let command = env.pulse(&["operator", "--cluster-name=e2e", "--worker-image", IMAGE]).args([
        format!("--watch-namespaces={}", env.namespace),
        format!("--lease-namespace={}", env.namespace),
        format!("--listen={listen}"),
    ]);
    let mut operator = proxy.route(command).spawn();
    let version = |version: u32| json!({"workers": {"replicas": 0}, "configVersion": version});
    env.subscribe("orders", version(0)).await;

    proxy.stall();
    proxy.serve_new_connections();
    assert_eq!(env.subscribe("orders", version(1)).await["status"]["configVersion"], 1);
    assert_eq!(operator.try_wait().unwrap(), None);
    assert_eq!(http_get(&format!("http://{listen}/healthz")).await.unwrap(), "ok\n");
}

#[tokio::test]
async fn a_command_outlasts_one_stalled_connection_and_gives_up_if_all_stall() {
    let (env, flaky, dead) =
        tokio::join!(TestEnv::without_operator("stall-cli"), ApiProxy::start(), ApiProxy::start());
    env.declare("orders", json!({})).await;
    let status = async |proxy: &ApiProxy| {
        proxy.stall();
        let command =
            env.pulse(&["rollout", "status", "orders", "--no-wait", "-n", &env.namespace]);
        timeout(PATIENCE, proxy.route(command).output()).await.expect("the command hangs")
    };
    let recover = async {
        let connected = async || (flaky.accepted() > 0).then_some(()).ok_or("none");
        eventually("a connection", connected).await;
        flaky.serve_new_connections();
    };
    let (recovered, failed, ()) = tokio::join!(status(&flaky), status(&dead), recover);
    assert!(recovered.stdout.contains("Waiting for the operator"), "{recovered:?}");
    assert!(!failed.success && failed.stderr.contains("timed out"), "{failed:?}");
}
