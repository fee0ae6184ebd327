//! Input as people really write it gives the same files as clean input.

use std::collections::BTreeMap;
use std::io::Write;

use base64::prelude::*;
use flate2::Compression;
use flate2::write::GzEncoder;

use super::effective::Kubelet;
use super::{
    ENDPOINT, NODE_CONFIG, SCRIPT, bootstrap, ca, fragment, g4dn, init, mime, node_config, refused,
};
use crate::node::Node;

const MORE: &str = "kubelet:\n  flags:\n    - --node-labels=team=ml\ncontainerd:\n  config: |\n    [debug]\n    level = 'warn'";

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn indent(text: &str, margin: &str) -> String {
    text.lines()
        .map(|line| format!("{margin}{line}\n"))
        .collect()
}

/// Every file but the saved state, which holds the input as it was given.
fn output(node: &Node) -> BTreeMap<String, Vec<u8>> {
    let mut files = node.files();
    files.retain(|path, _| !path.starts_with("/var/lib/gpu-node-agent"));
    files
}

#[test]
fn every_form_of_user_data_gives_the_same_files() {
    let clean = node_config(MORE);
    let multipart = mime(&[(SCRIPT, "#!/bin/bash\necho hello"), (NODE_CONFIG, &clean)]);
    let with_foreign = |kind, body: &str| mime(&[(kind, body), (NODE_CONFIG, &clean)]).into_bytes();
    let inner = multipart.replace("//\"", "in\"").replace("--//", "--in");
    let json: serde_json::Value = serde_saphyr::from_str(&clean).unwrap();
    let utf16 = format!("\u{feff}{clean}");
    let printable = format!("{NODE_CONFIG}\nContent-Transfer-Encoding: Quoted-Printable");
    let forms: Vec<(&str, Vec<u8>)> = vec![
        ("CRLF", multipart.replace('\n', "\r\n").into()),
        ("CR alone", multipart.replace('\n', "\r").into()),
        ("bare CRLF", clean.replace('\n', "\r\n").into()),
        ("byte-order mark", format!("\u{feff}{multipart}").into()),
        (
            "byte-order mark in a part",
            mime(&[(NODE_CONFIG, &utf16)]).into(),
        ),
        (
            "UTF-16",
            utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ),
        (
            "big-endian UTF-16 in base64",
            BASE64_STANDARD
                .encode(Vec::from_iter(
                    utf16.encode_utf16().flat_map(u16::to_be_bytes),
                ))
                .into(),
        ),
        ("no-break spaces", multipart.replace(' ', "\u{a0}").into()),
        ("blank first lines", format!("\n  \n{multipart}").into()),
        ("indented", indent(&multipart, "    ").into()),
        ("indented by tabs", indent(&multipart, "\t").into()),
        (
            "indented documents",
            indent(
                &format!("---\n{}---\n{}", node_config(""), fragment(MORE)),
                "  ",
            )
            .into(),
        ),
        (
            "header case",
            multipart
                .replace(
                    "Content-Type: application/node",
                    "content-TYPE:Application/Node",
                )
                .into(),
        ),
        (
            "type with a parameter",
            mime(&[(&format!("{NODE_CONFIG}; charset=\"us-ascii\""), &clean)]).into(),
        ),
        (
            "folded header",
            multipart
                .replace("; boundary=\"//\"", ";\n\tBoundary=//")
                .into(),
        ),
        ("no blank lines", multipart.replace("\n\n", "\n").into()),
        ("unterminated", multipart.replace("--//--\n", "").into()),
        (
            "nested",
            format!("Content-Type: multipart/mixed; boundary=out\n\n--out\n{inner}--out--\n")
                .into(),
        ),
        (
            "one part alone",
            format!("Content-Type: {NODE_CONFIG}\n\n{clean}").into(),
        ),
        (
            "broken foreign gzip",
            with_foreign(SCRIPT, &BASE64_STANDARD.encode(&gzip(&clean)[..40])),
        ),
        (
            "huge foreign part",
            with_foreign(SCRIPT, &BASE64_STANDARD.encode(gzip(vec![0; 2 << 20]))),
        ),
        (
            "broken foreign multipart",
            with_foreign("multipart/mixed", "text"),
        ),
        (
            "broken foreign YAML",
            with_foreign("text/cloud-config", "#cloud-config\n\t: ["),
        ),
        ("gzip", gzip(&multipart)),
        (
            "base64 of gzip",
            BASE64_STANDARD.encode(gzip(&multipart)).into(),
        ),
        (
            "base64 part",
            mime(&[(NODE_CONFIG, &BASE64_STANDARD.encode(&clean))]).into(),
        ),
        (
            "quoted-printable part",
            mime(&[(&printable, &clean.replace('=', "=3D"))]).into(),
        ),
        ("JSON", format!("{json:#}").replace("  ", "\t").into()),
        (
            "empty documents",
            format!("---\n# nothing\n---\n{clean}---\n").into(),
        ),
        (
            "a repeated key",
            clean.replace("spec:", "spec: {}\nspec:").into(),
        ),
    ];
    let reference = g4dn();
    init(&reference, &clean).exits(0);
    assert_eq!(Kubelet::of(&reference).labels["team"], "ml");
    for (name, form) in forms {
        println!("form: {name}");
        let node = g4dn();
        init(&node, form).exits(0);
        assert!(output(&node) == output(&reference));
    }
}

