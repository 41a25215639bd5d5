//! A model world for plans to act on. Every pass is checked against the invariants.

use std::collections::HashMap;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::crd::tests::resource;
use crate::crd::{
    Phase, PositionStatus, PulseSubscription, RolloutStatus, Status, StoredSettings, Strategy,
    Tally,
};
use crate::operator::plan::*;
use crate::operator::{Options, pods};

pub struct World {
    pub resource: PulseSubscription,
    options: Options,
    pub target: Revision,
    pub now: Timestamp,
    pub workers: Workers,
    pub database: Database,
    pub outage: Option<Problem>,
    pub upgrade: Upgrade,
    /// Pods of these revisions crash.
    pub crashing: Vec<String>,
    /// Every phase that was recorded, and every Event.
    pub phases: Vec<Phase>,
    pub notices: Vec<Notice>,
    started_pods: u32,
    /// By revision.
    spec_hashes: HashMap<String, String>,
}

impl World {
    pub fn new(spec: Value) -> Self {
        let backlog = Ok(Backlog::default());
        let (indexes, load) = (Indexes::Usable, Load::default());
        let (resource, options) =
            (resource(spec), Options { worker_image: "pulse:1".into(), ..Options::default() });
        Self {
            target: pods::revision(&resource, &options),
            resource,
            options,
            now: Timestamp::UNIX_EPOCH + SignedDuration::from_hours(1000),
            workers: Workers::default(),
            database: Database {
                name: "shop".into(),
                document: None,
                indexes,
                backlog,
                reports: Vec::new(),
                load,
                in_flight: false,
            },
            outage: None,
            upgrade: Upgrade::default(),
            crashing: Vec::new(),
            phases: Vec::new(),
            notices: Vec::new(),
            started_pods: 0,
            spec_hashes: HashMap::new(),
        }
    }

    /// Installed and ready, with its history forgotten.
    pub fn running(spec: Value) -> Self {
        let mut world = Self::new(spec);
        world.run(20);
        assert!(world.status().is("Ready"), "{:#?}", world.status());
        (world.phases, world.notices) = (Vec::new(), Vec::new());
        world
    }

    pub fn apply(&mut self, spec: Value) {
        self.resource.spec = resource(spec).spec;
        *self.resource.metadata.generation.get_or_insert(0) += 1;
        self.target = pods::revision(&self.resource, &self.options);
    }

    /// Gives the operator a new default image.
    pub fn upgrade(&mut self) {
        self.options.worker_image.push('1');
        self.target = pods::revision(&self.resource, &self.options);
    }

    /// Makes a request that names the declared revision.
    pub fn request(&mut self, annotation: &str) {
        let value = format!("{}/{}", self.target.id, self.now);
        self.resource.annotations_mut().insert(annotation.into(), value);
    }

    pub fn status(&self) -> Status {
        self.resource.status.clone().unwrap_or_default()
    }

    pub fn rollout(&self) -> RolloutStatus {
        self.status().rollout.unwrap()
    }

    pub fn document(&mut self) -> &mut Document {
        self.database.document.as_mut().unwrap()
    }

    /// The condition as `Status/Reason`, or nothing if it is absent.
    pub fn condition(&self, kind: &str) -> String {
        self.status()
            .condition(kind)
            .map(|it| format!("{}/{}", it.status, it.reason))
            .unwrap_or_default()
    }

    /// Has a pod of that track report these counts.
    pub fn report(&mut self, canary: bool, successes: u64, failures: u64) -> &mut Report {
        let pod = self
            .workers
            .pods
            .iter()
            .find(|pod| pod.canary == canary && !pod.terminating)
            .unwrap()
            .name
            .clone();
        self.database.reports.retain(|report| report.pod != pod);
        self.database.reports.push(Report {
            pod,
            canary,
            tally: Tally { successes, failures },
            ..Report::default()
        });
        self.database.reports.last_mut().unwrap()
    }

    /// One pass, and one step of Kubernetes, for each second.
    pub fn run(&mut self, seconds: u32) {
        for _ in 0..seconds {
            self.pass(true);
            self.tick();
        }
    }

