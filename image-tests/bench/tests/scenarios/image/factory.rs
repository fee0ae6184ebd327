//! `make ami` with the real Packer and AWS CLI, moto as EC2, and a bench node as the builder.

use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use bench::{Bench, Moto, Node, Output, agent_binary, repository, run, tool_set};
use jiff::Timestamp;
use serde_json::{Value, json};
use stand_ins::{Aws, Instance, Reply};
use tokio::process::Command;

use super::builder;
use super::downloads::{Downloads, EFA_VERSION};

/// As `aws configure sso` writes it.
const SSO_PROFILE: &str = "
[profile research]
sso_session = work
sso_account_id = 111122223333
sso_role_name = Builder
region = us-west-2

[sso-session work]
sso_start_url = https://sso.example/start
sso_region = us-east-1
sso_registration_scopes = sso:account:access
";
/// The CLI names a session's token after the SHA-1 of `work`.
const SSO_TOKEN: &str = ".aws/sso/cache/e274eeff768c6396088ec6eb091f4bf4d47ab1e0.json";
/// So short that a build outlasts its first keys.
pub const SSO_KEY_LIFE: Duration = Duration::from_secs(8);

pub struct Factory {
    pub aws: Aws,
    pub source_ami: String,
    pub downloads: Downloads,
    moto: Moto,
    tools: PathBuf,
    pub bench: Bench,
}

pub struct Builder {
    pub node: Node,
    subnet: String,
}

impl Factory {
    pub async fn start() -> Result<Self> {
        let bench = Bench::start().await?;
        let moto = bench.moto(&[]).await?;
        let aws = Aws::serve(bench.listener()?, &Instance::default());
        aws.forward_to(moto.url());
        aws.withhold("CreateImage", "TagSpecification.");
        let mut factory = Self {
            aws,
            source_ami: String::new(),
            downloads: Downloads::serve(&bench)?,
            moto,
            tools: tool_set("packer").await?,
            bench,
        };
        let any = "describe-images --filters Name=name,Values=al2023-ami-minimal-*-x86_64 --query Images[0].ImageId";
        let ami = factory.ec2(any).await?;
        factory.source_ami = ami.as_str().context("no AMI")?.to_owned();
        // moto cannot hold AWS's public parameters.
        let parameter = json!({"Parameter": {"Name": "", "Value": ami, "Version": 1, "ARN": ""}});
        factory
            .aws
            .on("GetParameter", move |_| Reply::json(&parameter));
        let cargo = "#!/bin/sh\necho \"$*\" >>\"$HOME/cargo-calls\"\nexit 1\n";
        factory.write("bin/cargo", cargo)?;
        Ok(factory)
    }

