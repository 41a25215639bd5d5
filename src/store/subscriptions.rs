//! The subscription document: settings, cursor and control. Every query uses the unique index on
//! group and topic.

use std::{collections::HashMap, time::Duration};

use bson::{DateTime, Document, RawDocument, RawDocumentBuf, Timestamp, doc};
use mongodb::options::ReturnDocument;

use super::{
    Error, Result, Store,
    indexes::BY_GROUP_AND_TOPIC,
    lease::LONGEST_LEASE,
    query::{PositionFields, by_key, by_keys, collect, key_of, merged},
    settings::{decode_settings, encode_settings, settings_update},
    shared_query::SharedQuery,
};
use crate::model::{
    DeclaredSettings, LockToken, OffsetReset, Position, Settings, SubscriptionKey, VersionDecision,
    WorkerId, decide_version, new_uuid,
};

pub(super) const CURSOR: PositionFields = PositionFields("cursorSequence", "cursorSequenceEventId");
pub(super) const SETTLED: PositionFields = PositionFields("settledSequence", "settledEventId");
pub(super) const INHERITED: PositionFields =
    PositionFields("inheritedSequence", "inheritedEventId");

/// Left by Node Pulse 4.5.9 to 4.5.13.
pub(super) const OBSOLETE_FIELDS: [&str; 5] = [
    "executionVersion",
    "embeddedExecutionSeen",
    "orderedLockOwner",
    "orderedLockToken",
    "orderedLockedUntil",
];

/// Stored subscriptions, each with why it cannot be read, if so.
pub(super) type Subscriptions = HashMap<SubscriptionKey, Result<Subscription>>;
pub(super) type Reads = SharedQuery<SubscriptionKey, Subscriptions>;

#[derive(Debug, Clone, PartialEq)]
pub struct Subscription {
    pub key: SubscriptionKey,
    pub settings: Settings,
    pub control: Control,
    /// The last event discovered.
    pub cursor: Position,
    /// Trails the cursor. No event at or before it can still appear.
    pub settled: Position,
    /// The cursor when we took over from a Node leader, which may have deleted successes up to it.
    /// It is removed once the events up to it are recorded as done.
    pub inherited: Option<Position>,
    pub lease: Lease,
    /// As stored, for the fields that other modules own.
    pub document: RawDocumentBuf,
}

/// The discovery lease.
#[derive(Debug, Clone, PartialEq)]
pub struct Lease {
    pub owner: Option<WorkerId>,
    pub token: Option<LockToken>,
    pub until: Option<DateTime>,
    /// The last leader was one of ours, so the settled mark can be trusted.
    pub ours: bool,
}

impl Lease {
    pub fn is_held(&self, now: DateTime) -> bool {
        let longest = if self.ours { LONGEST_LEASE } else { Duration::MAX };
        self.until
            .is_some_and(|until| until > now && until.saturating_duration_since(now) <= longest)
    }
}

/// What the operator tells workers. It has no version.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Control {
    pub paused: bool,
    /// While set, the leader leaves a share of deliveries for this revision's canary.
    pub canary_revision: Option<String>,
    /// The sink or the handler has changed, and no call to the new one has succeeded yet.
    pub sink_is_untried: bool,
}

impl Subscription {
    /// Its topic and its cursor.
    pub(super) fn place(&self) -> super::polls::Place {
        (self.key.topic.clone(), self.cursor.clone())
    }

    /// A field that holds a document. `None` if it is absent or unreadable.
    pub(super) fn part<T: serde::de::DeserializeOwned>(&self, name: &str) -> Option<T> {
        bson::deserialize_from_slice(self.document.get_document(name).ok()?.as_bytes()).ok()
    }

    pub(super) fn decode(document: RawDocumentBuf) -> Result<Self> {
        let string = |name| document.get_str(name).ok();
        let control = document.get_document("control").ok();
        let token = string("discoveryLockToken");
        let cursor = CURSOR.read(&document).unwrap_or_else(Position::start);
        Ok(Self {
            key: SubscriptionKey::new(
                document.get_str("consumerGroup")?,
                document.get_str("topic")?,
            ),
            settings: decode_settings(&document)?,
            control: control.map_or_else(Control::default, |control| Control {
                paused: control.get_bool("paused").unwrap_or(false),
                canary_revision: control.get_str("canaryRevision").ok().map(Into::into),
                sink_is_untried: control.get_bool("sinkIsUntried").unwrap_or(false),
            }),
            settled: SETTLED.read(&document).unwrap_or_else(Position::start).min(cursor.clone()),
            cursor,
            inherited: INHERITED.read(&document),
            lease: Lease {
                owner: string("discoveryLockOwner").map(Into::into),
                token: token.map(Into::into),
                until: document.get_datetime("discoveryLockedUntil").ok(),
                ours: token.is_some() && token == string("settledToken"),
            },
            document,
        })
    }
}

impl Store {
    pub async fn subscription(&self, key: &SubscriptionKey) -> Result<Option<Subscription>> {
        self.subscriptions.find_one(by_key(key)).await?.map(Subscription::decode).transpose()
    }

    /// The same, read within this time together with the other subscriptions of this store.
    pub(crate) async fn subscription_within(
        &self,
        key: &SubscriptionKey,
        time: Duration,
    ) -> Result<Option<Subscription>> {
        let read = |keys| self.clone().read_subscriptions(keys);
        let all = self.routines.subscription_reads.ask(key.clone(), time, read).await?;
        all.get(key).cloned().transpose()
    }

