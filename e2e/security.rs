//! Logins, TLS and Secrets.

use std::path::Path;

use bson::doc;
use serde_json::{Value, json};

use crate::support::{Cmd, Mongod, NODE_IP, TestEnv, Traffic, eventually, quick};

/// Makes `ca.crt`, and `tls.crt` and `tls.key` (together `tls.pem`) for both ends of a connection.
async fn make_certificates(folder: &Path) {
    let script = format!(
        "cd \"$0\"; key='-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2'
        openssl req -x509 $key -subj /CN=ca -keyout ca.key -out ca.crt
        openssl req -x509 $key -subj /CN=mongodb -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \
            -addext subjectAltName=IP:{NODE_IP} -addext basicConstraints=CA:FALSE
        cat tls.crt tls.key >tls.pem"
    );
    Cmd::new("sh").args(["-ec", &script]).args([folder]).ok().await;
}

#[tokio::test]
async fn the_least_role_works_over_tls_and_secrets_rotate_under_load_without_leaking() {
    let folder = tempfile::tempdir().unwrap();
    make_certificates(folder.path()).await;
    let path = |name| folder.path().join(name).display().to_string();
    let (ca, pem) = (path("ca.crt"), path("tls.pem"));
    let tls = ["--tlsMode=requireTLS", "--tlsCAFile", &ca, "--tlsCertificateKeyFile", &pem];
    let options = format!("&tls=true&tlsCAFile={ca}&tlsCertificateKeyFile={pem}");
    let (env, server) =
        tokio::join!(TestEnv::start("tls"), Mongod::start_with_auth(&tls, &options));
    let db = server.client.database("shop");
    let role: bson::Document =
        serde_json::from_str(include_str!("../examples/mongodb-role.json")).unwrap();
    db.run_command(role).await.unwrap();

    let file = |name| std::fs::read_to_string(path(name)).unwrap();
    let (ca, certificate, key) = (file("ca.crt"), file("tls.crt"), file("tls.key"));
    let issue = async |user: &str| {
        let password = format!("{user}-s3cr3t");
        db.run_command(doc! {"createUser": user, "pwd": &password, "roles": ["pulse"]})
            .await
            .unwrap();
        let uri = server.uri_as(user, &password, "shop");
        env.put_secret(
            "mongodb",
            &[("uri", &uri), ("ca.crt", &ca), ("tls.crt", &certificate), ("tls.key", &key)],
        )
        .await;
        env.put_secret("token", &[("header", &format!("Bearer {password}"))]).await;
    };
    let spec = |version: u32, concurrency: u32| {
        let headers =
            json!([{"name": "Authorization", "secretRef": {"name": "token", "key": "header"}}]);
        quick(json!({
            "sink": {"headers": headers}, "changeStream": true, "deletionPolicy": "Delete",
            "configVersion": version, "maxConcurrency": concurrency,
        }))
    };
    issue("old").await;
    env.subscribe("orders", spec(0, 16)).await;
    let pods = env.pod_names("orders").await;
    let traffic = Traffic::start(&db, "orders", 10);
    traffic.flows_to(&env.sink).await;
    eventually("a change stream under the least role", async || {
        let watching = doc! {"currentOp": 1, "op": "getmore", "effectiveUsers.user": "old"};
        server.admin(watching).await.get_array("inprog").unwrap().first().cloned().ok_or("none")
    })
    .await;

    // Dropping the user also ends the logins that are open, which a new password would not.
    issue("new").await;
    db.run_command(doc! {"dropUser": "old"}).await.unwrap();
    eventually("the new token at the sink", async || {
        let token = env.sink.received().last().unwrap().headers["authorization"].clone();
        if token == "Bearer new-s3cr3t" { Ok(()) } else { Err(format!("{token:?}")) }
    })
    .await;
    traffic.flows_to(&env.sink).await;
    assert_eq!(env.subscribe("orders", spec(1, 16)).await["status"]["configVersion"], 1);
    assert_eq!(env.pod_names("orders").await, pods, "a rotation replaced a pod");
    let pod = env.worker_pods("orders").await.remove(0);
    assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 0);
    assert!(
        !pod["spec"]["volumes"].to_string().contains("serviceAccountToken"),
        "the worker has a token"
    );
    let worker_log = env.kubectl(&["logs", "deployment/orders-pulse"]).ok().await;

    // This role may not read the server's load, and a canary passes without it.
    env.subscribe("orders", spec(1, 8)).await;
    traffic.none_lost(&env.sink).await;
    let objects = env.kubectl(&["get", "psub,events,deployments,pods", "--output=yaml"]).ok().await;
    for text in [objects, worker_log, env.operator.logs().await, env.operator_metrics().await] {
        assert!(
            !text.contains("s3cr3t") && !text.contains("PRIVATE KEY"),
            "a secret leaked:\n{text}"
        );
    }
    env.kubectl(&["delete", "psub/orders", "--timeout=3m"]).ok().await;
    env.wait_event("orders", "Deleted").await;
}

#[tokio::test]
async fn a_uri_that_names_a_file_or_an_identity_of_the_operator_is_refused() {
    let env = TestEnv::start("ambient").await;
    let options = [
        ("file", "tlsCAFile=/tmp/absent.pem", "name a file"),
        (
            "identity",
            "authMechanism=MONGODB-OIDC&authMechanismProperties=ENVIRONMENT:k8s",
            "identity",
        ),
    ];
    for (name, option, cause) in options {
        env.put_secret(name, &[("uri", &format!("{}&{option}", env.uri))]).await;
        env.declare(name, json!({"mongodb": {"secretRef": {"name": name}}})).await;
        let message = env.wait_condition(name, "Stalled", "True", "InvalidConnection").await;
        assert!(message.contains("may not") && message.contains(cause), "{message}");
        assert_eq!(env.worker_pods(name).await, Vec::<Value>::new());
    }
}
