//! The other ways to install, and a handler in an image of its own.

use bson::{DateTime, Timestamp, doc};
use serde_json::json;

use crate::support::{Cmd, IMAGE, TestEnv, Traffic, eventually, quick};

#[tokio::test]
async fn the_plain_yaml_installs_an_operator_that_does_the_main_job() {
    let env = TestEnv::alone("plain").await;
    let files = Cmd::new("sh").args(["-c", "cat crds/*.yaml deploy/*.yaml"]).ok().await;
    let image = concat!("REGISTRY/pulse-operator:", env!("CARGO_PKG_VERSION"));
    let kubectl = |args: &[&str]| Cmd::new("kubectl").args(args).args(["--filename=-"]);
    kubectl(&["apply"]).stdin(files.replace(image, IMAGE)).ok().await;
    env.subscribe("orders", json!({})).await;
    env.publish("orders", 0..3).await;
    env.sink.wait_accepted(0..3).await;
    kubectl(&["delete", "--cascade=foreground"])
        .stdin(include_str!("../deploy/operator.yaml"))
        .ok()
        .await;
}

#[tokio::test]
async fn a_packaged_chart_runs_a_service_built_on_the_library_and_judges_its_canary() {
    let (env, folder) = (TestEnv::without_operator("service").await, tempfile::tempdir().unwrap());
    let folder = folder.path().to_str().unwrap();
    env.helm(&["package", "charts/pulse-operator", "--destination", folder]).ok().await;
    let archive = format!("{folder}/pulse-operator-{}.tgz", env!("CARGO_PKG_VERSION"));
    env.operator.install_chart(&archive, &[]).ok().await;
    env.subscribe("sunk", json!({})).await;
    Traffic::start(&env.db, "sunk", 5).none_lost(&env.sink).await;

    let service = |calls| {
        quick(
            json!({"sink": null, "workers": {"image": "localhost/service:e2e"}, "maxConcurrency": calls}),
        )
    };
    env.subscribe("orders", service(1)).await;
    env.declare("orders", service(2)).await;
    eventually("the canary to be promoted", async || {
        let event = doc! {
            "_id": uuid::Uuid::now_v7().to_string(), "topic": "orders", "data": {"orderId": 7},
            "createdAt": DateTime::now(), "sequence": Timestamp { time: 0, increment: 0 },
        };
        env.db.collection("orionjs.pulse.events").insert_one(event).await.unwrap();
        let canary = env.get("psub/orders").await["status"]["rollout"]["canary"].take();
        if canary["promotion"].is_null() {
            return Err(canary);
        }
        assert!(canary["successes"].as_u64().unwrap() >= 3, "{canary}");
        Ok(())
    })
    .await;
    assert_eq!(env.dead_letters().await, 0);
}
