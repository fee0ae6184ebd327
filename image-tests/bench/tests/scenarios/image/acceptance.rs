//! The build's scripts and the acceptance suite, on one builder, against planted files.

use anyhow::Result;
use bench::{Bench, Node, Output, repository};

use super::builder;
use super::downloads::Downloads;
use super::factory::package;

const UNITS: &str = "/etc/systemd/system";

/// Runs one of the repository's scripts in the node, as Packer does.
async fn provision(node: &Node, script: &str, variables: &[&str]) -> Result<Output> {
    node.write("/tmp/script", std::fs::read(repository().join(script))?)
        .await?;
    let command = [&["sudo", "env"], variables, &["/tmp/script"]].concat();
    node.exec(&command).await
}

/// Plants `damage`, seals the image, and expects exactly these checks to fail. Returns the suite's output.
async fn assert_fails(node: &Node, damage: &str, checks: &[&str]) -> Result<String> {
    let plant = r#"plant() { mkdir -p "${1%/*}"; printf '%b\n' "${2:-secret}" >"$1"; }"#;
    node.sh(&format!("{plant}\n{damage}")).await?;
    let sealed = provision(node, "packer/scripts/seal", &[]).await?;
    sealed.stdout_if_ok()?;
    let output = provision(node, "image-tests/acceptance", &[]).await?;
    let lines = output.stdout.lines();
    let failures = lines.filter_map(|line| line.strip_prefix("FAILED  ")?.split(": ").next());
    assert_eq!(failures.collect::<Vec<_>>(), checks, "{}", output.stdout);
    assert_eq!(output.code, Some(i32::from(!checks.is_empty())));
    Ok(output.stdout)
}

#[tokio::test]
async fn the_scripts_and_the_suite_tell_harmless_files_from_faults() -> Result<()> {
    let bench = Bench::start().await?;
    let downloads = Downloads::serve(&bench)?;
    let (node, package) =
        tokio::try_join!(builder::boot(&bench, &downloads), package(bench.folder()))?;
    preparing_refuses_a_chosen_driver_and_spares_other_logins(&node).await?;
    installing_completes_the_sources_efa_or_names_the_variables(&node, &downloads, &package)
        .await?;
    harmless_files_pass(&node).await?;
    faults_fail(&node).await
}

async fn preparing_refuses_a_chosen_driver_and_spares_other_logins(node: &Node) -> Result<()> {
    let prepare = async || provision(node, "packer/scripts/prepare", &[]).await;
    node.sh("mkdir /opt/nvidia/current").await?;
    let refusal = prepare().await?;
    assert_eq!(refusal.code, Some(1));
    assert!(refusal.stderr.contains("Set source_ami"), "{refusal:?}");

    node.sh(
        r#"rmdir /opt/nvidia/current; cd /root/.docker; mv config.json ecr.json
        jq '.auths["ghcr.io"] = {auth: "secret"}' ecr.json >config.json"#,
    )
    .await?;
    prepare().await?.stdout_if_ok()?;
    node.sh("cd /root/.docker; grep -q ghcr.io config.json; mv ecr.json config.json")
        .await?;
    prepare().await?.stdout_if_ok()?;
    node.sh("test ! -e /root/.docker/config.json").await?;
    Ok(())
}

async fn installing_completes_the_sources_efa_or_names_the_variables(
    node: &Node,
    downloads: &Downloads,
    package: &str,
) -> Result<()> {
    let mirror = format!("EFA_MIRROR={}", downloads.url);
    let install = async |present: &str, kind: &str| {
        let record = format!("# EFA installer version: {present}\n");
        node.write("/opt/amazon/efa_installed_packages", record)
            .await?;
        node.write("/tmp/gpu-node-agent.rpm", std::fs::read(package)?)
            .await?;
        let kind = format!("EFA_INSTALL={kind}");
        provision(node, "packer/scripts/install", &[&mirror, &kind]).await
    };
    let unknown = install("1.98.0", "full").await?;
    assert_eq!(unknown.code, Some(2));
    for word in ["has 1.98.0", "efa_version", "efa_sha256"] {
        assert!(unknown.stderr.contains(word), "{}", unknown.stderr);
    }
    assert!(downloads.requests().is_empty());

    // Only AWS's own archive has the known checksum, so this gets no further than asking for it.
    let known = install("1.51.0", "full").await?;
    let asked = downloads.requests();
    assert_eq!(asked, ["/aws-efa-installer-1.51.0.tar.gz"], "{known:?}");

    install("1.98.0", "minimal").await?.stdout_if_ok()?;
    assert_eq!(downloads.requests(), asked);
    Ok(())
}

