//! User data in the shapes that people have published goes through `validate`, a join and a reboot.
//!
//! The shapes share three nodes. `PUBLISHED_ALONE=NAME` (or `all`) gives each a node of its own.

use anyhow::{Context, Result, ensure};
use bench::{Bench, NodeSpec, agent_binary, run};
use serde_json::Value;

use super::joined;

const SCRIPT: &str = "text/x-shellscript";
const NODE_CONFIG: &str = "application/node.eks.aws";
const CLOUD_CONFIG: &str = "text/cloud-config";

struct Shape {
    name: &'static str,
    /// Without MIME if the type is empty. See [`fill`] for the words between `@`.
    parts: &'static [(&'static str, &'static str)],
    /// The shape that does the joining for it when it is alone.
    needs: Option<&'static str>,
    /// Words of each warning that `validate` gives.
    warnings: &'static [&'static str],
    /// Text in the Node object, after either boot.
    shows: &'static [&'static str],
    /// A script that succeeds in the node, after either boot.
    holds: &'static str,
}

const PLAIN: Shape = Shape {
    name: "",
    parts: &[],
    needs: None,
    warnings: &[],
    shows: &[],
    holds: "true",
};

const SHAPES: [Shape; 13] = [
    Shape {
        name: "module",
        parts: &[(SCRIPT, include_str!("published/module.txt"))],
        ..PLAIN
    },
    Shape {
        name: "proxy-hook",
        parts: &[(
            "text/cloud-boothook",
            include_str!("published/proxy-hook.txt"),
        )],
        needs: Some("module"),
        warnings: &["docker.service.d", "the unit docker"],
        holds: r"tr '\0' '\n' </proc/$(systemctl show --value -p MainPID kubelet)/environ | grep ^HTTPS_PROXY=",
        ..PLAIN
    },
    Shape {
        name: "profile",
        parts: &[(SCRIPT, include_str!("published/profile.txt"))],
        needs: Some("module"),
        holds: "grep -e --max-pods=77 /etc/eks/kubelet/environment",
        shows: &[r#""pods":"77""#],
        ..PLAIN
    },
    Shape {
        name: "docker",
        parts: &[(SCRIPT, include_str!("published/docker.txt"))],
        needs: Some("module"),
        warnings: &["daemon.json", "the unit docker"],
        ..PLAIN
    },
    Shape {
        name: "warm-pool",
        parts: &[
            (
                CLOUD_CONFIG,
                "#cloud-config\ncloud_final_modules:\n- [scripts-user, always]\n",
            ),
            (SCRIPT, include_str!("published/warm-pool.txt")),
        ],
        shows: &[r#""pool":"warm""#],
        ..PLAIN
    },
    Shape {
        name: "jinja",
        parts: &[("", include_str!("published/jinja.txt"))],
        warnings: &["the unit docker"],
        shows: &[r#""born":"i-"#, r#""key":"example.com/gpu""#],
        ..PLAIN
    },
    Shape {
        name: "helper-files",
        parts: &[(CLOUD_CONFIG, include_str!("published/helper-files.txt"))],
        shows: &[r#""group":"otter""#],
        holds: "jq -e '.registryPullQPS == 31' /etc/kubernetes/kubelet/config.json",
        ..PLAIN
    },
    Shape {
        name: "heredoc",
        parts: &[("", include_str!("published/heredoc.txt"))],
        shows: &[r#""cache":"disk""#],
        ..PLAIN
    },
    Shape {
        name: "own-containerd",
        parts: &[("", include_str!("published/own-containerd.txt"))],
        holds: "containerd config dump | grep -E 'default_runtime_name = .nvidia.'",
        ..PLAIN
    },
    Shape {
        name: "node-config",
        parts: &[
            (SCRIPT, include_str!("published/node-config.txt")),
            (
                NODE_CONFIG,
                "@CONFIG@  kubelet:\n    config: {maxPods: 61}\n",
            ),
        ],
        warnings: &["does not read"],
        shows: &[r#""pods":"61""#],
        ..PLAIN
    },
    Shape {
        name: "zone-label",
        parts: &[(SCRIPT, include_str!("published/zone-label.txt"))],
        needs: Some("node-config"),
        shows: &[r#""example.com/subnets":"us-"#],
        ..PLAIN
    },
    Shape {
        name: "extra-runtime",
        parts: &[(SCRIPT, include_str!("published/extra-runtime.txt"))],
        needs: Some("node-config"),
        holds: "containerd config dump | grep runtimes.boxed && containerd config dump | grep runtimes.nvidia",
        ..PLAIN
    },
    Shape {
        name: "mirror",
        parts: &[("", include_str!("published/mirror.txt"))],
        holds: "{ containerd config dump; cat /etc/containerd/certs.d/*/* || true; } | grep mirror.example",
        ..PLAIN
    },
];

fn shape(name: &str) -> Result<&'static Shape> {
    let found = SHAPES.iter().find(|shape| shape.name == name);
    found.with_context(|| format!("there is no shape {name}"))
}

fn fill(shapes: &[&Shape], bench: &Bench, metadata: &str) -> String {
    let parts: Vec<_> = shapes.iter().flat_map(|shape| shape.parts).collect();
    let text = match parts[..] {
        [("", body)] => (*body).to_owned(),
        _ => {
            let parts = parts
                .iter()
                .map(|(kind, body)| format!("--edge\nContent-Type: {kind}\n\n{body}"));
            let parts: String = parts.collect();
            format!(
                "Content-Type: multipart/mixed; boundary=edge\nMIME-Version: 1.0\n\n{parts}--edge--\n"
            )
        }
    };
    text.replace("@CONFIG@", &bench.node_config())
        .replace("@CLUSTER@", Bench::CLUSTER)
        .replace("@ENDPOINT@", &bench.endpoint())
        .replace("@CA@", &bench.ca_base64())
        .replace("@CIDR@", &bench.service_cidr())
        .replace("@METADATA@", metadata)
}

async fn try_shapes(names: &[&str], containerd: u8) -> Result<()> {
    let shapes = names
        .iter()
        .map(|name| shape(name))
        .collect::<Result<Vec<_>>>()?;
    let bench = Bench::start().await?;
    let spec = NodeSpec {
        containerd,
        ..NodeSpec::default()
    };
    let mut node = bench.node(spec).await?;
    node.metadata
        .set("meta-data/autoscaling/target-lifecycle-state", "InService");
    let user_data = fill(&shapes, &bench, node.metadata.url());

    let mut validate = tokio::process::Command::new(agent_binary()?);
    validate.args(["validate", "--output", "json", "-"]);
    let report = run(&mut validate, user_data.as_bytes()).await?.stdout;
    let report: Value = serde_json::from_str(&report)?;
    let problems = report["problems"].as_array().context("no problems")?;
    let expected: Vec<_> = shapes.iter().flat_map(|shape| shape.warnings).collect();
    let said =
        |(problem, words): (&Value, &&&str)| problem["message"].to_string().contains(**words);
    ensure!(
        report["valid"] == true
            && problems.len() == expected.len()
            && problems.iter().zip(&expected).all(said),
        "validate should warn of {expected:?}: {report}"
    );

    node.boot(user_data).await?;
    for pod in ["first-boot", "second-boot"] {
        let object = joined(&node, pod).await?.to_string();
        for Shape {
            name, shows, holds, ..
        } in &shapes
        {
            for text in *shows {
                ensure!(
                    object.contains(text),
                    "{name}, {pod}: no {text} in {object}"
                );
            }
            node.sh(holds)
                .await
                .with_context(|| format!("{name}, {pod}"))?;
        }
        if pod == "first-boot" {
            node.reboot().await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn al2s_habits_around_a_call_join_and_reboot() -> Result<()> {
    try_shapes(&["proxy-hook", "docker", "profile", "module"], 1).await
}

#[tokio::test]
async fn scripts_beside_a_node_config_join_and_reboot() -> Result<()> {
    try_shapes(&["zone-label", "extra-runtime", "node-config"], 2).await
}

#[tokio::test]
async fn files_and_commands_of_cloud_config_join_and_reboot() -> Result<()> {
    let Ok(chosen) = std::env::var("PUBLISHED_ALONE") else {
        return try_shapes(&["helper-files"], 2).await;
    };
    let names = match chosen.as_str() {
        "all" => SHAPES.iter().map(|shape| shape.name).collect(),
        name => vec![name],
    };
    for name in names {
        let names = Vec::from_iter([name].into_iter().chain(shape(name)?.needs));
        try_shapes(&names, 2).await.context(name.to_owned())?;
    }
    Ok(())
}
