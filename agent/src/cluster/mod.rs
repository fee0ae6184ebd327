//! The only code that talks to Kubernetes.
//!
//! On a node it has kubelet's identity, whose limits shape it. A node may not:
//!
//! - add or remove a taint, so it cordons, and lists the causes in an annotation;
//! - patch its pods, so it annotates them through their `status` subresource;
//! - read DaemonSets or disruption budgets, so it goes by owner references, and learns of a budget
//!   from a refused eviction;
//! - get a pod that is gone (403, not 404), so it confirms by listing its own pods, by UID.

mod api;
pub mod brake;
mod condition;
mod connection;
mod cordon;
mod edit;
pub mod endpoint;
mod error;
pub mod events;
mod every_node;
pub mod fleet;
mod follow;
mod gang_order;
mod kubeconfig;
mod node;
mod node_view;
mod notes;
mod object;
mod pod;
mod pod_events;
mod pod_fields;
mod pod_writes;
pub mod request;
mod resource_slices;
mod server;

pub use api::{Cluster, PodList};
pub use condition::{Condition, ConditionStatus};
pub use connection::OwnNode;
pub use cordon::{Balancers, Cause, Cordon, CordonChange};
pub use error::ClusterError;
pub use every_node::NamedNode;
pub use follow::Change;
pub use gang_order::GangOrder;
pub use kubeconfig::{BOOTSTRAP_KUBECONFIG, KUBECONFIG, is_configured};
pub use node::Registration;
pub use node_view::{NodeView, VERSION_LABEL};
pub use notes::{Note, Notes, Swap, Trouble};
pub use pod::{Disruption, LabelledPod, Pod};
pub use pod_events::{Owner, withdrawal};
pub use pod_writes::{Edit, Mark, PodId, PodUpdate};
pub use resource_slices::{DeviceUuids, ResourceSlices};
