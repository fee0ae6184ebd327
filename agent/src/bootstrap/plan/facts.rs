//! What a plan needs to know of the instance and its disk, as plain data.

use std::net::IpAddr;

use super::containerd::Imports;
use crate::aws::imds::Identity;
use crate::aws::instance_types::InstanceType;
use crate::bootstrap::saved::Written;
use crate::bootstrap::spec::Membership;
use crate::host::system::Machine;

pub struct Facts {
    pub identity: Identity,
    pub machine: Machine,
    pub membership: Membership,
    pub node_name: String,
    pub node_ip: IpAddr,
    /// `None` for a type that neither the table nor EC2 described.
    pub instance_type: Option<InstanceType>,
    /// The API server's addresses, on an Outpost.
    pub api_addresses: Vec<IpAddr>,
    pub credential_provider: String,
    pub disk: Disk,
}

/// What earlier runs and the user's scripts have left.
#[derive(Default)]
pub struct Disk {
    pub written: Written,
    pub legacy_config: Option<String>,
    pub hosts: String,
    pub foreign_kubelet_drop_ins: bool,
    pub containerd_config: Option<String>,
    pub imports: Imports,
    /// Whether containerd's usual folders describe any registry.
    pub has_registry_hosts: bool,
}
