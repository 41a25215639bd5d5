//! Tells an outage from poison.
//!
//! Failures of several events in a row open the breaker, and cost no retries. While it is open,
//! single probes go out, and a success closes it. An event is poison, and pays for its failures,
//! if it fails again after another has succeeded, or if a probe from behind it has overtaken it.

use std::{ops::RangeInclusive, time::Duration};

use bson::DateTime;
use tokio::sync::oneshot;

use crate::{
    model::{EventId, Position},
    store::Outage,
};

/// At a trickle, one fewer than this can die before an outage that does not say so is recognised.
const EVENTS_THAT_OPEN: usize = 5;
/// How long a failure waits to learn whether it belongs to an outage.
pub(super) const LONGEST_HOLD: Duration = Duration::from_secs(1);
const FIRST_PROBE_DELAY: Duration = Duration::from_millis(100);
const LONGEST_PROBE_DELAY: Duration = Duration::from_secs(10);
/// One probe this often is charged, so that poison with nothing behind it drains too.
const CHARGE_INTERVAL: Duration = Duration::from_secs(600);

/// Which delivery a probe should take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Probe {
    NewestUntried,
    OldestUntried,
    /// The oldest, which pays if it fails.
    Charged,
}

/// One call, as the breaker sees it.
#[derive(Debug, Clone)]
pub(super) struct Trial {
    position: Position,
    started: DateTime,
    suspect_since: Option<DateTime>,
    overtaken: bool,
    probe: Option<Probe>,
}

#[derive(Debug)]
pub(super) enum Judgement {
    Poison,
    /// A charged probe: it costs one attempt, even if the answer was a rejection.
    Toll,
    Outage,
    /// Resolves to true if it turns out to be an outage.
    Unclear(oneshot::Receiver<bool>),
}

struct Open {
    outage: Outage,
    /// Something answered, so this may be a run of poison.
    answered: bool,
    probes: u32,
    next_probe: DateTime,
    last_charge: DateTime,
}

pub(super) struct Breaker {
    open: Option<Open>,
    /// The distinct events that have failed since the last success.
    streak: Vec<EventId>,
    held: Vec<(DateTime, oneshot::Sender<bool>)>,
    /// When that call began: one that was under way as the sink went down proves nothing.
    last_success: DateTime,
    /// A probe from here succeeded while all before it failed.
    overtaken_through: Option<Position>,
    /// When the breaker was last open, and whether an event that failed then has succeeded since.
    /// If so it was a real outage, and failures in it are no evidence of poison.
    last_opening: Option<(RangeInclusive<DateTime>, bool)>,
    limit: usize,
}

impl Breaker {
    pub fn new() -> Self {
        Self {
            open: None,
            streak: Vec::new(),
            held: Vec::new(),
            last_success: DateTime::MIN,
            overtaken_through: None,
            last_opening: None,
            limit: usize::MAX,
        }
    }

    pub fn outage(&self) -> Option<&Outage> {
        self.open.as_ref().map(|open| &open.outage)
    }

    /// Calls allowed in flight. After an outage it starts at one and doubles with each round.
    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn failed_probes(&self) -> u32 {
        self.open.as_ref().map_or(0, |open| open.probes)
    }

    /// While open: the next probe, and how long until it is due.
    pub fn next_probe(&self, now: DateTime) -> Option<(Probe, Duration)> {
        let open = self.open.as_ref()?;
        let probe = if now.saturating_duration_since(open.last_charge) >= CHARGE_INTERVAL {
            Probe::Charged
        } else if open.probes % 2 == 0 {
            Probe::NewestUntried
        } else {
            Probe::OldestUntried
        };
        Some((probe, open.next_probe.saturating_duration_since(now)))
    }

