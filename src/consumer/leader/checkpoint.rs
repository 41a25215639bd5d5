//! Stores what has become of the events that the leader has read, and moves the cursor over them.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::Term;
use crate::{
    consumer::{
        context::{Context, ERROR_PAUSE},
        dispatch::Plan,
    },
    model::{EventId, LockToken, Position, Stage},
    store::{Checkpoint, LeaderSession, Lock, Result, Subscription},
};

/// Writes one checkpoint at a time.
pub(super) struct Checkpoints {
    session: LeaderSession,
    /// As stored.
    cursor: Position,
    settled: Position,
    /// A checkpoint is repeated until it is known to be stored, and no later one is written before.
    unfinished: Option<Unfinished>,
}

struct Unfinished {
    plan: Plan,
    checkpoint: Checkpoint,
    token: LockToken,
    pending: usize,
    /// An earlier write may have stored some of its deliveries, or somebody else has.
    may_collide: bool,
}

/// Writes a checkpoint whenever one is due.
pub(super) async fn run(term: Arc<Term>) {
    while term.wait(term.dispatch.checkpoint_is_due()).await {
        if let Err(error) = term.checkpoint_step.run(term.checkpoint()).await {
            term.context.log_failure("storing a checkpoint", &error);
            term.wait(sleep(ERROR_PAUSE)).await;
        }
    }
}

impl Term {
    /// Stores all that can be stored now. False if the lease is lost or in doubt.
    pub(super) async fn checkpoint(&self) -> Result<bool> {
        let mut checkpoints = self.checkpoints.lock().await;
        if !checkpoints.finish(self).await? {
            return Ok(false);
        }
        checkpoints.plan(self);
        checkpoints.finish(self).await
    }

    /// The events that the leader has read, and that have no delivery yet. `None` if the lease is lost or
    /// in doubt.
    pub(super) async fn unrecorded_ids(&self) -> Result<Option<HashSet<EventId>>> {
        let mut checkpoints = self.checkpoints.lock().await;
        Ok(checkpoints.finish(self).await?.then(|| self.dispatch.unrecorded_ids()))
    }

    /// Stores all that is left when the leader's tasks have ended, or gives up after `patience`. False
    /// if some calls may be unrecorded.
    pub(super) async fn last_checkpoint(&self, patience: Duration) -> bool {
        self.dispatch.stop_leading();
        let attempts = async {
            while let Err(error) = self.checkpoint_and_renew_if_needed().await {
                self.context.log_failure("storing the last checkpoint", &error);
                sleep(ERROR_PAUSE).await;
            }
        };
        tokio::time::timeout(patience, attempts).await.ok();
        let is_complete = !self.dispatch.has_unrecorded();
        if let Some(Unfinished { plan, token, .. }) =
            self.checkpoints.lock().await.unfinished.take()
        {
            self.dispatch.checkpoint_ended(&plan, &token);
        }
        self.dispatch.abandon_unrecorded();
        is_complete
    }

    /// Nothing else renews the lease of a leader that stops, and a slow database may have let it run out.
    async fn checkpoint_and_renew_if_needed(&self) -> Result<()> {
        let Context { store, key, .. } = &*self.context;
        while !self.checkpoint().await? {
            let asked = Instant::now();
            if store.renew_lease(key, &self.token).await?.is_none() {
                break;
            }
            *self.renewed.lock() = asked;
        }
        Ok(())
    }
}

impl Checkpoints {
    pub fn new(Subscription { cursor, settled, .. }: &Subscription) -> Self {
        let (cursor, settled) = (cursor.clone(), settled.clone());
        Self { session: LeaderSession::default(), cursor, settled, unfinished: None }
    }

    /// The mark stays behind a checkpoint that may have to be repeated. Cleanup could otherwise delete
    /// the deliveries that show that it was stored.
    fn next_mark(&self, term: &Term) -> Position {
        let swept = term.settled.lock().clone();
        swept.min(self.cursor.clone()).max(self.settled.clone())
    }

    fn plan(&mut self, term: &Term) {
        let token = LockToken::generate();
        let mut plan = term.dispatch.plan_checkpoint(&token);
        let checkpoint = Checkpoint {
            deliveries: std::mem::take(&mut plan.deliveries),
            cursor: plan.cursor.take().unwrap_or_else(|| self.cursor.clone()),
            settled: self.next_mark(term),
        };
        let pending = checkpoint.deliveries.iter().filter(|it| it.stage == Stage::Pending).count();
        self.unfinished = Some(Unfinished { plan, checkpoint, token, pending, may_collide: false });
    }

    /// Stores the unfinished checkpoint, if there is one. False if the lease is lost or in doubt.
    async fn finish(&mut self, term: &Term) -> Result<bool> {
        let Some(unfinished) = &mut self.unfinished else { return Ok(true) };
        let Checkpoint { deliveries, cursor, settled } = &unfinished.checkpoint;
        if !deliveries.is_empty() || (cursor, settled) != (&self.cursor, &self.settled) {
            let mut written = unfinished.write(term, &mut self.session).await;
            if written.as_ref().is_err_and(|error| error.is_duplicate_key()) {
                // A replayed dead letter may be the head of a key. A lock holds back the key as well.
                unfinished.checkpoint.deliveries.iter_mut().for_each(|it| it.head_key = None);
                written = unfinished.write(term, &mut self.session).await;
            }
            if !matches!(written, Ok(true)) {
                term.dispatch.want_checkpoint();
                return written;
            }
        }
        if let Some(Unfinished { plan, checkpoint, token, pending, .. }) = self.unfinished.take() {
            (self.cursor, self.settled) = (checkpoint.cursor, checkpoint.settled);
            term.dispatch.checkpoint_ended(&plan, &token);
            term.announce_pending(pending);
        }
        if self.next_mark(term) != self.settled {
            term.dispatch.want_checkpoint();
        }
        Ok(true)
    }
}

impl Unfinished {
    async fn write(&mut self, term: &Term, session: &mut LeaderSession) -> Result<bool> {
        let context @ Context { store, key, id, .. } = &*term.context;
        if std::mem::replace(&mut self.may_collide, true) {
            store.drop_existing(key, &mut self.checkpoint.deliveries).await?;
        }
        if !term.is_certain() {
            return Ok(false);
        }
        let tuning = context.tuning();
        let lock = Lock { token: self.token.clone(), ..store.new_lock(id, tuning.lock_timeout) };
        let details = (&lock, tuning.history_retention);
        let leads =
            store.write_checkpoint((key, &term.token), session, &self.checkpoint, details).await?;
        if !leads {
            term.ended.cancel();
        }
        Ok(leads)
    }
}

impl Term {
    fn announce_pending(&self, count: usize) {
        self.added_pending.fetch_add(count, Relaxed);
        match self.context.subscription().settings.ordering() {
            _ if count == 0 => {}
            Some(_) => self.dispatch.heads_changed.ring(),
            None => self.dispatch.pending_due.ring(),
        }
    }
}
