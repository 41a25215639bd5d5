//! Operating an installation: status, history, dead letters, seek, and taking over from Node.
//!
//! Like the store's, these futures must be awaited to the end, [`History::find`] apart.

mod dead_letters;
mod doctor;
mod event_report;
mod history;
mod migration;
mod restore;
mod seek;
mod status;

pub use dead_letters::{DeadLetters, Retried};
pub use doctor::{Finding, Severity, diagnose};
pub use event_report::{EventReport, EventState, GroupState, ShownEvent};
pub use history::History;
pub use migration::MigrationPlan;
pub use restore::Resume;
pub use seek::{SeekPlan, SeekTarget};
pub use status::{BacklogFigures, Expired, LastError, State, SubscriptionStatus, Worker};

pub use crate::store::{
    AttemptError, AttemptRecord, AttemptStatus, Converted, DeadLetter, DeadLetterFilter,
    HistoryPage, HistoryQuery, LockState, RestoreProblem,
};
