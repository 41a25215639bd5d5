//! A delivery is one consumer group's work on one event, or on one batch of events.

use bson::DateTime;

use super::{EventId, Failure, HeadKey, LockToken, Position};

/// How many due deliveries discovery keeps pending, for all replicas.
pub(crate) const LOOK_AHEAD: usize = 1024;

/// A delivery that is pending or being processed.
#[derive(Debug, Clone)]
pub(crate) struct OpenDelivery {
    /// The position of its last event, whose id names the delivery within its group.
    pub position: Position,
    /// A batch's events, in order.
    pub members: Option<Vec<EventId>>,
    /// The attempts that it has used so far.
    pub attempt: u32,
    pub next_attempt_at: DateTime,
    /// Set while it is being processed.
    pub lock: Option<(LockToken, DateTime)>,
    pub head_key: Option<HeadKey>,
    /// Set once a call has failed, whether or not that used an attempt.
    pub failing: Option<Failing>,
    /// The claim under which a canary tried it.
    pub canary_token: Option<LockToken>,
}

/// What a delivery's earlier failures have shown. It is stored, so that all replicas know it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Failing {
    /// When it first failed.
    pub since: DateTime,
    /// What its last failure was put down to, if there was any evidence.
    pub blame: Option<Blame>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Blame {
    /// It failed while other events succeeded.
    Event,
    /// The sink was busy, or was failing for other events too.
    Sink,
}

impl Blame {
    pub const ALL: [Self; 2] = [Self::Event, Self::Sink];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Event => "event",
            Self::Sink => "sink",
        }
    }
}

impl OpenDelivery {
    /// A pending delivery that nobody has tried.
    pub fn new(position: Position, members: Option<Vec<EventId>>, due: DateTime) -> Self {
        let (attempt, lock, head_key, failing, canary_token) = Default::default();
        Self {
            position,
            members,
            attempt,
            next_attempt_at: due,
            lock,
            head_key,
            failing,
            canary_token,
        }
    }

    pub fn id(&self) -> &EventId {
        &self.position.event_id
    }

    pub fn event_ids(&self) -> &[EventId] {
        self.members.as_deref().unwrap_or(std::slice::from_ref(self.id()))
    }

    pub fn is_untried(&self) -> bool {
        self.attempt == 0 && self.failing.is_none()
    }

    pub fn blame(&self) -> Option<Blame> {
        self.failing?.blame
    }

    /// The number of the attempt that a claim of it begins, counting from 1.
    pub fn next_attempt(&self) -> u32 {
        self.attempt.saturating_add(1)
    }
}

/// A delivery that is about to be inserted.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct NewDelivery {
    /// The position of its last event, whose id names the delivery within its group.
    pub last: Position,
    /// Its other events, in order.
    pub earlier: Vec<Position>,
    pub shape: Shape,
    pub stage: Stage,
    /// When it is due, or else when its call began.
    pub at: DateTime,
    /// Stored only while it is claimed.
    pub head_key: Option<HeadKey>,
    pub event_created_at: DateTime,
    /// When the last of its events expires, if that is known and happens at all.
    pub events_expire_at: Option<DateTime>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shape {
    Single,
    /// Its events are given to the handler together.
    Batch,
    /// Its events have each succeeded in a call of their own, and share one document.
    SuccessList,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Pending,
    /// Its first attempt has begun.
    Claimed,
    /// Its first attempt succeeded at this time.
    Succeeded(DateTime),
}

impl NewDelivery {
    /// A pending delivery of one event.
    pub fn single(event: Position, event_created_at: DateTime, due: DateTime) -> Self {
        Self {
            last: event,
            earlier: Vec::new(),
            shape: Shape::Single,
            stage: Stage::Pending,
            at: due,
            head_key: None,
            event_created_at,
            events_expire_at: None,
        }
    }

    pub fn id(&self) -> &EventId {
        &self.last.event_id
    }

    pub fn events(&self) -> impl Iterator<Item = &Position> {
        self.earlier.iter().chain([&self.last])
    }

    pub fn event_count(&self) -> usize {
        self.earlier.len() + 1
    }

    /// Adds the one event of a later delivery, which is at the same stage.
    pub fn append(&mut self, later: Self) {
        self.earlier.push(std::mem::replace(&mut self.last, later.last));
        self.at = self.at.min(later.at);
        self.event_created_at = later.event_created_at;
        self.events_expire_at =
            self.events_expire_at.zip(later.events_expire_at).map(|(own, other)| own.max(other));
        if let (Stage::Succeeded(own), Stage::Succeeded(other)) = (&mut self.stage, later.stage) {
            *own = other.max(*own);
        }
    }

    /// `None` if no event is left.
    pub fn keeping(mut self, keep: impl Fn(&Position) -> bool) -> Option<Self> {
        self.earlier.retain(&keep);
        if !keep(&self.last) {
            self.last = self.earlier.pop()?;
        }
        Some(self)
    }

    /// As a worker would read it before its first claim.
    pub fn untried(&self) -> OpenDelivery {
        let ids = || self.events().map(|event| event.event_id.clone()).collect();
        let members = (self.shape != Shape::Single).then(ids);
        let untried = OpenDelivery::new(self.last.clone(), members, self.at);
        OpenDelivery { head_key: self.head_key.clone(), ..untried }
    }
}

/// How a claim ends.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Outcome {
    Success,
    /// Records a failure and queues the delivery again. A refund takes the attempt back.
    Retry {
        failure: Failure,
        at: DateTime,
        refund: bool,
        failing: Option<Failing>,
    },
    DeadLetter(Failure),
    /// Takes back a claim whose handler was never reached.
    HandBack,
}

/// Which pending deliveries a worker may claim.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Selection {
    pub due_by: DateTime,
    /// Only the head of each ordering key, which is its earliest open delivery.
    pub heads: bool,
    pub among: Among,
    /// Only those that no canary has had. A claim marks them as a canary's.
    pub canary: bool,
}

/// The first two are taken in the order in which they became due.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Among {
    All,
    /// Those that have failed before.
    Failed,
    OldestUntried,
    NewestUntried,
}
