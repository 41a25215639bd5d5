//! What a pool's canary is judged on: the readings that the passes over its members have left.

use std::collections::HashMap;

use kube::ResourceExt;

use crate::crd::{Phase, PulseResource, Status, Tally};
use crate::operator::plan::{Load, Observation, Report, canary, new_sink};

/// Only the members with the best health are heard, so that one in trouble holds up no others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    /// Its database does not answer, or a Secret is missing.
    #[default]
    Unreadable,
    SinkUnavailable,
    Good,
}

#[derive(Default)]
pub struct MemberReading {
    pub health: Health,
    /// Those of stable pods count only the calls since the pool's canary began.
    pub reports: Vec<Report>,
    pub load: Load,
    pub takes_traffic: bool,
    /// What each stable pod had counted by then.
    baselines: HashMap<String, Tally>,
    /// The revision of the pool that the member's own canary ran, until its rollout ends.
    tried_with: Option<String>,
}

impl MemberReading {
    pub fn of(seen: &Observation, status: &Status, earlier: Option<&Self>) -> Self {
        let pool_rollout = seen.pool.and_then(|pool| pool.status()?.rollout.as_ref());
        let pool_revision = pool_rollout.filter(|it| !it.upgrade).map(|it| it.revision.clone());
        let tried_with = match &status.rollout {
            Some(own) if own.phase == Phase::Canary => pool_revision.clone(),
            Some(own) if own.is_promoted() => earlier.and_then(|it| it.tried_with.clone()),
            _ => None,
        };
        let earlier = earlier.filter(|_| pool_rollout.is_some_and(|it| it.phase == Phase::Canary));
        let (Ok(database), None) = (&seen.database, &seen.workers.obstacle) else {
            let baselines = earlier.map(|it| it.baselines.clone()).unwrap_or_default();
            return Self { baselines, tried_with, ..Self::default() };
        };
        // Its own canary tries the pool's new pods, with a sink that the pool's canary may not have yet.
        if tried_with.is_some() && tried_with == pool_revision {
            return Self {
                health: Health::Good,
                load: database.load,
                tried_with,
                ..Self::default()
            };
        }
        let is_untried = new_sink::is_untried(seen, status);

        let (mut reports, mut baselines) = (database.reports.clone(), HashMap::new());
        reports.retain(|report| seen.workers.pods.iter().any(|pod| pod.name == report.pod));
        for report in &mut reports {
            report.member = Some(seen.resource.name_any());
            report.unreachable.take_if(|_| !is_untried);
            if !report.canary {
                let known = earlier.and_then(|it| it.baselines.get(&report.pod).copied());
                let baseline = canary::baseline(known, report.tally);
                baselines.insert(report.pod.clone(), baseline);
                report.tally = canary::since(baseline, report.tally);
            }
        }
        let health = match reports.iter().any(|it| !it.canary && it.sink_unavailable) {
            true => Health::SinkUnavailable,
            false => Health::Good,
        };
        let takes_traffic =
            database.document.as_ref().is_some_and(|it| canary::takes_traffic(seen, it));
        Self { health, reports, load: database.load, takes_traffic, baselines, tried_with }
    }
}
