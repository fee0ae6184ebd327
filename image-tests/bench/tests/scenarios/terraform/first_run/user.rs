//! Someone with an AWS account, a home folder and a clone of their own.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bench::{Bench, Moto, Output, agent_binary, repository, run, tool_set};
use serde_json::json;
use stand_ins::{Aws, Instance, Reply};
use tokio::process::Command;

use super::ssm::Ssm;
use crate::terraform::account::{element, elements};
use crate::terraform::charts;
use crate::terraform::world::World;

pub const RPM: &str = "RPM=gpu-node-agent-0.1.0-1.x86_64.rpm";

const CLONED: &str = "Makefile first-run packer terraform/modules terraform/tools terraform/*.tf \
    terraform/examples image-tests/tools image-tests/gpu image-tests/isolate";

/// Neither Terraform nor kubectl could read these.
const OWN_FILES: [&str; 4] = [
    "clone/terraform/terraform.tfstate",
    "clone/terraform/terraform.tfvars",
    "clone/terraform/backend.tf",
    ".kube/config",
];

/// Packer launches, images and tags as ever. What it does on the builder has scenarios of its own.
const EMPTY_BUILD: &str = r#"
build {
  sources = ["source.amazon-ebs.node"]
  post-processor "manifest" {
    output = var.manifest
  }
}"#;

pub struct User {
    /// In front of moto.
    pub aws: Aws,
    pub ssm: Ssm,
    home: PathBuf,
    cache: PathBuf,
    pub world: World,
}

impl User {
    pub async fn new() -> Result<Self> {
        let world = World::start().await?;
        let aws = Aws::serve(world.bench.listener()?, &Instance::of_type("m5.large"));
        aws.forward_to(world.moto.url());
        aws.withhold("CreateImage", "TagSpecification.");
        let search =
            "Action=DescribeImages&Filter.1.Name=name&Filter.1.Value.1=al2023-ami-minimal-*-x86_64";
        let source = element(&world.account.query("ec2", search).await?, "imageId")?;
        aws.on("GetParameter", move |_| {
            Reply::json(&json!({"Parameter": {"Value": source}}))
        });
        let tools = tool_set("packer").await?;
        let user = Self {
            ssm: Ssm::answer_on(&aws),
            aws,
            home: world.bench.folder().join("home"),
            cache: tools.ancestors().nth(2).context("no cache")?.to_owned(),
            world,
        };
        user.set_quota(4);
        user.make_clone().await?;
        Ok(user)
    }

    async fn make_clone(&self) -> Result<()> {
        let clone = self.home.join("clone");
        fs::create_dir_all(&clone)?;
        let mut copy = Command::new("sh");
        copy.args(["-c", &format!("cp --recursive --parents {CLONED} \"$0\"")]);
        run(copy.arg(&clone).current_dir(repository()), b"")
            .await?
            .stdout_if_ok()?;
        charts::redirect(&clone.join("terraform"))?;
        self.write(&format!("clone/{}", RPM.trim_start_matches("RPM=")), "")?;
        for path in OWN_FILES {
            self.write(path, "{ mine")?;
        }

        let template = fs::read_to_string(clone.join("packer/ami.pkr.hcl"))?;
        let (source, _) = template.split_once("\nbuild {").context("no build")?;
        let source = source.replace(
            "  ssh_username",
            "  communicator = \"none\"\n  ssh_username",
        );
        self.write("clone/packer/ami.pkr.hcl", &(source + EMPTY_BUILD))?;

        // The bench takes EKS tokens from nodes only, so its creator has a service account's.
        let creator = self.world.bench.folder().join("terraform/bin/aws");
        let token = format!("\n[[ $* != *get-token* ]] || exec {}\n", creator.display());
        let wrapper = fs::read_to_string(clone.join("packer/credentials/aws"))?;
        self.write(
            "clone/packer/credentials/aws",
            &wrapper.replacen('\n', &token, 1),
        )
    }

    pub fn write(&self, path: &str, text: &str) -> Result<()> {
        let path = self.home.join(path);
        fs::create_dir_all(path.parent().context("no folder")?)?;
        Ok(fs::write(path, text)?)
    }

    pub fn own_files_are_untouched(&self) -> Result<()> {
        for path in OWN_FILES {
            ensure!(
                fs::read_to_string(self.home.join(path))? == "{ mine",
                "{path} has changed"
            );
        }
        Ok(())
    }

    pub fn set_quota(&self, vcpus: u8) {
        self.aws.on("GetServiceQuota", move |call| {
            match call.param("QuotaCode") {
                "L-DB2E81BA" => Reply::json(&json!({"Quota": {"Value": f64::from(vcpus)}})),
                _ => Reply::error(call, 400, "NoSuchResourceException", ""),
            }
        });
    }

    /// A line of shell, typed in the clone.
    pub fn command(&self, line: &str) -> Result<Command> {
        let mut command = Command::new("bash");
        command
            .args(["-c", line])
            .current_dir(self.home.join("clone"));
        command
            .env_clear()
            .envs(Moto::ENVIRONMENT)
            .envs([("HOME", &self.home), ("TMPDIR", &self.home)])
            .env("PATH", std::env::var("PATH")?)
            .env("GPU_NODE_AGENT_CACHE", &self.cache)
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env("AWS_ENDPOINT_URL", self.aws.url())
            .env("AWS_ENDPOINT_URL_EKS", &self.world.eks.url)
            .env("AWS_MAX_ATTEMPTS", "2")
            .env("AGENT", agent_binary()?)
            .env("FIRST_RUN_NAME", Bench::CLUSTER);
        Ok(command)
    }

    /// Types a line that must exit so, and say each of these.
    pub async fn types(&self, line: &str, code: i32, texts: &[&str]) -> Result<()> {
        let started = std::time::Instant::now();
        let output = run(&mut self.command(line)?, b"").await?;
        println!("$ {line}    # {:.0?}", started.elapsed());
        ends_with(&output, code, texts)
    }

    pub fn runs(&self) -> PathBuf {
        self.home.join(".local/state/gpu-node-agent/first-run")
    }

    /// A file of the latest run's results.
    pub fn result(&self, name: &str) -> Result<PathBuf> {
        let folders = fs::read_dir(self.runs())?
            .flatten()
            .map(|entry| entry.path());
        let latest = folders
            .map(|folder| folder.join(name))
            .filter(|path| path.exists())
            .max();
        latest.with_context(|| format!("no run has a {name}"))
    }

    /// The account's own AMIs, and the snapshots that were made for one.
    pub async fn images(&self) -> Result<Vec<String>> {
        let account = &self.world.account;
        let images = account
            .query("ec2", "Action=DescribeImages&Owner.1=self")
            .await?;
        let made =
            "Action=DescribeSnapshots&Filter.1.Name=description&Filter.1.Value.1=*CreateImage*";
        let snapshots = account.query("ec2", made).await?;
        Ok([
            elements(&images, "imageId"),
            elements(&snapshots, "snapshotId"),
        ]
        .concat())
    }
}

pub fn ends_with(output: &Output, code: i32, texts: &[&str]) -> Result<()> {
    let said = format!("{}{}", output.stdout, output.stderr);
    println!("{said}");
    ensure!(
        output.code == Some(code),
        "it exited with {:?}, not {code}",
        output.code
    );
    for text in texts {
        ensure!(said.contains(text), "it did not say {text:?}");
    }
    Ok(())
}
