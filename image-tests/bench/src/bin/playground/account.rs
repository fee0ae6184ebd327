//! The playground's instances, and what EC2 and the device plugin would do for them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bench::{Bench, Disk, Node, NodeSpec};
use serde_json::json;

use crate::kit::Kit;
use crate::{Answer, Request};

const NOTICE: Duration = Duration::from_secs(120);
const JOIN_TIME_LIMIT: Duration = Duration::from_secs(90);
/// EC2's limit.
const LONGEST_USER_DATA: u64 = 16 << 10;

pub struct Account {
    nodes: BTreeMap<String, Node>,
    /// When each spot notice runs out.
    ends: BTreeMap<String, Instant>,
    kit: Kit,
    bench: Bench,
}

impl Account {
    pub fn new(bench: &Bench, kit: Kit) -> Self {
        Self {
            nodes: BTreeMap::new(),
            ends: BTreeMap::new(),
            kit,
            bench: bench.clone(),
        }
    }

    pub async fn serve(&mut self, request: Request) -> Result<Answer> {
        Ok(match request {
            Request::Launch { stock, user_data } => {
                Answer::Print(self.launch(stock, user_data).await?)
            }
            Request::Shell { node, command } => {
                let script = r#"cd; [ $# = 0 ] && TERM=xterm exec bash --login; exec "$@""#;
                let mut words = vec!["sh", "-c", script, "sh"];
                words.extend(command.iter().map(String::as_str));
                let command = self.node(&node)?.command(&words)?;
                let words = std::iter::once(command.get_program()).chain(command.get_args());
                Answer::Run(words.map(|it| it.to_string_lossy().into()).collect())
            }
            Request::Spot { node } => {
                ensure!(!self.ends.contains_key(&node), "{node} has its notice");
                let time = self.node(&node)?.metadata.spot_notice(NOTICE);
                self.ends.insert(node.clone(), Instant::now() + NOTICE);
                Answer::Print(format!("{node} will be terminated at {time}"))
            }
            Request::Xid { node, code } => {
                self.node(&node)?.xid(0, code)?;
                Answer::Print(format!("{node} has logged Xid {code}"))
            }
            Request::Terminate { node } => {
                self.terminate(&node).await?;
                Answer::Print(format!("{node} is terminated"))
            }
        })
    }

    /// Ends the instances whose notice has run out, and gives each new Node its GPU.
    pub async fn tend(&mut self) -> Result<()> {
        let due = self.ends.iter().filter(|(_, end)| **end <= Instant::now());
        for name in Vec::from_iter(due.map(|(name, _)| name.clone())) {
            self.terminate(&name).await?;
        }
        for object in self.bench.nodes().list(&Default::default()).await? {
            if json!(object.status)["capacity"]["nvidia.com/gpu"] != "1"
                && let Some(node) = object.metadata.name.and_then(|it| self.nodes.get(&it))
            {
                node.advertise_gpus(1).await?;
            }
        }
        Ok(())
    }

    fn node(&self, name: &str) -> Result<&Node> {
        let known = || json!(Vec::from_iter(self.nodes.keys()));
        let node = self.nodes.get(name);
        node.with_context(|| format!("there is no instance {name:?}; these run: {}", known()))
    }

    async fn launch(&mut self, stock: bool, user_data: Option<PathBuf>) -> Result<String> {
        let path = user_data.unwrap_or_else(|| self.kit.user_data());
        let read = || {
            let file = std::fs::metadata(&path)?;
            let fits = file.is_file() && file.len() <= LONGEST_USER_DATA;
            ensure!(fits, "user data is a file of at most 16 KiB");
            Ok(std::fs::read(&path)?)
        };
        let user_data = read().with_context(|| format!("cannot use {}", path.display()))?;
        let spec = NodeSpec {
            disk: if stock { Disk::Stock } else { Disk::Installed },
            ..NodeSpec::default()
        };
        let mut node = self.bench.node(spec).await?;
        self.kit.equip(&node, stock)?;
        node.boot(user_data).await?;
        // A node that is rebooting cannot be entered, and goes without the route.
        for other in self.nodes.values() {
            node.route_to(other).await?;
            drop(other.route_to(&node).await);
        }
        let name = node.name().to_owned();
        let node = self.nodes.entry(name.clone()).or_insert(node);
        let ready = tokio::time::timeout(JOIN_TIME_LIMIT, node.wait_ready()).await;
        ready.with_context(|| {
            format!(
                "{name} runs, but has not joined: try `instance shell {name} gpu-node-agent doctor`"
            )
        })??;
        node.advertise_gpus(1).await?;
        Ok(name)
    }

    async fn terminate(&mut self, name: &str) -> Result<()> {
        self.node(name)?;
        self.ends.remove(name);
        self.nodes.remove(name);
        let delete = ["delete", "node", "--ignore-not-found", name];
        self.bench.kubectl(&delete, "").await.map(drop)
    }
}
