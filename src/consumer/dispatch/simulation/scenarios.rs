//! The settings and the traffic that the tests combine.

use std::time::Duration;

use super::world::Scenario;
use crate::model::Settings;

pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_mins(1);
pub const HOUR: Duration = Duration::from_hours(1);

pub fn plain() -> Settings {
    Settings::default()
}

pub fn ordered() -> Settings {
    Settings { ordered: true, ..plain() }
}

pub fn keyed() -> Settings {
    Settings { ordering_key: "data.key".parse().ok(), ..plain() }
}

pub fn batched(settings: Settings) -> Settings {
    Settings { batch_size: Some(3), ..settings }
}

pub fn every_shape() -> Vec<Settings> {
    vec![plain(), batched(plain()), keyed(), ordered(), batched(ordered())]
}

/// A backlog, and then how often an event is published and how many times.
pub type Traffic = (u32, (Duration, u32));

pub fn backlog(events: u32) -> Traffic {
    (events, (SECOND, 0))
}

pub fn trickle(every: Duration, events: u32) -> Traffic {
    (0, (every, events))
}

/// Each combination, with each seed. The seed also picks the concurrency.
pub fn scenarios(shapes: Vec<Settings>, traffic: &[Traffic]) -> Vec<Scenario> {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(2, |seeds| seeds.parse().unwrap());
    let mut all = Vec::new();
    for settings in shapes {
        for &(backlog, trickle) in traffic {
            all.extend((0..seeds).map(|seed| Scenario {
                settings: settings.clone(),
                backlog,
                trickle,
                replicas: 1,
                max_concurrency: if seed % 2 == 0 { 16 } else { 64 },
                time_limit: trickle.0 * trickle.1 + 4 * HOUR,
                seed,
            }));
        }
    }
    all
}

pub fn with_replicas(scenarios: Vec<Scenario>) -> Vec<Scenario> {
    let both = |it: Scenario| [Scenario { replicas: 3, ..it.clone() }, it];
    scenarios.into_iter().flat_map(both).collect()
}