    /// Plans and acts. Unless it `survives`, the operator dies before it writes the status.
    pub fn pass(&mut self, survives: bool) -> Plan {
        let target = self.target.clone();
        let declared = (self.resource.spec.config_version, self.declared_settings());
        if let Some(document) = &mut self.database.document {
            document.versions =
                match (declared.0.cmp(&document.version), declared.1 == document.settings) {
                    (std::cmp::Ordering::Greater, _) => Versions::Pending,
                    (_, true) => Versions::Synced,
                    (std::cmp::Ordering::Less, false) => Versions::Superseded,
                    (std::cmp::Ordering::Equal, false) => Versions::Conflict("maxRetries".into()),
                };
        }
        let seen = Observation {
            resource: &self.resource,
            pool: None,
            now: self.now,
            target: &target,
            workers: self.workers.clone(),
            database: self.outage.clone().map_or_else(|| Ok(self.database.clone()), Err),
        };
        let plan = plan(&seen, &self.upgrade);
        self.spec_hashes.insert(target.id.clone(), target.spec_hash.clone());
        self.check(&plan, &target);

        for write in plan.writes.clone() {
            match write {
                Write::Create => {
                    self.create(declared.0, declared.1.clone(), PositionStatus::default())
                }
                Write::Restore { version, settings, position } => {
                    self.create(version, settings, position)
                }
                Write::Claim => self.document().ownership = Ownership::Ours,
                Write::Control(control) => self.document().control = control,
                Write::Commit => {
                    (self.document().version, self.document().settings) = declared.clone()
                }
                Write::BuildIndexes => {}
            }
        }
        let stable =
            plan.status.rollout.as_ref().and_then(|rollout| rollout.stable_revision.clone());
        for (planned, slot) in
            [(&plan.stable, &mut self.workers.stable), (&plan.canary, &mut self.workers.canary)]
        {
            let (revision, wanted) = match (planned, &*slot) {
                (DeploymentPlan::Untouched, _) | (DeploymentPlan::Shrink(_), None) => continue,
                (DeploymentPlan::Absent, _) => {
                    *slot = None;
                    continue;
                }
                (DeploymentPlan::Shrink(replicas), Some(deployment)) => {
                    (deployment.revision.clone(), *replicas)
                }
                (DeploymentPlan::Run { template: Template::Stable, replicas }, _) => {
                    (stable.clone().unwrap(), *replicas)
                }
                (DeploymentPlan::Run { template: Template::Target, replicas }, _) => {
                    (target.id.clone(), *replicas)
                }
            };
            let deployment = slot.get_or_insert_default();
            deployment.observed &= deployment.revision == revision && deployment.wanted == wanted;
            (deployment.revision, deployment.wanted) = (revision, wanted);
        }
        if survives {
            let phase =
                |status: &Status| status.rollout.as_ref().map(|it| (it.phase, it.revision.clone()));
            let entered =
                phase(&plan.status).filter(|new| Some(new) != phase(&self.status()).as_ref());
            self.phases.extend(entered.map(|(phase, _)| phase));
            self.notices.extend(notices(self.resource.spec.paused, &self.status(), &plan.status));
            self.resource.status = Some(plan.status.clone());
        }
        plan
    }

    fn declared_settings(&self) -> StoredSettings {
        (&self.resource.spec.declared_settings().resolve(None)).into()
    }

    fn create(&mut self, version: u64, settings: StoredSettings, position: PositionStatus) {
        let (versions, control, ownership) =
            (Versions::Synced, Control::default(), Ownership::Ours);
        self.database.document =
            Some(Document { version, settings, versions, position, control, ownership });
    }

