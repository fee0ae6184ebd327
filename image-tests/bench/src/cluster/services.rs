//! What a job across nodes needs of its cluster: names, and storage that every node has.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::Bench;
use crate::process::{Daemon, ip};
use crate::tools::tool_set;

impl Bench {
    /// Starts CoreDNS, and returns the address for kubelet's `clusterDNS`.
    pub async fn dns(&self) -> Result<(Daemon, Ipv4Addr)> {
        let (address, bridge) = (self.site().address(10), &self.site().bridge);
        ip(&format!("address add {address}/24 dev {bridge}")).await?;
        let zones = "cluster.local in-addr.arpa";
        let config = format!(
            ".:53 {{\nbind {address}\nkubernetes {zones} {{\nkubeconfig admin.kubeconfig bench\n}}\n}}\n"
        );
        std::fs::write(self.folder().join("Corefile"), config)?;
        let command = Command::new(tool_set("dns").await?.join("bin/coredns"));
        Ok((self.spawn("coredns", &command)?, address))
    }

    /// Makes a claim that pods on any node can write to, and returns its folder on the host.
    pub async fn shared_claim(&self, name: &str) -> Result<PathBuf> {
        let (modes, size) = (["ReadWriteMany"], json!({"storage": "1Gi"}));
        let path = json!({"path": format!("/run/bench/volume/{name}")});
        for (kind, spec) in [
            (
                "PersistentVolume",
                json!({"accessModes": modes, "capacity": size, "hostPath": path}),
            ),
            (
                "PersistentVolumeClaim",
                json!({"accessModes": modes, "resources": {"requests": size}}),
            ),
        ] {
            let object =
                json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
            self.apply(&object.to_string()).await?;
        }
        let folder = self.folder().join("volume").join(name);
        std::fs::create_dir_all(&folder)?;
        Ok(folder)
    }
}
