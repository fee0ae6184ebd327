//! Gathers what a plan needs to know, and asks AWS only for what it must.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::OnceCell;
use url::Host;

use super::plan::{Disk, Facts, HOSTS};
use super::saved::{Learned, Saved};
use super::spec::{Membership, Spec};
use crate::aws::Aws;
use crate::aws::imds::{Identity, Imds};
use crate::aws::instance_types::{self, InstanceType};
use crate::host::system::{self, Machine};
use crate::host::{Root, boot, state};
use crate::kubelet::flags;
use crate::retry::{Transient, retry};

/// Long enough for hundreds of nodes to get through a throttled API.
const TIME_LIMIT: Duration = Duration::from_secs(600);
/// For an answer that the node can do without.
const SHORT_TIME_LIMIT: Duration = Duration::from_secs(15);

pub const CREDENTIAL_PROVIDER_VARIABLE: &str = "ECR_CREDENTIAL_PROVIDER_BIN_PATH";
const CREDENTIAL_PROVIDER: &str = "/etc/eks/image-credential-provider/ecr-credential-provider";

/// The metadata service, whose identity document is read at most once.
pub struct Instance {
    pub imds: Imds,
    identity: OnceCell<Identity>,
}

impl Instance {
    pub fn from_env() -> Result<Self> {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let imds = Imds::from_variables(|name| {
            // bootstrap.sh's own variable, which has no scheme.
            let legacy =
                variable("IMDS_ENDPOINT").filter(|_| name == "AWS_EC2_METADATA_SERVICE_ENDPOINT");
            variable(name)
                .or(legacy.map(|host| format!("http://{}", host.trim_start_matches("http://"))))
        })?;
        Ok(Self {
            imds,
            identity: OnceCell::new(),
        })
    }

    pub async fn identity(&self) -> Result<&Identity> {
        Ok(self
            .identity
            .get_or_try_init(|| self.imds.identity())
            .await?)
    }

    /// The saved inputs, unless they came with the disk from another instance.
    pub async fn saved(&self, root: &Root) -> Result<Option<Saved>> {
        let saved: Saved = state::recall(root);
        if saved.instance_id.is_empty() {
            return Ok(None);
        }
        let ours = saved.instance_id == self.identity().await?.instance_id;
        if !ours {
            tracing::info!(
                saved_by = saved.instance_id,
                "ignoring the inputs that another instance saved"
            );
        }
        Ok(ours.then_some(saved))
    }

    async fn of_primary_interface(&self, item: &str) -> Result<Option<String>> {
        let mac = self.imds.require("meta-data/mac").await?;
        Ok(self
            .imds
            .text(&format!("meta-data/network/interfaces/macs/{mac}/{item}"))
            .await?)
    }

    async fn address(&self, ipv6: bool) -> Result<IpAddr> {
        let (addresses, missing) = match ipv6 {
            true => (
                self.of_primary_interface("ipv6s").await?,
                "the cluster uses IPv6, but the instance has no IPv6 address; give the launch template one",
            ),
            false => (
                self.imds.text("meta-data/local-ipv4").await?,
                "the cluster uses IPv4, but the instance has no IPv4 address; launch it in a subnet with IPv4",
            ),
        };
        let first =
            addresses.and_then(|addresses| addresses.split_whitespace().next()?.parse().ok());
        first.context(missing)
    }

    /// EKS picks its default service range so that it avoids the VPC's.
    async fn default_dns(&self) -> Result<IpAddr> {
        let ranges = self.of_primary_interface("vpc-ipv4-cidr-blocks").await?;
        let ranges = ranges.context(
            "cannot tell the cluster's DNS address without the VPC's ranges; give --dns-cluster-ip",
        )?;
        Ok(
            match ranges
                .split_whitespace()
                .any(|range| range.starts_with("10."))
            {
                true => Ipv4Addr::new(172, 20, 0, 10).into(),
                false => Ipv4Addr::new(10, 100, 0, 10).into(),
            },
        )
    }
}

/// `resuming` reuses what was learned before. The second result is what to remember.
pub async fn gather(
    root: &Root,
    spec: &Spec,
    instance: &Instance,
    resuming: bool,
) -> Result<(Facts, Learned)> {
    let machine = Machine::read(root).await?;
    let identity = instance.identity().await?;
    let mut asker = Asker {
        spec,
        instance,
        identity,
        aws: OnceCell::new(),
        learned: instance.saved(root).await?.unwrap_or_default().learned,
        resuming,
    };
    let mut membership = asker.membership().await?;
    if membership.dns.is_empty() {
        membership.dns.push(instance.default_dns().await?);
    }
    let credential_provider = std::env::var(CREDENTIAL_PROVIDER_VARIABLE).unwrap_or_default();
    let credential_provider = Some(credential_provider).filter(|path| path.starts_with('/'));
    let credential_provider = credential_provider.unwrap_or(CREDENTIAL_PROVIDER.into());
    if root.is_live() && !root.exists(&credential_provider) {
        tracing::warn!(
            path = credential_provider,
            "kubelet will not start without the ECR credential provider"
        );
    }
    let facts = Facts {
        node_ip: instance.address(membership.ipv6).await?,
        node_name: asker.node_name(boot::id(root)).await?,
        instance_type: asker.instance_type().await,
        api_addresses: api_addresses(root, &membership).await?,
        disk: Disk::read(root, spec)?,
        identity: identity.clone(),
        credential_provider,
        machine,
        membership,
    };
    Ok((facts, asker.learned))
}

