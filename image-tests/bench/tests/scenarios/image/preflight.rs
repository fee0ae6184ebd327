//! What `make ami` finds before it compiles.

use anyhow::{Context, Result};
use bench::Moto;
use serde_json::{Value, json};
use stand_ins::{Fault, Reply};

use super::factory::Factory;

type Environment<'a> = &'a [(&'a str, &'a str)];
const KEYS: Environment = &Moto::ENVIRONMENT;

impl Factory {
    /// Expects it to stop before cargo and before Packer, and returns its errors.
    async fn refuses(
        &self,
        arguments: &[&str],
        environment: Environment<'_>,
        variables: Value,
        cause: &str,
    ) -> Result<String> {
        let output = self.make_ami(arguments, environment, &variables).await?;
        assert!(output.stderr.contains(cause), "{variables}: {output:?}");
        assert_ne!(output.code, Some(0));
        assert!(!self.cargo_ran(), "{variables}");
        assert_eq!(self.count("CreateKeyPair"), 0);
        Ok(output.stderr)
    }

    /// Expects it to get as far as cargo, having asked AWS in `region` with a key that starts with `key`.
    async fn accepts(
        &self,
        environment: Environment<'_>,
        variables: Value,
        key: &str,
        region: &str,
    ) -> Result<()> {
        let output = self.make_ami(&[], environment, &variables).await?;
        assert!(self.cargo_ran(), "{output:?}");
        let call = self.aws.calls().pop().context("no call")?;
        assert!(call.access_key_id.starts_with(key), "{call:?}");
        assert_eq!(call.region, region);
        Ok(())
    }
}

#[tokio::test]
async fn credentials_and_the_region_are_found_as_the_aws_cli_finds_them() -> Result<()> {
    let factory = Factory::start().await?;
    let (keys, region) = KEYS.split_at(2);
    let no_credentials = "no usable AWS credentials";
    factory
        .refuses(&[], region, json!({}), no_credentials)
        .await?;
    factory
        .refuses(&[], keys, json!({}), "There is no region")
        .await?;

    factory.configure_sso()?;
    let profile = &[("AWS_PROFILE", "research")];
    factory
        .refuses(&[], profile, json!({}), "aws sso login")
        .await?;
    factory.sign_in()?;
    factory
        .accepts(profile, json!({}), "SSO", "us-west-2")
        .await?;

    // A role, assumed with keys from a program of the user's. The variable beats the profile's region.
    let printed = json!({"Version": 1, "AccessKeyId": "VAULT", "SecretAccessKey": "secret"});
    factory.write("bin/vault", &format!("#!/bin/sh\necho '{printed}'\n"))?;
    let role = "role_arn = arn:aws:iam::111122223333:role/builder\nsource_profile = vault";
    let config = format!(
        "[default]\n{role}\nregion = eu-west-1\n[profile vault]\ncredential_process = vault\n"
    );
    factory.write(".aws/config", &config)?;
    let elsewhere = json!({"region": "us-west-2", "efa_version": "1.51.0"});
    factory.accepts(&[], elsewhere, "ASIA", "us-west-2").await?;

    // Packer gets the same role, and its first call is made with it.
    let rpm = factory.write("gpu-node-agent-1.0.0-1.x86_64.rpm", "")?;
    factory
        .aws
        .fail("DescribeRegions", 1, Fault::Error(403, "StopHere"));
    let region = &[("AWS_DEFAULT_REGION", "us-west-2")];
    let arguments = [&*format!("RPM={}", rpm.display())];
    let output = factory.make_ami(&arguments, region, &json!({})).await?;
    let call = factory.aws.calls().pop().context("no call")?;
    assert_eq!(
        [call.action, call.region],
        ["DescribeRegions", "us-west-2"],
        "{output:?}"
    );
    assert!(call.access_key_id.starts_with("ASIA") && !factory.cargo_ran());

    // It also gets the profile's trusted roots.
    let config = config.replace("[default]", "[default]\nca_bundle = /no/such/roots.pem");
    factory.write(".aws/config", &config)?;
    let output = factory.make_ami(&arguments, region, &json!({})).await?;
    assert!(output.stdout.contains("/no/such/roots.pem"), "{output:?}");
    Ok(())
}

