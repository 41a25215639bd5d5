use super::*;

const ORDERS: &str = "\
apiVersion: pulse-operator.dev/v1alpha1
kind: PulseSubscription
metadata: {name: orders}
spec:
  mongodb: {secretRef: {name: mongodb}}
  consumerGroup: billing
  topic: order.created
  sink:
    url: http://billing/events
    headers:
      - {name: a, value: b}
      - name: c
        value: d
";

fn read(text: impl AsRef<[u8]>) -> Result<Manifests, Vec<String>> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("app.yaml"), text).unwrap();
    fs::write(folder.path().join("README.md"), "{ not YAML").unwrap();
    let inside = format!("{}/", folder.path().display());
    let shown = |Problems(all)| all.iter().map(|it| it.to_string().replace(&inside, "")).collect();
    Manifests::read(&[folder.path().into()]).map_err(shown)
}

fn problems(text: &str) -> Vec<String> {
    read(text).err().unwrap()
}

#[test]
fn every_way_to_print_a_manifest_gives_the_same_resource() {
    let clean = read(ORDERS).unwrap().subscriptions.remove(0).resource;
    let other = "kind: Service\nmetadata:\n  labels: {a: 1, a: 2, 80: x, null: ~}\n";
    let list = serde_json::json!({"apiVersion": "v1", "kind": "List", "items": [clean]});
    for text in [
        format!("\u{feff}{}", ORDERS.trim_end().replace('\n', "\r\n")),
        format!("---\n# Source: chart/empty.yaml\n---\n{other}---\n{ORDERS}---\n"),
        format!("{}{ORDERS}", format!("{other}---\n").repeat(1100)),
        format!("{list:#}").replace("  ", "\t"),
    ] {
        let found = read(&text).unwrap().subscriptions;
        assert_eq!(found.iter().map(|it| &it.resource).collect::<Vec<_>>(), [&clean]);
    }
}

#[test]
fn a_problem_names_its_file_line_and_field() {
    for (from, to, expected) in [
        ("  topic", "  maxRetrys: 1\n  topic", "app.yaml:9: spec.maxRetrys: unknown field"),
        ("value: d", "vale: d", "app.yaml:15: spec.sink.headers[1].vale: unknown field"),
        ("  topic: order.created\n", "", "app.yaml:6: spec.topic: is required"),
        ("  topic", "  batchSize: 0\n  topic", "app.yaml:9: spec.batchSize: must be at least 1"),
        ("  topic", "  topic: a\n  topic", "app.yaml:10: the field topic is given twice"),
        ("PulseSubscription", "PulseSubscriptions", "app.yaml:4: kind: must be"),
        ("pulse-operator.dev", "pulse.dev", "app.yaml:3: apiVersion: must be"),
        ("{name: orders}", "{name: orders", "app.yaml:"),
        ("orders", "My_Orders", "app.yaml:5: metadata.name: must match"),
        ("orders", &"n".repeat(64), "app.yaml:5: metadata.name: must be at most 63"),
        (
            "mongodb}",
            "mongodb}, collectionPrefix: system",
            "app.yaml:7: spec.mongodb.collectionPrefix:",
        ),
        ("spec:", &"#".repeat(17 << 20), "app.yaml: it is larger than 16 MiB"),
    ] {
        let found = problems(&format!("kind: Service\n---\n{}", ORDERS.replace(from, to)));
        assert!(found.len() == 1 && found[0].starts_with(expected), "{expected}: {found:?}");
    }
}

#[test]
fn two_resources_for_one_subscription_are_refused() {
    let twice = format!("{ORDERS}---\n{}", ORDERS.replace("orders", "again"));
    let expected =
        "app.yaml:15: spec.topic: the resource at app.yaml:1 has the same group and topic";
    assert_eq!(problems(&twice), [expected]);
    assert!(problems("kind: Service")[0].ends_with("there is no PulseSubscription here"));
}

#[test]
fn a_resource_sees_the_secrets_of_its_namespace() {
    let secret = |metadata, data| {
        format!("---\napiVersion: v1\nkind: Secret\nmetadata: {metadata}\n{data}\n")
    };
    let text = [
        ORDERS.replace("{name: orders}", "{name: orders, namespace: shop}"),
        secret("{name: mongodb, namespace: shop}", "data: {a: aGk=, b: aGk=}\nstringData: {b: ho}"),
        secret("{name: elsewhere, namespace: other}", "stringData: {a: x}"),
    ];
    let manifests = read(text.concat()).unwrap();
    let data = BTreeMap::from([("a".into(), b"hi".into()), ("b".into(), b"ho".into())]);
    let seen = manifests.secrets(&manifests.subscriptions[0].resource).0;
    assert_eq!(seen, BTreeMap::from([("mongodb".into(), data)]));
}

#[test]
fn a_syntax_error_does_not_show_the_secret_beside_it() {
    let found = problems("kind: Secret\nstringData:\n  uri: hunter2\n   broken: [\n");
    assert!(!found.concat().contains("hunter2"), "{found:?}");
}

proptest::proptest! {
    #![proptest_config(crate::model::seeded())]

    #[test]
    fn a_damaged_manifest_is_valid_or_refused_with_its_place(text in crate::model::damaged(ORDERS)) {
        match read(text) {
            Ok(read) => read.subscriptions[0].resource.spec.validate().unwrap(),
            Err(problems) => {
                let placed = |it: &String| it.starts_with("app.yaml") || it.ends_with("no PulseSubscription here");
                assert!(!problems.is_empty() && problems.iter().all(placed), "{problems:?}");
            }
        }
    }
}
