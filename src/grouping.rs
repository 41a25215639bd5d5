//! Group commit: what becomes ready while a write is in flight goes in the next one. Nothing
//! waits for a timer, so a lone item is written at once.

use tokio::{sync::mpsc, task::JoinSet};

/// A larger one is no cheaper for each document, and MongoDB runs a write on one core.
const LARGEST_GROUP: usize = 512;
/// One write is prepared while the other waits for the journal. More only makes groups smaller,
/// unless they are full.
const WRITES_IN_FLIGHT: usize = 2;
const FULL_WRITES_IN_FLIGHT: usize = 4;

/// Returns when the queue is closed, or `close` has resolved, and everything in it is written.
pub(crate) async fn write_in_groups<T, F>(
    mut queue: mpsc::UnboundedReceiver<T>,
    close: impl Future<Output = ()>,
    write: impl Fn(Vec<T>) -> F,
) where
    F: Future<Output = ()> + Send + 'static,
{
    let mut writes = JoinSet::new();
    tokio::pin!(close);
    loop {
        std::iter::from_fn(|| writes.try_join_next()).for_each(pass_on_panic);
        let most = |waiting| {
            if waiting < LARGEST_GROUP { WRITES_IN_FLIGHT } else { FULL_WRITES_IN_FLIGHT }
        };
        while writes.len() >= most(queue.len()) {
            writes.join_next().await.into_iter().for_each(pass_on_panic);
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

/// Whoever waits for the write would otherwise wait for ever.
fn pass_on_panic(write: Result<(), tokio::task::JoinError>) {
    if let Err(Ok(panic)) = write.map_err(|error| error.try_into_panic()) {
        std::panic::resume_unwind(panic);
    }
}
