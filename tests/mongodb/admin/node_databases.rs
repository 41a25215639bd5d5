//! Loads the databases of `tests/node-databases`.

use std::{fs, path::Path};

use bson::{Bson, DateTime, Document, doc};
use serde_json::Value;

use crate::support::TestDb;

pub const VERSIONS: [&str; 3] = ["4.5.9", "4.5.14", "4.5.18"];

fn read(version: &str, file: &str) -> std::io::Result<String> {
    fs::read_to_string(
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/node-databases").join(version).join(file),
    )
}

pub fn json(version: &str, file: &str) -> Value {
    serde_json::from_str(&read(version, file).unwrap()).unwrap()
}

/// Every date and sequence moves back by this, so that the locks have expired on any clock.
const SHIFT_SECONDS: u32 = 3650 * 86_400;

pub fn shifted(value: Bson) -> Bson {
    match value {
        Bson::DateTime(time) => {
            DateTime::from_millis(time.timestamp_millis() - i64::from(SHIFT_SECONDS) * 1000).into()
        }
        Bson::Timestamp(stamp) => {
            bson::Timestamp { time: stamp.time - SHIFT_SECONDS, ..stamp }.into()
        }
        Bson::Array(items) => items.into_iter().map(shifted).collect(),
        Bson::Document(fields) => {
            Bson::Document(fields.into_iter().map(|(k, v)| (k, shifted(v))).collect())
        }
        other => other,
    }
}

pub async fn load(version: &str) -> TestDb {
    let db = TestDb::new().await;
    for (suffix, indexes) in json(version, "indexes.json").as_object().unwrap() {
        let indexes = Bson::try_from(indexes.clone()).unwrap();
        let create = doc! {"createIndexes": db.collection(suffix).name(), "indexes": indexes};
        db.db.run_command(create).await.unwrap();
        let lines = read(version, &format!("{suffix}.jsonl")).unwrap();
        let documents = lines.lines().map(|line| -> Document {
            let value = Bson::try_from(serde_json::from_str::<Value>(line).unwrap()).unwrap();
            shifted(value).as_document().unwrap().clone()
        });
        db.collection(suffix).insert_many(documents).await.unwrap();
    }
    db
}
