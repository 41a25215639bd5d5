//! The examples and the manuals' manifests, used as the manuals say.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
};

use bson::doc;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};

use crate::support::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[tokio::test]
async fn the_python_and_node_handlers_get_events_and_can_reject_one() {
    for (program, file) in [("python", "handler.py"), ("node", "handler.mjs")] {
        let (db, mut command) = (TestDb::new().await, Command::new(program));
        command.args([&format!("{ROOT}/examples/handlers/{file}"), "0"]).kill_on_drop(true);
        let mut handler = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(handler.stdout.take().unwrap()).lines();
        let port = lines.next_line().await.unwrap().unwrap().replace("listening on port ", "");

        let manifest = tempfile::NamedTempFile::new().unwrap();
        let local = include_str!("../../examples/local.yaml").replace("8000", &port);
        fs::write(&manifest, local.replace("mongodb://127.0.0.1:27017/shop", &db.uri)).unwrap();
        let _worker = db
            .command(&["worker", "-f"])
            .arg(manifest.path())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        for data in [r#"{"orderId": 7}"#, "{}"] {
            let publish = db.command(&["publish", "order.created", "--data", data]).output().await;
            assert!(publish.unwrap().status.success());
        }
        db.wait_status("v2-success", 1).await;
        assert_eq!(lines.next_line().await.unwrap().unwrap(), "billed order 7");
        db.wait_status("v2-error", 1).await;
        let dead = db.find("deliveries", doc! {"status": "v2-error"}).await.remove(0);
        assert!(error_field(&dead, "message").ends_with("no orderId"), "{dead}");
    }
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

fn manuals() -> Vec<PathBuf> {
    let mut pages = files_in(&Path::new(ROOT).join("docs"));
    pages.retain(|page| page.extension().unwrap() == "md");
    pages.extend(["README.md", "CHANGELOG.md"].map(|name| Path::new(ROOT).join(name)));
    pages
}

/// A block that starts with `spec:` shows fields to add to the smallest manifest.
#[test]
fn every_manifest_in_the_manuals_is_valid() {
    let (folder, mut checked) = (tempfile::tempdir().unwrap(), 0);
    for page in manuals() {
        for block in fs::read_to_string(&page).unwrap().split("```yaml\n").skip(1) {
            let mut text = block.split("```").next().unwrap().to_owned();
            if text.starts_with("spec:") {
                let read = |text| serde_saphyr::from_str::<serde_json::Value>(text).unwrap();
                let mut whole = read(include_str!("../../examples/subscription.yaml"));
                let fields = read(&text)["spec"].as_object().unwrap().clone();
                whole["spec"].as_object_mut().unwrap().extend(fields);
                text = whole.to_string();
            }
            let file = folder.path().join("block.yaml");
            fs::write(&file, text).unwrap();
            let mut validate = std::process::Command::new(env!("CARGO_BIN_EXE_pulse"));
            let output = validate.args(["validate", "-f"]).arg(file).output().unwrap();
            assert!(
                output.status.success(),
                "{page:?}: {}",
                String::from_utf8_lossy(&output.stderr)
            );
            checked += 1;
        }
    }
    assert!(checked >= 5);
}

#[test]
fn every_link_in_the_manuals_leads_somewhere() {
    let link = regex_lite::Regex::new(r"\]\(([^):#]*)(?:#([^)]+))?\)").unwrap();
    let anchor_of = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|it: char| !it.is_alphanumeric() && it != '-', "")
    };
    for page in manuals() {
        for found in link.captures_iter(&fs::read_to_string(&page).unwrap()) {
            let target =
                if found[1].is_empty() { page.clone() } else { page.with_file_name(&found[1]) };
            assert!(target.exists(), "{page:?}: {}", &found[0]);
            if let Some(anchor) = found.get(2) {
                let text = fs::read_to_string(target).unwrap();
                let mut anchors = text.lines().filter(|line| line.starts_with('#')).map(anchor_of);
                assert!(anchors.any(|it| it == anchor.as_str()), "{page:?}: {}", &found[0]);
            }
        }
    }
}
