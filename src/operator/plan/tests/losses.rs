use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde_json::json;

use super::{statuses::warnings, world::World};
use crate::crd::ExpiredStatus;
use crate::operator::plan::{Backlog, RestoreProblem};

fn backlog(world: &World, total: u64, expired: Option<u64>) -> Result<Backlog, String> {
    let mut backlog = Backlog::default();
    backlog.counts.total = total;
    backlog.counts.expired = expired.map(|events| ExpiredStatus {
        events,
        maybe_more: false,
        from: Time(world.now),
        until: Time(world.now),
        message: format!("{events} events expired undelivered"),
    });
    Ok(backlog)
}

#[test]
fn a_loss_makes_one_warning_and_hides_no_current_problem() {
    let mut world = World::running(json!({"backlogThreshold": {"maxEvents": 100}}));
    for (total, expired, health) in [
        (101, Some(7), "False/Lagging"),
        (0, Some(9), "False/EventsExpired"),
        (0, None, "True/WithinThreshold"),
    ] {
        world.database.backlog = backlog(&world, total, expired);
        world.run(3);
        assert_eq!(
            [world.condition("BacklogHealthy"), world.condition("Ready")],
            [health, "True/Ready"]
        );
        assert_eq!(world.status().backlog.unwrap().expired.map(|it| it.events), expired);
        assert_eq!(warnings(&world), ["EventsExpired", "Lagging"]);
    }
}

#[test]
fn a_stop_after_a_restore_gives_the_command_to_run() {
    let mut world = World::running(json!({}));
    let restore_problem = Some(RestoreProblem::Ordering);
    world.database.backlog = Ok(Backlog { restore_problem, ..Backlog::default() });
    world.run(3);
    assert_eq!(world.condition("BacklogHealthy"), "False/ClockBehind");
    assert_eq!(warnings(&world), ["ClockBehind"]);
    let (name, namespace) = (world.resource.name_any(), world.resource.namespace().unwrap());
    let message = world.status().condition("BacklogHealthy").unwrap().message.clone();
    assert!(
        message.ends_with(&format!("`pulse resume-after-restore {name} -n {namespace}`")),
        "{message}"
    );
}
