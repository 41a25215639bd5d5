//! Compares what publishers were told, what the sink saw and what the database holds. It uses
//! none of the product's code.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    time::Instant,
};

use bson::Document;

/// What a topic's one subscription promises.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Promise {
    AtLeastOnce,
    /// And in order within each lane.
    Ordered,
    AtMostOnce,
}

/// An event that a publisher was told is stored.
pub struct Published {
    pub id: String,
    pub promise: Promise,
    /// The event whose publish ended before this one's began, if this must follow it.
    pub after: Option<String>,
    pub poison: bool,
}

/// One event in one request.
#[derive(Debug, Clone, Copy)]
pub struct Call {
    pub attempt: i32,
    pub began: Instant,
    /// When the sink answered with a success.
    pub accepted: Option<Instant>,
}

#[derive(Default)]
pub struct Evidence {
    pub published: Vec<Published>,
    /// By event id, in the order in which they began.
    pub calls: HashMap<String, Vec<Call>>,
    /// Dead letters, and deliveries with several attempts, each time that they were read.
    pub deliveries: Vec<Document>,
    /// From each fault's start until the last lock that it can have orphaned has expired.
    pub faults: Vec<Range<Instant>>,
}

fn members(delivery: &Document) -> Vec<&str> {
    match delivery.get_array("eventIds") {
        Ok(ids) => ids.iter().filter_map(|id| id.as_str()).collect(),
        Err(_) => vec![delivery.get_str("eventId").unwrap()],
    }
}

impl Evidence {
    pub fn violations(&self) -> Vec<String> {
        let mut found = Vec::new();
        let poison: HashSet<_> =
            self.published.iter().filter(|it| it.poison).map(|it| it.id.as_str()).collect();
        let dead_letters =
            self.deliveries.iter().filter(|it| it.get_str("status").unwrap() == "v2-error");
        // For each dead event, whether its delivery holds poison.
        let dead: HashMap<_, _> = dead_letters
            .map(members)
            .flat_map(|ids| {
                let deserved = ids.iter().any(|id| poison.contains(id));
                ids.into_iter().map(move |id| (id, deserved))
            })
            .collect();
        for event in &self.published {
            let problem = self.check_event(event, &dead).err();
            found.extend(
                problem.map(|problem| {
                    format!("{}: {problem}: {:?}", event.id, self.calls_of(&event.id))
                }),
            );
        }
        let mut ended = HashMap::new();
        for delivery in &self.deliveries {
            let problem = self.check_delivery(delivery, &mut ended).err();
            found.extend(problem.map(|problem| format!("{problem}: {delivery}")));
        }
        found
    }

    fn calls_of(&self, id: &str) -> &[Call] {
        self.calls.get(id).map_or(&[], Vec::as_slice)
    }

    fn fault_between(&self, from: Instant, to: Instant) -> bool {
        self.faults.iter().any(|fault| fault.start <= to && from <= fault.end)
    }

