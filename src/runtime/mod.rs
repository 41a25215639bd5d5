//! Publishing and consuming.
//!
//! A [`Consumer`] runs one subscription as a few tasks that share one `Shared`:
//!
//! ```text
//! coordinator ─► leader/ ── discovery ─┬─ claimed already ──────────────► job ─► completer
//!  (settings,    (sweep, sequencer,    └─ pending ─► claimer ─► claim ──►  │      (outcomes,
//!   lease)        reaper, cleanup)                    (any replica)     breaker    in groups)
//! ```
//!
//! Wake-ups carry no data: MongoDB holds the state, so recovery and normal work are one path.
//! Tasks notice a stop only while they wait, because a driver call must not be dropped.

mod breaker;
mod claim;
mod claimer;
mod completer;
mod consumer;
mod coordinator;
mod grouping;
mod handler;
mod job;
mod leader;
mod library;
mod locks;
mod pacer;
mod publisher;
mod report;
mod shared;
mod slots;
mod trace;
mod tuning;

pub use consumer::{Consumer, ConsumerOptions};
pub use handler::{Call, Handler};
pub use library::{
    HandlerError, Listener, Options, Pulse, Received, Subscription, batch_handler, handler,
};
pub use publisher::Publisher;
pub use report::Stats;
pub use slots::Pool;
pub use trace::{TRACE_HEADERS, current_trace_headers};
pub use tuning::Tuning;
