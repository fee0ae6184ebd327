//! Runs a vendor's install script.

use std::collections::VecDeque;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe::Receiver;
use tokio::process::Command;
use tokio::time::timeout;

use crate::host::Root;

const LINE_LIMIT: u64 = 4096;
const LINES_IN_ERROR: usize = 5;
/// A daemon that the script started may keep its output open for good.
const LAST_OUTPUT: Duration = Duration::from_secs(2);

/// Runs it in its own folder, and hands each line of its output to `log`.
pub async fn run(
    root: &Root,
    script: &Path,
    arguments: impl IntoIterator<Item = &str>,
    time_limit: Duration,
    log: impl Fn(&str),
) -> Result<()> {
    let (output, input) = std::io::pipe()?;
    let mut command = Command::new("/bin/bash");
    command
        .arg(script)
        .args(arguments)
        .current_dir(script.parent().unwrap_or(script));
    command.envs(root.folder().map(|folder| ("GPU_NODE_AGENT_ROOT", folder)));
    command
        .stdin(Stdio::null())
        .stdout(input.try_clone()?)
        .stderr(input)
        .kill_on_drop(true);
    let mut process = command.spawn().context("cannot start /bin/bash")?;
    // It holds the pipe's other end.
    drop(command);

    let mut output = BufReader::new(Receiver::from_owned_fd(output.into())?);
    let mut last = VecDeque::new();
    let ended = {
        let mut relay = std::pin::pin!(async {
            let mut bytes = Vec::new();
            while (&mut output)
                .take(LINE_LIMIT)
                .read_until(b'\n', &mut bytes)
                .await
                .is_ok_and(|length| length > 0)
            {
                let line = String::from_utf8_lossy(&std::mem::take(&mut bytes))
                    .trim()
                    .to_owned();
                if !line.is_empty() {
                    log(&line);
                    last.push_front(line);
                    last.truncate(LINES_IN_ERROR);
                }
            }
        });
        let mut ended = std::pin::pin!(timeout(time_limit, process.wait()));
        tokio::select! {
            () = &mut relay => ended.await,
            ended = &mut ended => { let _ = timeout(LAST_OUTPUT, relay).await; ended }
        }
    };
    let last = last.into_iter().rev().collect::<Vec<_>>().join(" | ");
    match ended {
        Ok(Ok(status)) if status.success() => Ok(()),
        Ok(status) => bail!("it ended with {}, after: {last}", status?),
        Err(_) => bail!(
            "it was stopped after {} s, at: {last}",
            time_limit.as_secs()
        ),
    }
}
