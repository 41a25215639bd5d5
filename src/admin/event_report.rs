//! One event, and where it stands in each group.

use bson::DateTime;
use serde::{Serialize, Serializer};

use crate::{
    Result,
    model::{Event, EventId, Headers, Position, SubscriptionKey, json::Plain},
    store::{DeliveryStatus, LegacyPosition, Store, Subscription, as_rfc3339},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum EventState {
    /// The group's cursor has yet to reach it.
    Undiscovered,
    Queued,
    InFlight,
    Delivered,
    DeadLetter,
    Discarded,
    /// Its delivery is in the format of Node Pulse 4.5.9 to 4.5.13.
    NeedsMigration,
    /// The cursor has passed it and no delivery is left: it succeeded and was cleaned up, was
    /// discarded, or came before the group's start or a seek.
    Passed,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupState {
    #[serde(flatten)]
    pub key: SubscriptionKey,
    pub state: EventState,
}

#[derive(Debug, Serialize)]
pub struct EventReport {
    /// `None` once it has expired, unless a dead letter has a copy.
    pub event: Option<ShownEvent>,
    pub groups: Vec<GroupState>,
}

/// Serializes as the plain JSON that a sink gets.
#[derive(Debug)]
pub struct ShownEvent(pub Event);

impl Serialize for ShownEvent {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Fields<'a> {
            id: &'a EventId,
            topic: &'a str,
            publisher: &'a Option<String>,
            headers: &'a Headers,
            #[serde(serialize_with = "as_rfc3339")]
            created_at: DateTime,
            #[serde(serialize_with = "as_rfc3339")]
            expires_at: Option<DateTime>,
            data: Plain<'a>,
        }
        let Event { ref id, ref topic, ref publisher, ref headers, created_at, expires_at, .. } =
            self.0;
        let data = Plain(self.0.payload(None));
        Fields { id, topic, publisher, headers, created_at, expires_at, data }.serialize(out)
    }
}

impl EventReport {
    /// For every group, or the one named.
    pub async fn read(store: &Store, id: &EventId, group: Option<&str>) -> Result<Self> {
        let mut event = store.event(id).await?;
        if event.is_none() {
            for (key, _) in store.find_subscriptions(group, None).await? {
                event = store.event_or_copy(&key, id).await?;
                if event.is_some() {
                    break;
                }
            }
        }
        let topic = event.as_ref().map(|(event, _)| event.topic.as_str());
        let position = event.as_ref().and_then(|(_, position)| position.as_ref());
        let mut groups = Vec::new();
        for (key, subscription) in store.find_subscriptions(group, topic).await? {
            let stored = match store.delivery_holding(&key, id, position).await? {
                Some(holder) => store.delivery_state(&key, &holder).await?,
                None => None,
            };
            let state = match (stored, &event, subscription) {
                (Some((_, true)), ..) => EventState::Discarded,
                (Some((status, false)), ..) => state_of(&status),
                (None, Some((event, _)), Ok(it)) if has_passed(&it, event, position) => {
                    EventState::Passed
                }
                (None, Some(_), _) => EventState::Undiscovered,
                (None, None, _) => continue,
            };
            groups.push(GroupState { key, state });
        }
        Ok(Self { event: event.map(|(event, _)| ShownEvent(event)), groups })
    }
}

fn state_of(status: &str) -> EventState {
    match DeliveryStatus::ALL.into_iter().find(|it| it.as_str() == status) {
        Some(DeliveryStatus::Pending) => EventState::Queued,
        Some(DeliveryStatus::Processing) => EventState::InFlight,
        Some(DeliveryStatus::Success) => EventState::Delivered,
        Some(DeliveryStatus::DeadLetter) => EventState::DeadLetter,
        None => EventState::NeedsMigration,
    }
}

fn has_passed(subscription: &Subscription, event: &Event, position: Option<&Position>) -> bool {
    let legacy = LegacyPosition { created_at: event.created_at, event_id: event.id.clone() };
    position.map_or_else(|| legacy <= subscription.legacy_cursor(), |it| *it <= subscription.cursor)
}
