//! Leader election on a Lease.
//!
//! No two clocks are compared. A standby takes the Lease once it has seen no change to it for its whole
//! duration, and the leader gives up well before that, counting from when its last renewal was sent.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::cluster::ApiError;

const LEASE: &str = "pulse-operator";
/// These three are the defaults of Kubernetes' own controllers.
const DURATION: Duration = Duration::from_secs(15);
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);
/// Leaves time for another try before the deadline.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Election {
    api: Api<Lease>,
    identity: String,
    /// The Lease as it was last read, and since when it has been so.
    seen: Option<(LeaseSpec, Instant)>,
    renewed: Instant,
}

impl Election {
    pub fn new(client: Client, namespace: &str, identity: String) -> Self {
        Self {
            api: Api::namespaced(client, namespace),
            identity,
            seen: None,
            renewed: Instant::now(),
        }
    }

    /// Returns once this process leads. `reached` is called whenever the Lease could be read.
    pub async fn win(&mut self, reached: impl Fn()) {
        loop {
            match self.try_to_hold().await {
                Ok(true) => return reached(),
                Ok(false) => reached(),
                Err(error) if error.code() == Some(409) => {}
                Err(error) => tracing::warn!(%error, "cannot take part in leader election"),
            }
            sleep(RETRY).await;
        }
    }

    /// Renews the Lease, and returns once this process must stop acting.
    pub async fn lose(&mut self) {
        let mut next_try = self.renewed + RETRY;
        loop {
            let deadline = self.renewed + RENEW_DEADLINE;
            let renewal = async {
                // Counted from the start of a try, so that one that timed out is repeated at once.
                sleep_until(next_try).await;
                next_try = Instant::now() + RETRY;
                self.try_to_hold().await
            };
            match timeout_at(deadline, renewal).await {
                Ok(Ok(true)) => {}
                Ok(Err(error)) => tracing::warn!(%error, "cannot renew the leader's Lease"),
                Ok(Ok(false)) | Err(_) => return,
            }
        }
    }

    /// Lets a standby take over at once. If this fails, the Lease expires by itself.
    pub async fn resign(&self) -> Result<(), ApiError> {
        let mut lease = promptly(self.api.get(LEASE)).await?;
        let spec = lease.spec.get_or_insert_default();
        if spec.holder_identity.take().as_ref() == Some(&self.identity) {
            promptly(self.api.replace(LEASE, &PostParams::default(), &lease)).await?;
        }
        Ok(())
    }

    async fn try_to_hold(&mut self) -> Result<bool, ApiError> {
        let started = Instant::now();
        let existing = promptly(self.api.get_opt(LEASE)).await?;
        let exists = existing.is_some();
        let metadata = ObjectMeta { name: Some(LEASE.into()), ..ObjectMeta::default() };
        let mut lease = existing.unwrap_or(Lease { metadata, spec: None });
        let spec = lease.spec.get_or_insert_default();

        self.seen.take_if(|(seen, _)| seen != spec);
        let unchanged_for =
            self.seen.get_or_insert_with(|| (spec.clone(), Instant::now())).1.elapsed();
        let now = MicroTime(Timestamp::now());
        match spec.holder_identity.as_deref() {
            Some(holder) if holder == self.identity => {}
            Some(holder) if !holder.is_empty() && unchanged_for < DURATION => return Ok(false),
            _ => {
                spec.holder_identity = Some(self.identity.clone());
                spec.acquire_time = Some(now.clone());
                spec.lease_transitions =
                    Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
            }
        }
        spec.renew_time = Some(now);
        spec.lease_duration_seconds = Some(DURATION.as_secs() as i32);

        // The resource version that was read makes this a compare-and-set.
        if exists {
            promptly(self.api.replace(LEASE, &PostParams::default(), &lease)).await?;
        } else {
            promptly(self.api.create(&PostParams::default(), &lease)).await?;
        }
        self.renewed = started;
        Ok(true)
    }
}

async fn promptly<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    let late = |_| ApiError::Unreachable(format!("no answer in {} s", CALL_TIMEOUT.as_secs()));
    Ok(timeout(CALL_TIMEOUT, call).await.map_err(late)??)
}
