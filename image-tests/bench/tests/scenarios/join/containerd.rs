//! The real containerd, 1.7 and 2, runs with each shape of configuration, on two boots.

use anyhow::{Context, Result, ensure};
use bench::{Bench, Node, NodeSpec};
use toml::Value;

/// In a shape, `CRI`, `RUNTIME` and `IMAGES` stand for the plugins' tables, `FILE` for
/// `config.toml`, and `CALL` for the call of bootstrap.sh.
#[derive(Clone, Copy)]
struct Shape {
    name: &'static str,
    needs_containerd_2: bool,
    /// `spec.containerd.config`. Without it there is no NodeConfig.
    toml: Option<&'static str>,
    hook: &'static str,
    script: &'static str,
    /// The ends of settings that containerd has, or with `!`, has not.
    expect: &'static [&'static str],
}

const PLAIN: Shape = Shape {
    name: "",
    needs_containerd_2: false,
    toml: None,
    hook: "",
    script: "",
    expect: &[],
};

const ALWAYS: [&str; 4] = [
    "default_runtime_name=nvidia",
    "nvidia.options.BinaryName=/usr/bin/nvidia-container-runtime",
    "nvidia.options.SystemdCgroup=true",
    "=localhost/kubernetes/pause:latest",
];

const SHAPES: &[Shape] = &[
    Shape {
        name: "a drop-in with a mirror, TLS and a login",
        script: "cat >/etc/containerd/config.d/registry.toml <<END
version = 2
[CRI.registry.mirrors.'images.example']
endpoint = ['https://mirror.example']
[CRI.registry.configs.'mirror.example'.tls]
insecure_skip_verify = true
[CRI.registry.configs.'mirror.example'.auth]
username = 'reader'
END
CALL",
        expect: &["auth.username=reader"],
        ..PLAIN
    },
    Shape {
        name: "layers kept for a peer-to-peer mirror, which needs certs.d",
        needs_containerd_2: true,
        script: "CALL\nsed -i 's/layers = true/layers = false/' FILE",
        expect: &["discard_unpacked_layers=false", "use_local_image_pull=true"],
        ..PLAIN
    },
    Shape {
        name: "a mirror in NodeConfig",
        toml: Some("[CRI.registry.mirrors.'docker.io']\nendpoint = ['https://mirror.example']"),
        expect: &["docker.io.endpoint=[\"https://mirror.example\"]", "registry.config_path="],
        ..PLAIN
    },
    Shape {
        name: "a copy of AL2's whole file, with an ECR pause image and an import",
        script: "cat >/etc/eks/containerd/containerd-config.toml <<END
version = 2
imports = ['/etc/containerd/config.d/*.toml']
[CRI]
sandbox_image = '111122223333.dkr.ecr.us-west-2.amazonaws.com/eks/pause:3.5'
[CRI.containerd]
default_runtime_name = 'runc'
[CRI.containerd.runtimes.runc]
runtime_type = 'io.containerd.runc.v2'
END
printf \"[CRI]\\nmax_concurrent_downloads = 9\\n\" >/etc/containerd/config.d/pulls.toml
CALL",
        expect: &["max_concurrent_downloads=9", "runc.options.SystemdCgroup=true"],
        ..PLAIN
    },
    Shape {
        name: "a replacement in schema 1, with an old shim",
        script: "cat >/root/mine.toml <<END
disabled_plugins = ['aufs']
[plugins.cri]
sandbox_image = 'SANDBOX_IMAGE'
max_container_log_line_size = 99
[plugins.cri.containerd.untrusted_workload_runtime]
runtime_type = 'io.containerd.runsc.v1'
END
CALL --containerd-config-file /root/mine.toml",
        expect: &["max_container_log_line_size=99", "runtime_type=io.containerd.runsc.v1"],
        ..PLAIN
    },
    Shape {
        name: "appended tables, one of them ours, sed, and a drop-in, all after the call",
        script: "CALL
cat >>FILE <<END
[CRI.registry.configs.'images.example'.auth]
username = 'reader'
[CRI]
enable_cdi = false
END
sed -i '/base_runtime_spec/d; s/layers = true/layers = false/' FILE
echo 'oom_score = -7' >/etc/containerd/config.d/late.toml",
        expect: &[
            "auth.username=reader",
            "enable_cdi=false",
            "discard_unpacked_layers=false",
            "oom_score=-7",
            "nvidia.base_runtime_spec=",
        ],
        ..PLAIN
    },
    Shape {
        name: "the file replaced by one for a node without GPUs",
        script: "CALL
cat >FILE <<END
version = 2
[CRI.containerd]
default_runtime_name = 'runc'
[CRI.containerd.runtimes.runc]
runtime_type = 'io.containerd.runc.v2'
[debug]
level = 'warn'
END",
        expect: &["debug.level=warn", "!discard_unpacked_layers=true"],
        ..PLAIN
    },
    Shape {
        name: "a relative import in schema 2, written by a script, that imports another",
        toml: Some("imports = ['conf.d/*.toml']"),
        script: "mkdir -p /etc/containerd/conf.d && cd /etc/containerd/conf.d
printf \"version = 2\\nimports = ['more']\\n[CRI.containerd.runtimes.boxed]\\nruntime_type = 'a.b.v1'\\n\" >a.toml
printf \"[CRI]\\nmax_concurrent_downloads = 9\\n\" >more",
        expect: &["boxed.runtime_type=a.b.v1", "max_concurrent_downloads=9"],
        ..PLAIN
    },
    Shape {
        name: "an import in schema 3 beside TOML in schema 2",
        needs_containerd_2: true,
        toml: Some("imports = ['/etc/containerd/conf.d/*.toml']\n[CRI]\nmax_concurrent_downloads = 9"),
        script: "mkdir -p /etc/containerd/conf.d
printf \"version = 3\\n[RUNTIME.containerd.runtimes.boxed]\\nruntime_type = 'a.b.v1'\\n[IMAGES]\\ndiscard_unpacked_layers = false\\n\" >/etc/containerd/conf.d/a.toml",
        expect: &[
            "boxed.runtime_type=a.b.v1",
            "max_concurrent_downloads=9",
            "discard_unpacked_layers=false",
            "imports=[\"/etc/containerd/conf.d/*.toml\"]",
        ],
        ..PLAIN
    },
    Shape {
        name: "a hook that appends and reads the result, an edit made once, and a leftover call",
        toml: Some(""),
        hook: "printf \"[CRI.containerd.runtimes.hooked]\\nruntime_type = 'a.b.v1'\\n\" >>FILE
sed -i '1i oom_score = -7' FILE
containerd config dump >/dev/null",
        script: "printf \"[debug]\\nlevel = 'warn'\\n\" >>FILE\nCALL",
        expect: &["hooked.runtime_type=a.b.v1", "oom_score=-7", "debug.level=warn"],
        ..PLAIN
    },
    Shape {
        name: "a hook in schema 3 over TOML in schema 2, with bin_dirs",
        needs_containerd_2: true,
        toml: Some("[CRI]\nmax_concurrent_downloads = 9"),
        hook: "cat >>FILE <<END
[RUNTIME.containerd.runtimes.hooked]
runtime_type = 'a.b.v1'
[RUNTIME.cni]
bin_dirs = ['/opt/cni/bin', '/opt/more']
END",
        expect: &[
            "hooked.runtime_type=a.b.v1",
            "max_concurrent_downloads=9",
            "bin_dirs=[\"/opt/cni/bin\", \"/opt/more\"]",
        ],
        ..PLAIN
    },
];

