//! `efa install`, with archives whose script stands in for AWS's.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use flate2::Compression;
use flate2::write::GzEncoder;
use sha2::{Digest, Sha256};
use stand_ins::Instance;
use tar::{EntryType, Header};

use crate::node::{AGENT, Node, Run};

const VERSION: &str = "1.45.0";
/// Two releases that are newer than the default, with a built-in checksum and without.
const PINNED: &str = "1.51.0";
const UNPINNED: &str = "1.100.0";
const RECORD: &str = "/opt/amazon/efa_installed_packages";
const WORK: &str = "/var/cache/gpu-node-agent/efa";

/// Like the real one, it works only from its own folder.
const SCRIPT: &str = r#"
set -e
[ -f ./efa_installer.sh ]
cd "$GPU_NODE_AGENT_ROOT"
echo "$*" >>runs
echo "= Starting the installation ="
[ ! -e do-nothing ] || exit 0
mkdir -p opt/amazon/efa/bin
echo '# EFA installer version:' "$(cat release 2>/dev/null || echo 1.45.0)" >opt/amazon/efa_installed_packages
[ ! -e fail ] || { echo "Error: no kernel-devel" >&2; exit 7; }
[[ $* == *--minimal* ]] || touch opt/amazon/efa/bin/fi_info
"#;

/// The script, after these entries of (kind, path, link target).
fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    let script = (EntryType::Regular, "aws-efa-installer/efa_installer.sh", "");
    for &(kind, path, target) in entries.iter().chain([&script]) {
        let content = if kind.is_file() { SCRIPT } else { "" };
        let mut header = Header::new_gnu();
        // The setters would refuse the very paths that are being tested.
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap().finish().unwrap()
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

fn arguments(node: &Node, archive: &[u8]) -> Vec<String> {
    let name = format!("/aws-efa-installer-{VERSION}.tar.gz");
    node.write(&name, archive);
    [
        "efa",
        "install",
        "--sha256",
        &sha256(archive),
        "--file",
        node.path(&name).to_str().unwrap(),
    ]
    .map(String::from)
    .into()
}

fn install(node: &Node, archive: &[u8], flags: &[&str]) -> Run {
    let run = Run::of(node.command().args(arguments(node, archive)).args(flags));
    assert!(!node.path(WORK).exists(), "the work folder is left");
    run
}

fn runs(node: &Node) -> Vec<String> {
    std::fs::read_to_string(node.path("/runs"))
        .unwrap_or_default()
        .lines()
        .map(String::from)
        .collect()
}

/// Answers one request for each of `lengths`, with that much of the archive.
fn mirror(archive: Vec<u8>, lengths: Vec<usize>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/efa", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for (length, stream) in lengths.into_iter().zip(listener.incoming()) {
            let mut stream = stream.unwrap();
            let request: Vec<_> = BufReader::new(&stream)
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect();
            let found = [VERSION, PINNED, UNPINNED].iter().any(|version| {
                request[0].starts_with(&format!("GET /efa/aws-efa-installer-{version}.tar.gz "))
            });
            let status = if found { "200 OK" } else { "404 Not Found" };
            let head = format!(
                "HTTP/1.1 {status}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n",
                archive.len()
            );
            stream
                .write_all(&[head.as_bytes(), &archive[..length]].concat())
                .unwrap();
        }
    });
    url
}

#[test]
fn it_installs_once_and_completes_a_minimal_install_on_request() {
    let (node, archive) = (Node::new(Instance::default()), archive(&[]));
    node.write(RECORD, "# EFA installer version: 1.9.0\n");
    node.write(&format!("{WORK}/unpacked/left-by-a-killed-run"), "");
    install(&node, &archive, &[])
        .exits(0)
        .says("= Starting the installation =")
        .says("installed EFA");
    install(&node, &archive, &[]).exits(0).says("nothing to do");
    install(&node, &archive, &["--full"]).exits(0);
    install(&node, &archive, &["--full"])
        .exits(0)
        .says("nothing to do");
    assert_eq!(runs(&node), ["-y --no-verify --minimal", "-y --no-verify"]);
}

