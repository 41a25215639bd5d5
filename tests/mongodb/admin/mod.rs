//! The commands for operating an installation and for taking over from Node.

mod dead_letters;
mod doctor;
mod event_copies;
mod expiry;
mod format;
mod history;
mod import;
mod legacy;
mod migrate;
mod node_databases;
mod publish;
mod restore;
mod seek;
mod stamps;
mod status;
mod take_over;

use std::process::Stdio;

use pulse::{HandlerError, Listener, model::SubscriptionKey};
use serde_json::Value;
use tokio::io::AsyncWriteExt;

use crate::support::{GROUP, Inbox, TOPIC, TestDb, until_equal};

/// Names the tests' usual subscription.
const PAIR: [&str; 4] = ["--group", GROUP, "--topic", TOPIC];

#[derive(Debug)]
struct Ran {
    code: Option<i32>,
    out: String,
    err: String,
}

impl Ran {
    #[track_caller]
    fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.out
    }

    /// Asserts exit code 1 and part of the message.
    #[track_caller]
    fn fails(self, message: &str) -> Self {
        assert!(self.code == Some(1) && self.err.contains(message), "{message}: {self:#?}");
        self
    }
}

impl TestDb {
    async fn run_with(&self, args: &[&str], input: &[u8]) -> Ran {
        let mut command = self.command(args);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        // A command may refuse its input before the end of it.
        let feed = async move { stdin.write_all(input).await.ok() };
        let output = tokio::join!(feed, child.wait_with_output()).1.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ran { code: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
    }

    async fn run(&self, args: &[&str]) -> Ran {
        self.run_with(args, b"").await
    }

    async fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.run(&[args, &["-o", "json"]].concat()).await.ok()).unwrap()
    }

    /// Everything that is stored, to show that a command changed nothing.
    async fn snapshot(&self) -> bson::Bson {
        self.db.run_command(bson::doc! {"dbHash": 1}).await.unwrap().remove("md5").unwrap()
    }

    /// Runs a consumer until every delivery has ended, rejecting the events that `reject` picks.
    async fn consume_all(&self, listener: Listener, reject: fn(u32) -> bool) {
        let pulse = self.pulse().await;
        let answer = move |event: pulse::Received<crate::support::Numbered>| async move {
            let n = event.data.n;
            if reject(n) {
                Err(HandlerError::reject(format!("No price ($) for {n}")))
            } else {
                Ok(())
            }
        };
        Inbox::default().subscribe(&pulse, listener, answer).await;
        self.wait_drained().await;
        pulse.close().await;
    }

    /// The cursor is stored after its deliveries, and one query then sees every open one.
    async fn wait_drained(&self) {
        self.wait_drained_by(&self.key()).await;
    }

    async fn wait_drained_by(&self, key: &SubscriptionKey) {
        let newest = self.store.newest_position(&key.topic).await.unwrap();
        let cursor = async || self.store.subscription(key).await.unwrap().unwrap().cursor;
        until_equal("the cursor at the end", true, async || Some(cursor().await) >= newest).await;
        let open =
            bson::doc! {"consumerGroup": &key.consumer_group, "topic": &key.topic, "endedAt": null};
        until_equal("open deliveries", 0, async || self.count("deliveries", open.clone()).await)
            .await;
    }
}

fn on_pair<'a>(args: &[&'a str]) -> Vec<&'a str> {
    [args, &PAIR].concat()
}

/// One field of each item.
fn column<'a>(items: &'a Value, name: &str) -> Vec<&'a str> {
    items.as_array().unwrap().iter().map(|item| item[name].as_str().unwrap()).collect()
}

fn batched(mut listener: Listener, size: u32) -> Listener {
    listener.settings.batch_size = Some(size);
    listener
}
