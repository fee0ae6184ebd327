//! Every block of the manual goes to whatever would read it: `validate`, the API server or bash.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use bench::{Bench, agent_binary, repository, run};
use regex_lite::Regex;
use serde_json::{Value, json};
use tokio::process::Command;

use super::{Block, Page, files};

const PLACEHOLDER_CA: &str = "LS0tLS1CRUdJTi...";
/// A YAML block that is part of an object says so in its first line.
const PART: &str = "# In a";

async fn agent(arguments: &[&str], input: &str) -> Result<String> {
    let mut command = Command::new(agent_binary()?);
    run(command.args(arguments), input.as_bytes())
        .await?
        .stdout_if_ok()
}

struct Reader {
    bench: Bench,
    /// How often each of the two has been asked.
    validated: usize,
    dry_runs: usize,
}

impl Reader {
    /// A warning is a fault too, since an example should give none.
    async fn validate(&mut self, name: &str, text: &str) -> Result<()> {
        self.validated += 1;
        let path = self.bench.folder().join(name);
        std::fs::write(&path, text.replace(PLACEHOLDER_CA, &self.bench.ca_base64()))?;
        let report = agent(&["validate", "--output=json", &path.to_string_lossy()], "").await?;
        let problems = &serde_json::from_str::<Value>(&report)?["problems"];
        ensure!(*problems == json!([]), "{problems}");
        Ok(())
    }

    async fn dry_run(&mut self, manifests: &str) -> Result<()> {
        self.dry_runs += 1;
        let create = [
            "create",
            "--dry-run=server",
            "--validate=strict",
            "--filename=-",
        ];
        self.bench.kubectl(&create, manifests).await.map(drop)
    }

    /// Completes a part with the least that its object needs.
    async fn part(&mut self, text: &str) -> Result<()> {
        let (mut part, first) = (serde_saphyr::from_str::<Value>(text)?, text.lines().next());
        let pod = json!({"apiVersion": "v1", "kind": "Pod"});
        let labels = json!({"labels": {"app": "example"}});
        let (mut whole, spec) = match first.unwrap_or_default() {
            "# In a NodeConfig" => {
                let header = "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig";
                let both = format!("{}---\n{header}\n{text}", self.bench.node_config());
                return self.validate("user-data", &both).await;
            }
            "# In a pod" => (pod, "/spec"),
            "# In a pod's spec" => {
                part = json!({"spec": part});
                (pod, "/spec")
            }
            "# In a Deployment's spec" => {
                part = json!({"spec": part});
                let selector = json!({"matchLabels": labels["labels"]});
                let spec = json!({"selector": selector, "template": {"metadata": labels}});
                let whole = json!({"apiVersion": "apps/v1", "kind": "Deployment", "spec": spec});
                (whole, "/spec/template/spec")
            }
            other => bail!("{other:?} names no object that this test knows"),
        };
        fill(&mut whole, &json!({"metadata": {"name": "example"}}));
        fill(&mut part, &whole);
        fill(&mut part, &json!({"spec": {}}));
        let spec = part.pointer_mut(spec).context("it has no pod")?;
        fill(spec, &json!({"containers": [{}]}));
        fill(
            &mut spec["containers"][0],
            &json!({"name": "main", "image": "example"}),
        );
        self.dry_run(&part.to_string()).await
    }

    /// Commands must parse, and the settings that they write must be valid.
    async fn commands(&mut self, text: &str) -> Result<()> {
        let parsed = run(Command::new("bash").arg("-n"), text.as_bytes()).await?;
        parsed.stdout_if_ok()?;
        let written =
            r"gpu-node-agent/settings='([^']*)'|'([^']*)' \| sudo tee /etc/gpu-node-agent";
        for found in Regex::new(written)?.captures_iter(text) {
            let settings = found.get(1).or(found.get(2)).unwrap();
            self.validate("settings.toml", settings.as_str()).await?;
        }
        Ok(())
    }

    async fn read(&mut self, Block { language, text, .. }: &Block) -> Result<()> {
        let user_data = ["#!", "MIME-Version:", "#cloud-config"].iter();
        let user_data = user_data.into_iter().any(|it| text.starts_with(it));
        match language.as_str() {
            _ if user_data || text.contains("kind: NodeConfig") => {
                self.validate("user-data", text).await
            }
            "toml" => self.validate("settings.toml", text).await,
            "yaml" if text.starts_with(PART) => self.part(text).await,
            "yaml" => self.dry_run(text).await,
            "sh" => self.commands(text).await,
            "json" => Ok(serde_json::from_str::<Value>(text).map(drop)?),
            "console" | "text" | "hcl" | "python" | "rust" | "promql" | "mermaid" => Ok(()),
            other => bail!("{other:?} is no language that this test knows"),
        }
    }
}

/// Gives `value` the members of `defaults` that it lacks.
fn fill(value: &mut Value, defaults: &Value) {
    match defaults {
        _ if value.is_null() => *value = defaults.clone(),
        Value::Object(members) => members
            .iter()
            .for_each(|(key, it)| fill(&mut value[key], it)),
        _ => {}
    }
}