/// Each configuration, the exit code, and the cause that the join must name.
const REFUSED: [(&str, i32, &str); 6] = [
    ("oom_score = 'high'", 2, "containerd refuses it"),
    (
        "[CRI]\nmax_concurrent_downloads = 'many'",
        2,
        "containerd refuses it",
    ),
    ("disabled_plugins = ['cri']", 2, "which kubelet needs"),
    ("imports = ['/etc/none.toml']", 2, "which does not exist"),
    (
        "[CRI.containerd.runtimes.nvidia.options]\nBinaryName = '/opt/nvidia-none'",
        1,
        "/opt/nvidia-none",
    ),
    (
        "[CRI]\nimage_pull_progress_timeout = 'soon'",
        2,
        "CRI plugin did not load",
    ),
];

const FORGET: &str = "rm -rf /var/lib/gpu-node-agent/bootstrap-* /etc/containerd/{config.d,conf.d}/* /etc/eks/containerd/*";
/// So many restarts would otherwise meet systemd's limit.
const BEGIN_BOOT: &str =
    "systemctl reset-failed; rm -f /run/nodeadm/init; gpu-node-agent init --resume --skip run";
const END_BOOT: &str = "gpu-node-agent init --resume --skip config";

#[tokio::test]
async fn containerd_1_runs_with_every_shape() -> Result<()> {
    try_all(1).await
}

