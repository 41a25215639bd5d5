//! The `pulse` command, from its start to its exit.

use std::{io::Write, process::Stdio, time::Instant};

use bson::{DateTime, Timestamp, doc};
use serde_json::json;
use tempfile::NamedTempFile;

use crate::{
    contenders::Binary,
    knobs::scaled,
    lab::{GROUP, Lab, PAYLOAD_BYTES, payload},
    table::{RATE, Row, Table},
};

const NAMED: [&str; 4] = ["--group", GROUP, "--topic", "ours"];

fn milliseconds(binary: &Binary, lab: &Lab, args: &[&str]) -> f64 {
    let began = Instant::now();
    let output = binary.command(&lab.uri, args).stdout(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{args:?}: {}", String::from_utf8_lossy(&output.stderr));
    began.elapsed().as_secs_f64() * 1000.0
}

fn named<'a>(args: &[&'a str]) -> Vec<&'a str> {
    [args, &NAMED].concat()
}

/// With a million delivered events in the topic `ours`.
pub async fn on_a_million(table: &mut Table, lab: &Lab) {
    let id = lab.pulse.store().newest_position("ours").await.unwrap().unwrap().event_id;
    for (name, args) in [
        ("status", vec!["status"]),
        ("history", named(&["history"])),
        ("history --event", vec!["history", "--event", id.as_str()]),
        ("dead-letters list", named(&["dead-letters", "list"])),
        ("seek --dry-run", named(&["seek", "--to=earliest", "--dry-run"])),
        ("doctor", vec!["doctor"]),
        ("import", vec!["import"]),
        ("publish --data", vec!["publish", "one", "--data", "{}"]),
    ] {
        let work = format!("`pulse {name}` on that database");
        table
            .add_medians(async || {
                [Row::new(&work, "ms", milliseconds(&Binary::ours(), lab, &args))]
            })
            .await;
    }
}

/// The commands that change many documents, run once each.
pub async fn in_bulk(table: &mut Table) {
    let mut results = Vec::new();
    for binary in Binary::all() {
        results.push((binary.name, bulk_figures(&binary).await));
    }
    for (index, (work, unit, _)) in results[0].1.iter().enumerate() {
        table.add(Row::of(work, unit, &results, |figures| figures[index].2));
    }
}

/// The work, the unit and the figure of each row.
async fn bulk_figures(binary: &Binary) -> Vec<(String, &'static str, f64)> {
    let (count, mut figures) = (scaled(50_000), Vec::new());
    let (lab, mut file) = (Lab::new().await, NamedTempFile::new().unwrap());
    let mut time = |name: &str, args: &[&str]| {
        let rate = count as f64 / milliseconds(binary, &lab, args) * 1000.0;
        figures.push((format!("50,000 events: pulse {name}"), RATE, rate));
    };
    let lines: String = (0..count).map(|n| format!("{}\n", payload(n, PAYLOAD_BYTES))).collect();
    file.write_all(lines.as_bytes()).unwrap();
    let publish = ["publish", "ours", "--id=e", "--file", file.path().to_str().unwrap()];
    time("publish --file", &publish);
    time("publish --file --id, again", &publish);

    let listener = pulse::Listener::new("ours").from_earliest();
    let key = pulse::model::SubscriptionKey::new(GROUP, "ours");
    lab.pulse.store().declare_subscription(&key, &listener.settings).await.unwrap();
    let (now, deliveries) = (DateTime::now(), lab.collection("deliveries"));
    let old = |n: usize| {
        doc! {
            "_id": format!("d-{n}"), "eventId": format!("e-{n}"), "consumerGroup": GROUP, "topic": "ours",
            "eventCreatedAt": now, "eventSequence": Timestamp { time: 1, increment: n as u32 },
            "status": "error", "createdAt": now, "updatedAt": now, "endedAt": now,
        }
    };
    deliveries.insert_many((1..=count).map(old)).await.unwrap();
    time("migrate", &["migrate", "--yes"]);
    time("dead-letters retry", &named(&["dead-letters", "retry", "--all", "--yes"]));
    assert_eq!(
        deliveries.count_documents(doc! {"status": "v2-pending"}).await.unwrap(),
        count as u64
    );
    time("seek", &named(&["seek", "--to=latest", "--yes"]));

    let manifest = |n| {
        let spec = json!({"mongodb": {"secretRef": {"name": "db"}}, "consumerGroup": GROUP, "topic": format!("t{n}")});
        format!(
            "---\napiVersion: pulse-operator.dev/v1alpha1\nkind: PulseSubscription\nmetadata: {{name: t{n}}}\nspec: {spec}\n"
        )
    };
    std::fs::write(&file, (0..5000).map(manifest).collect::<String>()).unwrap();
    let validate = milliseconds(binary, &lab, &["validate", "-f", file.path().to_str().unwrap()]);
    figures.push(("`pulse validate`, 5,000 manifests".into(), "ms", validate));
    figures
}
