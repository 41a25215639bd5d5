//! The work that only the holder of the discovery lease does.

mod change_stream;
mod checkpoint;
mod direct;
mod discovery;
mod legacy;
mod look_ahead;
mod maintenance;
mod materialize;
mod prepare;
mod sequencer;
mod sweep;
mod unsettled;

use std::{
    fmt,
    sync::{
        Arc, Weak,
        atomic::{
            AtomicBool, AtomicUsize,
            Ordering::{Acquire, Relaxed},
        },
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;

use self::checkpoint::Checkpoints;
use super::{
    context::{Context, ERROR_PAUSE},
    dispatch::Dispatch,
};
use crate::{
    model::{LockToken, Position},
    store::{CALL_DEADLINE, LEASE_DURATION, Result, Subscription, TopicListener},
};

/// A leader gives up when discovery, ordering or a checkpoint has not finished a step for this long. It leaves time
/// for one call to miss its deadline and be made again.
const LONGEST_STEP: Duration = CALL_DEADLINE.saturating_add(Duration::from_secs(5));
/// It gives up sooner when a step fails again this long after its first failure.
const LONGEST_FAILING: Duration = Duration::from_secs(10);
/// At the end of a term, tasks that are still waiting for MongoDB after this long are dropped. The last
/// checkpoint then gets twice as long.
const LONGEST_END: Duration = Duration::from_secs(5);

/// The leader's tasks, for as long as one token holds the lease. Dropping it drops them.
pub(super) struct Leadership {
    term: Arc<Term>,
    tasks: JoinSet<()>,
}

/// The time during which one token holds the lease, and what the leader's tasks tell each other.
pub(super) struct Term {
    context: Arc<Context>,
    dispatch: Arc<Dispatch>,
    token: LockToken,
    /// The leader before this one did not release the lease, so it may have made unrecorded calls.
    follows_crash: bool,
    /// When the last answered renewal was sent.
    renewed: Mutex<Instant>,
    ended: CancellationToken,
    /// Events with no sequence come first, so ordering waits until their first page is queued.
    legacy_queued: CancellationToken,
    has_legacy_events: AtomicBool,
    checkpoints: tokio::sync::Mutex<Checkpoints>,
    /// How far the sweeps let the settled mark move.
    settled: Mutex<Position>,
    /// The pending deliveries that checkpoints have stored since the look-ahead last asked.
    added_pending: AtomicUsize,
    /// Set when discovery begins.
    prepared: AtomicBool,
    discovery_step: Step,
    ordering_step: Step,
    checkpoint_step: Step,
    /// Wakes discovery before its next poll.
    listener: Arc<TopicListener>,
    /// Counted by discovery.
    events_read: AtomicUsize,
    /// Set by discovery.
    look_ahead_is_full: AtomicBool,
    /// Set by the sequencer.
    all_heads_are_failing: AtomicBool,
}

/// How a task's current step is going. A step that fails stays unfinished.
#[derive(Default)]
struct Step(Mutex<Option<Unfinished>>);

struct Unfinished {
    since: Instant,
    first_failure: Option<Instant>,
    keeps_failing: bool,
}

impl Unfinished {
    fn new() -> Self {
        Self { since: Instant::now(), first_failure: None, keeps_failing: false }
    }
}

impl Step {
    async fn run<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        self.0.lock().get_or_insert_with(Unfinished::new);
        let result = step.await;
        match (&result, &mut *self.0.lock()) {
            (Err(_), Some(step)) => {
                let first_failure = step.first_failure.get_or_insert_with(Instant::now);
                step.keeps_failing = first_failure.elapsed() > LONGEST_FAILING;
            }
            (_, step) => *step = None,
        }
        result
    }

    /// A long step says that it is getting on.
    fn advanced(&self) {
        if let Some(step) = &mut *self.0.lock() {
            *step = Unfinished::new();
        }
    }

    /// For how long the step has been unfinished, if that is too long.
    fn stuck_for(&self) -> Option<Duration> {
        let step = self.0.lock();
        let Unfinished { since, keeps_failing, .. } = step.as_ref()?;
        Some(since.elapsed()).filter(|time| *keeps_failing || *time > LONGEST_STEP)
    }
}

/// Why a leader should give up the lease.
pub(super) enum Fault {
    Crashed(tokio::task::JoinError),
    Stuck(&'static str, Duration),
}

impl Fault {
    pub fn is_crash(&self) -> bool {
        matches!(self, Self::Crashed(_))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Crashed(crash) => write!(f, "one of its tasks has crashed: {crash}"),
            Self::Stuck(task, time) => {
                write!(f, "{task} has made no progress for {} s", time.as_secs())
            }
        }
    }
}

impl Leadership {
    /// `seen` is the subscription before its lease was taken, and `asked` is when that write was sent.
    pub fn begin(
        context: &Arc<Context>,
        dispatch: &Arc<Dispatch>,
        (seen, subscription): (&Subscription, &Subscription),
        asked: Instant,
        stopping: &CancellationToken,
    ) -> Option<Self> {
        let term = Arc::new(Term {
            context: context.clone(),
            dispatch: dispatch.clone(),
            token: subscription.lease.token.clone()?,
            follows_crash: seen.last_leader_crashed(),
            renewed: Mutex::new(asked),
            has_legacy_events: false.into(),
            checkpoints: Checkpoints::new(subscription).into(),
            settled: Position::start().into(),
            added_pending: 0.into(),
            ended: stopping.child_token(),
            legacy_queued: CancellationToken::new(),
            prepared: false.into(),
            discovery_step: Step::default(),
            ordering_step: Step::default(),
            checkpoint_step: Step::default(),
            listener: Arc::default(),
            events_read: 0.into(),
            look_ahead_is_full: false.into(),
            all_heads_are_failing: false.into(),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(legacy::run(term.clone(), subscription.legacy_cursor()));
        tasks.spawn(discovery::run(term.clone()));
        tasks.spawn(checkpoint::run(term.clone()));
        tasks.spawn(sequencer::run(term.clone()));
        tasks.spawn(maintenance::reap(term.clone()));
        tasks.spawn(maintenance::clean(term.clone()));
        tasks.spawn(maintenance::repair_indexes(term.clone()));
        tasks.spawn(maintenance::check_expiry(term.clone()));
        tasks.spawn(maintenance::renew_expiry_check(term.clone()));
        tasks.spawn(maintenance::copy_events_of_dead_letters(term.clone()));
        tasks.spawn(change_stream::run(term.clone()));
        let leadership = Self { term, tasks };
        leadership.renewed(asked);
        Some(leadership)
    }

    pub fn term(&self) -> Weak<Term> {
        Arc::downgrade(&self.term)
    }

    pub fn token(&self) -> &LockToken {
        &self.term.token
    }

    pub fn renewed(&self, asked: Instant) {
        *self.term.renewed.lock() = asked;
        self.term.dispatch.lead_until(Some((asked + LEASE_DURATION).into_std()));
    }

    pub fn fault(&mut self) -> Option<Fault> {
        let crash = std::iter::from_fn(|| self.tasks.try_join_next()).find_map(|ended| ended.err());
        let steps = [
            ("discovery", &self.term.discovery_step),
            ("ordering", &self.term.ordering_step),
            ("storing checkpoints", &self.term.checkpoint_step),
        ];
        let stuck = |(task, step): (_, &Step)| Some(Fault::Stuck(task, step.stuck_for()?));
        crash.map(Fault::Crashed).or(steps.into_iter().find_map(stuck))
    }

    pub async fn end(mut self) -> EndedTerm {
        self.term.ended.cancel();
        timeout(LONGEST_END, async { while self.tasks.join_next().await.is_some() {} }).await.ok();
        self.tasks.shutdown().await;
        let recorded_all = self.term.last_checkpoint(2 * LONGEST_END).await;
        EndedTerm { token: self.term.token.clone(), recorded_all }
    }
}

pub(super) struct EndedTerm {
    pub token: LockToken,
    /// Every call that this leader made is stored.
    pub recorded_all: bool,
}

impl Term {
    /// The deliveries behind failing ordering keys fill the look-ahead, so other keys wait too.
    pub fn is_key_blocked(&self) -> bool {
        self.all_heads_are_failing.load(Relaxed) && self.look_ahead_is_full.load(Relaxed)
    }

    /// Whether discovery has begun. Until then the settled mark may still move back.
    fn is_prepared(&self) -> bool {
        self.prepared.load(Acquire)
    }

    fn mark_may_move_to(&self, position: &Position) {
        if std::mem::replace(&mut *self.settled.lock(), position.clone()) != *position {
            self.dispatch.want_checkpoint();
        }
    }

    /// False while the lease may have run out. If a renewal then succeeds, nobody came between.
    fn is_certain(&self) -> bool {
        self.renewed.lock().elapsed() < LEASE_DURATION
    }

    /// Waits for `signal`, and for the lease to be certain. False once the term has ended.
    async fn wait(&self, signal: impl Future<Output = ()>) -> bool {
        let wait = async {
            signal.await;
            while !self.is_certain() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        self.ended.run_until_cancelled(wait).await.is_some()
    }

    /// The wait that a step asked for, or a pause after its failure.
    fn or_pause(&self, task: &str, step: Result<Duration>) -> Duration {
        step.unwrap_or_else(|error| {
            self.context.log_failure(task, &error);
            ERROR_PAUSE
        })
    }
}
