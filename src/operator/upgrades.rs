//! Paces the rollouts that come from an upgrade of the operator, which changes every default image at once.
//!
//! The new image is first tried where there is traffic. Once it has passed there, it is *proven*, and a
//! canary with no traffic only has to become ready.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::plan::{Candidate, Plan, Upgrade, UpgradePermit};
use super::qualified_name;
use crate::crd::{Phase, PulseResource, Status};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Standing {
    Waiting,
    Rolling,
    Failed,
}

struct Entry {
    /// For messages.
    name: String,
    standing: Standing,
    has_traffic: bool,
}

/// The standings are filled from the statuses at start. An operator that restarts proves the image again.
pub struct Upgrades {
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By the resource's UID.
    entries: BTreeMap<String, Entry>,
    is_proven: bool,
}

impl Upgrades {
    pub fn new(limit: usize) -> Self {
        Self { limit, state: Mutex::default() }
    }

    /// Plans under the lock, so that two resources cannot both take the last turn.
    pub fn plan(
        &self,
        resource: &impl PulseResource,
        candidate: &Candidate,
        plan: impl FnOnce(&Upgrade) -> Plan,
    ) -> Plan {
        let state = &mut *self.state.lock();
        state.entries.remove(uid(resource));
        let with = |standing| state.entries.values().filter(move |it| it.standing == standing);
        // Until the image is proven, one turn is kept for a resource that can prove it.
        let can_wait = !state.is_proven && !candidate.has_traffic;
        let limit = if can_wait { (self.limit - 1).max(1) } else { self.limit };
        let permit = match with(Standing::Failed).next() {
            Some(failed) => UpgradePermit::Held(failed.name.clone()),
            None if with(Standing::Rolling).count() >= limit => UpgradePermit::Queued,
            None => UpgradePermit::Granted,
        };
        let plan = plan(&Upgrade { permit, is_proven: state.is_proven });

        let Some(standing) = standing(&plan.status, &candidate.target.id) else { return plan };
        let canary = plan.status.rollout.as_ref().and_then(|it| it.canary.as_ref());
        if let Some(promoted) = canary.filter(|it| it.promotion.is_some())
            && candidate.target.has_default_image
        {
            // Where nobody has traffic, a longer wait would show nothing more.
            let others_have_traffic = state.entries.values().any(|it| it.has_traffic);
            state.is_proven |= promoted.tally.successes > 0 || !others_have_traffic;
        }
        // A resource whose database is down gives up its turn, or it would delay all the others.
        if standing == Standing::Failed || candidate.can_proceed {
            let (name, has_traffic) = (qualified_name(resource), candidate.has_traffic);
            state.entries.insert(uid(resource).into(), Entry { name, standing, has_traffic });
        }
        plan
    }

    pub fn recall(&self, resource: &impl PulseResource, target: &str) {
        if let Some(standing) = resource.status().and_then(|status| standing(status, target)) {
            let entry = Entry { name: qualified_name(resource), standing, has_traffic: false };
            self.state.lock().entries.insert(uid(resource).into(), entry);
        }
    }

    pub fn retain(&self, exists: impl Fn(&str) -> bool) {
        self.state.lock().entries.retain(|uid, _| exists(uid));
    }
}

fn uid(resource: &impl PulseResource) -> &str {
    resource.meta().uid.as_deref().unwrap_or_default()
}

fn standing(status: &Status, target: &str) -> Option<Standing> {
    let rollout =
        status.rollout.as_ref().filter(|rollout| rollout.upgrade && rollout.revision == target)?;
    match rollout.phase {
        _ if rollout.has_failed() => Some(Standing::Failed),
        Phase::WaitingForIndexes | Phase::Complete | Phase::Aborted => None,
        Phase::Queued => Some(Standing::Waiting),
        Phase::Canary | Phase::Draining | Phase::Rolling | Phase::Committing => {
            Some(Standing::Rolling)
        }
    }
}