#[tokio::test]
async fn a_bad_variable_or_source_ami_stops_the_build_before_cargo_starts() -> Result<()> {
    let factory = Factory::start().await?;
    let malformed = json!({
        "kubernetes_version": "1.34.3",
        "images": ["busybox; reboot"],
        "efa_sha256": "abc",
        "tags": {"gpu-node-agent/version": "9"},
        "source_ami": "latest",
    });
    let printed = factory
        .refuses(&[], KEYS, malformed, "minor version")
        .await?;
    for cause in [
        "registry and a tag",
        "64 lower-case",
        "reserved",
        "must be an ID",
    ] {
        assert!(printed.contains(cause), "{cause}: {printed}");
    }
    for (variables, cause) in [
        (json!({"share_with": ["444455556666"]}), "default KMS key"),
        (json!({"extra_scripts": ["/no/such"]}), "/no/such"),
        (
            json!({"kubernetes_verison": "1.33"}),
            "does not exist: kubernetes_verison",
        ),
        (json!({"efa_version": "1.98.0"}), "set efa_sha256"),
        (json!({"efa_sha256": "0".repeat(64)}), "set efa_version"),
        (
            json!({"source_ami": "ami-0123456789abcdef0"}),
            "source_ami and region",
        ),
        (json!({"instance_type": "g5.xlarge"}), "has an NVIDIA GPU"),
        (
            json!({"instance_type": "m6g.large"}),
            "cannot run an image for x86_64",
        ),
        (
            json!({"subnet_id": "subnet-0123456789abcdef0"}),
            "check subnet_id",
        ),
    ] {
        factory
            .refuses(&["ARCH=x86_64"], KEYS, variables, cause)
            .await?;
    }
    for (arguments, cause) in [
        (
            &["RPM=gpu-node-agent-1-1.x86_64.rpm"][..],
            "cannot read the RPM",
        ),
        (
            &["RPM=gpu-node-agent-1-1.x86_64.rpm", "ARCH=arm64"],
            "is not for ARCH=arm64",
        ),
        (&["ARCH=arm64"], "is for x86_64, and the agent for arm64"),
    ] {
        factory.refuses(arguments, KEYS, json!({}), cause).await?;
    }

    factory
        .aws
        .fail("GetParameter", 1, Fault::Error(400, "ParameterNotFound"));
    let future = json!({"kubernetes_version": "1.99"});
    factory
        .refuses(
            &["ARCH=arm64"],
            KEYS,
            future,
            "/1.99/amazon-linux-2023/arm64/",
        )
        .await?;

    let groups = json!({"security_group_ids": ["sg-0123456789abcdef0"]});
    factory
        .refuses(&["ARCH=x86_64"], KEYS, groups, "check security_group_ids")
        .await?;
    factory
        .aws
        .on("DescribeVpcs", |call| Reply::xml(call, "<vpcSet/>"));
    factory
        .refuses(&["ARCH=x86_64"], KEYS, json!({}), "no default VPC")
        .await?;

    for (name, gib, cause) in [
        (
            "amazon-eks-node-al2023-x86_64-nvidia-1.33-v20260818",
            20,
            "not an AL2023 nvidia-1.34 image",
        ),
        (
            "amazon-eks-node-al2023-x86_64-nvidia-1.34-v20260818",
            50,
            "raise volume_size_gib",
        ),
    ] {
        let image = format!(
            "<imagesSet><item><name>{name}</name><imageState>available</imageState>\
             <architecture>x86_64</architecture><rootDeviceName>/dev/xvda</rootDeviceName>\
             <blockDeviceMapping><item><deviceName>/dev/xvda</deviceName>\
             <ebs><volumeSize>{gib}</volumeSize></ebs></item></blockDeviceMapping></item></imagesSet>"
        );
        factory
            .aws
            .on("DescribeImages", move |call| Reply::xml(call, &image));
        factory
            .refuses(&["ARCH=x86_64"], KEYS, json!({}), cause)
            .await?;
    }
    Ok(())
}
