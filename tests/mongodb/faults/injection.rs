//! Three workers on a three-member replica set, and what can be done to them.

use std::time::Duration;

use bson::{Document, doc};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::traffic::{Receiver, SinkFault, TOPICS};
use crate::support::*;

pub const LOCK_TIMEOUT: Duration = Duration::from_secs(8);
const SINK_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than a lock and than the discovery lease.
const FREEZE: Duration = Duration::from_secs(13);
const COMMANDS: [&str; 5] = ["insert", "update", "findAndModify", "find", "commitTransaction"];
const SKEW_MINUTES: i64 = 7;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    Leader,
    Follower,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Kill(Role),
    Freeze(Role),
    /// A worker is replaced by one whose clock is this many minutes off.
    Skew(i64),
    StepDown,
    KillPrimary,
    DropConnections,
    LoseReplies,
    /// A few calls get no answer, and are carried out after their deadline.
    StallConnections,
    Sink(SinkFault),
}

pub const FAULTS: [Fault; 17] = [
    Fault::Kill(Role::Leader),
    Fault::Kill(Role::Follower),
    Fault::Freeze(Role::Leader),
    Fault::Freeze(Role::Follower),
    Fault::Skew(SKEW_MINUTES),
    Fault::Skew(-SKEW_MINUTES),
    Fault::StepDown,
    Fault::KillPrimary,
    Fault::DropConnections,
    Fault::LoseReplies,
    Fault::StallConnections,
    Fault::Sink(SinkFault::Slow),
    Fault::Sink(SinkFault::Resets),
    Fault::Sink(SinkFault::Hangs),
    Fault::Sink(SinkFault::EndlessBody),
    Fault::Sink(SinkFault::Flaps),
    Fault::Sink(SinkFault::Throttles),
];

pub struct System {
    workers: Vec<WorkerProcess>,
    manifests: Vec<Value>,
    receiver: Receiver,
    uri: String,
    servers: Servers,
    _sink: Sink,
}

impl System {
    pub async fn start(servers: Servers, db: &TestDb, receiver: Receiver) -> Self {
        let answering = receiver.clone();
        let sink = Sink::start(move |request| answering.clone().answer(request)).await.forgetful();
        let manifests = TOPICS.iter().map(|topic| {
            // An event's retries outlast a fault of the sink, as they must where no other event is tried.
            let mut spec = json!({
                "topic": topic.name, "maxRetries": 8, "retryDelayMs": 150, "retryMaxDelayMs": 800,
                "lockTimeoutMs": LOCK_TIMEOUT.as_millis(), "pollIntervalMs": 200,
                "sink": {"url": sink.url(), "format": "pulse", "timeoutMs": SINK_TIMEOUT.as_millis()},
            });
            spec.as_object_mut().unwrap().extend((topic.settings)().as_object().unwrap().clone());
            db.manifest(spec)
        });
        let (manifests, uri) = (manifests.collect(), db.uri.clone());
        let mut system =
            Self { workers: Vec::new(), manifests, receiver, uri, servers, _sink: sink };
        for _ in 0..3 {
            system.workers.push(system.start_worker(0).await);
        }
        system
    }

    async fn start_worker(&self, skew_minutes: i64) -> WorkerProcess {
        let worker =
            WorkerProcess::start(&self.manifests, &[("mongodb/uri", &self.uri)], |command| {
                command.env_remove("HOSTNAME").env_remove("POD_NAME");
                if skew_minutes != 0 {
                    let offset = format!("{skew_minutes:+}m");
                    command
                        .env("LD_PRELOAD", libfaketime())
                        .env("FAKETIME", offset)
                        .env("DONT_FAKE_MONOTONIC", "1");
                }
            });
        worker.wait_ready().await;
        let first: Value = serde_json::from_str(worker.log().lines().next().unwrap()).unwrap();
        let its_time: jiff::Timestamp = first["timestamp"].as_str().unwrap().parse().unwrap();
        let off = its_time.duration_since(jiff::Timestamp::now()).as_mins();
        assert!((off - skew_minutes).abs() <= 2, "the worker's clock is {off} minutes off");
        worker
    }

    /// By its role for the busiest topic.
    async fn worker_that_is(&self, role: Role, db: &TestDb) -> usize {
        eventually("a leader", async || {
            let key = pulse::model::SubscriptionKey::new(GROUP, TOPICS[0].name);
            let reports = db.store.worker_reports(&key).await.map_err(|error| error.to_string())?;
            let leads = |worker: &WorkerProcess| {
                reports.iter().any(|it| it.leader && it.name == format!("process-{}", worker.pid()))
            };
            let leader = self.workers.iter().position(leads).ok_or("none")?;
            Ok::<_, String>(if role == Role::Leader {
                leader
            } else {
                (leader + 1) % self.workers.len()
            })
        })
        .await
    }

    /// Returns when the fault is over. The sleeps are how long it lasts.
    pub async fn inject(&mut self, fault: Fault, db: &TestDb) {
        match fault {
            Fault::Kill(role) => {
                let victim = self.worker_that_is(role, db).await;
                self.workers[victim].signal("KILL");
                self.workers[victim] = self.start_worker(0).await;
            }
            Fault::Freeze(role) => {
                let victim = &self.workers[self.worker_that_is(role, db).await];
                victim.signal("STOP");
                sleep(FREEZE).await;
                victim.signal("CONT");
            }
            Fault::Skew(minutes) => {
                let (leader, skewed) =
                    (self.worker_that_is(Role::Leader, db).await, self.start_worker(minutes).await);
                std::mem::replace(&mut self.workers[leader], skewed).terminate().await;
            }
            Fault::StepDown => drop(
                self.servers
                    .admin(doc! {"replSetStepDown": 5, "secondaryCatchUpPeriodSecs": 4})
                    .await,
            ),
            Fault::KillPrimary => self.servers.crash_primary().await,
            Fault::DropConnections => self.fail_commands(db, doc! {"closeConnection": true}).await,
            // The write is carried out, and its answer says that it may not have been.
            Fault::LoseReplies => {
                let error = doc! {"code": 64, "errmsg": "waiting for replication timed out"};
                self.fail_commands(db, doc! {"writeConcernError": error}).await;
            }
            Fault::StallConnections => {
                let stall = pulse::store::CALL_DEADLINE + Duration::from_secs(3);
                let how = doc! {
                    "failCommands": COMMANDS.as_slice(), "appName": db.db.name(),
                    "blockConnection": true, "blockTimeMS": stall.as_millis() as i32,
                };
                let mode = doc! {"times": 6};
                self.servers
                    .admin(doc! {"configureFailPoint": "failCommand", "mode": mode, "data": how})
                    .await;
                sleep(stall).await;
            }
            Fault::Sink(fault) => {
                *self.receiver.fault.lock() = Some(fault);
                sleep(Duration::from_secs(3)).await;
                *self.receiver.fault.lock() = None;
            }
        }
    }

    async fn fail_commands(&self, db: &TestDb, mut how: Document) {
        how.extend(doc! {"failCommands": COMMANDS.as_slice(), "appName": db.db.name()});
        let mode = doc! {"activationProbability": 0.3};
        self.servers
            .admin(doc! {"configureFailPoint": "failCommand", "mode": mode, "data": how})
            .await;
        sleep(Duration::from_secs(3)).await;
        self.servers.admin(doc! {"configureFailPoint": "failCommand", "mode": "off"}).await;
    }
}
