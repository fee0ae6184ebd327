//! The instance that Packer launches: the stock image with no GPU, as its own build leaves it.

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bench::{Bench, Disk, Node, NodeSpec, tool_set};
use serde_json::json;
use stand_ins::Reply;

use super::downloads::{Downloads, REGISTRY, password};

/// What AWS's build does that a builder shows. It runs the AWS CLI as ec2-user, and signs in to
/// ECR as root. cloud-init then makes the host keys and admits the instance's key pair.
const SOURCE_BUILD: &str = r#"
useradd --create-home ec2-user
printf '%s\n' 'ec2-user ALL=(ALL) NOPASSWD: ALL' 'Defaults env_file=/etc/environment' >/etc/sudoers.d/ec2-user
echo 'Ciphers aes128-ctr,aes256-ctr,aes128-gcm@openssh.com,aes256-gcm@openssh.com' >>/etc/ssh/sshd_config
rm -f /etc/ssh/ssh_host_*
password=$(runuser -u ec2-user -- aws ecr get-login-password --region us-west-2)
mkdir -p /root/.docker
jq -n --arg login "AWS:$password" \
    '{auths: {"602401143452.dkr.ecr.us-west-2.amazonaws.com": {auth: ($login | @base64)}}}' >/root/.docker/config.json

cat >/etc/cloud/cloud.cfg.d/99-ssh.cfg <<EOF
cloud_init_modules: [bootcmd, write-files, set_hostname, users-groups, ssh]
ssh_genkeytypes: [ed25519]
system_info: {default_user: {name: ec2-user, groups: [], lock_passwd: false}}
EOF
ssh-keygen -q -t ed25519 -N '' -f /run/bench/key
echo "public-keys: ['$(cat /run/bench/key.pub)']" >>/run/bench/seed/meta-data"#;

/// The real AWS CLI 2, out of the host's tool set.
const AWS_CLI: &str =
    "#!/bin/sh\nexec /run/bench/lent/tools/bin/python /run/bench/lent/tools/bin/aws \"$@\"\n";

/// Debian's rpm has an empty database, in which no dependency is met.
const RPM: &str = "#!/bin/sh\nexec /usr/bin/rpm --nodeps \"$@\"\n";

/// Boots it, with no user data. Its private key is `/run/bench/key`.
pub async fn boot(bench: &Bench, downloads: &Downloads) -> Result<Node> {
    let spec = NodeSpec {
        disk: Disk::Stock,
        ..NodeSpec::of_type("m5.large")
    };
    let mut node = bench.node(spec).await?;
    node.lend("tools", &tool_set("packer").await?)?;
    node.place("/usr/bin/aws", AWS_CLI)?;
    node.aws.on("GetAuthorizationToken", |call| {
        let token = STANDARD.encode(format!("AWS:{}", password(&call.region)));
        Reply::json(&json!({"authorizationData": [{"authorizationToken": token}]}))
    });
    node.bake(SOURCE_BUILD)?;
    node.place("/usr/local/sbin/rpm", RPM)?;
    let restorecon = "#!/bin/sh\necho \"$*\" >>/run/restorecon\n";
    node.place("/usr/sbin/restorecon", restorecon)?;
    node.place(
        &format!("/etc/containerd/certs.d/{REGISTRY}/hosts.toml"),
        format!("server = \"{}\"\n", downloads.url),
    )?;
    node.boot("").await?;
    node.wait_cloud_init().await?;
    node.wait_unit("ssh.service", "active").await?;
    Ok(node)
}