#[test]
fn every_spelling_of_a_call_gives_the_same_files() {
    let reference = g4dn();
    bootstrap(
        &reference,
        &["--kubelet-extra-args", "--v=4 --node-labels=a=b"],
    )
    .exits(0);
    let node = g4dn();
    let wrapped = format!("--b64-cluster-ca={}\n{}", &ca()[..76], &ca()[76..]);
    let endpoint = format!("--apiserver-endpoint={ENDPOINT}/");
    let extra = "--kubelet-extra-args=\n \u{a0}--v=4 \\\n  --node-labels=\\\"a=b\\\"\n";
    let unknown = [
        "--colour",
        "red",
        "--enable-docker-bridge",
        "true",
        "--cluster-id",
        "",
    ];
    let arguments = [
        &["bootstrap", &wrapped, &endpoint, extra],
        &unknown[..],
        &["heron\r"],
    ]
    .concat();
    node.run(&arguments)
        .exits(0)
        .says("unknown flag \"--colour\"")
        .says("--enable-docker-bridge is obsolete");
    assert!(output(&node) == output(&reference));
}

#[test]
fn files_on_the_node_may_be_saved_in_any_way() {
    let files = [
        (
            "/etc/gpu-node-agent/config.d/a.toml",
            "[bootstrap]\nprefix_delegation = true\n".to_owned(),
        ),
        ("/etc/eks/nodeadm.d/a.yaml", fragment(MORE)),
        (
            "/etc/containerd/config.d/a.toml",
            "oom_score = -7\n".to_owned(),
        ),
    ];
    let joined = |save: fn(&str) -> Vec<u8>| {
        let node = g4dn();
        for (path, text) in &files {
            node.write(path, save(text));
        }
        bootstrap(&node, &[]).exits(0);
        let kubelet = Kubelet::of(&node);
        assert_eq!(kubelet.labels["team"], "ml");
        assert_eq!(kubelet.config["maxPods"], 110);
        assert!(
            node.read("/etc/containerd/config.toml")
                .contains("oom_score = -7")
        );
    };
    joined(|text| {
        format!("\u{feff}{text}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect()
    });
    joined(|text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into());
    joined(|text| text.replace(' ', "\u{a0}").into());
    joined(|text| [b"# caf\xe9\n", text.as_bytes()].concat());
}

#[test]
fn a_setting_in_another_encoding_is_refused_and_not_misread() {
    let node = g4dn();
    node.write(
        "/etc/gpu-node-agent/config.toml",
        b"[lifecycle]\nlaunch_hooks = ['caf\xe9']\n",
    );
    refused(&node, "line 2: this is not UTF-8 text", || {
        bootstrap(&node, &[])
    });
}

#[test]
fn scalars_that_are_meant_as_text_stay_as_written() {
    let node = g4dn();
    let more = "instance: {environment: {default: {A: 1.10, B: no, C: 0755}}}\n\
                kubelet: {config: {kubeReserved: {cpu: 1}, registerWithTaints: [{key: a, value: true, effect: NoSchedule}]}}";
    init(&node, node_config(more)).exits(0);
    let variables = serde_json::json!({"default": {"A": "1.10", "B": "no", "C": "0755"}});
    assert_eq!(super::effective::environment(&node), variables);
    let kubelet = Kubelet::of(&node);
    assert_eq!(kubelet.config["kubeReserved"]["cpu"], "1");
    assert_eq!(kubelet.taints, ["a=true:NoSchedule"]);
}

#[test]
fn input_without_bounds_is_refused() {
    let mut laughs = String::from("a0: &a0 [x, x, x, x, x, x, x, x]\n");
    for level in 1..12 {
        laughs += &format!(
            "a{level}: &a{level} [{}]\n",
            format!("*a{}, ", level - 1).repeat(8)
        );
    }
    let echoes = format!(
        "a: &a {}\nb: [{}]\n",
        "x".repeat(100_000),
        "*a, ".repeat(5000)
    );
    let mut nested = String::new();
    for level in 0..100 {
        nested += &format!("Content-Type: multipart/mixed; boundary=b{level}\n\n--b{level}\n");
    }
    let large = BASE64_STANDARD.encode(gzip("#\n".repeat(300_000)));
    let toml = format!("containerd:\n  config: 'a = {}'", "[".repeat(5000));
    let node = g4dn();
    for (cause, user_data) in [
        ("1 MiB", gzip(vec![b' '; 2 << 20])),
        (
            "1 MiB",
            mime(&[(NODE_CONFIG, &large), (NODE_CONFIG, &large)]).into(),
        ),
        (
            "layers",
            (0..9).fold(node_config("").into_bytes(), |inner, _| gzip(inner)),
        ),
        ("without bound", (node_config("") + &laughs).into()),
        ("without bound", (node_config("") + &echoes).into()),
        (
            "without bound",
            (node_config("") + "a: " + &"[".repeat(200) + &"]".repeat(200)).into(),
        ),
        ("YAML", (node_config("") + "a: &a [*a]").into()),
        ("nested", nested.into()),
        ("TOML", node_config(&toml).into()),
    ] {
        refused(&node, cause, || init(&node, user_data));
    }
}
