//! Runs one subscription in one worker.
//!
//! ```text
//! supervisor ─► leader: discovery ─┬─ inserted as claimed ──────────┐
//!  (tasks,      (sweep, ordering,  └─ pending ─► claimer, anywhere ─┴─► dispatcher ─► handler
//!   lease)       reaping, cleanup)                                       ▲    │
//!                                                                   policy    └─► completer
//! ```
//!
//! | Part | Owns |
//! |---|---|
//! | `policy` | What an answer means, how many calls may run, and when to retry. No I/O |
//! | `dispatch` | Whether work may be taken and which, and each delivery from its claim to its outcome |
//! | `leader` | The work that only the holder of the lease does |
//! | `supervisor` | The tasks, the lease, and whether they are alive |
//!
//! A wake-up carries no data. MongoDB holds the state, so recovery and normal work are one path.

mod context;
mod dispatch;
mod handler;
mod leader;
mod pacer;
mod policy;
mod report;
mod sink_check;
mod supervisor;
mod trace;
mod tuning;

pub use context::ConsumerOptions;
pub use dispatch::Pool;
pub(crate) use dispatch::in_handler;
pub use handler::{Call, Handler};
#[cfg(feature = "kubernetes")]
pub(crate) use policy::canary::may_take_deliveries as canary_may_take_deliveries;
pub use report::Stats;
pub use supervisor::Consumer;
pub use trace::{TRACE_HEADERS, current_trace_headers};
pub use tuning::Tuning;
