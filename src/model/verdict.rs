//! What a handler answers, and how a failure is described.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A handler's answer to one call. Whether a failure is the event's fault or an outage is for the
/// consumer to judge.
#[derive(Debug, Clone, PartialEq)]
pub enum Verdict {
    Success,
    /// A failed attempt. The next waits for `after` if that is longer than the schedule says.
    Retry {
        failure: Failure,
        after: Option<Duration>,
        cause: Cause,
    },
    /// This event can never succeed: a dead letter, without retries.
    Reject(Failure),
    /// A batch was handled but for events that never can be: a dead letter, and no sign of an outage.
    Partial(Failure),
    /// Nothing reached the receiver, so this was no attempt.
    NotSent(Failure),
}

/// What kind of failure an attempt had.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Error,
    /// The answer was about the receiver and not the event, as a 503 is.
    Busy,
    /// There was no answer in time.
    Timeout,
}

impl Verdict {
    pub fn retry(failure: Failure) -> Self {
        Self::Retry { failure, after: None, cause: Cause::Error }
    }

    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Success => None,
            Self::Retry { failure, .. }
            | Self::Reject(failure)
            | Self::Partial(failure)
            | Self::NotSent(failure) => Some(failure),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureCode {
    HandlerError,
    WorkerLost,
    EventExpired,
}

impl FailureCode {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::HandlerError => "handler_error",
            Self::WorkerLost => "worker_lost",
            Self::EventExpired => "event_expired",
        }
    }
}

/// The `error` of an attempt or a dead letter.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub code: FailureCode,
    pub name: String,
    pub message: String,
}

impl Failure {
    /// A handler's failure. The texts are cut to the stored format's 256 and 2,048 characters.
    pub fn new(name: &str, message: impl AsRef<str>) -> Self {
        Self {
            code: FailureCode::HandlerError,
            name: truncate(name, 256),
            message: truncate(message.as_ref(), 2048),
        }
    }

    /// A failure whose message is the error and its causes.
    pub fn from_error(name: &str, error: &dyn std::error::Error) -> Self {
        let causes = std::iter::successors(Some(error), |error| error.source());
        Self::new(name, causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
    }

    pub fn worker_lost() -> Self {
        let message = "the lock expired before its worker recorded an outcome";
        Self { code: FailureCode::WorkerLost, ..Self::new("WorkerLost", message) }
    }

    pub fn event_expired() -> Self {
        let message = "the event was gone when its turn came";
        Self { code: FailureCode::EventExpired, ..Self::new("EventExpired", message) }
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.name, self.message)
    }
}

/// Counts UTF-16 units, as Node does.
pub(crate) fn truncate(text: &str, limit: usize) -> String {
    let mut units = 0;
    let fits = |character: &char| {
        units += character.len_utf16();
        units <= limit
    };
    text.chars().take_while(fits).collect()
}
