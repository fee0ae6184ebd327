//! What a root module is applied to.

use anyhow::Result;
use bench::{Bench, Moto};
use serde_json::{Value, json};

use super::account::{Account, element};
use super::eks::Eks;
use super::root::Root;

const CORRECTIONS: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/scenarios/terraform/fixtures/moto"
);

pub struct World {
    pub root: Root,
    pub account: Account,
    pub eks: Eks,
    pub moto: Moto,
    pub bench: Bench,
}

impl World {
    /// An empty account, and no Terraform code yet.
    pub async fn start() -> Result<Self> {
        let bench = Bench::start().await?;
        let settings = [
            ("MOTO_IAM_LOAD_MANAGED_POLICIES", "true"),
            ("PYTHONPATH", CORRECTIONS),
            ("PYTHONDONTWRITEBYTECODE", "1"),
        ];
        let moto = bench.moto(&settings).await?;
        let account = Account::new(moto.url())?;
        let eks = Eks::serve(&bench, &account)?;
        let root = Root::new(&bench, &moto, &eks.url).await?;
        Ok(Self {
            root,
            account,
            eks,
            moto,
            bench,
        })
    }

    /// Makes a cluster that is not Terraform's, and returns a subnet of its VPC.
    pub async fn existing_cluster(&self, version: &str) -> Result<String> {
        let subnets = self.account.query("ec2", "Action=DescribeSubnets").await?;
        let subnet = element(&subnets, "subnetId")?;
        let cluster = json!({
            "name": Bench::CLUSTER,
            "version": version,
            "accessConfig": {"authenticationMode": "API"},
            "resourcesVpcConfig": {"subnetIds": [subnet]},
        });
        self.eks.create("/clusters", cluster).await?;
        Ok(subnet)
    }
}

/// Runs `kubectl` with these words, and returns its JSON.
pub async fn get(bench: &Bench, line: &str) -> Result<Value> {
    let arguments: Vec<_> = line.split(' ').chain(["--output", "json"]).collect();
    Ok(serde_json::from_str(&bench.kubectl(&arguments, "").await?)?)
}
