//! Builds that succeed, and builds that must not.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use bench::{Moto, repository};
use nvml_stand_in::Machine;
use serde_json::{Value, json};
use stand_ins::Call;

use super::downloads::{EFA_VERSION, REGISTRY};
use super::factory::{Factory, package};
use super::life::live;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const ADD_BOOT_SCRIPT: &str = r"#!/bin/sh
printf '#!/bin/sh\necho baked >>/var/log/boots\n' | install -D /dev/stdin /var/lib/cloud/scripts/per-boot/note
";

fn last_call(factory: &Factory, action: &str) -> Result<Call> {
    let call = factory
        .aws
        .calls()
        .into_iter()
        .rfind(|c| c.action == action);
    call.with_context(|| format!("no {action} call"))
}

#[tokio::test]
async fn the_built_image_joins_behind_a_proxy_reboots_and_drains() -> Result<()> {
    let factory = Factory::start().await?;
    let (builder, package) = tokio::try_join!(factory.builder(), package(factory.bench.folder()))?;
    builder.node.wait_unit("nodeadm-config", "failed").await?;
    builder
        .node
        .sh("test -s /home/ec2-user/.aws/cli/cache/session.db")
        .await?;

    factory.configure_sso()?;
    factory.sign_in()?;
    let image = format!("{REGISTRY}/trainer:1");
    // A fast machine would be done before the first keys expire.
    let outlast = format!(
        "#!/bin/sh\nsleep {}\n",
        super::factory::SSO_KEY_LIFE.as_secs() + 1
    );
    let variables = json!({
        "images": [image],
        "extra_scripts": [factory.write("add-boot-script", ADD_BOOT_SCRIPT)?, factory.write("outlast-keys", &outlast)?],
        "efa_install": "full",
        "kms_key_id": "alias/images",
        "share_with": ["444455556666"],
        "tags": {"team": "it's research"},
    });
    // The region is the profile's too.
    let profile = [("AWS_PROFILE", "research")];
    let output = factory
        .build(&builder, &package, &profile, variables)
        .await?;
    let log = output.stderr.clone() + &output.stdout_if_ok()?;
    assert!(log.contains(" passed, 0 failed"), "{log}");
    assert!(
        !log.contains("-from-sso") && !log.contains("password-for"),
        "{log}"
    );
    assert!(!factory.cargo_ran());
    let relabelled = builder.node.read("/run/restorecon").await?;
    assert!(relabelled.contains("/etc/eks/bootstrap.sh"));
    assert_launch(&factory)?;
    assert_keys_were_renewed(&factory)?;
    assert_published(&factory).await?;
    assert_policy_allows_every_call(&factory)?;

    let disk = builder.node.snapshot().await?;
    live(&factory.bench, disk, &image, &package).await
}

fn assert_keys_were_renewed(factory: &Factory) -> Result<()> {
    let first = last_call(factory, "CreateKeyPair")?.access_key_id;
    let last = last_call(factory, "DeleteKeyPair")?.access_key_id;
    assert!(first.starts_with("SSO") && last.starts_with("SSO"));
    assert_ne!(first, last);
    Ok(())
}

fn assert_launch(factory: &Factory) -> Result<()> {
    assert_eq!(
        last_call(factory, "GetParameter")?.param("Name"),
        "/aws/service/eks/optimized-ami/1.34/amazon-linux-2023/x86_64/nvidia/recommended/image_id"
    );
    let launch = last_call(factory, "RunInstances")?;
    for (name, value) in [
        ("ImageId", factory.source_ami.as_str()),
        ("InstanceType", "m6i.large"),
        ("MetadataOptions.HttpTokens", "required"),
        ("BlockDeviceMapping.1.Ebs.Encrypted", "true"),
        ("BlockDeviceMapping.1.Ebs.KmsKeyId", "alias/images"),
    ] {
        assert_eq!(launch.param(name), value, "{name}");
    }
    Ok(())
}

async fn assert_published(factory: &Factory) -> Result<()> {
    let manifest = std::fs::read(factory.manifest())?;
    let build = &serde_json::from_slice::<Value>(&manifest)?["builds"][0];
    let id = build["artifact_id"].as_str().context("no artifact")?;
    let id = id.trim_start_matches("us-west-2:");
    let ami = &factory
        .ec2(&format!("describe-images --image-ids {id}"))
        .await?["Images"][0];
    let prefix = format!("gpu-node-agent-{VERSION}-1.34-x86_64-");
    assert!(ami["Name"].as_str().unwrap().starts_with(&prefix), "{ami}");
    for (key, value) in [
        ("gpu-node-agent/version", VERSION),
        ("gpu-node-agent/kubernetes-version", "1.34"),
        ("gpu-node-agent/driver-version", "580.95.05+595.58.03"),
        ("gpu-node-agent/efa-version", EFA_VERSION),
        ("team", "it's research"),
    ] {
        let tag = json!({"Key": key, "Value": value});
        assert!(ami["Tags"].as_array().unwrap().contains(&tag), "{ami}");
        assert_eq!(build["custom_data"][key], value);
    }
    let ask = format!("describe-image-attribute --image-id {id} --attribute launchPermission");
    let shared = &factory.ec2(&ask).await?["LaunchPermissions"];
    assert_eq!(*shared, json!([{"UserId": "444455556666"}]));
    Ok(())
}

fn assert_policy_allows_every_call(factory: &Factory) -> Result<()> {
    let policy = std::fs::read(repository().join("packer/iam-policy.json"))?;
    let policy: Value = serde_json::from_slice(&policy)?;
    let statements = policy["Statement"].as_array().context("no statements")?;
    let allowed = statements
        .iter()
        .flat_map(|s| s["Action"].as_array().unwrap());
    let allowed: Vec<_> = allowed.collect();
    // The unsigned ones are to SSO.
    let calls = factory.aws.calls().into_iter();
    let calls = calls.filter(|call| !call.service.is_empty());
    let calls = calls.map(|call| format!("{}:{}", call.service, call.action));
    let denied: BTreeSet<_> = calls
        .filter(|call| !allowed.contains(&&json!(call)))
        .collect();
    assert!(denied.is_empty(), "the policy lacks {denied:?}");
    Ok(())
}

#[tokio::test]
async fn a_builder_with_a_gpu_or_a_broken_image_publishes_nothing() -> Result<()> {
    let factory = Factory::start().await?;
    let (builder, package) = tokio::try_join!(factory.builder(), package(factory.bench.folder()))?;
    let damage = "#!/bin/sh\nsystemctl disable gpu-node-agent-run\n";
    let variables = json!({
        "extra_scripts": [factory.write("damage", damage)?],
        "source_ami": factory.source_ami,
    });
    for (machine, failure, installed) in [
        (
            Machine::t4(1),
            "Set instance_type to one without a GPU",
            false,
        ),
        (
            Machine::no_gpu(),
            "FAILED  gpu-node-agent-run is enabled",
            true,
        ),
    ] {
        builder.node.set_machine(&machine)?;
        let output = factory
            .build(&builder, &package, &Moto::ENVIRONMENT, variables.clone())
            .await?;
        assert!(output.stdout.contains(failure), "{output:?}");
        assert_ne!(output.code, Some(0));
        let agent = builder.node.read("/etc/gpu-node-agent/config.toml").await;
        assert_eq!(agent.is_ok(), installed);
    }
    assert_eq!(factory.count("CreateImage"), 0);
    assert_eq!(factory.count("TerminateInstances"), 2);
    assert!(!factory.manifest().exists());
    Ok(())
}
