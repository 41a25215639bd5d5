use std::{fmt::Display, time::Duration};

use tokio::time::{Instant, sleep};

/// Only a failing test waits this long, so it allows for a heavily loaded machine.
pub const PATIENCE: Duration = Duration::from_mins(3);

/// Polls until `probe` returns `Ok`. A time-out shows its last `Err`: say there what you saw.
pub async fn eventually<T, E: Display>(
    what: &str,
    mut probe: impl AsyncFnMut() -> Result<T, E>,
) -> T {
    let shorter = std::env::var("TEST_PATIENCE_SECONDS").map(|it| it.parse().expect("a number"));
    let deadline = Instant::now() + shorter.map_or(PATIENCE, Duration::from_secs);
    let mut pause = Duration::from_millis(100);
    loop {
        match probe().await {
            Ok(value) => return value,
            Err(seen) => {
                assert!(Instant::now() < deadline, "timed out waiting for {what}; last saw: {seen}")
            }
        }
        sleep(pause).await;
        // Most probes start kubectl, which takes CPU from the pods that they wait for.
        pause = (pause * 2).min(Duration::from_secs(1));
    }
}
