//! The seeded fault suite. `make soak` runs it at length, through `FAULT_EVENTS`, `FAULT_ROUNDS`
//! and `FAULT_SEED`.

mod checker;
mod injection;
mod traffic;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bson::doc;
use checker::{Call, Evidence, Promise, Published};
use futures::{TryStreamExt, future::join_all};
use injection::{FAULTS, LOCK_TIMEOUT, System};
use mongodb::options::WriteConcern;
use parking_lot::Mutex;
use pulse::model::SubscriptionKey;
use traffic::{Lane, Receiver, TOPICS};

use crate::support::*;

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

/// Successes are cleaned up after two minutes, so this is called more often than that.
async fn read_deliveries(db: &TestDb, evidence: &Mutex<Evidence>) {
    let filter = doc! {"$or": [{"status": "v2-error"}, {"attempts.1": {"$exists": true}}]};
    let read = async || {
        db.collection("deliveries").find(filter.clone()).await?.try_collect::<Vec<_>>().await
    };
    let deliveries = eventually("the deliveries", read).await;
    evidence.lock().deliveries.extend(deliveries);
}

/// Three servers on one busy machine also stall and hold elections unasked. A write that takes half
/// a lock's time or fails is such a fault, and the checker is told of it.
async fn note_stalls(probe: mongodb::Collection<bson::Document>, evidence: Arc<Mutex<Evidence>>) {
    loop {
        let began = Instant::now();
        let write = probe.update_one(doc! {}, doc! {"$inc": {"n": 1}}).upsert(true);
        let failed = write.write_concern(WriteConcern::majority()).await.is_err();
        if failed || began.elapsed() > LOCK_TIMEOUT / 2 {
            evidence.lock().faults.push(began..Instant::now() + LOCK_TIMEOUT);
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

/// Waits until nothing is owed. Sound events go on arriving, as they do in life: poison at the
/// very end of a topic looks like an outage until others succeed.
async fn drain(db: &TestDb, lanes: &mut [Lane], evidence: &Mutex<Evidence>) {
    for topic in &TOPICS {
        let lane = lanes.iter_mut().find(|lane| lane.topic.name == topic.name).unwrap();
        let key = SubscriptionKey::new(GROUP, topic.name);
        let mut least = u64::MAX;
        while least > 0 {
            least = eventually(&format!("progress on {}", topic.name), async || {
                let subscription = db.store.subscription(&key).await.unwrap().unwrap();
                let backlog = db.store.backlog(&subscription, u64::MAX).await.unwrap();
                if backlog.total() < least {
                    return Ok(backlog.total());
                }
                if backlog.total() == backlog.pending {
                    lane.publish(db.publisher().await, 1, false, evidence).await;
                }
                Err(format!("{backlog:?} {:?}", db.store.worker_reports(&key).await))
            })
            .await;
        }
    }
}

/// An event that has committed late is in no backlog until a sweep finds it.
async fn verify(db: &TestDb, lanes: &mut [Lane], evidence: &Mutex<Evidence>) {
    eventually("the checker to be satisfied", async || {
        drain(db, lanes, evidence).await;
        read_deliveries(db, evidence).await;
        let violations = evidence.lock().violations();
        let first = violations.iter().take(5).cloned().collect::<Vec<_>>().join("\n");
        assert!(
            violations.iter().all(|it| it.contains(": lost")),
            "{} violations:\n{first}",
            violations.len()
        );
        if violations.is_empty() { Ok(()) } else { Err(first) }
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn no_fault_loses_repeats_or_reorders_an_event() {
    let (events, rounds, seed) =
        (setting("FAULT_EVENTS", 15_000), setting("FAULT_ROUNDS", 1), setting("FAULT_SEED", 1));
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let servers = Servers::replica_set(3).await;
    let db = TestDb::on(&servers.uri).await;
    let (pulse, evidence) = (db.publisher().await, Arc::<Mutex<Evidence>>::default());
    let receiver = Receiver::new(evidence.clone());
    let mut system = System::start(servers, &db, receiver).await;

    tokio::spawn(note_stalls(db.db.collection("probe"), evidence.clone()));

    let numbered =
        TOPICS.iter().flat_map(|topic| (0..topic.lanes).map(move |number| (topic, number)));
    let mut lanes: Vec<_> =
        numbered.map(|(topic, number)| Lane::new(topic, number, random.fork())).collect();
    let mut faults = FAULTS.repeat(rounds);
    random.shuffle(&mut faults);
    let per_step = events.div_ceil(faults.len() + 1);
    let publish = async |lanes: &mut [Lane]| {
        let share =
            |lane: &Lane| (per_step * lane.topic.share).div_ceil(1000 * lane.topic.lanes as usize);
        join_all(lanes.iter_mut().map(|lane| lane.publish(pulse, share(lane), true, &evidence)))
            .await;
    };

    // With no fault yet, nothing excuses a repeat.
    let (started, mut last_read) = (Instant::now(), Instant::now());
    publish(&mut lanes).await;
    verify(&db, &mut lanes, &evidence).await;
    for fault in &faults {
        let (began, delay) = (Instant::now(), Duration::from_millis(random.u64(200..1200)));
        println!("{began:?}: {fault:?}, after {} events", evidence.lock().published.len());
        let inject = async {
            tokio::time::sleep(delay).await;
            system.inject(*fault, &db).await;
        };
        tokio::join!(publish(&mut lanes), inject);
        evidence.lock().faults.push(began..Instant::now() + LOCK_TIMEOUT);
        if last_read.elapsed() > Duration::from_mins(1) {
            read_deliveries(&db, &evidence).await;
            last_read = Instant::now();
        }
    }
    verify(&db, &mut lanes, &evidence).await;

    let dead_letters = db.count("deliveries", doc! {"status": "v2-error"}).await;
    let evidence = evidence.lock();
    let accepted = |calls: &&Vec<Call>| calls.iter().filter(|call| call.accepted.is_some()).count();
    println!(
        "seed {seed}: {} events ({} poison), {} faults and {} stalls, {:.0?}; {} accepted, {} of them more than once; {dead_letters} dead letters; no violation",
        evidence.published.len(),
        evidence.published.iter().filter(|event| event.poison).count(),
        faults.len(),
        evidence.faults.len() - faults.len(),
        started.elapsed(),
        evidence.calls.values().filter(|calls| accepted(calls) > 0).count(),
        evidence.calls.values().filter(|calls| accepted(calls) > 1).count(),
    );
}

#[tokio::test]
async fn with_the_sweep_off_the_checker_reports_the_skipped_event() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let pulse = db.pulse().await;
    // With no lag the mark follows the cursor, and nothing behind it is looked at again.
    inbox.accept_all(&pulse, settling_in(Duration::ZERO)).await;
    let mut late = db.begin_publish(0).await;
    for n in [1, 2] {
        let id = db.publish(n..n + 1).await.remove(0);
        until_equal("the mark", id, async || db.subscription().await.settled.event_id).await;
        if n == 1 {
            late.commit_transaction().await.unwrap();
        }
    }
    pulse.close().await;

    let call = Call { attempt: 1, began: Instant::now(), accepted: Some(Instant::now()) };
    let published = |n: u32| Published {
        id: n.to_string(),
        promise: Promise::AtLeastOnce,
        after: None,
        poison: false,
    };
    let evidence = Evidence {
        published: (0..3).map(published).collect(),
        calls: inbox.numbers().iter().map(|n| (n.to_string(), vec![call])).collect(),
        ..Evidence::default()
    };
    assert_eq!(evidence.violations(), ["0: lost: []"]);
}
