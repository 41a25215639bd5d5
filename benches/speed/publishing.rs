//! How fast events are published, by the library and through the gateway.

use std::time::Instant;

use futures::future::try_join_all;
use tokio::net::TcpStream;

use crate::{
    contenders::{Binary, NODE, Process, node_publish_rate},
    floor,
    http::{TOKEN, post_repeatedly},
    knobs::scaled,
    lab::{Lab, PAYLOAD_BYTES, payload},
    support::eventually,
    table::{RATE, Row, Table},
};

const TASKS: usize = 64;
/// How many events each task publishes.
const EACH: usize = 1500;
const BARE_INSERT: &str = "The bare insert";

/// Events a second, from `tasks` tasks that send `each` events each.
pub async fn rate<Task>(tasks: usize, each: usize, task: impl Fn() -> Task) -> f64
where
    Task: Future<Output = ()> + Send + 'static,
{
    let began = Instant::now();
    try_join_all((0..tasks).map(|_| tokio::spawn(task()))).await.unwrap();
    (tasks * each) as f64 / began.elapsed().as_secs_f64()
}

pub async fn library(table: &mut Table) {
    let each = scaled(EACH);
    for (work, tasks, node_each) in
        [("Publish from 64 tasks", TASKS, scaled(100)), ("Publish one at a time", 1, each)]
    {
        let lab = Lab::new().await;
        let task = || {
            let (pulse, payload) = (lab.pulse.clone(), payload(0, PAYLOAD_BYTES));
            async move {
                for _ in 0..each {
                    pulse.publish("ours", &payload).await.unwrap();
                }
            }
        };
        let run = async || {
            [Row::new(work, RATE, rate(tasks, each, task).await)
                .beside(BARE_INSERT, floor::inserts(&lab, tasks, each).await)
                .beside(NODE, node_publish_rate(&lab.uri, tasks, node_each))]
        };
        table.add_medians(run).await;
    }
}

pub async fn gateway(table: &mut Table) {
    let (lab, each) = (Lab::new().await, scaled(EACH));
    let run = async || {
        let mut rates = Vec::new();
        for binary in Binary::all() {
            rates.push((binary.name, gateway_rate(&lab, &binary, each).await));
        }
        [Row::of("Publish through the gateway, 64 clients", RATE, &rates, |rate| *rate)
            .beside(BARE_INSERT, floor::inserts(&lab, TASKS, each).await)]
    };
    table.add_medians(run).await;
}

async fn gateway_rate(lab: &Lab, binary: &Binary, each: usize) -> f64 {
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let tokens = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&tokens, format!("bench {TOKEN}")).unwrap();
    let mut command = binary.command(&lab.uri, &["gateway", "--listen", &address.to_string()]);
    let _gateway = Process::spawn(command.arg("--tokens-file").arg(tokens.path()));
    eventually("the gateway to listen", async || TcpStream::connect(address).await).await;

    rate(TASKS, each, || post_repeatedly(address, "/v1/topics/ours/events", each)).await
}
