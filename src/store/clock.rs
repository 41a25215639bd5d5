//! The server's clock, carried forward on this process's monotonic one.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use bson::{DateTime, Document, doc};
use parking_lot::Mutex;

use super::{Result, link::Link};

/// Follows a new primary, or a clock that was set, well within a lock's lifetime.
const REFRESH: Duration = Duration::from_secs(20);
/// A slower answer says too little about when the server read its clock.
const LONGEST_USEFUL_TRIP: Duration = Duration::from_secs(1);

pub(super) struct ServerClock(Mutex<Reading>);

#[derive(Clone, Copy)]
struct Reading {
    server_time: DateTime,
    at: Instant,
    trip: Duration,
}

impl ServerClock {
    /// Also returns the server's `hello`.
    pub(super) async fn start(link: &Arc<Link>) -> Result<(Arc<Self>, Document)> {
        let (reading, hello) = read(link).await?;
        let clock = Arc::new(Self(Mutex::new(reading)));
        tokio::spawn(refresh(Arc::downgrade(&clock), Arc::downgrade(link)));
        Ok((clock, hello))
    }

    pub(super) fn now(&self) -> DateTime {
        let reading = *self.0.lock();
        reading.server_time.saturating_add_duration(reading.at.elapsed())
    }
}

async fn read(link: &Arc<Link>) -> Result<(Reading, Document)> {
    let sent = Instant::now();
    let hello = link.call(|it| async move { it.run_command(doc! {"hello": 1}).await }).await?;
    let server_time = *hello.get_datetime("localTime")?;
    // Dated to the answer, so the estimate is never ahead and no lock is taken for expired early.
    Ok((Reading { server_time, at: Instant::now(), trip: sent.elapsed() }, hello))
}

async fn refresh(clock: Weak<ServerClock>, link: Weak<Link>) {
    loop {
        tokio::time::sleep(REFRESH).await;
        let Some((clock, link)) = clock.upgrade().zip(link.upgrade()) else { return };
        if let Ok((reading, _)) = read(&link).await {
            let mut current = clock.0.lock();
            if reading.trip <= LONGEST_USEFUL_TRIP.max(current.trip) {
                *current = reading;
            }
        }
    }
}
