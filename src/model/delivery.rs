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