#[tokio::test]
async fn containerd_2_runs_with_every_shape() -> Result<()> {
    try_all(2).await
}

async fn try_all(containerd: u8) -> Result<()> {
    let bench = Bench::start().await?;
    let spec = NodeSpec {
        containerd,
        ..NodeSpec::default()
    };
    let mut node = bench.node(spec).await?;
    node.boot(bench.node_config()).await?;
    super::joined(&node, "before").await?;
    for shape in SHAPES {
        if containerd == 2 || !shape.needs_containerd_2 {
            let tried = try_shape(&bench, &node, shape, containerd).await;
            tried.context(shape.name)?;
        }
    }

    node.sh(FORGET).await?;
    for (toml, code, cause) in REFUSED {
        node.metadata.set_user_data(node_config(&bench, ""));
        node.sh("systemctl reset-failed; gpu-node-agent init")
            .await?;
        let before = node.read("/etc/containerd/config.toml").await?;
        node.metadata.set_user_data(node_config(&bench, toml));
        // The second try finds containerd running with these very files.
        for _ in 0..2 {
            let run = node.exec(&["gpu-node-agent", "init"]).await?;
            let said = &run.stderr;
            ensure!(
                run.code == Some(code) && said.contains(cause),
                "{toml}: {said}"
            );
        }
        // Only a running containerd can tell that one.
        let changed = node.read("/etc/containerd/config.toml").await? != before;
        assert_eq!(changed, cause.contains("CRI plugin"), "{toml}");
    }
    node.metadata.set_user_data(node_config(&bench, ""));
    node.sh("systemctl reset-failed; gpu-node-agent init")
        .await?;
    node.run_pod("after").await
}

async fn try_shape(bench: &Bench, node: &Node, shape: &Shape, containerd: u8) -> Result<()> {
    let [hook, script] = [shape.hook, shape.script].map(|text| expand(bench, text));
    let mut parts = vec![
        ("text/cloud-boothook", hook.clone()),
        ("text/x-shellscript", script.clone()),
    ];
    parts.extend(
        shape
            .toml
            .map(|toml| ("application/node.eks.aws", node_config(bench, toml))),
    );
    node.metadata.set_user_data(super::mime(&parts));
    node.sh(FORGET).await?;
    for (boot, script) in [(1, script.as_str()), (2, "")] {
        node.sh(&format!(
            "set -e\n{BEGIN_BOOT}\n{hook}\n{script}\n{END_BOOT}"
        ))
        .await?;
        let dump = node.sh("containerd config dump").await?;
        let mut settings = Vec::new();
        flatten("", &Value::Table(dump.parse()?), &mut settings);
        // containerd 1.7 prints the tables of plugins that it does not have.
        settings.retain(|line| containerd == 2 || !line.contains("io.containerd.cri.v1"));
        for wanted in ALWAYS.iter().chain(shape.expect) {
            let end = wanted.trim_start_matches('!');
            let has = settings.iter().any(|line| line.ends_with(end));
            ensure!(
                has != wanted.starts_with('!'),
                "boot {boot}: {wanted}\n{dump}"
            );
        }
        let cri = node.sh("ctr plugins list | grep 'grpc.v1 *cri '").await?;
        ensure!(cri.trim_end().ends_with("ok"), "boot {boot}: {cri}");
    }
    Ok(())
}

fn expand(bench: &Bench, text: &str) -> String {
    text.replace("[CRI", "[plugins.'io.containerd.grpc.v1.cri'")
        .replace("[RUNTIME", "[plugins.'io.containerd.cri.v1.runtime'")
        .replace("[IMAGES", "[plugins.'io.containerd.cri.v1.images'")
        .replace("FILE", "/etc/containerd/config.toml")
        .replace("CALL", &bench.bootstrap_command(""))
}

fn node_config(bench: &Bench, toml: &str) -> String {
    let toml = serde_json::json!(expand(bench, toml));
    format!("{}  containerd:\n    config: {toml}\n", bench.node_config())
}

fn flatten(path: &str, value: &Value, lines: &mut Vec<String>) {
    match value {
        Value::Table(table) => {
            for (key, value) in table {
                flatten(&format!("{path}.{key}"), value, lines);
            }
        }
        Value::String(text) => lines.push(format!("{path}={text}")),
        other => lines.push(format!("{path}={other}")),
    }
}
