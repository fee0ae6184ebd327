//! The only code that talks to Kubernetes.

mod connection;
mod cordon;
pub mod endpoint;
pub mod fleet;
mod follow;
mod kubeconfig;
pub mod kubelet;
mod node;
pub mod pods;
mod view;

pub use connection::{ClusterError, OwnNode};
pub use cordon::{Balancers, Cause};
pub use kubeconfig::{BOOTSTRAP_KUBECONFIG, KUBECONFIG, is_configured};
pub use kubelet::KUBELET_ENVIRONMENT;
pub use node::{Condition, Registration, Severity, Taint, Truth};
pub use view::View;