    fn check_event(
        &self,
        event: &Published,
        dead: &HashMap<&str, bool>,
    ) -> Result<(), &'static str> {
        let calls = self.calls_of(&event.id);
        let accepted = calls.iter().position(|call| call.accepted.is_some());
        let may_die = event.promise == Promise::AtMostOnce;
        match (accepted, dead.get(event.id.as_str())) {
            (None, None) => return Err("lost"),
            (None, Some(false)) if !may_die => return Err("a sound event died"),
            _ => {}
        }
        if event.promise == Promise::AtMostOnce && calls.len() > 1 {
            return Err("called twice under at-most-once");
        }
        if let Some(first) = accepted
            && let Some(again) = calls.get(first + 1)
            && !self.fault_between(calls[first].began, again.began)
        {
            return Err("repeated with no fault");
        }
        if let (Some(earlier), Some(first)) = (&event.after, calls.first()) {
            let before = self.calls_of(earlier);
            let ended = |call: &Call| match call.accepted {
                Some(accepted) => accepted <= first.began,
                None => call.began <= first.began && dead.contains_key(earlier.as_str()),
            };
            if !before.iter().any(ended) {
                return Err("began before the earlier event had ended");
            }
            // A frozen worker may send a call that it had prepared, long after its lock is gone.
            if before
                .iter()
                .any(|it| it.began > first.began && !self.fault_between(it.began, it.began))
            {
                return Err("the earlier event was called after it");
            }
        }
        Ok(())
    }

    /// A stale token would show as an outcome that no call had, or as a change after the end.
    fn check_delivery<'a>(
        &self,
        delivery: &'a Document,
        ended: &mut HashMap<&'a str, &'a Document>,
    ) -> Result<(), &'static str> {
        let id = delivery.get_str("_id").unwrap();
        if ended.get(id).is_some_and(|first| first.get("attempts") != delivery.get("attempts")) {
            return Err("changed after it had ended");
        }
        if delivery.contains_key("endedAt") {
            ended.insert(id, delivery);
        }
        let attempts = crate::support::attempts(delivery);
        let tokens: HashSet<_> = attempts.iter().map(|it| it.get_str("lockToken").ok()).collect();
        if tokens.len() < attempts.len() || tokens.contains(&None) {
            return Err("two outcomes under one token, or one under none");
        }
        for (index, attempt) in attempts.iter().enumerate() {
            let answered = |call: &Call| {
                call.accepted.is_some() && Some(call.attempt) == attempt.get_i32("attempt").ok()
            };
            let last = index + 1 == attempts.len();
            if attempt.get_str("status").unwrap() == "success"
                && !(last
                    && members(delivery).iter().all(|id| self.calls_of(id).iter().any(answered)))
            {
                return Err("a success that the sink did not give to that attempt");
            }
        }
        Ok(())
    }
}

#[test]
fn each_invariant_can_fail() {
    let start = Instant::now();
    let at = |second| start + std::time::Duration::from_secs(second);
    let call = |attempt, second, accepted: bool| Call {
        attempt,
        began: at(second),
        accepted: accepted.then(|| at(second + 1)),
    };
    let success_at_2 = bson::doc! {
        "_id": "d", "eventId": "b", "status": "v2-success",
        "attempts": [{"attempt": 2, "status": "success", "lockToken": "t"}],
    };
    let dead = bson::doc! {"_id": "d", "eventId": "b", "status": "v2-error", "attempts": []};
    for (promise, calls, delivery, expected) in [
        (Promise::Ordered, vec![call(1, 9, false)], Some(dead), Some("a sound event died")),
        (Promise::Ordered, vec![call(1, 9, true)], None, None),
        (Promise::AtLeastOnce, vec![call(1, 9, false)], None, Some("lost")),
        (Promise::AtLeastOnce, vec![call(1, 9, true), call(2, 20, true)], None, Some("repeated")),
        (Promise::AtMostOnce, vec![call(1, 9, false), call(1, 20, true)], None, Some("twice")),
        (Promise::Ordered, vec![call(1, 5, true)], None, Some("began before")),
        (Promise::AtLeastOnce, vec![call(1, 9, true)], Some(success_at_2), Some("did not give")),
    ] {
        let event = |id: &str, after: Option<&str>| Published {
            id: id.into(),
            promise,
            after: after.map(Into::into),
            poison: false,
        };
        let evidence = Evidence {
            published: vec![event("a", None), event("b", Some("a"))],
            calls: [("a".into(), vec![call(1, 5, true)]), ("b".into(), calls)].into(),
            deliveries: Vec::from_iter(delivery),
            faults: Vec::new(),
        };
        let found = evidence.violations();
        assert_eq!(found.len(), usize::from(expected.is_some()), "{found:?}");
        assert!(
            found.iter().zip(expected).all(|(found, expected)| found.contains(expected)),
            "{found:?}"
        );
    }
}
