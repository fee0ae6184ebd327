//! The evidence in one archive. User data, saved inputs, the kubeconfig and
//! containerd's configuration are left out, since they may hold credentials.

use std::path::Path;
use std::sync::LazyLock;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use regex_lite::Regex;

use super::doctor::Diagnosis;
use super::status;
use crate::health::evidence;
use crate::host::{Root, journal};
use crate::kubelet::KUBELET_ENVIRONMENT;
use crate::proxy;
use crate::settings::Settings;

const JOURNAL_LINES: usize = 5000;
const JOURNALS: [(&str, &str, &str); 4] = [
    ("agent.log", journal::AGENT, "verbose"),
    ("containerd.log", "--unit=containerd", "short-iso-precise"),
    ("kubelet.log", "--unit=kubelet", "short-iso-precise"),
    ("kernel.log", "--dmesg", "short-iso-precise"),
];
const FILES: [&str; 6] = [
    KUBELET_ENVIRONMENT,
    "/etc/kubernetes/kubelet/config.json",
    "/etc/eks/kubelet-version.txt",
    "/etc/eks/containerd-version.txt",
    "/proc/driver/nvidia/version",
    "/var/lib/gpu-node-agent/health-proof.json",
];

/// Writes a gzipped tar that only its owner can read. What cannot be had is noted in its place.
pub async fn write(root: &Root, diagnosis: &Diagnosis, path: &Path) -> Result<()> {
    let json = |value| Ok(serde_json::to_string_pretty(&value)?);
    let mut members: Vec<(String, Result<String>)> = vec![
        ("doctor.json".into(), json(serde_json::to_value(diagnosis)?)),
        (
            "status.json".into(),
            status::gather(root)
                .await
                .and_then(|status| json(serde_json::to_value(status)?)),
        ),
        (
            "settings.json".into(),
            Settings::load(root).and_then(|settings| json(serde_json::to_value(settings)?)),
        ),
    ];
    for (name, selection, format) in JOURNALS {
        members.push((
            name.into(),
            journal::read(root, &[selection], JOURNAL_LINES, format).await,
        ));
    }
    for file in FILES {
        members.extend(
            root.read_text(file)
                .transpose()
                .map(|text| (format!("files{file}"), text)),
        );
    }
    members.extend(evidence::files(root));

    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for (name, text) in members {
        let text = text.unwrap_or_else(|error| format!("not available: {error:#}\n"));
        let text = match name.ends_with(".json") {
            true => redact(&proxy::mask_json(&text)),
            false => redact(&proxy::mask(&text)),
        };
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        archive.append_data(
            &mut header,
            format!("gpu-node-agent/{name}"),
            text.as_bytes(),
        )?;
    }
    // The caller's own path, not one on the node.
    Root::new(None)
        .write(path, archive.into_inner()?.finish()?, 0o600)
        .map(drop)
}

fn redact(text: &str) -> String {
    static SECRETS: LazyLock<Regex> = LazyLock::new(|| {
        let after_a_marker = r#"(k8s-aws-v1\.|(?i:bearer |basic |(?:password|secret[a-z_]*|token|signature|authorization)"?\s*[=:]\s*\[?\s*"?(?:bearer |basic )?))[^\s"&,{]+"#;
        let in_a_url = r"(://)[^/\s@]+(@)";
        Regex::new(&format!("{after_a_marker}|{in_a_url}")).expect("the pattern is valid")
    });
    // The pattern is slow, and few lines can match it.
    const HINTS: [&str; 9] = [
        "k8s-aws",
        "bearer",
        "basic",
        "password",
        "secret",
        "token",
        "signature",
        "authorization",
        "@",
    ];
    let lines = text.split_inclusive('\n').map(|line| {
        let lower = line.to_ascii_lowercase();
        if HINTS.iter().any(|hint| lower.contains(hint)) {
            SECRETS.replace_all(line, "${1}${2}REDACTED${3}")
        } else {
            line.into()
        }
    });
    lines.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_taken_out_and_the_rest_stays() {
        for (text, left) in [
            (
                "sent k8s-aws-v1.aHR0cHM6 twice",
                "sent k8s-aws-v1.REDACTED twice",
            ),
            (
                "HTTPS_PROXY=http://me:pw@proxy:3128",
                "HTTPS_PROXY=http://REDACTED@proxy:3128",
            ),
            (
                "Authorization: Bearer abc.def",
                "Authorization: Bearer REDACTED",
            ),
            (
                "?X-Amz-Security-Token=abc&X-Amz-Date=1",
                "?X-Amz-Security-Token=REDACTED&X-Amz-Date=1",
            ),
            (
                "AWS_SECRET_ACCESS_KEY=abc",
                "AWS_SECRET_ACCESS_KEY=REDACTED",
            ),
            (r#""authorization": {"#, r#""authorization": {"#),
        ] {
            assert_eq!(redact(text), left);
        }
    }
}
