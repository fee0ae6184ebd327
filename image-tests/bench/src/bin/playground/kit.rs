//! What the manual takes for granted: the RPM, two images, and commands on the PATH.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use anyhow::Result;
use bench::{BUSYBOX, Bench, Image, Node, agent_binary, repository, run, tool_set};
use serde_json::json;
use tokio::process::Command;

const CONTROLLER: &str = "localhost/gpu-node-agent:playground";
const TRAINING: &str = "localhost/training:playground";

pub const WELCOME: &str = "
This shell has a real Kubernetes cluster with no nodes yet, and no route out. Besides kubectl
and gpu-node-agent, it has a stand-in for EC2:

  instance launch [--stock] [USER_DATA_FILE]   boot a node, and print its name
  instance shell NODE [COMMAND...]             work on it as root
  instance spot NODE                           give it a spot notice
  instance xid NODE 79                         break its GPU
  instance terminate NODE

$USER_DATA is a file with this cluster's NodeConfig. Every node has the images $CONTROLLER_IMAGE
and $TRAINING_IMAGE, and the claim `checkpoints` exists. `exit` removes everything.
";

pub struct Kit {
    /// Nodes see it as `/run/bench/lent/kit`.
    folder: PathBuf,
    frameworks: PathBuf,
}

impl Kit {
    pub async fn pack(bench: &Bench) -> Result<Self> {
        let kit = Self {
            folder: bench.folder().join("kit"),
            frameworks: tool_set("training").await?,
        };
        let (bin, binary) = (kit.folder.join("bin"), kit.binary());
        fs::create_dir_all(&bin)?;
        let mut strip = Command::new("strip");
        strip.arg(agent_binary()?).arg("-o").arg(&binary);
        run(&mut strip, b"").await?.stdout_if_ok()?;
        let mut package = Command::new(repository().join("packer/package/build-rpm"));
        package.arg(&binary).arg(&kit.folder);
        run(&mut package, b"").await?.stdout_if_ok()?;

        let path = "/usr/bin/gpu-node-agent";
        let config = json!({"Entrypoint": [path], "User": "65532:65532"});
        let launcher = "#!/bin/sh\nexec \"$FRAMEWORKS/bin/torchrun\" \"$@\"\n";
        let images = [
            Image::new(CONTROLLER, config).program(&binary, path)?,
            Image::training(TRAINING, &kit.frameworks, launcher)?,
        ];
        fs::write(kit.folder.join("images.tar"), Image::archive(&images)?)?;
        fs::write(kit.user_data(), bench.node_config())?;
        let kubectl = tool_set("kubernetes").await?.join("bin/kubectl");
        symlink(kubectl, bin.join("kubectl"))?;
        symlink(std::env::current_exe()?, bin.join("instance"))?;
        Ok(kit)
    }

    pub fn user_data(&self) -> PathBuf {
        self.folder.join("node-config.yaml")
    }

    fn binary(&self) -> PathBuf {
        self.folder.join("bin/gpu-node-agent")
    }

    pub fn shell(&self, bench: &Bench) -> Command {
        let rest = std::env::var("PATH").unwrap_or_default();
        let mut shell = Command::new("bash");
        shell
            .arg("--norc")
            .env("PATH", format!("{}/bin:{rest}", self.folder.display()))
            .env("PS1", "playground$ ")
            .env("HISTFILE", "")
            .env("KUBECONFIG", bench.admin_kubeconfig())
            .env("KUBECACHEDIR", bench.folder().join("kubectl"))
            .env("USER_DATA", self.user_data())
            .env("CONTROLLER_IMAGE", CONTROLLER)
            .env("TRAINING_IMAGE", TRAINING);
        shell
    }

    pub fn equip(&self, node: &Node, stock: bool) -> Result<()> {
        node.lend("kit", &self.folder)?;
        node.lend("frameworks", &self.frameworks)?;
        let images = "ExecStartPost=/usr/bin/ctr -n k8s.io images";
        node.place(
            "/etc/systemd/system/containerd.service.d/playground.conf",
            format!(
                "[Service]\n{images} import /run/bench/lent/kit/images.tar\n\
                 {images} tag --force {BUSYBOX} docker.io/library/busybox:1.37\n"
            ),
        )?;
        // sudo would drop the variables that name the stand-ins.
        let keep = "Defaults env_file=/etc/environment\n";
        node.place("/etc/sudoers.d/playground", keep)?;
        node.place("/usr/local/bin/rpm", include_str!("rpm"))?;
        if stock {
            node.place("/usr/bin/nodeadm", include_str!("nodeadm"))?;
            node.bake("ln -s /run/bench/lent/kit/*.rpm /root/")?;
        } else {
            // On the AMI, the RPM brings it.
            node.bake("mkdir -p /etc/gpu-node-agent/config.d")?;
        }
        Ok(())
    }
}