#[test]
fn a_downgrade_must_be_asked_for() {
    let (node, archive) = (Node::new(Instance::default()), archive(&[]));
    node.write(RECORD, "# EFA installer version: 1.100.0\n");
    install(&node, &archive, &[]).exits(0).says("nothing to do");
    install(&node, &archive, &["--full"])
        .exits(2)
        .says("--version 1.100.0")
        .says("efa_version = \"1.100.0\"");
    assert!(runs(&node).is_empty());
    install(&node, &archive, &["--allow-downgrade"]).exits(0);
    assert!(node.read(RECORD).contains(VERSION));
}

fn minimally_installed(release: &str) -> Node {
    let node = Node::new(Instance::default());
    node.write(RECORD, format!("# EFA installer version: {release}\n"));
    node.write("/release", release);
    node
}

/// No stand-in has the real archive's checksum, so this goes as far as comparing them.
#[test]
fn a_full_install_over_a_newer_minimal_one_takes_that_release_and_its_built_in_checksum() {
    let (node, archive) = (minimally_installed(PINNED), archive(&[]));
    let mirror = mirror(archive.clone(), vec![archive.len()]);
    node.run(&["efa", "install", "--mirror", &mirror])
        .exits(0)
        .says("nothing to do");
    node.run(&["efa", "install", "--mirror", &mirror, "--full"])
        .exits(1)
        .says("/aws-efa-installer-1.51.0.tar.gz has SHA-256")
        .says("EFA 1.51.0 should have 83993044");
    assert!(runs(&node).is_empty());
}

#[test]
fn a_newer_minimal_install_is_completed_once_its_checksum_is_given() {
    let (node, archive) = (minimally_installed(UNPINNED), archive(&[]));
    let mirror = mirror(archive.clone(), vec![archive.len()]);
    let full = ["efa", "install", "--mirror", &mirror, "--full"];
    node.run(&full)
        .exits(2)
        .says("--version 1.100.0 and --sha256")
        .says("efa_version = \"1.100.0\" and efa_sha256");
    node.run(&[&full[..], &["--sha256", &sha256(&archive)]].concat())
        .exits(0)
        .says("installed EFA");
    assert_eq!(runs(&node), ["-y --no-verify"]);
    assert!(node.read(RECORD).contains(UNPINNED));
    node.run(&full).exits(0).says("nothing to do");
}

#[test]
fn nothing_unverified_is_accepted() {
    let node = Node::new(Instance::default());
    let nowhere = mirror(Vec::new(), Vec::new());
    for (flags, cause) in [
        (&["--version", "latest"][..], "not a release number"),
        (
            &["--version", "latest", "--sha256", &"a".repeat(64)],
            "not a release number",
        ),
        (&["--version", VERSION], "give --sha256"),
        (&["--version", VERSION, "--sha256", "abc"], "64 hex digits"),
        (&["--sha256", &"a".repeat(64)], "--version"),
    ] {
        Run::of(
            node.command()
                .args(["efa", "install", "--mirror", &nowhere])
                .args(flags),
        )
        .exits(2)
        .says(cause);
    }
    assert!(node.files().is_empty());
    node.run(&["efa", "install", "--file", "/no/such/file"])
        .exits(2)
        .says("/no/such/file");
}

