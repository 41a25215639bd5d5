//! Whether a consumer's own tasks are alive. A MongoDB or a sink that is down changes nothing here,
//! because a restart would not mend it.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::store::CALL_DEADLINE;

/// One round of the supervisor makes a few calls, each of which may run to its deadline.
const LONGEST_ROUND: Duration = CALL_DEADLINE.saturating_mul(9);
/// The supervisor starts its tasks again after a crash. This many in this time show that it is no use.
const CRASHES: usize = 3;
const CRASH_WINDOW: Duration = Duration::from_mins(10);

pub(super) struct Health {
    last_round: Mutex<Instant>,
    crashes: Mutex<VecDeque<Instant>>,
}

impl Health {
    pub fn new() -> Self {
        Self { last_round: Instant::now().into(), crashes: Mutex::default() }
    }

    pub fn round_began(&self) {
        *self.last_round.lock() = Instant::now();
    }

    pub fn task_crashed(&self) {
        let mut crashes = self.crashes.lock();
        crashes.push_front(Instant::now());
        crashes.truncate(CRASHES);
    }

    pub fn check(&self, now: Instant) -> Result<(), &'static str> {
        if now - *self.last_round.lock() > LONGEST_ROUND {
            return Err("its supervisor has stopped running");
        }
        match self.crashes.lock().get(CRASHES - 1) {
            Some(first) if now - *first < CRASH_WINDOW => Err("its tasks keep crashing"),
            _ => Ok(()),
        }
    }
}

#[test]
fn a_consumer_is_unhealthy_when_its_supervisor_stops_or_its_tasks_keep_crashing() {
    let health = Health::new();
    assert_eq!(health.check(Instant::now() + CALL_DEADLINE * 3), Ok(()));
    assert!(health.check(Instant::now() + LONGEST_ROUND * 2).is_err());
    let after_crashes = [(); 3].map(|()| {
        health.task_crashed();
        health.check(Instant::now()).is_ok()
    });
    assert_eq!(after_crashes, [true, true, false]);
}
