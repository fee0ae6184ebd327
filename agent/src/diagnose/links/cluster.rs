//! The way to the API server, and who the node is there.

use jiff::Timestamp;

use super::{Examiner, Finding, broken, holds};
use crate::cluster::Cluster;
use crate::cluster::endpoint::Endpoint;
use crate::host::system;
use crate::kubelet;

/// AWS refuses a signature that is five minutes off.
const SKEW_LIMIT: i64 = 300;

impl Examiner {
    fn direct(&self) -> Result<&Endpoint, Finding> {
        let endpoint = self.endpoint.as_ref();
        let endpoint = endpoint.ok_or(Finding::Skipped(String::new()))?;
        match &endpoint.proxy {
            Some(proxy) => Err(Finding::Skipped(format!("left to the proxy {proxy}"))),
            None => Ok(endpoint),
        }
    }

    pub(super) async fn dns(&self) -> Finding {
        let host = match self.direct() {
            Ok(endpoint) => &endpoint.host,
            Err(skipped) => return skipped,
        };
        match system::resolve(host).await {
            Ok(addresses) => holds(
                addresses
                    .iter()
                    .map(ToString::to_string)
                    .collect::<Vec<_>>()
                    .join(", "),
            ),
            Err(error) => broken(
                format!("cannot resolve {host}: {error:#}"),
                "Check the endpoint's spelling. A private endpoint needs the VPC's DNS support and hostnames, and Amazon's resolver.",
            ),
        }
    }

    pub(super) async fn route(&self) -> Finding {
        let endpoint = match self.direct() {
            Ok(endpoint) => endpoint,
            Err(skipped) => return skipped,
        };
        match endpoint.connect().await {
            Ok(()) => holds(format!("port {} is open", endpoint.port)),
            Err(error) => broken(
                format!(
                    "cannot connect to {} on port {}: {error:#}",
                    endpoint.host, endpoint.port
                ),
                "Give the node the cluster's security group. For a public endpoint, check the NAT route and the allowed CIDRs.",
            ),
        }
    }

    pub(super) async fn ca(&mut self) -> Finding {
        let Some(endpoint) = &self.endpoint else {
            return Finding::Skipped(String::new());
        };
        match endpoint
            .greet()
            .await
            .map_err(|error| error.root_cause().to_string())
        {
            Ok(time) => {
                self.server_time = Ok(time);
                holds("it signed the server's certificate")
            }
            Err(error) if error.contains("not valid yet") || error.contains("expired") => {
                self.server_time = Err(error);
                Finding::Skipped("the certificate's dates do not fit the clock".into())
            }
            Err(error) if error.contains("certificate") => broken(
                error,
                "Take the CA and the endpoint from the same cluster: `aws eks describe-cluster`.",
            ),
            Err(error) => match &endpoint.proxy {
                Some(proxy) => broken(
                    format!("no TLS connection through the proxy {proxy}: {error}"),
                    format!(
                        "Check the proxy's address and password, or add {} to kubelet's NO_PROXY.",
                        endpoint.host
                    ),
                ),
                None => broken(
                    format!("no TLS connection: {error}"),
                    "See what stands between the node and the endpoint, such as a proxy or a firewall.",
                ),
            },
        }
    }

    pub(super) fn clock(&self) -> Finding {
        let remedy = "Set the clock; see `chronyc tracking`.";
        match self
            .server_time
            .as_ref()
            .map(|time| time.map(|time| Timestamp::now().duration_since(time).as_secs().abs()))
        {
            Err(error) => broken(error, remedy),
            Ok(None) => Finding::Skipped("the server gave no time".into()),
            Ok(Some(skew)) if skew >= SKEW_LIMIT => {
                broken(format!("it is {skew} s away from the API server's"), remedy)
            }
            Ok(Some(skew)) => holds(format!("{skew} s away from the API server's")),
        }
    }

    pub(super) async fn authentication(&mut self) -> Finding {
        match self.node.user().await {
            Ok(user) => {
                self.user = user;
                holds(&self.user)
            }
            Err(error) if error.code() == Some(401) => broken(
                "the cluster does not accept the node's token",
                "Give the node's role an EC2_LINUX access entry, or map it in aws-auth, and check the cluster's name.",
            ),
            Err(error) => broken(
                error,
                "Run the kubeconfig's `gpu-node-agent token` command by hand to see more.",
            ),
        }
    }

    pub(super) async fn node_name(&self) -> Finding {
        let name = match kubelet::name(&self.root) {
            Some(name) => Ok(name),
            None => self.node.name().await,
        };
        match name {
            Ok(name) if self.user.strip_prefix("system:node:") == Some(&name) => holds(name),
            Ok(name) => broken(
                format!(
                    "kubelet is named {name}, but the cluster takes it for {}",
                    self.user
                ),
                "Use an EC2_LINUX access entry with private DNS names, or an EC2 one with the InstanceIdNodeName gate, and no --hostname-override of your own.",
            ),
            Err(error) => Finding::Unknown(error.to_string()),
        }
    }
}
