//! Runs real dispatchers against the models of a database and a sink, in virtual time.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use bson::DateTime;
use fastrand::Rng;

use super::database::{Database, number};
use crate::{
    consumer::{
        dispatch::{
            dispatcher::{Action, Dispatcher},
            offer::{Admission, Role, Source},
        },
        policy::{Attempt, Now},
    },
    model::{LatestAnswers, OpenDelivery, Outcome, Settings, Verdict},
};

/// How long a write to the database takes.
const WRITE: Duration = Duration::from_millis(2);

#[derive(Debug, Clone)]
pub struct Scenario {
    pub settings: Settings,
    pub backlog: u32,
    /// After the backlog, an event is published this often, this many times.
    pub trickle: (Duration, u32),
    pub replicas: usize,
    pub max_concurrency: usize,
    /// The run ends then, or when every event has ended.
    pub time_limit: Duration,
    pub seed: u64,
}

/// What a sink's model is given.
pub struct Request<'a> {
    pub events: Range<u32>,
    pub at: Duration,
    pub random: &'a mut Rng,
}

#[derive(Debug, Clone)]
pub struct CallRecord {
    pub events: Range<u32>,
    pub at: Duration,
    pub accepted: bool,
}

#[derive(Debug, Clone)]
pub struct Ending {
    pub events: Range<u32>,
    pub at: Duration,
    /// The calls that reached the sink.
    pub calls: u32,
    pub first_call: Duration,
}

#[derive(Debug, Default)]
pub struct Record {
    /// Those that reached the sink.
    pub calls: Vec<CallRecord>,
    pub delivered: Vec<Ending>,
    pub dead: Vec<Ending>,
    pub unfinished_events: u32,
    pub reported_outage: bool,
    pub reported_rejecting: bool,
    pub trouble_at_the_end: bool,
    pub lasted: Duration,
}

enum Happening {
    Published,
    Claimed(usize, Vec<(Admission, OpenDelivery)>),
    Answered(usize, Box<Attempt>, Verdict),
    Stored(usize, u32, Range<u32>, Outcome),
}

struct Worker {
    dispatcher: Dispatcher<()>,
    is_claiming: bool,
    wake_at: Option<Instant>,
}

struct World<Sink> {
    start: Instant,
    time: Duration,
    agenda: BTreeMap<(Duration, u64), Happening>,
    scheduled: u64,
    database: Database,
    workers: Vec<Worker>,
    sink: Sink,
    random: Rng,
    /// For each open delivery that has been called: how often, and when first.
    calls: BTreeMap<u32, (u32, Duration)>,
    record: Record,
}

/// The sink returns its answer, and how long that takes.
pub fn run(scenario: &Scenario, sink: impl FnMut(Request) -> (Verdict, Duration)) -> Record {
    let mut random = Rng::with_seed(scenario.seed);
    let mut worker = || {
        let role = Role { max_concurrency: scenario.max_concurrency, is_canary: false };
        let mut dispatcher = Dispatcher::new(role, random.u64(..));
        dispatcher.permit(Some(Arc::new(scenario.settings.clone())));
        Worker { dispatcher, is_claiming: false, wake_at: None }
    };
    let workers = (0..scenario.replicas).map(|_| worker()).collect();
    let (time, agenda, scheduled, calls, record) = Default::default();
    let (start, database) = (Instant::now(), Database::new(&scenario.settings));
    let mut world =
        World { start, time, agenda, scheduled, database, workers, sink, random, calls, record };
    world.database.undiscovered = 0..scenario.backlog;
    world.record.unfinished_events = scenario.backlog + scenario.trickle.1;
    for count in 0..scenario.trickle.1 {
        world.schedule(WRITE + scenario.trickle.0 * count, Happening::Published);
    }
    while world.record.unfinished_events > 0 && world.time < scenario.time_limit {
        world.step(scenario.time_limit);
    }
    let (lasted, quiet_until) = (world.time, world.time + Duration::from_secs(15));
    while world.time < quiet_until {
        world.step(quiet_until);
    }
    let troubles = world.workers.iter().map(|worker| worker.dispatcher.policy().trouble());
    let trouble_at_the_end =
        troubles.into_iter().any(|it| it.outage.is_some() || it.rejecting.is_some());
    Record { lasted, trouble_at_the_end, ..world.record }
}

impl<Sink: FnMut(Request) -> (Verdict, Duration)> World<Sink> {
    fn now(&self) -> Now {
        Now {
            instant: self.start + self.time,
            date: DateTime::from_millis(self.time.as_millis() as i64),
        }
    }

    fn schedule(&mut self, after: Duration, happening: Happening) {
        self.scheduled += 1;
        self.agenda.insert((self.time + after, self.scheduled), happening);
    }

    /// Lets every worker act, and then moves on to the next moment at which something can happen.
    fn step(&mut self, time_limit: Duration) {
        let now = self.now();
        self.call_directly();
        self.database.discover(self.workers[0].dispatcher.demand(), now.date);
        let (count, first) = (self.workers.len(), self.random.usize(..self.workers.len()));
        (0..count).for_each(|offset| self.work((first + offset) % count));

        let wakes = self.workers.iter().filter_map(|worker| Some(worker.wake_at? - self.start));
        let due = self
            .database
            .next_due(now.date)
            .map(|it| Duration::from_millis(it.timestamp_millis() as u64));
        let planned = self.agenda.first_key_value().map(|((time, _), _)| *time);
        let next = wakes.chain(due).chain(planned).fold(time_limit, Duration::min);
        assert!(next > self.time, "a dispatcher asked to be woken in the past");
        self.time = next;
        while let Some(entry) = self.agenda.first_entry().filter(|entry| entry.key().0 == next) {
            let happening = entry.remove();
            self.happen(happening);
        }
    }