    /// `None` if the call should not be made: the breaker opened after it was claimed.
    pub fn begin(
        &self,
        position: &Position,
        suspect_since: Option<DateTime>,
        probe: Option<Probe>,
        now: DateTime,
    ) -> Option<Trial> {
        (self.open.is_none() || probe.is_some()).then(|| Trial {
            position: position.clone(),
            started: now,
            suspect_since,
            overtaken: self.overtaken_through.as_ref().is_some_and(|through| position < through),
            probe,
        })
    }

    pub fn succeeded(&mut self, trial: &Trial, now: DateTime) {
        self.last_success = self.last_success.max(trial.started);
        self.streak.clear();
        self.limit = self.limit.saturating_add(1);
        for (_, held) in self.held.extract_if(.., |(failed, _)| *failed <= trial.started) {
            held.send(false).ok();
        }
        if trial.overtaken {
            self.overtaken_through = None;
        }
        if let Some(open) = self.open.take() {
            self.last_opening = Some((open.outage.since..=now, false));
            let overtook = open.answered && trial.suspect_since.is_none();
            self.overtaken_through = overtook.then(|| trial.position.clone());
        }
        if let (Some((opening, real)), Some(failed)) = (&mut self.last_opening, trial.suspect_since)
        {
            *real |= opening.contains(&failed);
        }
    }

    /// Also returns the `suspectSince` to store if the failure is charged. A failure that is
    /// `enough` opens the breaker alone, unless its event has proven to be poison.
    pub fn failed(
        &mut self,
        trial: &Trial,
        cause: &str,
        enough: bool,
        now: DateTime,
    ) -> (Judgement, DateTime) {
        if let Some(open) = &mut self.open {
            open.answered = true;
            open.note_failure(trial, cause, now);
            let toll = trial.probe == Some(Probe::Charged);
            return (if toll { Judgement::Toll } else { Judgement::Outage }, now);
        }
        let forgiven = |since| {
            self.last_opening
                .as_ref()
                .is_some_and(|(opening, real)| *real && opening.contains(since))
        };
        let proven = trial.suspect_since.as_ref().filter(|since| **since <= self.last_success);
        let overtaken = trial.overtaken.then_some(self.last_success);
        if let Some(since) = proven.filter(|since| !forgiven(since)).copied().or(overtaken) {
            self.limit = self.limit.saturating_add(1);
            return (Judgement::Poison, since);
        }
        if !self.streak.contains(&trial.position.event_id) {
            self.streak.push(trial.position.event_id.clone());
        }
        if enough || self.streak.len() >= EVENTS_THAT_OPEN {
            self.trip(cause, true, now);
            return (Judgement::Outage, now);
        }
        let (held, verdict) = oneshot::channel();
        self.held.retain(|(_, held)| !held.is_closed());
        self.held.push((now, held));
        (Judgement::Unclear(verdict), trial.started)
    }

    /// No event is to blame for this, so once is enough.
    pub fn not_sent(&mut self, trial: &Trial, cause: &str, now: DateTime) {
        match &mut self.open {
            Some(open) => open.note_failure(trial, cause, now),
            None => self.trip(cause, false, now),
        }
    }

    fn trip(&mut self, cause: &str, answered: bool, now: DateTime) {
        self.open = Some(Open {
            outage: Outage { since: now, cause: cause.into() },
            answered,
            probes: 0,
            next_probe: now.saturating_add_duration(FIRST_PROBE_DELAY),
            last_charge: now,
        });
        self.limit = 1;
        self.overtaken_through = None;
        for (_, held) in self.held.drain(..) {
            held.send(true).ok();
        }
    }
}

impl Open {
    fn note_failure(&mut self, trial: &Trial, cause: &str, now: DateTime) {
        let Some(probe) = trial.probe else { return };
        self.outage.cause = cause.into();
        self.probes += 1;
        let delay = FIRST_PROBE_DELAY.saturating_mul(1 << self.probes.min(16));
        self.next_probe = now.saturating_add_duration(delay.min(LONGEST_PROBE_DELAY));
        if probe == Probe::Charged {
            self.last_charge = now;
        }
    }
}

#[cfg(test)]
mod tests;