struct Asker<'a> {
    spec: &'a Spec,
    instance: &'a Instance,
    identity: &'a Identity,
    aws: OnceCell<Aws>,
    learned: Learned,
    resuming: bool,
}

impl Asker<'_> {
    async fn aws(&self) -> &Aws {
        let connect = || Aws::new(&self.identity.region, &self.instance.imds);
        self.aws.get_or_init(connect).await
    }

    async fn membership(&mut self) -> Result<Membership> {
        let cluster = &self.spec.cluster;
        if !cluster.needs_describing() {
            return cluster.membership();
        }
        let answer = match self.learned.clusters.get(&cluster.name) {
            Some(answer) if self.resuming => answer.clone(),
            _ => {
                let (aws, time_limit) = (
                    self.aws().await,
                    self.spec.time_limits.cluster.unwrap_or(TIME_LIMIT),
                );
                let answer = retry(time_limit, || aws.describe_cluster(&cluster.name)).await;
                answer.context(match cluster.is_from_tags {
                    true => "cannot look up the cluster of this managed node group, which EKS does not put into the user data of a custom AMI; a complete NodeConfig would avoid the call",
                    false => "cannot look the cluster up, which --apiserver-endpoint with --b64-cluster-ca would avoid",
                })?
            }
        };
        let membership = cluster.described(&answer)?.membership();
        self.learned.clusters = [(cluster.name.clone(), answer)].into();
        membership
    }

    /// EKS's authenticator goes by EC2's name for the instance. The host name
    /// and the metadata service give another under a custom DHCP domain.
    async fn node_name(&mut self, boot_id: Option<String>) -> Result<String> {
        let chosen = flags::last(&self.spec.kubelet.flags, "hostname-override");
        if let Some(name) = chosen {
            return Ok(name.trim().to_lowercase());
        }
        if self.spec.kubelet.name_is_instance_id {
            return Ok(self.identity.instance_id.clone());
        }
        let known = self.learned.private_dns_name.clone();
        if let Some(name) = known
            .as_ref()
            .filter(|_| boot_id.is_some() && self.learned.boot_id == boot_id)
        {
            return Ok(name.clone());
        }
        let aws = self.aws().await;
        let ask = |time_limit| {
            retry(time_limit, || {
                aws.private_dns_name(&self.identity.instance_id)
            })
        };
        let name = match known {
            None => ask(self.spec.time_limits.node_name.unwrap_or(TIME_LIMIT))
                .await
                .context("cannot learn the node's name")?,
            Some(known) => {
                match tokio::time::timeout(SHORT_TIME_LIMIT, ask(SHORT_TIME_LIMIT / 3)).await {
                    Ok(Ok(name)) if name != known => {
                        tracing::warn!(
                            old = known,
                            new = name,
                            "EC2's name for this instance has changed, so it joins as a new Node; \
                         the InstanceIdNodeName feature gate gives a name that never changes"
                        );
                        name
                    }
                    Ok(Ok(name)) => name,
                    _ => {
                        tracing::warn!(
                            name = known,
                            "EC2 does not answer; keeping the node's earlier name"
                        );
                        known
                    }
                }
            }
        };
        self.learned.private_dns_name = Some(name.clone());
        self.learned.boot_id = boot_id;
        Ok(name)
    }

    async fn instance_type(&mut self) -> Option<InstanceType> {
        let name = &self.identity.instance_type;
        let known =
            instance_types::lookup(name).or_else(|| self.learned.instance_types.get(name).cloned());
        if known.is_some() {
            return known;
        }
        let aws = self.aws().await;
        let answer = retry(SHORT_TIME_LIMIT, || aws.instance_type(name)).await;
        let described = answer.inspect_err(|error| {
            tracing::warn!(instance_type = name, %error, "unknown instance type; using kubelet's default of 110 pods");
        });
        let described = described.ok()?;
        self.learned
            .instance_types
            .insert(name.clone(), described.clone());
        Some(described)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct Unresolved(anyhow::Error);

impl Transient for Unresolved {
    fn is_transient(&self) -> bool {
        true
    }
}

/// An Outpost must reach its control plane while the region, and so DNS, is cut off.
async fn api_addresses(root: &Root, membership: &Membership) -> Result<Vec<IpAddr>> {
    let Some(Host::Domain(host)) = membership
        .endpoint
        .host()
        .filter(|_| membership.local_outpost)
    else {
        return Ok(Vec::new());
    };
    let hosts = root.read_text(HOSTS)?.unwrap_or_default();
    let entry = |line: &str| {
        let mut words = line.split_whitespace();
        words
            .next()?
            .parse()
            .ok()
            .filter(|_| words.any(|name| name == host))
    };
    // A lookup on the node would find these same entries first.
    let pinned: Vec<IpAddr> = hosts.lines().filter_map(entry).collect();
    if !pinned.is_empty() {
        return Ok(pinned);
    }
    let found = retry(SHORT_TIME_LIMIT, || async {
        system::resolve(host).await.map_err(Unresolved)
    });
    found
        .await
        .with_context(|| format!("cannot look up {host}, the local cluster's endpoint"))
}