#[test]
fn a_wrong_checksum_and_a_cut_off_download_run_nothing_and_a_later_run_succeeds() {
    let (node, archive) = (Node::new(Instance::default()), archive(&[]));
    let (whole, digest) = (archive.len(), sha256(&archive));
    let mirror = mirror(archive, vec![whole, whole, 100, 100, 100, 100, whole]);
    let install = |version, digest: &str| {
        node.run(&[
            "efa",
            "install",
            "--mirror",
            &mirror,
            "--version",
            version,
            "--sha256",
            digest,
        ])
    };
    install("1.46.0", &digest).exits(1).says("404");
    install(VERSION, &"0".repeat(64))
        .exits(1)
        .says("checksum mismatch")
        .says(&digest);
    install(VERSION, &digest).exits(1).says("cut off after");
    assert!(runs(&node).is_empty() && !node.path(WORK).exists());
    install(VERSION, &digest.to_uppercase())
        .exits(0)
        .says("trying again");
    assert_eq!(runs(&node).len(), 1);
}

#[test]
fn a_failing_or_idle_installer_is_an_error_and_a_later_run_succeeds() {
    let (node, archive) = (Node::new(Instance::default()), archive(&[]));
    node.write("/do-nothing", "");
    install(&node, &archive, &[])
        .exits(1)
        .says("names no version, not 1.45.0");
    std::fs::rename(node.path("/do-nothing"), node.path("/fail")).unwrap();
    install(&node, &archive, &[])
        .exits(1)
        .says("exit status: 7, after: = Starting the installation = | Error: no kernel-devel");
    std::fs::remove_file(node.path("/fail")).unwrap();
    // The record names the version by now, yet the install was never finished.
    install(&node, &archive, &[]).exits(0).says("installed EFA");
    assert_eq!(runs(&node).len(), 3);
}

#[test]
fn a_full_disk_is_noticed_first_and_a_run_on_the_grown_disk_succeeds() {
    let node = Node::new(Instance::default());
    let script = r#"export GPU_NODE_AGENT_ROOT=$GPU_NODE_AGENT_ROOT/disk; disk=$GPU_NODE_AGENT_ROOT
        mkdir "$disk" && mount -t tmpfs -o size=8m none "$disk" || exit 9
        "$@"; echo "first: $?" $(ls "$disk")
        mount -o remount,size=2g "$disk" && "$@""#;
    let mut command = node.command_for("unshare");
    command
        .args(["--mount", "sh", "-c", script, "sh", AGENT])
        .args(arguments(&node, &archive(&[])));
    let run = Run::of(&mut command)
        .exits(0)
        .says("MiB free, and the EFA install needs 768 MiB")
        .says("installed EFA");
    assert_eq!(run.stdout, "first: 1 run var\n");
}

#[test]
fn paths_that_escape_are_refused() {
    use EntryType::{Fifo, Link, Regular, Symlink};
    let node = Node::new(Instance::default());
    let outside = node.path("/outside");
    let outside = outside.to_str().unwrap();
    for (entries, cause) in [
        (&[(Regular, "../../../../../outside", "")][..], "escapes"),
        (&[(Regular, outside, "")], "escapes"),
        (&[(Symlink, "a/link", outside)], "escapes"),
        (&[(Symlink, "a/link", "../../x")], "escapes"),
        (&[(Link, "link", "../installer.tar.gz")], "escapes"),
        (
            &[
                (Symlink, "a", "."),
                (Symlink, "a/b", ".."),
                (Regular, "b/outside", ""),
            ],
            "outside of destination",
        ),
        (&[(Fifo, "pipe", "")], "a device or the like"),
    ] {
        install(&node, &archive(entries), &[]).exits(1).says(cause);
    }
    install(&node, b"<html>Sign in</html>", &[])
        .exits(1)
        .says("not a readable .tar.gz");
    assert!(runs(&node).is_empty() && !node.path("/outside").exists());
    install(
        &node,
        &archive(&[(Symlink, "aws-efa-installer/link", "efa_installer.sh")]),
        &[],
    )
    .exits(0);
}

#[test]
fn a_real_release_is_never_run_under_a_root_folder() {
    let node = Node::new(Instance::default());
    let archive = archive(&[(EntryType::Regular, "aws-efa-installer/RPMS/efa.rpm", "")]);
    install(&node, &archive, &[])
        .exits(2)
        .says("without --root");
    assert!(runs(&node).is_empty());
}