/// The operators are not on the bench. Their kinds take any fields, so only the metadata is checked.
async fn define_custom_kinds(bench: &Bench) -> Result<()> {
    for (group, version, kind, plural, scope) in [
        (
            "monitoring.coreos.com",
            "v1alpha1",
            "ScrapeConfig",
            "scrapeconfigs",
            "Namespaced",
        ),
        (
            "monitoring.coreos.com",
            "v1",
            "PodMonitor",
            "podmonitors",
            "Namespaced",
        ),
        (
            "monitoring.coreos.com",
            "v1",
            "PrometheusRule",
            "prometheusrules",
            "Namespaced",
        ),
        (
            "karpenter.k8s.aws",
            "v1",
            "EC2NodeClass",
            "ec2nodeclasses",
            "Cluster",
        ),
        ("karpenter.sh", "v1", "NodePool", "nodepools", "Cluster"),
    ] {
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let versions =
            json!([{"name": version, "served": true, "storage": true, "schema": schema}]);
        let definition = json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": versions},
        });
        bench.apply(&definition.to_string()).await?;
    }
    let established = ["wait", "--for=condition=Established", "--all", "crd"];
    bench.kubectl(&established, "").await.map(drop)
}

#[tokio::test]
async fn user_data_and_settings_validate_and_the_api_server_takes_every_manifest() -> Result<()> {
    let bench = Bench::start().await?;
    define_custom_kinds(&bench).await?;
    let mut blocks = Vec::from_iter(Page::all()?.into_iter().flat_map(|page| page.blocks));
    let shipped = [
        "docs/*.yaml",
        "agent/*.yaml",
        "monitoring/operator.yaml",
        ":!*/cases/*",
    ];
    let recipes = [
        "terraform/examples/*.yaml",
        "terraform/recipes/karpenter/*.yaml",
    ];
    for path in files(&[&shipped[..], &recipes].concat())? {
        let text = std::fs::read_to_string(repository().join(&path))?;
        let (place, language) = (path.display().to_string(), "yaml".into());
        blocks.push(Block {
            place,
            language,
            text,
        });
    }
    let (mut reader, mut faults) = (
        Reader {
            bench,
            validated: 0,
            dry_runs: 0,
        },
        Vec::new(),
    );
    for block in &blocks {
        if let Err(error) = reader.read(block).await {
            faults.push(format!("{}: {error:#}", block.place));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    println!(
        "{} validated, {} dry runs",
        reader.validated, reader.dry_runs
    );
    assert!(reader.validated >= 10 && reader.dry_runs >= 10);

    for (language, text) in [
        ("toml", "[health]\nacton = \"notify\""),
        (
            "sh",
            "kubectl annotate nodes --all gpu-node-agent/settings='health.action = \"no\"'",
        ),
        (
            "sh",
            "#!/bin/bash\n/etc/eks/bootstrap.sh my-cluster --ip-family ipv5",
        ),
        ("yaml", "# In a NodeConfig\nspec: {kubelet: {flag: []}}"),
        ("yaml", "# In a pod's spec\nterminationGracePeriod: 30"),
        ("", "unlabelled"),
    ] {
        let (place, language, text) = (String::new(), language.into(), text.to_owned());
        let wrong = Block {
            place,
            language,
            text,
        };
        assert!(reader.read(&wrong).await.is_err(), "{}", wrong.text);
    }
    Ok(())
}

#[tokio::test]
async fn the_targets_commands_flags_and_settings_that_it_names_exist() -> Result<()> {
    let mut targets = String::new();
    for path in files(&["Makefile", "*.mk"])? {
        targets += &std::fs::read_to_string(repository().join(path))?;
    }
    let root = tempfile::tempdir()?;
    let root = format!("--root={}", root.path().display());
    let settings: Value =
        serde_json::from_str(&agent(&[&root, "settings", "--output=json"], "").await?)?;
    let keys = settings["settings"]
        .as_array()
        .context("no settings")?
        .iter();
    let keys = BTreeSet::from_iter(keys.filter_map(|it| it["key"].as_str()));

    let make = Regex::new(r"(?m)(?:^|\s)make ([a-z][a-z-]*)")?;
    let call = Regex::new(r"(?m)(?:^|\$ |sudo |\| )gpu-node-agent((?: [a-z]+)+)([^#|\n]*)")?;
    let setting = Regex::new(
        r"^((?:bootstrap|health|efa|notices|drain|lifecycle|webhook|metrics)\.[a-z_]+)( = .*)?$",
    )?;
    let mut faults = Vec::new();
    for page in Page::all()? {
        let commands = page
            .blocks
            .iter()
            .filter(|it| ["sh", "console"].contains(&&*it.language));
        let mut absent = |name: &str| faults.push(format!("{}: {name}", page.path.display()));
        for text in commands.map(|it| &it.text).chain(&page.spans) {
            for found in make.captures_iter(text) {
                if !targets.contains(&format!("\n{}:", &found[1])) {
                    absent(&found[0]);
                }
            }
            for found in call.captures_iter(text) {
                let words = Vec::from_iter(found[1].split_whitespace().take(2).chain(["--help"]));
                let help = agent(&words, "").await.unwrap_or_default();
                let flags = found[2].split([' ', '=']).filter(|it| it.starts_with("--"));
                if help.is_empty() || flags.into_iter().any(|flag| !help.contains(flag)) {
                    absent(&found[0]);
                }
            }
            if let Some(found) = setting.captures(text)
                && !keys.contains(&found[1])
                && !["md", "sh", "rs", "json"]
                    .iter()
                    .any(|it| text.ends_with(&format!(".{it}")))
            {
                absent(text);
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
