//! Child processes that cannot outlive the test.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use tokio::io::AsyncWriteExt;

use crate::tools::source;
use crate::wait::{Hopeless, PATIENCE};

/// How a command ended.
#[derive(Clone, Debug)]
pub struct Output {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn stdout_if_ok(self) -> Result<String> {
        let (code, stdout, stderr) = (self.code, self.stdout, self.stderr);
        ensure!(code == Some(0), "exit code {code:?}: {stderr}{stdout}");
        Ok(stdout)
    }
}

/// Runs `command` to its end, with `input` as its standard input.
pub async fn run(command: &mut tokio::process::Command, input: &[u8]) -> Result<Output> {
    let name = format!("{:?}", command.as_std().get_program());
    command.stdin(Stdio::piped()).kill_on_drop(true);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command
        .spawn()
        .with_context(|| format!("starting {name}"))?;
    let mut stdin = child.stdin.take().expect("a pipe");
    // A command may end without reading its input, and its exit code says why.
    let feed = async move { drop(stdin.write_all(input).await) };
    let finish = async { tokio::join!(feed, child.wait_with_output()).1 };
    let output = tokio::time::timeout(PATIENCE * 2, finish).await;
    let output = output.with_context(|| format!("{name} did not end"))??;
    Ok(Output {
        code: output.status.code(),
        stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    })
}

/// Starts a direct child, to be measured or killed. Its output is added to `log`.
pub fn child(command: Command, log: &Path) -> Result<tokio::process::Child> {
    let log = File::options().create(true).append(true).open(log)?;
    let mut setpriv = Command::new("setpriv");
    setpriv.args(["--pdeathsig", "KILL", "--"]);
    append(&mut setpriv, &command);
    let mut command = tokio::process::Command::from(setpriv);
    command.stdout(log.try_clone()?).stderr(log);
    Ok(command.kill_on_drop(true).spawn()?)
}

/// Has `launcher` run `command`, with its arguments and the variables that it sets or removes.
fn append(launcher: &mut Command, command: &Command) {
    launcher.arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => launcher.env(name, value),
            None => launcher.env_remove(name),
        };
    }
}

/// Runs `ip` with these space-separated arguments.
pub(crate) async fn ip(arguments: &str) -> Result<()> {
    let mut command = tokio::process::Command::new("ip");
    let output = run(command.args(arguments.split(' ')), b"").await?;
    let printed = output.stdout_if_ok();
    printed.map(drop).with_context(|| format!("ip {arguments}"))
}

/// A long-running process that ends when this is dropped, or when the test dies.
pub struct Daemon {
    child: Mutex<Child>,
    log: Option<PathBuf>,
}

impl Daemon {
    /// Runs `command` in `folder`, with its output in `NAME.log` there.
    pub(crate) fn guarded(folder: &Path, name: &str, command: &Command) -> Result<Self> {
        let mut guard = Command::new(source("scripts/guard"));
        guard.current_dir(folder).arg(folder);
        append(&mut guard, command);
        Self::script(&mut guard, Some(folder.join(format!("{name}.log"))))
    }

    /// Runs a script that cleans up and ends when its standard input closes.
    pub(crate) fn script(command: &mut Command, log: Option<PathBuf>) -> Result<Self> {
        match &log {
            Some(path) => {
                let file = File::options().create(true).append(true).open(path)?;
                command.stdout(file.try_clone()?).stderr(file)
            }
            None => command.stdout(Stdio::null()).stderr(Stdio::null()),
        };
        // Its own process group keeps Ctrl-C from stopping it before it has cleaned up.
        let child = command.stdin(Stdio::piped()).process_group(0).spawn();
        let child = Mutex::new(child.with_context(|| format!("starting {command:?}"))?);
        Ok(Self { child, log })
    }

    /// Everything that it has printed.
    pub fn log(&self) -> String {
        let bytes = self.log.as_ref().and_then(|path| std::fs::read(path).ok());
        String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
    }

    /// Fails, and ends any wait that asked, if the process has ended.
    pub fn ensure_running(&self) -> Result<()> {
        if let Some(status) = self.child.lock().unwrap().try_wait()? {
            let name = self.log.as_deref().and_then(Path::file_stem);
            let (name, log) = (name.unwrap_or_default().display(), self.log());
            bail!(Hopeless(format!(
                "{name} ended ({status}):\n{}",
                tail(&log, 20)
            )));
        }
        Ok(())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // Waiting closes its standard input first.
        let _ = self.child.get_mut().map(Child::wait);
    }
}

/// The last lines of `text`, each cut to a readable length.
pub(crate) fn tail(text: &str, lines: usize) -> String {
    let skipped = text.lines().count().saturating_sub(lines);
    let cut = |line: &str| line.chars().take(400).chain(['\n']).collect::<String>();
    text.lines().skip(skipped).map(cut).collect()
}
