//! Gathers changes of a pool's members, because each change replaces all of its pods.

use k8s_openapi::jiff::Timestamp;

use super::{PoolObservation, is_being_tried};
use crate::crd::{PulseResource, Status};
use crate::operator::pods::Member;

/// The resources of one `helm upgrade` come within this many seconds of each other.
const QUIET_SECONDS: i64 = 4;
/// Changes that keep coming are taken up after this long.
const LONGEST_SECONDS: i64 = 20;
/// Canaries that began together are promoted between 30 and 120 s later, by default.
pub const LONGEST_SECONDS_FOR_CANARIES: i64 = 150;

/// An operator that starts has none of this, and takes up every change at once.
#[derive(Default)]
pub struct Gathering {
    running: Option<Vec<Member>>,
    waiting: Option<Waiting>,
}

struct Waiting {
    members: Vec<Member>,
    first_change: Timestamp,
    last_change: Timestamp,
}

impl Gathering {
    /// The members that the pods should run now. `None` while a new pool waits for its first ones.
    pub fn members_to_run(&mut self, seen: &PoolObservation, status: &Status) -> Option<&[Member]> {
        let ((members, _), now) = (seen.wanted(), seen.now);
        let earlier = self.waiting.take();
        let first_change = earlier.as_ref().map_or(now, |it| it.first_change);
        let last_change =
            earlier.filter(|it| it.members == members).map_or(now, |it| it.last_change);
        let seconds_since = |time: Timestamp| now.as_second() - time.as_second();
        let is_due = match &self.running {
            Some(running) if *running == members => true,
            None if seen.workers.stable.is_some() => true,
            Some(running) if awaits_canaries(seen, status, running, &members) => {
                seconds_since(first_change) >= LONGEST_SECONDS_FOR_CANARIES
            }
            _ => {
                seconds_since(last_change) >= QUIET_SECONDS
                    || seconds_since(first_change) >= LONGEST_SECONDS
            }
        };
        match is_due {
            true => self.running = Some(members),
            false => self.waiting = Some(Waiting { members, first_change, last_change }),
        }
        self.running.as_deref()
    }
}

/// Whether all the changes come from promoted canaries, and another canary may be promoted soon.
fn awaits_canaries(
    seen: &PoolObservation,
    pool_status: &Status,
    running: &[Member],
    wanted: &[Member],
) -> bool {
    let status_of = |name: &str| {
        let found =
            seen.members.iter().find(|it| it.resource.metadata.name.as_deref() == Some(name));
        found?.resource.status()
    };
    let promoted_rollout = |member: &Member| {
        let rollout = status_of(&member.name).and_then(|status| status.rollout.as_ref());
        rollout.filter(|it| it.is_promoted())
    };
    // A member stores its promotion first, and asks for the new revision in its next pass.
    let has_yet_to_ask = |member: &Member| {
        promoted_rollout(member).is_some_and(|it| it.revision != member.membership.revision)
    };
    let more_may_come = seen.member_on_trial().is_some()
        || is_being_tried(pool_status)
        || wanted.iter().any(has_yet_to_ask);
    let none_leaves = running.iter().all(|old| wanted.iter().any(|new| new.name == old.name));
    none_leaves
        && wanted.iter().filter(|it| !running.contains(it)).all(|it| promoted_rollout(it).is_some())
        && more_may_come
}