    /// Writes a file in the home folder of whoever builds.
    pub fn write(&self, path: &str, text: &str) -> Result<PathBuf> {
        let path = self.bench.folder().join(path);
        fs::create_dir_all(path.parent().context("no folder")?)?;
        fs::write(&path, text)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700))?;
        Ok(path)
    }

    /// Makes the profile `research`, which has not signed in.
    pub fn configure_sso(&self) -> Result<()> {
        let issued = AtomicU32::new(0);
        self.aws.on("GET /federation/credentials", move |_| {
            Reply::json(&json!({"roleCredentials": {
                "accessKeyId": format!("SSO{}", issued.fetch_add(1, Ordering::Relaxed)),
                "secretAccessKey": "secret-from-sso",
                "sessionToken": "token-from-sso",
                "expiration": (Timestamp::now() + SSO_KEY_LIFE).as_millisecond(),
            }}))
        });
        self.write(".aws/config", SSO_PROFILE).map(drop)
    }

    /// Leaves what `aws sso login` does.
    pub fn sign_in(&self) -> Result<()> {
        let expires = Timestamp::now() + Duration::from_secs(8 * 3600);
        let token = json!({"accessToken": "signed-in", "expiresAt": expires.strftime("%FT%TZ").to_string()});
        self.write(SSO_TOKEN, &token.to_string()).map(drop)
    }

    /// Asks moto, through the AWS CLI.
    pub async fn ec2(&self, arguments: &str) -> Result<Value> {
        let mut command = Command::new(self.tools.join("bin/aws"));
        command.envs(Moto::ENVIRONMENT);
        command.env("HOME", self.bench.folder());
        command.args(["--endpoint-url", self.moto.url(), "ec2"]);
        let output = run(command.args(arguments.split(' ')), b"").await?;
        Ok(serde_json::from_str(&output.stdout_if_ok()?)?)
    }

    /// Boots the stock image, with every address of a subnet that moto then launches into.
    pub async fn builder(&self) -> Result<Builder> {
        let node = builder::boot(&self.bench, &self.downloads).await?;
        let [a, b, c, host] = node.instance.local_ipv4.parse::<Ipv4Addr>()?.octets();
        let first = 128 + 16 * (host - 100);
        let range = format!("{a}.{b}.{c}.{first}/28");
        let vpc = self
            .ec2(&format!("create-vpc --cidr-block {range}"))
            .await?;
        let vpc = vpc["Vpc"]["VpcId"].as_str().context("no VPC")?;
        let subnet = format!("create-subnet --vpc-id {vpc} --cidr-block {range}");
        let subnet = self.ec2(&subnet).await?["Subnet"]["SubnetId"].clone();
        let subnet = subnet.as_str().context("no subnet")?.to_owned();
        let (low, high) = (first + 4, first + 14);
        let add = format!("ip address add {a}.{b}.{c}.$n/24 dev eth0");
        node.sh(&format!("for n in {{{low}..{high}}}; do {add}; done"))
            .await?;

        // EC2 would hand the public half of Packer's temporary key to the instance.
        let key = node.read("/run/bench/key").await?;
        self.aws.on("CreateKeyPair", move |call| {
            let name = call.param("KeyName");
            let pair = format!("<keyName>{name}</keyName><keyMaterial>{key}</keyMaterial>");
            Reply::xml(call, &pair)
        });
        Ok(Builder { node, subnet })
    }

    pub async fn build(
        &self,
        builder: &Builder,
        package: &str,
        environment: &[(&str, &str)],
        mut variables: Value,
    ) -> Result<Output> {
        variables["subnet_id"] = json!(builder.subnet);
        variables["ssh_interface"] = json!("private_ip");
        variables["efa_version"] = json!(EFA_VERSION);
        variables["efa_sha256"] = json!(self.downloads.efa_sha256);
        variables["efa_mirror"] = json!(self.downloads.url);
        self.make_ami(&[&format!("RPM={package}")], environment, &variables)
            .await
    }

    /// Runs it with a `cargo` that only notes its calls, and fails.
    pub async fn make_ami(
        &self,
        arguments: &[&str],
        environment: &[(&str, &str)],
        variables: &Value,
    ) -> Result<Output> {
        let home = self.bench.folder();
        let name = format!("{:08x}.pkrvars.json", fastrand::u32(..));
        let variables = self.write(&name, &variables.to_string())?;
        let cache = self.tools.ancestors().nth(2).context("no cache")?;
        let path = format!("{}/bin:{}", home.display(), std::env::var("PATH")?);
        let mut command = Command::new("make");
        command
            .args(["ami", &format!("VARS={}", variables.display())])
            .args(arguments)
            .current_dir(repository())
            .env_clear()
            .envs([("PATH", path.as_str()), ("PACKER_NO_COLOR", "1")])
            .envs([("HOME", home), ("TMPDIR", home)])
            .env("GPU_NODE_AGENT_CACHE", cache)
            .env("CARGO_TARGET_DIR", home.join("target"))
            .env("PKR_VAR_manifest", self.manifest())
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env("AWS_ENDPOINT_URL", self.aws.url())
            .envs(environment.iter().copied());
        run(&mut command, b"").await
    }

    /// Its folder does not exist before a build.
    pub fn manifest(&self) -> PathBuf {
        self.bench.folder().join("out/manifest.json")
    }

    /// Whether cargo was started since this was last asked.
    pub fn cargo_ran(&self) -> bool {
        fs::remove_file(self.bench.folder().join("cargo-calls")).is_ok()
    }

    pub fn count(&self, action: &str) -> usize {
        self.aws.actions().iter().filter(|a| *a == action).count()
    }
}

/// The real RPM, around the build under test.
pub async fn package(folder: &Path) -> Result<String> {
    let script = r#"strip -o agent "$1" && "$2" agent ."#;
    let mut command = Command::new("sh");
    command.current_dir(folder).args(["-c", script, "sh"]);
    command.arg(agent_binary()?);
    command.arg(repository().join("packer/package/build-rpm"));
    let path = run(&mut command, b"").await?.stdout_if_ok()?;
    Ok(path.trim().to_owned())
}
