//! Paces the rollouts that come from an upgrade of the operator, which changes every default image at once.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::plan::{self, Plan, UpgradePermit};
use crate::crd::{Phase, Status};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Standing {
    Rolling,
    Failed,
}

/// It holds nothing that is not in the statuses, and is filled from them at start.
pub struct Upgrades {
    limit: usize,
    /// By `namespace/name`.
    standings: Mutex<BTreeMap<String, Standing>>,
}

impl Upgrades {
    pub fn new(limit: usize) -> Self {
        Self { limit, standings: Mutex::default() }
    }

    /// Plans under the lock, so that two resources cannot both take the last turn.
    pub fn plan(&self, name: &str, seen: &mut plan::Observation) -> Plan {
        let mut standings = self.standings.lock();
        standings.remove(name);
        seen.upgrade_permit =
            match standings.iter().find(|(_, standing)| **standing == Standing::Failed) {
                Some((failed, _)) => UpgradePermit::Held(failed.clone()),
                None if standings.len() >= self.limit => UpgradePermit::Queued,
                None => UpgradePermit::Granted,
            };
        let plan = plan::plan(seen);
        // A resource whose database is down gives up its turn, or it would delay all the others.
        let standing = standing(&plan.status, &seen.target.id)
            .filter(|it| *it == Standing::Failed || seen.database.is_ok());
        standings.extend(standing.map(|standing| (name.to_owned(), standing)));
        plan
    }

    pub fn recall(&self, name: String, status: &Status, target: &str) {
        self.standings.lock().extend(standing(status, target).map(|standing| (name, standing)));
    }

    pub fn retain(&self, exists: impl Fn(&str) -> bool) {
        self.standings.lock().retain(|name, _| exists(name));
    }
}

fn standing(status: &Status, target: &str) -> Option<Standing> {
    let rollout =
        status.rollout.as_ref().filter(|rollout| rollout.upgrade && rollout.revision == target)?;
    match rollout.phase {
        Phase::WaitingForIndexes | Phase::Queued | Phase::Complete => None,
        Phase::Aborted => Some(Standing::Failed),
        Phase::Rolling if rollout.reason == plan::FAILED => Some(Standing::Failed),
        Phase::Canary | Phase::Draining | Phase::Rolling | Phase::Committing => {
            Some(Standing::Rolling)
        }
    }
}
