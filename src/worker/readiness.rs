//! When a worker process is ready. Later trouble with MongoDB or a sink does not change that, since no
//! restart or rollout would mend it.

use std::{sync::Arc, time::Duration};

use super::runner::{Runner, State};

/// A member that takes longer to start probably has a database that does not answer.
const LONGEST_START: Duration = Duration::from_secs(10);

/// Which subscriptions must have connected and validated their indexes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Readiness {
    #[default]
    All,
    /// For a pool, where one member's trouble must not keep the others from being rolled out. One must
    /// run, or else the pod itself is probably at fault.
    ThoseThatCan,
}

impl Readiness {
    /// The error lists the subscriptions that do not run. `age` is that of the process.
    pub(super) fn check(self, runners: &[Arc<Runner>], age: Duration) -> Result<(), String> {
        let (mut problems, mut one_runs, mut one_starts) = (String::new(), false, false);
        for runner in runners {
            match runner.state() {
                State::Running(_) => one_runs = true,
                State::Starting => {
                    one_starts = true;
                    problems += &format!("{}: starting\n", runner.key());
                }
                State::Failed(error) => problems += &format!("{}: {error}\n", runner.key()),
            }
        }
        let is_enough =
            self == Self::ThoseThatCan && one_runs && (!one_starts || age > LONGEST_START);
        if problems.is_empty() || is_enough { Ok(()) } else { Err(problems) }
    }
}
