//! Operating an installation: status, history, dead letters, seek, and taking over from Node.

mod history;

pub use history::History;

pub use crate::store::{
    AttemptError, AttemptRecord, AttemptStatus, HistoryPage, HistoryQuery, LockState,
};