    pub(super) async fn read_subscriptions(
        self,
        keys: Vec<SubscriptionKey>,
    ) -> Result<Subscriptions> {
        // One reply holds them all. The filter can match more documents than there are keys.
        let find = self.subscriptions.find(by_keys(&keys)).batch_size(i32::MAX as u32);
        let decode = |it: &RawDocument| Some((key_of(it)?, Subscription::decode(it.to_owned())));
        Ok(collect(find.await?, decode).await?.into_iter().collect())
    }

    /// Updates the document if it matches `guard`, and returns it as it then is.
    pub(super) async fn update_subscription(
        &self,
        key: &SubscriptionKey,
        guard: Document,
        update: impl Into<mongodb::options::UpdateModifications>,
    ) -> Result<Option<Subscription>> {
        let (filter, update) = (merged(by_key(key), guard), update.into());
        let updated = self.subscriptions.call(|it| async move {
            let update = it.find_one_and_update(filter, update).hint(BY_GROUP_AND_TOPIC.hint());
            update.return_document(ReturnDocument::After).await
        });
        updated.await?.map(Subscription::decode).transpose()
    }

    /// Fails if this server cannot run these settings.
    pub fn check_support(&self, settings: &Settings) -> Result<()> {
        let supported = settings.batch_size.is_none() || self.supports_transactions;
        if supported { Ok(()) } else { Err(Error::BatchesNeedTransactions) }
    }

    /// Creates the document unless it exists, and returns the stored one either way. It starts
    /// after `resume_at`, or else where `offset_reset` says. Needs [`super::IndexSet::Subscriptions`].
    pub async fn create_subscription(
        &self,
        key: &SubscriptionKey,
        settings: &Settings,
        resume_at: Option<&Position>,
    ) -> Result<Subscription> {
        key.validate()?;
        self.check_support(settings)?;
        self.require_stamps().await?;
        // The server puts its time in place of an empty timestamp.
        let server_time = Position {
            sequence: Timestamp { time: 0, increment: 0 },
            event_id: uuid::Uuid::nil().to_string().as_str().into(),
        };
        let start = match (resume_at, settings.offset_reset) {
            (Some(position), _) => Some(position).filter(|position| !position.is_start()),
            (None, OffsetReset::Latest) => Some(&server_time),
            (None, OffsetReset::Earliest) => None,
        };
        let (now, token) = (self.now(), LockToken::generate());
        let mut document = merged(doc! {"_id": new_uuid()}, by_key(key));
        document.extend(encode_settings(settings));
        // An expired lease of ours: if its token is still there, no Node leader has come between.
        document.extend(doc! {
            "createdAt": now, "updatedAt": now, "settledToken": &token,
            "discoveryLockToken": &token, "discoveryLockedUntil": super::lease::RELEASED,
        });
        if let Some(start) = start {
            document.extend(merged(SETTLED.write(start), CURSOR.write(start)));
            document.extend(
                super::LegacyPosition::before(resume_at.map_or(now, Position::time)).fields(),
            );
        }
        let document = RawDocumentBuf::try_from(&document)?;
        match self.subscriptions.call(|it| async move { it.insert_one(document).await }).await {
            Err(error) if !error.is_duplicate_key() => return Err(error),
            Ok(_) if start == Some(&server_time) => {
                // Each field got a time of its own, and a leader would sweep the gap for minutes.
                let close_gap = doc! {"$set": {SETTLED.0: format!("${}", CURSOR.0)}};
                self.update_subscription(key, super::lease::held_by(&token), vec![close_gap])
                    .await?;
            }
            _ => {}
        }
        self.subscription(key).await?.ok_or_else(|| Error::NoSubscription(key.clone()))
    }

    /// Stores `settings` if the stored version is still `expected_version`; `None` if it is not.
    pub async fn replace_settings(
        &self,
        key: &SubscriptionKey,
        expected_version: i64,
        settings: &Settings,
    ) -> Result<Option<Subscription>> {
        self.check_support(settings)?;
        let guard = match expected_version {
            0 => doc! {"configVersion": {"$in": [0, null]}},
            version => doc! {"configVersion": version},
        };
        self.update_subscription(key, guard, settings_update(settings, self.now())).await
    }

    /// Applies the version rules, and returns the document with the winning settings.
    pub async fn declare_subscription(
        &self,
        key: &SubscriptionKey,
        declared: &DeclaredSettings,
    ) -> Result<Subscription> {
        declared.validate()?;
        self.require_stamps().await?;
        loop {
            let stored = match self.subscription(key).await? {
                Some(stored) => stored,
                None => self.create_subscription(key, &declared.resolve(None), None).await?,
            };
            let version = stored.settings.config_version;
            match decide_version(declared, &stored.settings) {
                VersionDecision::InSync | VersionDecision::Superseded(_) => return Ok(stored),
                VersionDecision::Conflict(differences) => {
                    return Err(Error::VersionConflict { key: key.clone(), version, differences });
                }
                VersionDecision::Replace(settings) => {
                    if let Some(updated) = self.replace_settings(key, version, &settings).await? {
                        return Ok(updated);
                    }
                }
            }
        }
    }

    /// Unsets the canary's revision, if it is still this one.
    pub async fn end_canary(&self, key: &SubscriptionKey, revision: &str) -> Result<()> {
        let guard = doc! {"control.canaryRevision": revision};
        let update = doc! {"$unset": {"control.canaryRevision": ""}};
        self.update_subscription(key, guard, update).await.map(drop)
    }

    pub async fn set_control(&self, key: &SubscriptionKey, control: &Control) -> Result<()> {
        let mut fields = doc! {"paused": control.paused};
        if let Some(revision) = &control.canary_revision {
            fields.insert("canaryRevision", revision);
        }
        if control.sink_is_untried {
            fields.insert("sinkIsUntried", true);
        }
        self.update_subscription(key, doc! {}, doc! {"$set": {"control": fields}}).await?;
        Ok(())
    }
}
