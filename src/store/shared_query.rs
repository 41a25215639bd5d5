//! One query that answers the same question for many subscriptions.
//!
//! A task does not sleep and then ask. It says how long its question may wait. When the first of those
//! times is up, one query answers all that have waited for a third of theirs. They then begin their next
//! waits together, so tasks with the same interval soon share every query. With a half, two groups of
//! tasks could take turns for ever.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use super::{Error, Result};

type Reply<Answer> = oneshot::Sender<Result<Arc<Answer>>>;

pub(super) struct SharedQuery<Question, Answer>(Mutex<NextQuery<Question, Answer>>);

struct NextQuery<Question, Answer> {
    number: u64,
    waiting: Vec<(Question, Reply<Answer>)>,
}

impl<Question, Answer> Default for SharedQuery<Question, Answer> {
    fn default() -> Self {
        Self(Mutex::new(NextQuery { number: 0, waiting: Vec::new() }))
    }
}

impl<Question, Answer: Send + Sync + 'static> SharedQuery<Question, Answer> {
    /// Returns the answer of a query that began within this time, and not in the first third of it.
    /// Every caller must pass a `query` that does the same, since only one of them is run.
    pub async fn ask<Query>(
        &self,
        question: Question,
        within: Duration,
        query: impl FnOnce(Vec<Question>) -> Query,
    ) -> Result<Arc<Answer>>
    where
        Query: Future<Output = Result<Answer>> + Send + 'static,
    {
        sleep(within / 3).await;
        let (reply, mut answer) = oneshot::channel();
        let number = self.join(question, reply);
        let answer = match timeout(within - within / 3, &mut answer).await {
            Ok(answer) => answer,
            Err(_) => {
                self.begin(number, query);
                answer.await
            }
        };
        answer.unwrap_or(Err(Error::Closed))
    }

    fn join(&self, question: Question, reply: Reply<Answer>) -> u64 {
        let next = &mut *self.0.lock();
        // Callers that are cancelled again and again would otherwise make the list grow for ever.
        if next.waiting.len() == next.waiting.capacity() {
            next.waiting.retain(|(_, reply)| !reply.is_closed());
        }
        next.waiting.push((question, reply));
        next.number
    }

    /// Begins the query of this number, unless another caller has.
    fn begin<Query>(&self, number: u64, query: impl FnOnce(Vec<Question>) -> Query)
    where
        Query: Future<Output = Result<Answer>> + Send + 'static,
    {
        let mut next = self.0.lock();
        if next.number != number {
            return;
        }
        next.number += 1;
        let waiting = std::mem::take(&mut next.waiting).into_iter();
        drop(next);
        let (questions, replies): (_, Vec<_>) =
            waiting.filter(|(_, reply)| !reply.is_closed()).unzip();
        let query = query(questions);
        // In a task, so that the others get their answer even if this caller is cancelled.
        tokio::spawn(async move {
            let answer = query.await.map(Arc::new);
            replies.into_iter().for_each(|reply| drop(reply.send(answer.clone())));
        });
    }
}

#[cfg(test)]
mod tests {
    use futures::future::{join_all, ready};
    use tokio::time::Instant;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Returns the questions of the query that answered.
    async fn ask(shared: &SharedQuery<u32, Vec<u32>>, number: u32, within: Duration) -> Vec<u32> {
        let began = Instant::now();
        let answer = shared.ask(number, within, |questions| ready(Ok(questions))).await;
        assert!((within / 3..=within + Duration::from_millis(2)).contains(&began.elapsed()));
        answer.unwrap().to_vec()
    }

    #[tokio::test(start_paused = true)]
    async fn tasks_that_begin_at_different_times_soon_share_one_query() {
        let shared = &SharedQuery::default();
        let poll = async |number| {
            sleep(Duration::from_millis(10) * number).await;
            for _ in 0..3 {
                ask(shared, number, SECOND).await;
            }
            let shared_by = ask(shared, number, SECOND).await.len();
            ask(shared, number, SECOND).await;
            shared_by
        };
        assert_eq!(join_all((0..100).map(poll)).await, [100; 100]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_question_is_left_out_if_it_is_cancelled_or_can_wait_much_longer() {
        let shared = &SharedQuery::default();
        let cancelled = timeout(SECOND * 3 / 4, ask(shared, 0, SECOND));
        let (_, soon, late) =
            tokio::join!(cancelled, ask(shared, 1, SECOND), ask(shared, 2, SECOND * 10));
        assert_eq!((soon, late), (vec![1], vec![2]));
    }
}
