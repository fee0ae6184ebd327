//! Runs `nvidia-bug-report.sh`. On a broken GPU it is known to hang.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{AccessFlags, Pid, access};
use tokio::process::Command;
use tokio::time::timeout;

use crate::host::Root;

/// The script adds `.gz` where it finds gzip.
pub const FILE: &str = "nvidia-bug-report.log";
pub const SIZE_LIMIT: u64 = 32 << 20;
const SCRIPT: &str = "nvidia-bug-report.sh";
const FOLDERS: [&str; 4] = ["/usr/bin", "/usr/local/bin", "/usr/sbin", "/bin"];

/// Ends the script and all that it has started, without waiting: one may be stuck in the driver.
struct Group(Pid);

impl Drop for Group {
    fn drop(&mut self) {
        let _ = killpg(self.0, Signal::SIGKILL);
    }
}

/// Leaves the report in `folder`, as far as it got, and says how that went.
pub async fn collect(root: &Root, folder: &str, time_limit: Duration) -> Result<String> {
    let mut scripts = FOLDERS
        .iter()
        .map(|folder| root.path(format!("{folder}/{SCRIPT}")));
    let Some(script) = scripts.find(|script| script.is_file()) else {
        return Ok("not installed".into());
    };
    let folder = std::path::absolute(root.path(folder))?;
    let scratch = folder.join("unfinished");
    let _ = fs::remove_dir_all(&scratch);
    let made = DirBuilder::new().mode(0o700).create(&scratch);
    made.with_context(|| format!("cannot create {}", scratch.display()))?;

    access(&script, AccessFlags::X_OK).with_context(|| format!("cannot run {SCRIPT}"))?;
    // POSIX has `ulimit` count in blocks of 512 bytes.
    let blocks = SIZE_LIMIT / 512;
    let confined = format!(r#"umask 077 && ulimit -c 0 && ulimit -f {blocks} && exec "$0" "$@""#);
    let mut command = Command::new("/bin/sh");
    command
        .args(["-c", &confined])
        .arg(std::path::absolute(script)?)
        .arg("--output-file")
        .arg(scratch.join(FILE))
        .current_dir(&scratch)
        // Ours may hold a proxy's password.
        .env_clear()
        .env("PATH", FOLDERS.join(":"))
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0);
    let mut child = command
        .spawn()
        .with_context(|| format!("cannot run {SCRIPT}"))?;
    let group = child.id().map(|pid| Group(Pid::from_raw(pid as i32)));
    let outcome = match timeout(time_limit, child.wait()).await {
        Ok(Ok(status)) if status.success() => "complete".into(),
        Ok(status) => format!("ended with {}", status?),
        Err(_) => format!("stopped after {} s", time_limit.as_secs()),
    };
    drop(group);

    let mut names = [format!("{FILE}.gz"), FILE.into()].into_iter();
    let size = names.find_map(|name| {
        fs::rename(scratch.join(&name), folder.join(&name)).ok()?;
        Some(fs::metadata(folder.join(name)).ok()?.len())
    });
    let _ = fs::remove_dir_all(&scratch);
    Ok(match size {
        None => format!("{outcome}, and wrote nothing"),
        Some(SIZE_LIMIT..) => format!("cut off at {} MiB", SIZE_LIMIT >> 20),
        Some(_) => outcome,
    })
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;
    use tokio::time::{advance, sleep};

    use super::*;

    const LONG: Duration = Duration::from_secs(600);

    /// Copied, since a file that this process wrote may still be open in another test's fork.
    fn with_script(text: &str) -> (TempDir, Root) {
        let folder = tempfile::tempdir().unwrap();
        let root = Root::new(Some(folder.path().into()));
        root.write("/case/script", format!("#!/bin/sh\n{text}"), 0o755)
            .unwrap();
        fs::create_dir_all(root.path("/usr/bin")).unwrap();
        let mut copy = std::process::Command::new("cp");
        copy.args([
            root.path("/case/script"),
            root.path("/usr/bin").join(SCRIPT),
        ]);
        assert!(copy.status().unwrap().success());
        (folder, root)
    }

    #[tokio::test]
    async fn a_report_that_never_ends_is_cut_off_at_the_size_limit() {
        let (_folder, root) = with_script("yes >\"$2\"");
        assert_eq!(
            collect(&root, "/case", LONG).await.unwrap(),
            "cut off at 32 MiB"
        );
        assert_eq!(root.list("/case").unwrap(), [FILE, "script"]);
        let report = fs::metadata(root.path("/case").join(FILE)).unwrap();
        assert_eq!(report.len(), SIZE_LIMIT);
    }

    #[tokio::test]
    async fn the_script_keeps_its_files_private_and_cannot_dump_core() {
        let (_folder, root) = with_script("echo $(umask) $(ulimit -H -c) >\"$2\"");
        assert_eq!(collect(&root, "/case", LONG).await.unwrap(), "complete");
        let report = root.read_text(format!("/case/{FILE}")).unwrap();
        assert_eq!(report.unwrap(), "0077 0\n");
    }

    #[tokio::test]
    async fn a_hang_keeps_what_was_written_and_leaves_no_process() {
        let (_folder, root) =
            with_script("echo begun >\"$2\"; sleep 900 & echo $! >../new; mv ../new ../pid; wait");
        let soon = || sleep(Duration::from_millis(20));
        let run_out = async {
            while !root.exists("/case/pid") {
                soon().await;
            }
            tokio::time::pause();
            advance(LONG).await;
            tokio::time::resume();
        };
        let (outcome, ()) = tokio::join!(collect(&root, "/case", LONG), run_out);
        assert_eq!(outcome.unwrap(), "stopped after 600 s");
        let text = |name: &str| root.read_text(format!("/case/{name}")).unwrap().unwrap();
        assert_eq!(text(FILE), "begun\n");

        let status = format!("/proc/{}/status", text("pid").trim());
        let ended = async {
            while fs::read_to_string(&status).is_ok_and(|it| !it.contains("zombie")) {
                soon().await;
            }
        };
        timeout(Duration::from_secs(60), ended).await.unwrap();
    }
}
