//! What AWS and the machine report about one EC2 instance.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use sha2::{Digest, Sha256};

/// The content of a join case's `instance.json`.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Instance {
    pub instance_type: String,
    pub arch: String,
    pub vcpus: u32,
    #[serde(rename = "memoryGiB")]
    pub memory_gib: u64,
    pub nvidia_gpus: u32,
    pub default_card_enis: u32,
    pub ipv4_per_eni: u32,
    pub instance_id: String,
    pub region: String,
    pub availability_zone: String,
    pub services_domain: String,
    pub mac: String,
    pub local_ipv4: String,
    pub ipv6s: Vec<String>,
    pub vpc_ipv4_cidrs: Vec<String>,
    pub hostname: String,
    pub private_dns_name: String,
    pub kubelet_version: String,
    pub containerd_version: String,
    /// The `cluster` object that DescribeCluster returns; without it no cluster exists.
    #[serde(default)]
    pub describe_cluster: Option<serde_json::Value>,
    #[serde(default)]
    pub describe_instance_types_denied: bool,
    /// The `nodegroup` object that DescribeNodegroup returns; without it the call is denied.
    #[serde(default)]
    pub describe_nodegroup: Option<serde_json::Value>,
    #[serde(default)]
    pub tags: BTreeMap<String, String>,
    /// Host names and the addresses that they resolve to.
    #[serde(default)]
    pub dns: BTreeMap<String, Vec<String>>,
}

/// Invented role credentials, which only the stand-ins accept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
    pub access_key_id: String,
    pub secret_access_key: String,
    pub session_token: String,
}

impl Instance {
    pub const ACCOUNT_ID: &str = "111122223333";

    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(path)?)?);
        read().with_context(|| format!("reading {}", path.display()))
    }

    /// An instance in us-west-2a, of one of a few common GPU types.
    ///
    /// # Panics
    /// On any other type. Start from a similar one and change its fields.
    pub fn of_type(instance_type: &str) -> Self {
        let (vcpus, memory_gib, nvidia_gpus, default_card_enis, ipv4_per_eni) = match instance_type
        {
            "g4dn.xlarge" => (4, 16, 1, 3, 10),
            "g4dn.12xlarge" => (48, 192, 4, 8, 30),
            "g5.xlarge" => (4, 16, 1, 4, 15),
            "p4d.24xlarge" => (96, 1152, 8, 15, 50),
            "p5.48xlarge" => (192, 2048, 8, 2, 50),
            "m5.large" => (2, 8, 0, 3, 10),
            other => panic!("no preset for the instance type {other}"),
        };
        let name = "ip-10-20-3-17.us-west-2.compute.internal";
        Self {
            instance_type: instance_type.into(),
            arch: "x86_64".into(),
            vcpus,
            memory_gib,
            nvidia_gpus,
            default_card_enis,
            ipv4_per_eni,
            instance_id: "i-06db246f6fd3ca93c".into(),
            region: "us-west-2".into(),
            availability_zone: "us-west-2a".into(),
            services_domain: "amazonaws.com".into(),
            mac: "02:00:00:aa:bb:01".into(),
            local_ipv4: "10.20.3.17".into(),
            ipv6s: Vec::new(),
            vpc_ipv4_cidrs: vec!["10.20.0.0/16".into()],
            hostname: name.into(),
            private_dns_name: name.into(),
            kubelet_version: "v1.34.3-eks-0000000".into(),
            containerd_version: "2.2.4".into(),
            describe_cluster: None,
            describe_instance_types_denied: false,
            describe_nodegroup: None,
            tags: BTreeMap::new(),
            dns: BTreeMap::new(),
        }
    }

    /// Gives it the tags of an instance in a managed node group.
    pub fn join_node_group(&mut self, cluster: &str, group: &str) {
        let tags = [
            (
                "aws:autoscaling:groupName".into(),
                format!("eks-{group}-0a1b2c3d"),
            ),
            ("eks:cluster-name".into(), cluster.into()),
            ("eks:nodegroup-name".into(), group.into()),
            (format!("kubernetes.io/cluster/{cluster}"), "owned".into()),
        ];
        self.tags.extend(tags);
    }

    /// The role's credentials. They follow from the instance ID, so every stand-in agrees on them.
    pub fn credentials(&self) -> Credentials {
        let digest = hex::encode(Sha256::digest(&self.instance_id));
        Credentials {
            access_key_id: format!("STANDIN{}", digest[..13].to_uppercase()),
            secret_access_key: format!("stand-in/{}", &digest[13..44]),
            // Real ones hold these three characters, which signers must escape.
            session_token: format!("stand+in/{}==", &digest[44..]),
        }
    }

    /// Writes the version files and the kernel's CPU and memory facts below `root`.
    pub fn write_machine(&self, root: &Path) -> Result<()> {
        let kubelet = format!("Kubernetes {}", self.kubelet_version);
        let containerd = format!("containerd containerd.io {}", self.containerd_version);
        let cpus = format!("0-{}", self.vcpus - 1);
        let memory = format!("MemTotal: {} kB", self.memory_gib << 20);
        for (folder, name, line) in [
            ("etc/eks", "kubelet-version.txt", kubelet),
            ("etc/eks", "containerd-version.txt", containerd),
            ("sys/devices/system/cpu", "online", cpus),
            ("proc", "meminfo", memory),
        ] {
            std::fs::create_dir_all(root.join(folder))?;
            std::fs::write(root.join(folder).join(name), line + "\n")?;
        }
        Ok(())
    }

    pub fn partition(&self) -> &'static str {
        match &self.region {
            region if region.starts_with("cn-") => "aws-cn",
            region if region.starts_with("us-gov-") => "aws-us-gov",
            _ => "aws",
        }
    }
}

impl Default for Instance {
    fn default() -> Self {
        Self::of_type("g4dn.xlarge")
    }
}
