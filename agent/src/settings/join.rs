//! Settings for joining the cluster.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bootstrap {
    /// The VPC CNI gives each interface /28 prefixes instead of single addresses.
    pub prefix_delegation: bool,
    /// The VPC CNI keeps pods off the primary interface.
    pub custom_networking: bool,
    /// Reserves memory for the user's own `maxPods`. Off, because Karpenter
    /// predicts a node's allocatable memory from the computed one.
    pub reserve_for_max_pods: bool,
}
