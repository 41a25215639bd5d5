//! What it costs: memory, commands, and MongoDB's CPU.

use std::{sync::Arc, time::Duration};

use bson::doc;
use pulse::{model::SubscriptionKey, store::BACKLOG_COUNT_LIMIT};
use serde_json::json;
use tokio::{task::JoinHandle, time::sleep};

use crate::{
    consumers::Workers,
    contenders::{self, Binary, NODE, OURS, Process, listener},
    knobs::scaled,
    lab::{GROUP, Handled, Lab, micros_each},
    sink::Sink,
    table::{RATE, Row, Table},
};

struct Idle {
    /// Commands a second, with the heartbeats of the consumer's driver.
    commands: f64,
    megabytes: f64,
    cpu_percent: f64,
}

pub async fn idle(table: &mut Table) {
    const START_UP: Duration = Duration::from_secs(3);
    let (lab, sink) = (Lab::new().await, Sink::accepting());
    let window = Duration::from_secs(scaled(9) as u64);
    let worker =
        |binary: &Binary| binary.worker(&lab.uri, &["idle"], &json!({"sink": {"url": sink.url}}));
    let [own_commands, _] = lab.load_over(window).await;
    let measure = async |process: Process| {
        sleep(START_UP).await;
        let [commands, cpu_percent] = lab.load_over(window).await;
        Idle { commands: commands - own_commands, megabytes: process.peak_megabytes(), cpu_percent }
    };
    let mut results = Vec::new();
    for binary in Binary::all() {
        results.push((binary.name, measure(worker(&binary)).await));
        lab.reset().await;
    }
    if let Some(node) =
        contenders::node(&lab.uri, "idle", &json!({"settings": {"replicas": 1}}), &sink.handled)
    {
        results.push((NODE, measure(node).await));
    }
    let work = "An idle worker (Node: its default 3 s polls)";
    table.add(Row::of(work, "commands/s", &results, |it| it.commands));
    table.add(Row::of("Its memory", "MB", &results, |it| it.megabytes));
    table.add(Row::of("mongod's CPU meanwhile", "% of a core", &results, |it| it.cpu_percent));

    lab.reset().await;
    let pending = |n| {
        let due = bson::DateTime::from_millis(0);
        doc! {"consumerGroup": GROUP, "topic": "huge", "eventId": format!("{n}"), "status": "v2-pending", "nextAttemptAt": due}
    };
    lab.collection("deliveries").insert_many((0..scaled(200_000)).map(pending)).await.unwrap();
    lab.admin(doc! {"fsync": 1}).await;
    let work = "The same beside a sibling topic with 200,000 pending";
    table.add(Row::new(work, "% of a core", measure(worker(&Binary::ours())).await.cpu_percent));
}

/// mongod's CPU from the start of a drain until the cleanup has ended. Each drain runs once, on a
/// mongod of its own, so that it can wait for its cleanup while others run.
pub async fn cpu(table: &mut Table) {
    const EVENTS: usize = 1_000_000;
    let unused = Arc::new(Lab::with_own_servers(1).await);
    let mut by_workers = Vec::new();
    for (binary, count) in Binary::all().into_iter().zip([EVENTS, EVENTS / 10]) {
        let sink = Sink::accepting();
        let handled = sink.handled.clone();
        let start = async |lab: &Lab| {
            let workers = Workers::new(lab, sink);
            (binary.worker(&lab.uri, &["ours"], &workers.spec), workers)
        };
        by_workers.push((binary.name, drain_and_clean(count, &unused, &handled, start).await));
    }
    let handled = Handled::default();
    let start =
        async |lab: &Lab| contenders::library(&lab.uri, listener("ours"), handled.clone()).await;
    let by_library = drain_and_clean(EVENTS, &unused, &handled, start).await;

    table.add_later(async move {
        let row = |consumer, results: &[(_, Cpu)]| {
            let work =
                format!("mongod's CPU for each event into {consumer}, with sweeps and cleanup");
            Row::of(&work, "µs", results, |cpu| cpu.used)
                .beside("An idle mongod in the same time", results[0].1.idle)
        };
        let mut results = Vec::new();
        for (name, cleanup) in by_workers {
            results.push((name, cleanup.await.unwrap().0));
        }
        let (cpu, library, _lab) = by_library.await.unwrap();
        library.close().await;
        vec![row("an HTTP sink", &results), row("a library handler", &[(OURS, cpu)])]
    });
}

/// Microseconds for each event.
struct Cpu {
    used: f64,
    /// What an unused mongod took in the same time.
    idle: f64,
}

/// Returns after the drain. The task ends after the cleanup, and gives back the consumer and its lab.
async fn drain_and_clean<Consumer: Send + 'static>(
    count: usize,
    unused: &Arc<Lab>,
    handled: &Handled,
    start: impl AsyncFnOnce(&Lab) -> Consumer,
) -> JoinHandle<(Cpu, Consumer, Lab)> {
    let (lab, unused) = (Lab::with_own_servers(1).await, unused.clone());
    let backlogs = [lab.fill("ours", count).await];
    lab.reset().await;
    let before = [lab.cpu_time().await, unused.cpu_time().await];
    let consumer = start(&lab).await;
    lab.time_drain(&backlogs, handled).await;
    tokio::spawn(async move {
        lab.wait_for_cleanup().await;
        let used = micros_each(lab.cpu_time().await - before[0], backlogs[0].count);
        let idle = micros_each(unused.cpu_time().await - before[1], backlogs[0].count);
        (Cpu { used, idle }, consumer, lab)
    })
}

/// The drain runs once.
pub async fn million(table: &mut Table) {
    let lab = Lab::new().await;
    let backlogs = [lab.fill("ours", 1_000_000).await];
    let (store, key) = (lab.pulse.store(), SubscriptionKey::new(GROUP, "ours"));
    let subscription = store.declare_subscription(&key, &listener("ours").settings).await.unwrap();
    let status = async || {
        let before = lab.cpu_time().await;
        store.backlog(&subscription, BACKLOG_COUNT_LIMIT).await.unwrap();
        let percent = (lab.cpu_time().await - before).as_secs_f64() / 5.0 * 100.0;
        [Row::new("Status of a backlog of 1,000,000, every 5 s", "% of a core", percent)]
    };
    table.add_medians(status).await;

    let workers = Workers::new(&lab, Sink::accepting());
    let (drain, running) = workers.drain(&lab, &Binary::ours(), &backlogs).await;
    table.add(Row::new("A worker behind 1,000,000 events", RATE, drain.rate));
    table.add(Row::new("Its peak memory", "MB", running[0].peak_megabytes()));
    drop(running);

    crate::commands::on_a_million(table, &lab).await;
}
