use bson::Timestamp;

use super::*;
use crate::model::Failure;

fn event(number: u32) -> NewDelivery {
    let sequence = Timestamp { time: 1, increment: number };
    let position = Position { sequence, event_id: number.to_string().as_str().into() };
    NewDelivery::single(position, DateTime::MIN, DateTime::MIN)
}

fn at(instant: Instant) -> Now {
    Now { instant, date: DateTime::MIN }
}

fn numbers(delivery: &NewDelivery) -> Vec<u32> {
    delivery.events().map(|event| event.sequence.increment).collect()
}

/// Each delivery's events and whether they succeeded, and the cursor.
fn outline(plan: &Plan) -> (Vec<(Vec<u32>, &'static str)>, Option<u32>) {
    let stage = |delivery: &NewDelivery| match delivery.stage {
        Stage::Pending => "pending",
        Stage::Claimed => "claimed",
        Stage::Succeeded(_) => "succeeded",
    };
    let deliveries = plan.deliveries.iter().map(|it| (numbers(it), stage(it))).collect();
    (deliveries, plan.cursor.as_ref().map(|cursor| cursor.sequence.increment))
}

fn failure() -> Outcome {
    Outcome::DeadLetter(Failure::new("Refused", ""))
}

#[test]
fn the_cursor_waits_for_a_young_call_and_passes_one_that_runs_long() {
    let (mut unrecorded, start) = (Unrecorded::default(), Instant::now());
    for number in 0..6 {
        unrecorded.add_call(event(number), start);
        unrecorded.call_began(number.into(), at(start));
    }
    for number in [0, 1, 3, 5] {
        unrecorded.call_ended(number, Outcome::Success, at(start));
    }
    unrecorded.call_ended(4, failure(), at(start));

    let first = unrecorded.plan(start + SHORTEST_INTERVAL);
    assert_eq!(outline(&first), (vec![(vec![4], "claimed"), (vec![0, 1], "succeeded")], Some(1)));
    assert_eq!(unrecorded.stored(&first, &"first".into()).len(), 1);

    let second = unrecorded.plan(start + INTERVAL);
    assert_eq!(outline(&second), (vec![(vec![2], "claimed"), (vec![3, 5], "succeeded")], Some(5)));
    assert!(unrecorded.stored(&second, &"second".into()).is_empty());
    let Next::Complete(completion) = unrecorded.call_ended(2, Outcome::Success, at(start)) else {
        panic!("the long call must end as a claimed delivery does");
    };
    assert_eq!((completion.token.as_str(), unrecorded.count()), ("second", 0));
}

#[test]
fn under_ordering_a_failure_leaves_every_later_event_pending() {
    let (mut unrecorded, now) = (Unrecorded::default(), Instant::now());
    unrecorded.nothing_is_open(Ordering::Total);
    for number in 0..3 {
        unrecorded.add_call(NewDelivery { head_key: Some(HeadKey::total()), ..event(number) }, now);
    }
    assert!(matches!(unrecorded.call_ended(0, Outcome::Success, at(now)), Next::Insert(_)));
    assert_eq!(outline(&unrecorded.plan(now)), (vec![], None), "the success is not stored yet");
    assert_eq!(unrecorded.inserted(0, now), Some(HeadKey::total()));
    assert!(unrecorded.keeps_order(&Ordering::Total) && !unrecorded.must_store_all(now));

    unrecorded.call_ended(1, failure(), at(now));
    assert!(!unrecorded.keeps_order(&Ordering::Total) && unrecorded.must_store_all(now));
    unrecorded.call_ended(2, Outcome::HandBack, at(now));
    unrecorded.store_all();
    let expected = vec![(vec![1], "claimed"), (vec![2], "pending")];
    assert_eq!(outline(&unrecorded.plan(now)), (expected, Some(2)));
}

#[test]
fn calls_that_wait_for_their_key_are_given_up_before_a_later_batch_stores_them() {
    let (mut unrecorded, now) = (Unrecorded::default(), Instant::now());
    unrecorded.add_call(NewDelivery { head_key: Some(HeadKey::total()), ..event(0) }, now);
    // A new version has ended the ordering. Nothing would free the key of a call that is stored as claimed.
    unrecorded.add_pending(NewDelivery { shape: Shape::Batch, ..event(1) }, false, now);
    assert!(unrecorded.must_store_all(now));
}

#[test]
fn a_leader_that_stops_stores_nothing_after_its_last_call() {
    let (mut unrecorded, now) = (Unrecorded::default(), Instant::now());
    for number in 0..5 {
        unrecorded.add_call(event(number), now);
    }
    unrecorded.call_began(1, at(now));
    for number in [0, 2, 3, 4] {
        unrecorded.call_ended(number, Outcome::HandBack, at(now));
    }
    unrecorded.forget_uncalled();
    unrecorded.store_all();
    let expected = vec![(vec![0], "pending"), (vec![1], "claimed")];
    assert_eq!(outline(&unrecorded.plan(now)), (expected, Some(1)));
}

/// What the checkpoints have stored, and what they must have.
#[derive(Default)]
struct Checker {
    outcomes: HashMap<u32, Outcome>,
    stored: HashSet<u32>,
    /// Stored as claimed, with no outcome passed on yet.
    claimed: HashSet<u32>,
    /// Every event before this one has been passed by the cursor.
    passed: u32,
    listed: Option<u32>,
}

impl Checker {
    fn plan(&mut self, plan: &Plan) {
        let passed = plan.cursor.as_ref().map_or(self.passed, |it| it.sequence.increment + 1);
        for delivery in &plan.deliveries {
            let events = numbers(delivery);
            assert!(events.iter().all(|it| self.stored.insert(*it)), "stored twice: {events:?}");
            assert!(delivery.shape == Shape::Single || events.iter().all(|it| *it < passed));
            if delivery.shape == Shape::SuccessList {
                assert!(events.is_sorted() && self.listed < Some(events[0]), "lists overlap");
                self.listed = events.last().copied();
            }
            let outcomes = events.iter().map(|event| self.outcomes.get(event));
            match delivery.stage {
                Stage::Claimed => self.claimed.extend(events.iter()),
                Stage::Pending => outcomes.for_each(|it| assert_eq!(it, Some(&Outcome::HandBack))),
                Stage::Succeeded(_) => {
                    outcomes.for_each(|it| assert_eq!(it, Some(&Outcome::Success)))
                }
            }
        }
        assert!(passed >= self.passed && (self.passed..passed).all(|it| self.stored.contains(&it)));
        self.passed = passed;
    }

    fn completion(&mut self, completion: Completion) {
        let event = completion.event_id.as_str().parse().unwrap();
        assert!(self.claimed.remove(&event), "{event} holds no claim");
        assert_eq!(Some(&completion.outcome), self.outcomes.get(&event));
    }
}

#[test]
fn every_event_is_stored_once_as_what_became_of_it_before_the_cursor_passes() {
    const EVENTS: u32 = 400;
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let shape = if seed % 4 == 0 { Shape::Batch } else { Shape::Single };
        let (mut unrecorded, mut checker) = (Unrecorded::default(), Checker::default());
        let (mut now, mut next, mut being_stored) = (Instant::now(), 0, None);
        let (mut queued, mut running) = (VecDeque::new(), Vec::new());
        while next < EVENTS || unrecorded.count() + queued.len() + running.len() > 0 {
            now += Duration::from_millis(random.u64(..10));
            match random.u8(..20) {
                0 if next < EVENTS => {
                    checker.outcomes.insert(next, Outcome::HandBack);
                    unrecorded.add_pending(NewDelivery { shape, ..event(next) }, false, now);
                    next += 1;
                }
                1..6 if next < EVENTS => {
                    queued
                        .push_back(unrecorded.add_call(NewDelivery { shape, ..event(next) }, now));
                    next += 1;
                }
                6..11 => {
                    running.extend(
                        queued.pop_front().inspect(|it| unrecorded.call_began(*it, at(now))),
                    );
                }
                11..17 if !running.is_empty() => {
                    let number = running.swap_remove(random.usize(..running.len()));
                    let outcome = match random.u8(..10) {
                        0 => failure(),
                        1 => Outcome::HandBack,
                        _ => Outcome::Success,
                    };
                    checker.outcomes.insert(number as u32, outcome.clone());
                    if let Next::Complete(it) = unrecorded.call_ended(number, outcome, at(now)) {
                        checker.completion(it);
                    }
                }
                17.. => match being_stored.take() {
                    Some(plan) => {
                        let completions = unrecorded.stored(&plan, &"token".into());
                        completions.into_iter().for_each(|it| checker.completion(it));
                    }
                    None if unrecorded.checkpoint_due().is_some_and(|due| due <= now) => {
                        checker.plan(being_stored.insert(unrecorded.plan(now)));
                    }
                    None => {
                        assert!(unrecorded.count() == 0 || unrecorded.checkpoint_due().is_some())
                    }
                },
                _ => {}
            }
        }
        assert_eq!((checker.passed, checker.claimed.len()), (EVENTS, 0), "seed {seed}");
    }
}
