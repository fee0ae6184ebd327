//! What EKS knows about a cluster and its node groups.

use aws_sdk_eks::types::{ClusterStatus, IpFamily, TaintEffect};
use serde::{Deserialize, Serialize};

use super::{ApiError, Aws};

const DESCRIBE: &str = "eks:DescribeCluster";
const DESCRIBE_GROUP: &str = "eks:DescribeNodegroup";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description {
    pub endpoint: String,
    /// Base64 of PEM.
    pub certificate_authority: String,
    pub ipv6: bool,
    pub service_ipv4_cidr: Option<String>,
    pub service_ipv6_cidr: Option<String>,
    /// Whether the control plane itself runs on an Outpost.
    pub local_outpost: bool,
    pub id: Option<String>,
}

impl Aws {
    /// A cluster that is still being created gives a transient error. One that
    /// is being updated takes nodes, so that is not waited for.
    pub async fn describe_cluster(&self, name: &str) -> Result<Description, ApiError> {
        let answer = aws_sdk_eks::Client::new(&self.config)
            .describe_cluster()
            .name(name)
            .send()
            .await
            .map_err(|error| ApiError::from_sdk(DESCRIBE, error))?;
        let unready = |state: &str| ApiError::not_yet(DESCRIBE, format!("{name} is {state}"));
        let cluster = answer.cluster().ok_or_else(|| unready("not described"))?;
        match cluster.status() {
            Some(status @ (ClusterStatus::Creating | ClusterStatus::Pending)) => {
                return Err(unready(status.as_str()));
            }
            Some(status @ (ClusterStatus::Deleting | ClusterStatus::Failed)) => {
                return Err(ApiError {
                    transient: false,
                    ..unready(status.as_str())
                });
            }
            _ => {}
        }
        let text = |value: Option<&str>| value.filter(|text| !text.is_empty()).map(str::to_owned);
        let authority = cluster.certificate_authority().and_then(|ca| ca.data());
        let network = cluster.kubernetes_network_config();
        Ok(Description {
            endpoint: text(cluster.endpoint()).ok_or_else(|| unready("without an endpoint"))?,
            certificate_authority: text(authority).ok_or_else(|| unready("without a CA"))?,
            ipv6: network.and_then(|network| network.ip_family()) == Some(&IpFamily::Ipv6),
            service_ipv4_cidr: text(network.and_then(|network| network.service_ipv4_cidr())),
            service_ipv6_cidr: text(network.and_then(|network| network.service_ipv6_cidr())),
            local_outpost: cluster
                .outpost_config()
                .is_some_and(|outpost| !outpost.outpost_arns().is_empty()),
            id: text(cluster.id()),
        })
    }
}

/// What a managed node group gives its nodes, as in kubelet's flags.
pub struct NodeGroup {
    pub labels: Vec<String>,
    pub taints: Vec<String>,
}

impl Aws {
    pub async fn describe_node_group(
        &self,
        cluster: &str,
        name: &str,
    ) -> Result<NodeGroup, ApiError> {
        let answer = aws_sdk_eks::Client::new(&self.config)
            .describe_nodegroup()
            .cluster_name(cluster)
            .nodegroup_name(name)
            .send()
            .await
            .map_err(|error| ApiError::from_sdk(DESCRIBE_GROUP, error))?;
        let group = answer.nodegroup();
        let group = group.ok_or_else(|| ApiError {
            transient: false,
            ..ApiError::not_yet(DESCRIBE_GROUP, format!("{name} is not described"))
        })?;
        let labels = group.labels().into_iter().flatten();
        let mut labels: Vec<_> = labels
            .map(|(key, value)| format!("{key}={value}"))
            .collect();
        labels.sort();
        let taints = group.taints().iter().filter_map(|taint| {
            let effect = match taint.effect()? {
                TaintEffect::NoSchedule => "NoSchedule",
                TaintEffect::PreferNoSchedule => "PreferNoSchedule",
                TaintEffect::NoExecute => "NoExecute",
                other => other.as_str(),
            };
            let value = taint.value().unwrap_or_default();
            Some(format!("{}={value}:{effect}", taint.key()?))
        });
        Ok(NodeGroup {
            labels,
            taints: taints.collect(),
        })
    }
}
