//! What a subscription and a pool have in common.

use kube::CustomResourceExt;

use super::{PulseSubscription, PulseWorkerPool, Requests, Status};

/// A kind of resource that the operator rolls out workers for.
pub trait PulseResource: kube::Resource<DynamicType = ()> + CustomResourceExt + Sized {
    /// The label that names such a resource on its pods and Deployments.
    const LABEL: &str;
    /// Follows its name in the names of its Deployments. No suffix ends another, with or without
    /// `-canary`, so two resources never ask for one name.
    const SUFFIX: &str;

    fn status(&self) -> Option<&Status>;

    /// Whether the status describes the latest spec.
    fn is_observed(&self) -> bool {
        self.status().map(|status| status.observed_generation) == self.meta().generation
    }

    fn requests(&self) -> Requests {
        Requests::on(self)
    }
}

impl PulseResource for PulseSubscription {
    const LABEL: &str = "pulse-operator.dev/subscription";
    const SUFFIX: &str = "pulse";

    fn status(&self) -> Option<&Status> {
        self.status.as_ref()
    }
}

impl PulseResource for PulseWorkerPool {
    const LABEL: &str = "pulse-operator.dev/pool";
    const SUFFIX: &str = "pulse-pool";

    fn status(&self) -> Option<&Status> {
        self.status.as_ref()
    }
}