async fn harmless_files_pass(node: &Node) -> Result<()> {
    let harmless = format!(
        r"useradd --system --create-home --home-dir /srv/tool tool
        for home in /root /srv/tool; do plant $home/.aws/cli/cache/session.db; plant $home/.aws/cli/cache/session.db-wal; done
        plant /root/.aws/config '[default]\nregion = us-west-2'
        plant /var/lib/cloud/scripts/per-instance/mine; plant /var/lib/cloud/handlers/mine.py
        plant /var/log/audit/audit.log
        plant {UNITS}/vendor.socket '[Socket]\nListenStream=/run/vendor\nNoSuchKey=1\n[Install]\nWantedBy=sockets.target'
        plant {UNITS}/vendor.service '[Service]\nExecStart=/bin/true'
        plant {UNITS}/mine.service '[Unit]\nAfter=nodeadm-config.service\n[Service]\nExecStart=/bin/true'
        systemctl enable vendor.socket"
    );
    assert_fails(node, &harmless, &[]).await?;
    let left = "find /root/.aws /home /srv/tool -name 'session.db*'; cat /var/log/audit/audit.log";
    assert_eq!(node.sh(left).await?, "");
    node.sh("cd /var/lib/cloud; test -s scripts/per-instance/mine -a -s handlers/mine.py")
        .await?;
    let order = node.sh("systemctl show --property After mine").await?;
    assert!(order.contains("gpu-node-agent-config.service"), "{order}");
    // The planted socket is one that systemd does complain of.
    let loud = "systemd-analyze verify --man=no gpu-node-agent-watch.service 2>&1";
    assert!(node.sh(loud).await?.contains("NoSuchKey"));
    Ok(())
}

async fn faults_fail(node: &Node) -> Result<()> {
    let ours = format!("{UNITS}/gpu-node-agent-watch.service.d/typo.conf");
    let damage = format!(
        r"plant {ours} '[Service]\nNoSuchKey=1'
        plant /home/ec2-user/.aws/cli/cache/session.db; plant /home/ec2-user/.aws/cli/cache/0a1b.json
        plant /srv/tool/.aws/credentials; plant /root/.aws/config '[default]\naws_secret_access_key = secret'
        mkdir /opt/nvidia/current"
    );
    let (credentials, driver) = ("no credentials are left", "no driver has been chosen");
    let printed =
        assert_fails(node, &damage, &["the units are sound", credentials, driver]).await?;
    for path in [
        "cache/0a1b.json",
        "/srv/tool/.aws/credentials",
        "/root/.aws/config",
    ] {
        assert!(printed.contains(path), "{path}: {printed}");
    }

    // This cycle is closed by a unit that none of ours asks for.
    let damage = format!(
        r"rm -r {ours} {{/root,/home/ec2-user,/srv/tool}}/.aws /opt/nvidia/current
        plant {UNITS}/loop.service '[Unit]\nAfter=gpu-node-agent-run.service\nBefore=gpu-node-agent-config.service
[Service]\nExecStart=/bin/true\n[Install]\nWantedBy=multi-user.target'
        systemctl enable loop.service
        plant /etc/modprobe.d/nvidia-disable-gsp.conf
        plant /var/lib/kubelet/pki/kubelet.key
        rm -r /opt/amazon /usr/lib/modules/stand-in"
    );
    let failing = [
        "the boot has no ordering cycle",
        "EFA is installed",
        "EFA's kernel module is there",
        "no cluster identity is left",
        driver,
    ];
    let printed = assert_fails(node, &damage, &failing).await?;
    assert!(printed.contains("loop.service"), "{printed}");
    Ok(())
}
