//! Group commit: items that become ready together share one write.
//!
//! Most callers wait for their write and then send their next item, so they come back one by one
//! just after a write ends. If the first of them were written at once, all the others would wait
//! for a write that holds one item. So while writes follow each other, a group waits briefly to
//! become as large as the larger of the last two. An item that comes after a pause is written at
//! once, and so is each item of a lone caller.

use std::time::Duration;

use tokio::{
    sync::mpsc::UnboundedReceiver,
    task::{JoinError, JoinSet},
    time::{Instant, timeout},
};

/// A larger one is no cheaper for each document, and MongoDB runs a write on one core.
const LARGEST_GROUP: usize = 512;
/// One write is prepared while the other waits for the journal. More only makes groups smaller,
/// unless they are full.
const WRITES_IN_FLIGHT: usize = 2;
const FULL_WRITES_IN_FLIGHT: usize = 4;
/// How long a group waits for more items, which is about what one more write would cost. A longer
/// time with no write in flight is a pause.
const LONGEST_WAIT: Duration = Duration::from_millis(1);

/// Returns when the queue is closed, or `close` has resolved, and everything in it is written.
pub(crate) async fn write_in_groups<T, F>(
    mut queue: UnboundedReceiver<T>,
    close: impl Future<Output = ()>,
    write: impl Fn(Vec<T>) -> F,
) where
    F: Future<Output = ()> + Send + 'static,
{
    let mut writes = JoinSet::new();
    let (mut last_sizes, mut last_end) = ([0; 2], Instant::now());
    tokio::pin!(close);
    loop {
        let mut group = Vec::new();
        tokio::select! {
            () = &mut close, if !queue.is_closed() => {
                queue.close();
                continue;
            }
            count = queue.recv_many(&mut group, LARGEST_GROUP) => if count == 0 { break },
        }
        while let Some(ended) = writes.try_join_next() {
            last_end = end_time(ended);
        }
        if writes.is_empty() && last_end.elapsed() > LONGEST_WAIT {
            last_sizes = [0; 2];
        }
        let usual_size = last_sizes[0].max(last_sizes[1]);
        timeout(LONGEST_WAIT, fill(&mut group, usual_size, &mut queue)).await.ok();

        while writes.len() >= most_writes(group.len() + queue.len())
            && let Some(ended) = writes.join_next().await
        {
            last_end = end_time(ended);
        }
        let room = LARGEST_GROUP - group.len();
        group.extend(std::iter::from_fn(|| queue.try_recv().ok()).take(room));
        last_sizes = [last_sizes[1], group.len()];
        let written = write(group);
        writes.spawn(async {
            written.await;
            Instant::now()
        });
    }
    while writes.join_next().await.is_some() {}
}

/// Returns when the group has at least `size` items, or the queue is closed.
async fn fill<T>(group: &mut Vec<T>, size: usize, queue: &mut UnboundedReceiver<T>) {
    while group.len() < size && queue.recv_many(group, size - group.len()).await > 0 {}
}

fn most_writes(waiting_items: usize) -> usize {
    if waiting_items < LARGEST_GROUP { WRITES_IN_FLIGHT } else { FULL_WRITES_IN_FLIGHT }
}

/// Passes on a write's panic, because whoever waits for that write would otherwise wait for ever.
fn end_time(write: Result<Instant, JoinError>) -> Instant {
    write.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_cancelled) => Instant::now(),
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures::future::join_all;
    use parking_lot::Mutex;
    use tokio::{
        sync::{mpsc, oneshot},
        task::yield_now,
        time::sleep,
    };

    use super::*;

    const WRITE_TIME: Duration = Duration::from_millis(10);

    struct Writer {
        queue: mpsc::UnboundedSender<oneshot::Sender<()>>,
        group_sizes: Arc<Mutex<Vec<usize>>>,
    }

    impl Writer {
        fn start() -> Self {
            let (queue, items) = mpsc::unbounded_channel();
            let writer = Self { queue, group_sizes: Arc::default() };
            let sizes = writer.group_sizes.clone();
            tokio::spawn(write_in_groups(items, std::future::pending(), move |group| {
                sizes.lock().push(group.len());
                async {
                    sleep(WRITE_TIME).await;
                    // As on several threads, one caller is back before the next has its answer.
                    for reply in group {
                        reply.send(()).ok();
                        for _ in 0..4 {
                            yield_now().await;
                        }
                    }
                }
            }));
            writer
        }

        /// Writes one item, and returns how long that took.
        async fn write(&self) -> Duration {
            let (began, (reply, answer)) = (Instant::now(), oneshot::channel());
            self.queue.send(reply).unwrap();
            answer.await.unwrap();
            began.elapsed()
        }

        /// Each caller waits for its write before it sends its next item.
        async fn serve_callers(&self, callers: usize, items_each: usize) {
            let caller = |_| async {
                for _ in 0..items_each {
                    self.write().await;
                }
            };
            join_all((0..callers).map(caller)).await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn callers_that_come_back_one_by_one_stay_in_one_group() {
        let (writer, began) = (Writer::start(), Instant::now());
        writer.serve_callers(64, 20).await;
        assert_eq!(*writer.group_sizes.lock(), [64; 20]);
        assert_eq!(began.elapsed(), 20 * WRITE_TIME);
    }

    #[tokio::test(start_paused = true)]
    async fn a_lone_caller_never_waits() {
        let writer = Writer::start();
        for _ in 0..5 {
            assert_eq!(writer.write().await, WRITE_TIME);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_item_after_a_pause_does_not_wait() {
        let writer = Writer::start();
        writer.serve_callers(64, 3).await;
        sleep(2 * LONGEST_WAIT).await;
        assert_eq!([writer.write().await, writer.write().await], [WRITE_TIME; 2]);
    }

    #[tokio::test(start_paused = true)]
    async fn the_wait_for_callers_that_have_left_is_short_and_soon_stops() {
        let writer = Writer::start();
        writer.serve_callers(64, 3).await;
        for wait in [LONGEST_WAIT, LONGEST_WAIT, Duration::ZERO] {
            assert_eq!(writer.write().await, wait + WRITE_TIME);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn full_groups_get_more_writes_in_flight() {
        let (writer, began) = (Writer::start(), Instant::now());
        writer.serve_callers(FULL_WRITES_IN_FLIGHT * LARGEST_GROUP, 1).await;
        assert_eq!(*writer.group_sizes.lock(), [LARGEST_GROUP; FULL_WRITES_IN_FLIGHT]);
        assert_eq!(began.elapsed(), WRITE_TIME);
    }
}
