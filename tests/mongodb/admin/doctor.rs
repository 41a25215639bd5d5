use std::collections::BTreeSet;

use bson::doc;
use serde_json::Value;

use super::node_databases::load;
use crate::support::{Inbox, Servers, TestDb, quick, until_equal};

/// The exit code, and each finding as `severity check subject`.
async fn examine(db: &TestDb, args: &[&str]) -> (Option<i32>, BTreeSet<String>) {
    let ran = db.run(&[&["doctor", "-o", "json"], args].concat()).await;
    let answer: Value = serde_json::from_str(&ran.out).unwrap_or_else(|_| panic!("{ran:?}"));
    let findings = answer["findings"].as_array().unwrap().iter().map(|finding| {
        assert_ne!(finding["fix"], "");
        ["severity", "check", "subject"].map(|name| finding[name].as_str().unwrap()).join(" ")
    });
    (ran.code, findings.collect())
}

fn set<const N: usize>(findings: [&str; N]) -> BTreeSet<String> {
    findings.map(Into::into).into()
}

#[tokio::test]
async fn an_upgraded_installation_shows_what_the_upgrade_left_until_it_is_migrated() {
    let db = load("4.5.14").await;
    let before = db.snapshot().await;
    let (code, found) = examine(&db, &[]).await;
    let old = set([
        "error StrandedDeliveries billing/invoice.issued",
        "error StrandedDeliveries mailer/invoice.issued",
        "warning OldDeliveries billing/invoice.issued",
        "warning OldDeliveries mailer/invoice.issued",
        "warning ObsoleteFields billing/invoice.issued",
    ]);
    let lasting = set([
        "warning EventsWithoutSequence invoice.issued",
        "warning Unserved mailer/sms.requested",
        "note ObsoleteIndex orionjs.pulse.deliveries",
        "note MissingIndex orionjs.pulse.workers",
    ]);
    assert!(
        code == Some(1) && found.is_superset(&old) && found.is_superset(&lasting),
        "{found:#?}"
    );
    let text = db.run(&["doctor"]).await.out;
    assert!(text.contains(r#"dropIndex("pulse_deliveries_acquisition")"#), "{text}");
    assert!(!text.contains("_concurrent_") && !text.contains("pulse_events_legacy"), "{text}");
    assert_eq!(db.snapshot().await, before);

    db.run(&["migrate", "--yes"]).await.ok();
    let (code, after) = examine(&db, &[]).await;
    assert_eq!((code, &found - &after), (Some(0), old));
    assert_eq!(&after - &found, set(["note ObsoleteCollection orionjs.pulse.history"]));
}

#[tokio::test]
async fn a_healthy_installation_is_clean_and_each_fault_shows() {
    let db = TestDb::new().await;
    let pulse = db.pulse().await;
    db.publish(0..1).await;
    Inbox::default().accept_all(&pulse, quick()).await;
    db.wait_drained().await;
    until_equal("the findings", (Some(0), set([])), async || examine(&db, &[]).await).await;
    pulse.close().await;

    let (owed, now) = (db.publish(1..2).await.remove(0), db.store.now());
    let aged = doc! {"createdAt": now.saturating_add_millis(-86_400_000), "expiresAt": now.saturating_add_millis(600_000)};
    db.collection("events").update_one(doc! {"_id": owed}, doc! {"$set": aged}).await.unwrap();
    db.run(&["publish", "orders", "-d", "1", "--retention", "10m"]).await.ok();
    db.collection("events").drop_index("pulse_events_expires_at_ttl").await.unwrap();
    let hide = doc! {"name": "pulse_deliveries_v2_pending", "hidden": true};
    db.db.run_command(doc! {"collMod": "orionjs.pulse.deliveries", "index": hide}).await.unwrap();
    let expected = set([
        "error IncompatibleIndex orionjs.pulse.deliveries",
        "error NearExpiry billing/orders",
        "warning MissingIndex orionjs.pulse.events",
        "warning ShortRetention billing/orders",
        "warning Unserved billing/orders",
    ]);
    assert_eq!(examine(&db, &[]).await, (Some(1), expected));
}

#[tokio::test]
async fn a_login_is_told_which_privileges_it_lacks() {
    let server = Servers::standalone().await;
    let db = TestDb::on(&server.uri).await;
    for (user, role, lacking) in [("reader", "read", 4), ("writer", "readWrite", 0)] {
        db.db.run_command(doc! {"createUser": user, "pwd": "pw", "roles": [role]}).await.unwrap();
        let uri = db.uri.replace("://", &format!("://{user}:pw@"));
        let (_, found) = examine(&db, &["--mongodb-uri", &uri]).await;
        assert_eq!(
            found.iter().filter(|it| it.starts_with("error MissingPrivilege")).count(),
            lacking,
            "{found:#?}"
        );
        assert!(found.contains("note MissingPrivilege cluster"));
    }
}
