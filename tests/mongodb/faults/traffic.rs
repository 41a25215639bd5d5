//! The publishers and the sink, which write down all that they are told and see.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    body::Body,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use parking_lot::Mutex;
use pulse::{NewEvent, Pulse};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::checker::{Call, Evidence, Promise, Published};
use crate::support::{Request, eventually, reset_connection};

pub struct Topic {
    pub name: &'static str,
    pub promise: Promise,
    pub settings: fn() -> Value,
    /// Publishers that race each other.
    pub lanes: u32,
    /// Of every thousand events.
    pub share: usize,
}

pub const TOPICS: [Topic; 5] = [
    Topic {
        name: "plain",
        promise: Promise::AtLeastOnce,
        settings: || json!({}),
        lanes: 4,
        share: 600,
    },
    Topic {
        name: "batched",
        promise: Promise::AtLeastOnce,
        settings: || json!({"batchSize": 20}),
        lanes: 2,
        share: 290,
    },
    Topic {
        name: "once",
        promise: Promise::AtMostOnce,
        settings: || json!({"delivery": "at-most-once", "maxRetries": 0}),
        lanes: 2,
        share: 50,
    },
    Topic {
        name: "keyed",
        promise: Promise::Ordered,
        settings: || json!({"orderingKey": "data.lane"}),
        lanes: 16,
        share: 56,
    },
    Topic {
        name: "ordered",
        promise: Promise::Ordered,
        settings: || json!({"ordered": true}),
        lanes: 2,
        share: 4,
    },
];

#[derive(Serialize, Deserialize)]
struct Payload {
    lane: u32,
    /// The status that the sink always answers with.
    poison: Option<u16>,
    fails_once: bool,
}

/// One publisher, whose publishes never overlap.
pub struct Lane {
    pub topic: &'static Topic,
    number: u32,
    random: fastrand::Rng,
    last: Option<String>,
    count: usize,
}

impl Lane {
    pub fn new(topic: &'static Topic, number: u32, random: fastrand::Rng) -> Self {
        Self { topic, number, random, last: None, count: 0 }
    }

    /// Publishes in small groups, some of them in a transaction that commits late.
    pub async fn publish(
        &mut self,
        pulse: &Pulse,
        mut count: usize,
        troubled: bool,
        evidence: &Mutex<Evidence>,
    ) {
        let most = (count / 8).max(1);
        while count > 0 {
            let size = self.random.usize(1..=most).min(count);
            count -= size;
            let (events, published): (Vec<_>, Vec<_>) =
                (0..size).map(|_| self.next(troubled)).unzip();
            let delay = Duration::from_millis(self.random.u64(0..400));
            let committed =
                self.random.u8(0..4) == 0 && commit_late(pulse, &events, delay).await.is_ok();
            if !committed {
                eventually("a publish", async || pulse.publish_many(events.clone()).await).await;
                tokio::time::sleep(delay).await;
            }
            evidence.lock().published.extend(published);
        }
    }

    fn next(&mut self, troubled: bool) -> (NewEvent, Published) {
        self.count += 1;
        let id = format!("{}-{}-{}", self.topic.name, self.number, self.count);
        let poison =
            self.random.choice([422, 500]).filter(|_| troubled && self.random.u32(..1000) == 0);
        let payload = Payload {
            lane: self.number,
            poison,
            fails_once: troubled && self.random.u32(..100) == 0,
        };
        let event = NewEvent::new(self.topic.name, &payload).unwrap().id(&id);
        let after =
            self.last.replace(id.clone()).filter(|_| self.topic.promise == Promise::Ordered);
        (event, Published { id, promise: self.topic.promise, after, poison: poison.is_some() })
    }
}

async fn commit_late(pulse: &Pulse, events: &[NewEvent], delay: Duration) -> pulse::Result<()> {
    let mut session = pulse.client().start_session().await?;
    session.start_transaction().write_concern(mongodb::options::WriteConcern::majority()).await?;
    pulse.publish_in(&mut session, events.to_vec()).await?;
    tokio::time::sleep(delay).await;
    // Left open, it would block these ids for a minute.
    loop {
        match session.commit_transaction().await {
            Err(error)
                if error.contains_label(mongodb::error::UNKNOWN_TRANSACTION_COMMIT_RESULT) => {}
            answer => return Ok(answer?),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SinkFault {
    Slow,
    Resets,
    Hangs,
    EndlessBody,
    /// It fails with 500 or 503 for a moment, works for a moment, and so on.
    Flaps,
    /// It takes ten calls in each tenth of a second, and answers the rest with 429.
    Throttles,
}

#[derive(Clone)]
pub struct Receiver {
    pub evidence: Arc<Mutex<Evidence>>,
    pub fault: Arc<Mutex<Option<SinkFault>>>,
    started: Instant,
    /// The present tenth of a second, and the calls in it.
    window: Arc<Mutex<(u128, u32)>>,
}

impl Receiver {
    pub fn new(evidence: Arc<Mutex<Evidence>>) -> Self {
        Self { evidence, fault: Arc::default(), started: Instant::now(), window: Arc::default() }
    }

    fn is_over_its_rate(&self) -> bool {
        let (mut window, now) = (self.window.lock(), self.started.elapsed().as_millis() / 100);
        *window = (now, if window.0 == now { window.1 + 1 } else { 1 });
        window.1 > 10
    }

    /// Reads the `pulse` format.
    pub async fn answer(self, request: Request) -> Response {
        #[derive(Deserialize)]
        struct Event {
            id: String,
            attempt: i32,
            data: Payload,
        }
        let events: Vec<Event> = match request.body[0] {
            b'[' => serde_json::from_slice(&request.body).unwrap(),
            _ => vec![serde_json::from_slice(&request.body).unwrap()],
        };
        let fault = *self.fault.lock();
        let note = |calls: &mut HashMap<String, Vec<Call>>, event: &Event| {
            let calls = calls.entry(event.id.clone()).or_default();
            calls.push(Call { attempt: event.attempt, began: Instant::now(), accepted: None });
            calls.len() - 1
        };
        let places: Vec<_> =
            events.iter().map(|it| note(&mut self.evidence.lock().calls, it)).collect();

        match fault {
            Some(SinkFault::Slow) => tokio::time::sleep(Duration::from_millis(700)).await,
            Some(SinkFault::Resets) => reset_connection(),
            Some(SinkFault::Hangs) => std::future::pending().await,
            Some(SinkFault::Flaps) => match self.started.elapsed().as_millis() / 300 % 4 {
                0 => return StatusCode::INTERNAL_SERVER_ERROR.into_response(),
                2 => return StatusCode::SERVICE_UNAVAILABLE.into_response(),
                _ => {}
            },
            Some(SinkFault::Throttles) if self.is_over_its_rate() => {
                return (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response();
            }
            Some(SinkFault::Throttles | SinkFault::EndlessBody) | None => {}
        }
        let refusal = |(event, place): (&Event, &usize)| {
            event.data.poison.or((event.data.fails_once && *place == 0).then_some(503))
        };
        if let Some(status) = events.iter().zip(&places).find_map(refusal) {
            return StatusCode::from_u16(status).unwrap().into_response();
        }
        for (event, place) in events.iter().zip(places) {
            self.evidence.lock().calls.get_mut(&event.id).unwrap()[place].accepted =
                Some(Instant::now());
        }
        match fault {
            Some(SinkFault::EndlessBody) => {
                Body::from_stream(futures::stream::repeat(Ok::<_, Infallible>(&[0; 4096][..])))
                    .into_response()
            }
            _ => ().into_response(),
        }
    }
}
