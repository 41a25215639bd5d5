//! `make bench`: this crate beside Node Pulse and MongoDB's floor, on one mongod.
//!
//! Arguments pick scenarios by name. `BENCH_RUNS` (3) sets how many runs a median is taken of.

mod commands;
mod contenders;
mod draining;
mod floor;
mod footprint;
mod lab;
mod network;
mod publishing;
mod table;

use futures::{FutureExt, future::LocalBoxFuture};
use table::Table;

type Scenario = for<'a> fn(&'a mut Table) -> LocalBoxFuture<'a, ()>;

const ON_REQUEST: &str = "node-settings";
const SCENARIOS: [(&str, Scenario); 16] = [
    ("http", |table| draining::http(table).boxed_local()),
    ("library", |table| draining::library(table).boxed_local()),
    ("batches", |table| draining::batches(table).boxed_local()),
    ("keys", |table| draining::keys(table).boxed_local()),
    ("replicas", |table| draining::replicas(table).boxed_local()),
    ("payloads", |table| draining::payloads(table).boxed_local()),
    ("topics", |table| draining::topics(table).boxed_local()),
    ("trouble", |table| draining::trouble(table).boxed_local()),
    ("publish", |table| publishing::rates(table).boxed_local()),
    ("gateway", |table| publishing::gateway(table).boxed_local()),
    ("latency", |table| publishing::latency(table).boxed_local()),
    ("idle", |table| footprint::idle(table).boxed_local()),
    ("cpu", |table| footprint::cpu(table).boxed_local()),
    (ON_REQUEST, |table| draining::node_settings(table).boxed_local()),
    ("bulk", |table| commands::in_bulk(table).boxed_local()),
    ("million", |table| footprint::million(table).boxed_local()),
];

#[tokio::main]
async fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    let names = SCENARIOS.map(|(name, _)| name);
    assert!(wanted.iter().all(|it| names.contains(&it.as_str())), "the scenarios are {names:?}");
    if !contenders::has_node() {
        println!("PULSE_NODE_MODULE is not set, so Node Pulse is left out.\n");
    }
    let mut table = Table::start();
    for (name, scenario) in SCENARIOS {
        if wanted.is_empty() && name != ON_REQUEST || wanted.iter().any(|it| it == name) {
            scenario(&mut table).await;
        }
    }
    if let Some(path) = std::env::var_os("BENCH_PLOT") {
        std::fs::write(path, table.plot()).unwrap();
    }
}
