//! The Kubernetes Events that a change of status deserves. Being made from the change, none repeats.

use crate::crd::{Phase, RolloutStatus, Status, is_trouble};

#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub warning: bool,
    pub reason: String,
    pub message: String,
}

impl Notice {
    pub fn normal(reason: &str, message: impl Into<String>) -> Self {
        Self { warning: false, reason: reason.into(), message: message.into() }
    }

    pub fn warning(reason: &str, message: impl Into<String>) -> Self {
        Self { warning: true, ..Self::normal(reason, message) }
    }
}

pub fn notices(is_paused: bool, old: &Status, new: &Status) -> Vec<Notice> {
    let mut notices = Vec::<Notice>::new();
    if let Some(rollout) = &new.rollout {
        let before = old.rollout.as_ref().filter(|before| before.revision == rollout.revision);
        let entered = before.is_none_or(|before| before.phase != rollout.phase);
        let new_reason = entered || before.is_some_and(|before| before.reason != rollout.reason);
        match rollout.reason.as_str() {
            "UpgradeHeld" | "DatabaseBusy" if new_reason => {
                notices.push(Notice::warning(&rollout.reason, &rollout.message));
            }
            "AwaitingPromotion" if new_reason => {
                notices.push(Notice::normal(&rollout.reason, &rollout.message))
            }
            // `Ready` does not tell of this one.
            RolloutStatus::FAILED if new_reason && rollout.upgrade => {
                notices.push(Notice::warning(&rollout.reason, &rollout.message));
            }
            _ if entered && rollout.phase == Phase::Aborted => {
                notices.push(Notice::warning("RolloutAborted", &rollout.message));
            }
            _ if entered => {
                notices.push(Notice::normal(&rollout.phase.to_string(), &rollout.message))
            }
            _ => {}
        }
        if !rollout.indexes.is_empty() && rollout.phase == Phase::Complete && old.is("IndexesReady")
        {
            let names = rollout
                .indexes
                .iter()
                .map(|index| index.name.as_str())
                .collect::<Vec<_>>()
                .join(", ");
            notices.push(Notice::warning(
                "IndexMissing",
                format!("Building again what was dropped: {names}"),
            ));
        }
    }
    if let (Some(before), Some(stored)) = (old.config_version, new.config_version)
        && stored > before
    {
        notices.push(Notice::normal(
            "VersionStored",
            format!("configVersion {stored} has replaced {before}"),
        ));
    }
    // Made from the record, since BacklogHealthy may be showing a more urgent reason.
    let [expired_before, expired] = [old, new].map(|it| it.backlog.as_ref()?.expired.as_ref());
    if let (None, Some(expired)) = (expired_before, expired) {
        notices.push(Notice::warning("EventsExpired", &expired.message));
    }
    for condition in ["Ready", "ConfigSynced", "BacklogHealthy"]
        .into_iter()
        .filter_map(|kind| new.condition(kind))
    {
        let reason = condition.reason.as_str();
        let known = old
            .condition(&condition.type_)
            .is_some_and(|old| old.reason == reason && old.status == "False");
        let told =
            reason == "EventsExpired" || notices.iter().any(|notice| notice.reason == reason);
        if condition.status == "False" && !known && !told && is_trouble(reason) {
            notices.push(Notice::warning(reason, &condition.message));
        }
    }
    let ordered = new
        .settings
        .as_ref()
        .is_some_and(|settings| settings.ordered || settings.ordering_key.is_some());
    if (ordered || is_paused)
        && new.node_consumer_active.is_some()
        && old.node_consumer_active.is_none()
    {
        let message = "A Node service consumes in this group, and it ignores ordering and paused. Stop it to get them";
        notices.push(Notice::warning("NodeConsumerActive", message));
    }
    notices
}
