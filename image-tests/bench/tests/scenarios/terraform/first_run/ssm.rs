//! SSM Run Command, with the real one's limits and delays. Its one instance is a bench node.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use bench::{Node, Output};
use serde_json::{Value, json};
use stand_ins::{Aws, Call, Reply};

#[derive(Clone, Default)]
pub struct Ssm(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    instance: Option<String>,
    /// The instance's agent is late for the first command.
    registered: bool,
    /// The first command is late in being listed.
    listed: bool,
    commands: Vec<(String, Option<Output>)>,
}

impl Ssm {
    pub fn answer_on(aws: &Aws) -> Self {
        let ssm = Self::default();
        let (sender, reader) = (ssm.0.clone(), ssm.0.clone());
        aws.on("SendCommand", move |call| sender.lock().unwrap().send(call));
        aws.on("GetCommandInvocation", move |call| {
            reader.lock().unwrap().invocation(call)
        });
        ssm
    }

    /// Runs on `node` each command for the instance `id`, and returns only with an error.
    pub async fn serve<T>(&self, id: &str, node: &Node) -> Result<T> {
        self.0.lock().unwrap().instance = Some(id.to_owned());
        let mut next = 0;
        loop {
            let command = self.0.lock().unwrap().commands.get(next).cloned();
            let Some((script, _)) = command else {
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let output = node
                .exec(&["env", "-u", "HOME", "sh", "-c", &script])
                .await?;
            self.0.lock().unwrap().commands[next].1 = Some(output);
            next += 1;
        }
    }
}

impl State {
    fn send(&mut self, call: &Call) -> Reply {
        let refuse = |code| Reply::error(call, 400, code, "");
        let parameters: Value = serde_json::from_str(call.param("Parameters")).unwrap_or_default();
        let lines = serde_json::from_value::<Vec<String>>(parameters["commands"].clone());
        let known = |id| call.param("InstanceIds") == format!("[{id:?}]");
        if call.param("DocumentName") != "AWS-RunShellScript" {
            return refuse("InvalidDocument");
        }
        if call.param("Parameters").len() > 64_000 {
            return refuse("MaxDocumentSizeExceeded");
        }
        let Ok(lines) = lines else {
            return refuse("InvalidParameters");
        };
        if !self.instance.as_deref().is_some_and(known)
            || !std::mem::replace(&mut self.registered, true)
        {
            return refuse("InvalidInstanceId");
        }
        let id = format!("{:036}", self.commands.len());
        self.commands.push((lines.join("\n"), None));
        Reply::json(&json!({"Command": {"CommandId": id, "Status": "Pending"}}))
    }

    fn invocation(&mut self, call: &Call) -> Reply {
        let number = call.param("CommandId").parse::<usize>().ok();
        let listed = std::mem::replace(&mut self.listed, true)
            && self.instance.as_deref() == Some(call.param("InstanceId"));
        let first = |text: &str, limit| String::from_iter(text.chars().take(limit));
        match number
            .filter(|_| listed)
            .and_then(|number| self.commands.get(number))
        {
            None => Reply::error(call, 400, "InvocationDoesNotExist", ""),
            Some((_, None)) => Reply::json(&json!({"Status": "InProgress", "ResponseCode": -1})),
            Some((_, Some(output))) => Reply::json(&json!({
                "Status": if output.code == Some(0) { "Success" } else { "Failed" },
                "ResponseCode": output.code,
                "StandardOutputContent": first(&output.stdout, 24_000),
                "StandardErrorContent": first(&output.stderr, 8_000),
            })),
        }
    }
}