    /// Does what discovery does for the first worker, which leads. Under ordering every delivery is
    /// claimed here, as it is after a failure.
    fn call_directly(&mut self) {
        let now = self.now();
        let (database, leader) = (&mut self.database, &mut self.workers[0].dispatcher);
        leader.lead_until(Some(now.instant + Duration::from_secs(1)));
        if database.is_ordered() || database.undiscovered.is_empty() {
            return;
        }
        let overtaking = database.any_is_due(now.date);
        let offer = leader.offer(Source::NewEvents { overtaking }, now);
        for _ in 0..offer.total {
            if database.undiscovered.is_empty() {
                break;
            }
            let delivery = database.open_next(now.date);
            match leader.admit(&offer, &delivery, true) {
                Some(admission) => leader.enqueue(admission, delivery, (), None, now),
                None => database.make_claimable(number(&delivery)),
            }
        }
    }

    fn happen(&mut self, happening: Happening) {
        let now = self.now();
        match happening {
            Happening::Published => self.database.undiscovered.end += 1,
            Happening::Claimed(index, claims) => {
                let worker = &mut self.workers[index];
                worker.is_claiming = false;
                for (admission, delivery) in claims {
                    let safe_until = now.instant + Duration::from_secs(20);
                    worker.dispatcher.enqueue(admission, delivery, (), Some(safe_until), now);
                }
            }
            Happening::Answered(index, attempt, verdict) => {
                self.workers[index].dispatcher.answered(*attempt, (), verdict, now);
            }
            Happening::Stored(index, number, events, outcome) => {
                self.database.store(number, &outcome);
                self.workers[index].dispatcher.stored(1, false);
                let endings = match outcome {
                    Outcome::Success => &mut self.record.delivered,
                    Outcome::DeadLetter(_) => &mut self.record.dead,
                    _ => return,
                };
                let (calls, first_call) =
                    self.calls.remove(&number).expect("it ended with no call");
                self.record.unfinished_events -= events.len() as u32;
                endings.push(Ending { events, at: self.time, calls, first_call });
            }
        }
    }

    fn work(&mut self, index: usize) {
        let (now, mut actions) = (self.now(), Vec::new());
        let dispatcher = &self.workers[index].dispatcher;
        if dispatcher.policy().awaits_evidence() || dispatcher.is_probing() {
            let others = self.workers.iter().enumerate().filter(|(other, _)| *other != index);
            let answers = others.map(|(_, it)| it.dispatcher.policy().latest_answers().clone());
            let answers = answers.fold(LatestAnswers::default(), LatestAnswers::merged);
            self.workers[index].dispatcher.hear_from_others(answers, now);
        }
        self.workers[index].dispatcher.poll(now, &mut actions);
        for action in actions {
            match action {
                Action::Call(attempt, ()) => self.call(index, attempt),
                Action::Store(delivery, outcome, ()) => {
                    self.workers[index].dispatcher.will_store();
                    let events = self.database.events_of(&delivery);
                    self.schedule(
                        WRITE,
                        Happening::Stored(index, number(&delivery), events, outcome),
                    );
                }
            }
        }
        let better_at = if self.workers[index].is_claiming { None } else { self.claim(index) };
        let worker = &mut self.workers[index];
        worker.wake_at = worker.dispatcher.next_wake(now).into_iter().chain(better_at).min();
        if worker.dispatcher.is_probing() {
            let trouble = worker.dispatcher.policy().trouble();
            self.record.reported_outage |= trouble.outage.is_some();
            self.record.reported_rejecting |= trouble.rejecting.is_some();
        }
    }

    fn call(&mut self, index: usize, attempt: Attempt) {
        let (events, at) = (self.database.events_of(&attempt.delivery), self.time);
        let (verdict, takes) =
            (self.sink)(Request { events: events.clone(), at, random: &mut self.random });
        if !matches!(verdict, Verdict::NotSent(_)) {
            self.calls.entry(number(&attempt.delivery)).or_insert((0, at)).0 += 1;
            self.record.calls.push(CallRecord {
                events,
                at,
                accepted: verdict == Verdict::Success,
            });
        }
        self.schedule(takes, Happening::Answered(index, attempt.into(), verdict));
    }

    /// Does what the claimer does, and returns when to try again if nothing else happens.
    fn claim(&mut self, index: usize) -> Option<Instant> {
        let now = self.now();
        let dispatcher = &mut self.workers[index].dispatcher;
        let offer = dispatcher.offer(Source::Pending, now);
        if offer.total == 0 {
            return offer.better_at;
        }
        let mut found = offer.selections.iter().map(|it| self.database.find(*it, offer.total));
        let mut candidates = found.find(|found| !found.is_empty()).unwrap_or_default();
        if offer.is_probe && self.database.nothing_is_open() {
            dispatcher.nothing_is_open(now);
        }
        let left_waiting = dispatcher.choose(&mut candidates);
        let admitted = candidates
            .into_iter()
            .filter_map(|it| Some((dispatcher.admit(&offer, &it, true)?, it)));
        let claims: Vec<_> = admitted.collect();
        dispatcher.pending_looked_at(left_waiting);
        if !claims.is_empty() {
            claims.iter().for_each(|(_, delivery)| self.database.claim(delivery));
            self.workers[index].is_claiming = true;
            self.schedule(WRITE, Happening::Claimed(index, claims));
        }
        offer.better_at
    }
}
