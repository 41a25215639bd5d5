//! Each mistake is named in a condition, leaks no password, harms no neighbour, and heals.

use bson::{Document, doc};
use futures::future::join_all;
use mongodb::{IndexModel, options::IndexOptions};
use serde_json::{Value, json};

use crate::support::{Mongod, TestEnv, condition, merged};

const PASSWORD: &str = "right-s3cr3t";
const WRONG_PASSWORD: &str = "wrong-s3cr3t";

struct Mistake {
    /// Of the resource and of its Secret.
    name: &'static str,
    /// The Secret's key and value, if there is a Secret.
    secret: Option<(&'static str, String)>,
    reason: &'static str,
    mentions: String,
    /// Whether only a person can mend it.
    stalls: bool,
}

fn connection_mistakes(server: &Mongod, stopped: &Mongod) -> Vec<Mistake> {
    let mistake = |name, secret, reason, mentions: &str, stalls| Mistake {
        name,
        secret,
        reason,
        mentions: mentions.to_owned(),
        stalls,
    };
    let uri = |text: String| Some(("uri", text));
    let wrong_key = Some(("url", server.uri_as("app", PASSWORD, "shop")));
    let bad_uri = uri(format!("mongodb://app:{PASSWORD}@{}:port/shop", server.address));
    let no_database = uri(server.uri_as("app", PASSWORD, ""));
    let wrong_password = uri(server.uri_as("app", WRONG_PASSWORD, "shop"));
    let unreachable = uri(stopped.uri("shop"));
    vec![
        mistake("absent", None, "SecretMissing", "absent", false),
        mistake("wrong-key", wrong_key, "SecretKeyMissing", "uri", true),
        mistake("malformed", bad_uri, "InvalidConnection", "uri", true),
        mistake("nameless", no_database, "InvalidConnection", "database", true),
        mistake("wrong-login", wrong_password, "AuthenticationFailed", "password", false),
        mistake("down", unreachable, "DatabaseUnreachable", &stopped.address, false),
    ]
}

#[tokio::test]
async fn connection_mistakes_are_named_and_heal_once_mended() {
    let (env, server, mut stopped) = tokio::join!(
        TestEnv::start("connection"),
        Mongod::start_with_auth(&[], ""),
        Mongod::start()
    );
    stopped.stop();
    let user = doc! {"createUser": "app", "pwd": PASSWORD, "roles": ["readWrite"]};
    server.client.database("shop").run_command(user).await.unwrap();

    let mistakes = connection_mistakes(&server, &stopped);
    for Mistake { name, secret, .. } in &mistakes {
        if let Some((key, value)) = secret {
            env.put_secret(name, &[(key, value)]).await;
        }
        env.apply(&env.manifest(name, json!({"mongodb": {"secretRef": {"name": name}}}))).await;
    }
    for Mistake { name, reason, mentions, stalls, .. } in &mistakes {
        assert_reported(&env, name, reason, mentions, *stalls).await;
    }
    assert_a_neighbour_delivers(&env).await;
    let told = env.kubectl(&["get", "psub,events,deployments,pods", "--output=yaml"]).ok().await;
    for text in [told, env.operator.logs().await] {
        assert!(!text.contains("s3cr3t"), "a password leaked:\n{text}");
    }

    stopped.restart().await;
    let right = server.uri_as("app", PASSWORD, "shop");
    for mistake in mistakes.iter().filter(|mistake| mistake.name != "down") {
        env.put_secret(mistake.name, &[("uri", &right)]).await;
    }
    join_all(mistakes.iter().map(|mistake| assert_heals(&env, mistake.name))).await;
    env.pulse(&["publish", "wrong-login", "--data", r#"{"n":1}"#, "--mongodb-uri", &right])
        .ok()
        .await;
    env.sink.wait_accepted(1..2).await;
}

#[tokio::test]
async fn an_incompatible_index_is_named_and_left_for_a_person_to_drop() {
    const INDEX: &str = "pulse_deliveries_group_event_unique";
    let env = TestEnv::start("bad-index").await;
    let deliveries = env.db.collection::<Document>("other.deliveries");
    let not_unique = IndexModel::builder()
        .keys(doc! {"consumerGroup": 1, "eventId": 1})
        .options(IndexOptions::builder().name(INDEX.to_owned()).build());
    deliveries.create_index(not_unique.build()).await.unwrap();

    env.apply(&env.manifest("orders", json!({"mongodb": {"collectionPrefix": "other"}}))).await;
    assert_reported(&env, "orders", "IncompatibleIndex", INDEX, true).await;
    assert_eq!(env.worker_pods("orders").await, Vec::<Value>::new());
    assert_a_neighbour_delivers(&env).await;

    deliveries.drop_index(INDEX).await.expect("the operator must not drop it");
    assert_heals(&env, "orders").await;
}

#[tokio::test]
async fn an_impossible_retry_schedule_is_named_and_never_stored() {
    let env = TestEnv::start("bad-retries").await;
    let impossible = json!({"maxRetries": 100, "retryBackoffMultiplier": 10});
    env.apply(&env.manifest("orders", impossible)).await;
    assert_reported(&env, "orders", "InvalidSpec", "maxRetries", true).await;
    assert_eq!(env.stored_subscription("orders").await, None);
    assert_a_neighbour_delivers(&env).await;

    env.apply(&env.manifest("orders", json!({"maxRetries": 5}))).await;
    assert_heals(&env, "orders").await;
}

#[tokio::test]
async fn paused_is_stored_while_the_resource_is_stalled_but_only_in_its_own_document() {
    let env = TestEnv::start("bad-paused").await;
    let spec = |more| merged(json!({"workers": {"replicas": 0}}), more);
    let is_paused = async || {
        let stored = env.stored_subscription("orders").await.unwrap();
        stored.get_document("control").is_ok_and(|it| it.get_bool("paused").unwrap())
    };
    env.subscribe("orders", spec(json!({}))).await;

    // A pass writes to MongoDB before it writes the status, so the condition is enough to wait for.
    let invalid = |paused| spec(json!({"configVersion": 1, "maxRetries": 500, "paused": paused}));
    env.declare("rival", merged(invalid(true), json!({"topic": "orders"}))).await;
    env.wait_condition("rival", "Stalled", "True", "InvalidSpec").await;
    assert!(!is_paused().await);
    for paused in [true, false] {
        env.declare("orders", invalid(paused)).await;
        env.wait_condition("orders", "Stalled", "True", "InvalidSpec").await;
        assert_eq!(is_paused().await, paused);
    }

    let subscriptions = env.db.collection::<()>("orionjs.pulse.subscriptions");
    subscriptions.update_one(doc! {}, doc! {"$set": {"maxRetries": "three"}}).await.unwrap();
    env.declare("orders", spec(json!({"paused": true}))).await;
    env.wait_condition("orders", "Stalled", "True", "DocumentUnreadable").await;
    assert!(is_paused().await);

    env.put_secret("mongodb", &[("uri", &env.uri.replace(&env.namespace, "another"))]).await;
    env.declare("orders", spec(json!({"paused": false}))).await;
    env.wait_condition("orders", "Stalled", "True", "DatabaseChanged").await;
    assert!(!is_paused().await);
}

#[tokio::test]
async fn a_malformed_signing_key_is_named_before_a_pod_starts() {
    let env = TestEnv::start("bad-key").await;
    env.put_secret("signing", &[("key", "not a s3cr3t key")]).await;
    env.declare("orders", json!({"sink": {"signingSecretRef": {"name": "signing", "key": "key"}}}))
        .await;
    assert_reported(&env, "orders", "InvalidSecret", "signingSecretRef", true).await;
    assert!(!env.get("psub/orders").await.to_string().contains("s3cr3t"));
    assert_eq!(env.worker_pods("orders").await, Vec::<Value>::new());

    env.put_secret("signing", &[("key", &format!("whsec_{}", "A".repeat(32)))]).await;
    assert_heals(&env, "orders").await;
    env.put_secret("signing", &[("key", "a botched rotation!")]).await;
    assert_reported(&env, "orders", "InvalidSecret", "signingSecretRef", true).await;
}

#[tokio::test]
async fn a_uri_for_another_database_is_refused_until_it_is_put_back() {
    let env = TestEnv::start("moved").await;
    env.subscribe("orders", json!({})).await;
    env.put_secret("elsewhere", &[("uri", &env.uri.replace(&env.namespace, "elsewhere"))]).await;
    env.declare("orders", json!({"mongodb": {"secretRef": {"name": "elsewhere"}}})).await;
    assert_reported(&env, "orders", "DatabaseChanged", &env.namespace, true).await;
    env.declare("orders", json!({})).await;
    assert_heals(&env, "orders").await;
}

#[tokio::test]
async fn duplicates_that_stop_an_index_and_a_policy_that_stops_the_workers_are_named() {
    let env = TestEnv::start("refused").await;
    let deliveries = env.db.collection::<bson::Document>("orionjs.pulse.deliveries");
    let twin = bson::doc! {"consumerGroup": "other", "eventId": "twin"};
    deliveries.insert_many([&twin, &twin]).await.unwrap();
    env.kubectl(&["create", "quota", "none", "--hard=count/deployments.apps=0"]).ok().await;
    env.declare("orders", json!({})).await;
    assert_reported(&env, "orders", "IndexBuildFailed", "duplicates", true).await;
    deliveries.delete_many(twin).await.unwrap();
    assert_reported(&env, "orders", "WorkersForbidden", "quota", false).await;
    env.kubectl(&["delete", "quota", "none"]).ok().await;
    assert_heals(&env, "orders").await;
}

#[tokio::test]
async fn a_secret_that_the_operator_may_not_read_is_named() {
    let env = TestEnv::start("unreadable").await;
    let role = env.kubectl(&["get", "roles"]).json().await["items"][0].take();
    let mut lesser = role.clone();
    lesser["rules"].as_array_mut().unwrap().retain(|rule| rule["resources"] != json!(["secrets"]));
    let set_rules = async |of: &Value| {
        let (name, patch) =
            (role["metadata"]["name"].as_str().unwrap(), json!({"rules": of["rules"]}));
        env.kubectl(&["patch", "role", name, "--patch", &patch.to_string()]).ok().await;
    };
    set_rules(&lesser).await;
    env.declare("orders", json!({"workers": {"replicas": 0}})).await;
    assert_reported(&env, "orders", "SecretUnreadable", "forbidden", false).await;
    set_rules(&role).await;
    assert_heals(&env, "orders").await;
}

#[tokio::test]
async fn a_database_that_refuses_writes_does_not_hold_up_scaling() {
    let env = TestEnv::start("no-writes").await;
    env.subscribe("orders", json!({"workers": {"replicas": 0}})).await;
    let validate = async |validator: Document| {
        let command = doc! {"collMod": "orionjs.pulse.subscriptions", "validator": validator};
        env.db.run_command(command).await.unwrap();
    };
    validate(doc! {"control.paused": {"$ne": true}}).await;
    env.declare("orders", json!({"paused": true, "workers": {"replicas": 1}})).await;
    assert_reported(&env, "orders", "DatabaseError", "validation", false).await;
    assert_eq!(env.get("deployment/orders-pulse").await["spec"]["replicas"], 1);
    validate(doc! {}).await;
    assert_heals(&env, "orders").await;
}

async fn assert_reported(env: &TestEnv, name: &str, reason: &str, mentions: &str, stalls: bool) {
    let reported = |psub: &Value| condition(psub, "Ready")["reason"] == reason;
    let psub = env.wait_for(name, reason, reported).await;
    let ready = condition(&psub, "Ready");
    assert_eq!(ready["status"], "False", "{name}");
    let message = ready["message"].as_str().unwrap().to_lowercase();
    assert!(message.contains(&mentions.to_lowercase()), "{name}: no {mentions} in: {message}");
    assert_eq!(condition(&psub, "Stalled")["status"] == "True", stalls, "{name}");
    assert_eq!(condition(&psub, "Reconciling")["status"] == "True", !stalls, "{name}");
}

async fn assert_a_neighbour_delivers(env: &TestEnv) {
    env.subscribe("neighbour", json!({})).await;
    env.publish("neighbour", 0..1).await;
    env.sink.wait_accepted(0..1).await;
}

async fn assert_heals(env: &TestEnv, name: &str) {
    let psub = env.wait_ready(name).await;
    assert_ne!(condition(&psub, "Stalled")["status"], "True", "{name}");
}
