//! Notices that a subscription's sink or handler has changed, until a call to the new one succeeds.

use serde_json::json;

use super::{Observation, Pod, Report};
use crate::crd::{Phase, PulseResource, Status};
use crate::operator::pods::digest;

/// An image or a sidecar may be the handler. `None` while a member's pool is missing.
fn declared_sink(seen: &Observation) -> Option<String> {
    let spec = &seen.resource.spec;
    let (image, pod) = match (&spec.workers.pool, seen.pool) {
        (None, _) => (&spec.workers.image, &spec.workers.pod_template),
        (Some(_), pool) => pool.map(|it| (&it.spec.image, &it.spec.pod_template))?,
    };
    Some(digest(json!([spec.sink, image, pod])))
}

/// Takes the declared sink as proven if it is the first, or if it has taken an event.
pub fn note_successes(seen: &Observation, reports: &[Report], status: &mut Status) {
    // While a pool changes, a member may come to run with its new sink and the pool's old handler, or the
    // other way round. No canary has tried that.
    let pool_is_changing = seen.pool.is_some_and(|pool| {
        let rollout = pool.status().and_then(|it| it.rollout.as_ref());
        !(pool.is_observed() && rollout.is_some_and(|it| it.phase == Phase::Complete || it.upgrade))
    });
    let is_declared = |pod: &&Pod| {
        pod.revision == seen.target.id && !pod.pool_is_outdated && !(pod.canary && pool_is_changing)
    };
    let has_succeeded =
        |pod: &Pod| reports.iter().any(|it| it.pod == pod.name && it.tally.successes > 0);
    if status.proven_sink.is_none()
        || seen.workers.pods.iter().filter(is_declared).any(has_succeeded)
    {
        status.proven_sink = declared_sink(seen).or(status.proven_sink.take());
    }
}

pub fn is_untried(seen: &Observation, status: &Status) -> bool {
    let sinks = status.proven_sink.as_ref().zip(declared_sink(seen));
    sinks.is_some_and(|(proven, declared)| *proven != declared)
}