    /// The invariants, stated without the planner's own helpers.
    fn check(&self, plan: &Plan, target: &Revision) {
        let (spec, workers) = (&self.resource.spec, &self.workers);
        let recorded = self.status().rollout;
        let phase = recorded.as_ref().map(|rollout| rollout.phase);
        let context = format_args!("\n{plan:#?}\n{workers:#?}\n{recorded:#?}");
        let ours = self
            .database
            .document
            .as_ref()
            .is_some_and(|document| document.ownership == Ownership::Ours);

        if plan.writes.contains(&Write::Commit) {
            let is_old = |revision: &String| self.spec_hashes[revision] != target.spec_hash;
            let stable = recorded.as_ref().and_then(|it| it.stable_revision.as_ref());
            let is_upgrade = stable.is_some_and(|it| *it != target.id && !is_old(it));
            let is_turn = phase == Some(Phase::Committing) || is_upgrade;
            assert!(is_turn && ours, "a commit out of turn{context}");
            assert!(
                !workers.pods.iter().any(|pod| is_old(&pod.revision)),
                "a commit with old pods{context}"
            );
            let can_start_old = |it: &Deployment| it.wanted > 0 && is_old(&it.revision);
            assert!(
                !workers.stable.iter().chain(&workers.canary).any(can_start_old),
                "an early commit{context}"
            );
            assert!(
                spec.rollout.strategy != Strategy::Drain || workers.pods.is_empty(),
                "not drained{context}"
            );
        }
        let replicas = match plan.stable {
            DeploymentPlan::Run { replicas, .. } | DeploymentPlan::Shrink(replicas) => {
                Some(replicas)
            }
            DeploymentPlan::Absent if ours => Some(0),
            DeploymentPlan::Absent | DeploymentPlan::Untouched => None,
        };
        if let (Some(replicas), Some(stable)) = (replicas, &workers.stable) {
            let upgrade_failed = recorded.as_ref().is_some_and(|it| it.upgrade && it.has_failed());
            let version_waits =
                self.database.document.as_ref().is_some_and(|it| it.version < spec.config_version);
            let draining = spec.rollout.strategy == Strategy::Drain
                && (phase == Some(Phase::Draining) || upgrade_failed && version_waits);
            assert!(
                draining || replicas >= stable.wanted.min(spec.workers.replicas),
                "capacity dropped{context}"
            );
        }
        let starts_target = |planned: &DeploymentPlan| {
            matches!(planned, DeploymentPlan::Run { template: Template::Target, .. })
        };
        let starts_any = [&plan.stable, &plan.canary]
            .iter()
            .any(|planned| matches!(planned, DeploymentPlan::Run { .. }));
        assert!(
            !starts_any || self.outage.is_some() || self.database.indexes == Indexes::Usable,
            "no indexes{context}"
        );
        let named = recorded.as_ref().is_some_and(|rollout| rollout.revision == target.id);
        assert!(
            !starts_target(&plan.stable) || (named && phase == Some(Phase::Rolling)),
            "unrecorded{context}"
        );
        assert!(
            !starts_target(&plan.canary) || (named && phase == Some(Phase::Canary)),
            "unrecorded{context}"
        );
        let true_ones =
            ["Ready", "Reconciling", "Stalled"].iter().filter(|kind| plan.status.is(kind)).count();
        assert!(
            plan.status.conditions.is_empty() || true_ones == 1,
            "conditions disagree{context}"
        );
    }

    /// A second passes, in which Kubernetes does one round of its work.
    pub fn tick(&mut self) {
        self.now += SignedDuration::from_secs(1);
        let Workers { stable, canary, pods, .. } = &mut self.workers;
        pods.retain(|pod| !pod.terminating);
        for pod in pods.iter_mut() {
            let crashes = self.crashing.contains(&pod.revision);
            pod.ready = !crashes;
            pod.trouble =
                crashes.then(|| Trouble { message: "It keeps crashing".into(), fatal: true });
        }
        for (canary, deployment) in [(false, stable), (true, canary)] {
            let (revision, wanted) = deployment
                .as_ref()
                .map_or((String::new(), 0), |it| (it.revision.clone(), it.wanted));
            let (mut new, old): (Vec<_>, Vec<_>) = pods
                .iter_mut()
                .filter(|pod| pod.canary == canary)
                .partition(|pod| pod.revision == revision);
            let surplus = new.split_off(new.len().min(wanted as usize));
            let (updated, new_ready) =
                (new.len() as u32, new.iter().filter(|pod| pod.ready).count() as u32);
            let keep_old = if canary { 0 } else { wanted - new_ready };
            surplus
                .into_iter()
                .chain(old.into_iter().skip(keep_old as usize))
                .for_each(|pod| pod.terminating = true);
            let adds = updated < wanted;
            if adds {
                self.started_pods += 1;
                pods.push(Pod {
                    name: format!("pod-{}", self.started_pods),
                    revision,
                    canary,
                    ..Pod::default()
                });
            }
            let live = || pods.iter().filter(|pod| pod.canary == canary && !pod.terminating);
            if let Some(deployment) = deployment {
                deployment.observed = true;
                deployment.updated = updated + u32::from(adds);
                deployment.replicas = live().count() as u32;
                deployment.ready = live().filter(|pod| pod.ready).count() as u32;
            }
        }
        let reports = &mut self.database.reports;
        for pod in pods.iter().filter(|pod| pod.ready) {
            if reports.iter().all(|report| report.pod != pod.name) {
                reports.push(Report {
                    pod: pod.name.clone(),
                    canary: pod.canary,
                    ..Report::default()
                });
            }
        }
    }
}

/// A change that needs new pods and a new version.
pub fn release() -> Value {
    json!({"sink": {"url": "http://new/"}, "configVersion": 1, "maxRetries": 9, "workers": {"replicas": 2}})
}

pub fn with(mut spec: Value, field: &str, value: Value) -> Value {
    spec[field] = value;
    spec
}
