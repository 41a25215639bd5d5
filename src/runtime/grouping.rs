//! Group commit: what becomes ready while a write is in flight goes in the next one. Nothing
//! waits for a timer, so a lone item is written at once.

use tokio::{sync::mpsc, task::JoinSet};

const LARGEST_GROUP: usize = 1024;
/// One write is prepared while the other waits for the journal. More only makes groups smaller.
const WRITES_IN_FLIGHT: usize = 2;

/// Returns when the queue is closed, or `close` has resolved, and everything in it is written.
pub(super) async fn write_in_groups<T, F>(
    mut queue: mpsc::UnboundedReceiver<T>,
    close: impl Future<Output = ()>,
    write: impl Fn(Vec<T>) -> F,
) where
    F: Future<Output = ()> + Send + 'static,
{
    let mut writes = JoinSet::new();
    tokio::pin!(close);
    loop {
        while writes.try_join_next().is_some() {}
        if writes.len() == WRITES_IN_FLIGHT {
            writes.join_next().await;
        }
        let mut group = Vec::new();
        tokio::select! {
            () = &mut close, if !queue.is_closed() => queue.close(),
            count = queue.recv_many(&mut group, LARGEST_GROUP) => match count {
                0 => break,
                _ => drop(writes.spawn(write(group))),
            },
        }
    }
    while writes.join_next().await.is_some() {}
}
