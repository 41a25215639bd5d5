use std::process::Stdio;

use bson::{Bson, DateTime, bson, doc};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use super::Ran;
use crate::support::{TestDb, until_equal};

async fn publish_file(db: &TestDb, topic: &str, contents: &[u8], more: &[&str]) -> Ran {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    db.run(&[&["publish", topic, "--file", file.path().to_str().unwrap()], more].concat()).await
}

/// Read raw, since deserializing would take `$oid` for Extended JSON.
async fn data(db: &TestDb, topic: &str) -> Vec<Bson> {
    let events = db.collection("events");
    let mut cursor = events.find(doc! {"topic": topic}).sort(doc! {"sequence": 1}).await.unwrap();
    let mut data = Vec::new();
    while cursor.advance().await.unwrap() {
        data.push(cursor.current().get("data").unwrap().unwrap().try_into().unwrap());
    }
    data
}

#[tokio::test]
async fn a_file_as_people_save_it_gives_the_same_events_as_a_clean_one() {
    let db = TestDb::new().await;
    let clean = "{\"big\":9007199254740993,\"$set\":{\"a.b\":{\"$oid\":\"x\"}}}\n\"é\"\n[-9223372036854775808]\n";
    let expected = [
        bson!({"big": 9_007_199_254_740_993i64, "$set": {"a.b": {"$oid": "x"}}}),
        bson!("é"),
        bson!([i64::MIN]),
    ];
    let saved = format!("\u{feff}{}", clean.trim_end().replace('\n', "\r\n \r\n\r\n"));
    for (topic, text) in [("clean", clean), ("saved", &saved)] {
        publish_file(&db, topic, text.as_bytes(), &[]).await.ok();
        assert_eq!(data(&db, topic).await, expected);
    }
}

#[tokio::test]
async fn a_broken_line_is_named_and_nothing_of_a_file_is_stored() {
    let db = TestDb::new().await;
    let good = "1\n".repeat(2500) + "\n";
    let deep = "[".repeat(99) + &"]".repeat(99);
    for (broken, cause) in [
        (&b"{\"a\": }"[..], "not valid JSON"),
        (b"1 2", "not valid JSON"),
        (b"18446744073709551617", "not valid JSON: the integer"),
        (b"\"\xe9\"", "not UTF-8"),
        (deep.as_bytes(), "data: is nested deeper"),
        (&vec![b' '; 17 << 20], "longer than"),
    ] {
        let contents = [good.as_bytes(), broken, b"\n2\n"].concat();
        publish_file(&db, "t", &contents, &[])
            .await
            .fails(&format!("line 2502: {cause}"))
            .fails("nothing was stored");
    }
    assert_eq!(db.count("events", doc! {}).await, 0);
    let piped = db.run_with(&["publish", "t", "-f", "-"], (good + "{\n2\n").as_bytes()).await;
    piped.fails("line 2502").fails("stored the 2500 events before it");
    assert_eq!(db.count("events", doc! {}).await, 2500);
}

#[tokio::test]
async fn a_slow_pipe_is_published_as_it_comes() {
    let db = TestDb::new().await;
    let mut child = db
        .command(&["publish", "t", "-f", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let mut input = child.stdin.take().unwrap();
    input.write_all(b"1\n\n2").await.unwrap();
    until_equal("the events", vec![bson!(1)], async || data(&db, "t").await).await;
    drop(input);
    assert!(child.wait().await.unwrap().success());
    assert_eq!(data(&db, "t").await, [bson!(1), bson!(2)]);
}

#[tokio::test]
async fn with_an_id_a_second_run_stores_only_what_is_missing() {
    let db = TestDb::new().await;
    publish_file(&db, "t", b"1\n2\n", &["--id", "x"]).await.ok();
    let again = publish_file(&db, "t", b"\n1\n\n2\n3", &["--id", "x"]).await.ok();
    assert_eq!(again, "Published 1 event to t; 2 had been published before.\n");
    assert_eq!(
        db.json(&["publish", "t", "-d", "3", "--id", "x-3"]).await,
        json!({"id": "x-3", "repeated": true})
    );
    publish_file(&db, "t", b"1\n9\n2\n3", &["--id", "x"])
        .await
        .fails(r#""x-2" was published before with other data"#);
    db.run(&["publish", "other", "-d", "3", "--id", "x-3"]).await.fails("another topic");
    assert_eq!(data(&db, "t").await, [bson!(1), bson!(2), bson!(3)]);
}

#[tokio::test]
async fn extended_json_the_envelope_headers_and_retention_are_stored() {
    let db = TestDb::new().await;
    let typed = r#"{"at": {"$date": "1970-01-01T00:00:01Z"}, "big": 18446744073709551615}"#;
    let args =
        ["publish", "t", "-d", typed, "--extended-json", "--envelope", "echoes", "-H", "a=b=c"];
    let id = db.run(&args).await.ok();
    let event = db.find("events", doc! {"_id": id.trim()}).await.remove(0);
    let big: bson::Decimal128 = "18446744073709551615".parse().unwrap();
    assert_eq!(
        event.get_document("data").unwrap(),
        &doc! {"params": {"at": DateTime::from_millis(1000), "big": big}}
    );
    assert_eq!(event.get_document("headers").unwrap(), &doc! {"a": "b=c"});
    let time = |name| event.get_datetime(name).unwrap().timestamp_millis();
    assert_eq!(time("expiresAt") - time("createdAt"), 7 * 86_400_000);
    db.run(&["publish", "t", "-d", r#"{"$oid": "x"}"#, "--extended-json"])
        .await
        .fails("Extended JSON");
}
