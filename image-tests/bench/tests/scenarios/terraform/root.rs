//! The root module, run by the real Terraform with the real providers.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bench::{Bench, Moto, Output, repository, run};
use serde_json::{Value, json};
use tokio::process::Command;

pub struct Root {
    folder: PathBuf,
    moto: String,
    eks: String,
}

impl Root {
    pub async fn new(bench: &Bench, moto: &Moto, eks: String) -> Result<Self> {
        let root = Self {
            folder: bench.folder().join("terraform"),
            moto: moto.url().to_owned(),
            eks,
        };
        // A copy, so that a terraform.tfvars or a state in the clone plays no part.
        let mut copy = Command::new("cp");
        fs::create_dir_all(root.folder.join("bin"))?;
        copy.arg("--recursive")
            .arg("--target-directory")
            .arg(&root.folder);
        for entry in fs::read_dir(repository().join("terraform"))? {
            let path = entry?.path();
            let shipped = [
                "main.tf",
                "outputs.tf",
                "providers.tf",
                "variables.tf",
                "versions.tf",
                "modules",
            ];
            if shipped.iter().any(|name| path.ends_with(name)) {
                copy.arg(path);
            }
        }
        run(&mut copy, b"").await?.stdout_if_ok()?;
        root.stand_in_for_aws_cli(bench).await?;
        root.terraform(&["get"]).await?.stdout_if_ok()?;
        Ok(root)
    }

    pub async fn apply(&self, variables: &Value, options: &[&str]) -> Result<()> {
        self.set(variables)?;
        // Most of an apply is the provider waiting for AWS to settle.
        let mut arguments = vec!["apply", "-auto-approve", "-parallelism=50"];
        arguments.extend_from_slice(options);
        let output = self.terraform(&arguments).await?;
        ensure!(output.code == Some(0), "apply failed: {}", output.stderr);
        Ok(())
    }

    pub async fn plan(&self, variables: &Value, option: &str) -> Result<Output> {
        self.set(variables)?;
        self.terraform(&["plan", option]).await
    }

    pub fn state(&self) -> Result<State> {
        let text = fs::read_to_string(self.folder.join("terraform.tfstate"))?;
        Ok(State(serde_json::from_str(&text)?))
    }

    fn set(&self, variables: &Value) -> Result<()> {
        Ok(fs::write(
            self.folder.join("terraform.tfvars.json"),
            variables.to_string(),
        )?)
    }

    /// The Helm provider runs `aws eks get-token`, as the cluster's creator.
    async fn stand_in_for_aws_cli(&self, bench: &Bench) -> Result<()> {
        let kubectl = async |line: &str| bench.kubectl(&Vec::from_iter(line.split(' ')), "").await;
        kubectl("create clusterrolebinding creator --clusterrole cluster-admin --serviceaccount default:creator").await?;
        kubectl("create serviceaccount creator").await?;
        let credential = json!({
            "apiVersion": "client.authentication.k8s.io/v1beta1",
            "kind": "ExecCredential",
            "status": {"token": kubectl("create token creator").await?.trim()},
        });
        let path = self.folder.join("bin/aws");
        fs::write(&path, format!("#!/bin/sh\necho '{credential}'\n"))?;
        Ok(fs::set_permissions(
            path,
            fs::Permissions::from_mode(0o700),
        )?)
    }

    async fn terraform(&self, arguments: &[&str]) -> Result<Output> {
        let path = format!("{}/bin:{}", self.folder.display(), std::env::var("PATH")?);
        let mut command = Command::new(repository().join("terraform/tools"));
        command
            .arg(&self.folder)
            .arg("terraform")
            .args(arguments)
            .arg("-no-color");
        command.envs(Moto::ENVIRONMENT).env("PATH", path);
        command.env("TF_DATA_DIR", self.folder.join("data"));
        command
            .env("AWS_ENDPOINT_URL", &self.moto)
            .env("AWS_ENDPOINT_URL_EKS", &self.eks);
        command.env("AWS_MAX_ATTEMPTS", "2");
        run(&mut command, b"").await
    }
}

/// What Terraform read back from the services after it had applied.
pub struct State(Value);

impl State {
    /// The attributes of each resource of this type, in the module `within` and those it calls.
    pub fn all(&self, within: &str, kind: &str) -> Vec<&Value> {
        let resources = list(&self.0["resources"]).iter().filter(|resource| {
            let module = resource["module"].as_str().unwrap_or_default();
            resource["mode"] == "managed" && resource["type"] == kind && module.starts_with(within)
        });
        let instances = resources.flat_map(|resource| list(&resource["instances"]));
        instances.map(|instance| &instance["attributes"]).collect()
    }

    /// A text attribute of the only such resource.
    pub fn text(&self, within: &str, kind: &str, attribute: &str) -> Result<&str> {
        let found = self.all(within, kind);
        let only = found.first().filter(|_| found.len() == 1);
        let text = only.and_then(|resource| resource[attribute].as_str());
        text.with_context(|| format!("{within} has {} {kind} for one {attribute}", found.len()))
    }
}

/// The items of a list. A lone value counts as a list of one, as in IAM's policies.
pub fn list(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        Value::Null => &[],
        lone => std::slice::from_ref(lone),
    }
}

pub fn node_group(name: &str) -> String {
    format!("module.node_group[\"{name}\"]")
}
