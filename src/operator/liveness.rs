//! Whether the controller has stopped working, so that a restart would help.
//!
//! Every wait on MongoDB or the API server has a deadline, so reconciles keep ending while those
//! are down. A reconcile that fails therefore counts as progress too.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Each resource is reconciled about once a minute or more often. The margin is for a large number
/// of resources that queue for one slow database.
const STUCK_AFTER: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct Liveness {
    /// Absent on a standby, which has no controller.
    last_progress: Mutex<Option<Instant>>,
}

impl Liveness {
    /// A reconcile has ended, or there is nothing to reconcile.
    pub fn note_progress(&self) {
        *self.last_progress.lock() = Some(Instant::now());
    }

    pub fn check(&self, now: Instant) -> Result<(), String> {
        match self.last_progress.lock().map(|last| now.duration_since(last)) {
            Some(silence) if silence > STUCK_AFTER => {
                Err(format!("no reconcile has ended for {} s\n", silence.as_secs()))
            }
            _ => Ok(()),
        }
    }
}

#[test]
fn only_a_leader_that_has_stopped_making_progress_is_unhealthy() {
    let (liveness, much_later) = (Liveness::default(), Instant::now() + STUCK_AFTER * 2);
    assert_eq!(liveness.check(much_later), Ok(()));
    liveness.note_progress();
    assert_eq!(liveness.check(Instant::now()), Ok(()));
    assert!(liveness.check(much_later).unwrap_err().contains("no reconcile has ended"));
}
