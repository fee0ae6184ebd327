//! The shell that lines appended to `bootstrap.sh` run in: the one in which AL2's script ended.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value as Json;

use crate::aws::imds::Imds;
use crate::bootstrap::{self, KUBELET_CONFIG_SEED_PATH};
use crate::cluster::endpoint;
use crate::host::Root;
use crate::kubelet;

const AUTHORITY_FOLDER: &str = "/etc/kubernetes/pki";
const METADATA_TIME_LIMIT: Duration = Duration::from_secs(2);
/// With one of these, `bootstrap` succeeds without having joined this machine.
const NO_JOIN: [&str; 4] = ["--help", "-h", "--dry-run", "--root"];
const DEFAULTS: [(&str, &str); 9] = [
    ("API_RETRY_ATTEMPTS", "3"),
    ("CA_CERTIFICATE_DIRECTORY", AUTHORITY_FOLDER),
    ("CONTAINER_RUNTIME", "containerd"),
    ("ENABLE_DOCKER_BRIDGE", "false"),
    ("ENABLE_LOCAL_OUTPOST", "false"),
    ("KUBELET_CONFIG", KUBELET_CONFIG_SEED_PATH),
    ("MOUNT_BPF_FS", "true"),
    ("PAUSE_CONTAINER_VERSION", "3.5"),
    ("USE_MAX_PODS", "true"),
];
/// With `nounset`, a variable that only AL2 had ends the script and is named.
const SHELL: &str = r#"set -o nounset -o pipefail
IFS=$'\n\t'
set -- "$CLUSTER_NAME"
log() { echo "$(date +%FT%T%z) [eks-bootstrap]" "$@" >&2; }
"#;

/// Bash that follows a call of `bootstrap` with these arguments. It cannot fail, since
/// most scripts have no such lines: a value that cannot be learned is left unset.
pub async fn prelude(root: &Root, arguments: &[String]) -> String {
    let mut flags = arguments.iter().filter_map(|word| word.split('=').next());
    if flags.any(|flag| NO_JOIN.contains(&flag)) {
        return "exit 0\n".into();
    }
    let names = bootstrap::FLAGS.iter().map(|flag| flag.1);
    let empty = names.chain(["CLUSTER_NAME"]).map(|name| (name, ""));
    let mut variables: BTreeMap<_, _> = empty
        .chain(DEFAULTS)
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect();
    let learned = of_files(root).into_iter().chain(of_instance().await);
    variables.extend(learned.filter_map(|(name, value)| Some((name.to_owned(), value?))));
    variables.extend(bootstrap::variables_of_call(arguments));

    let mut script = String::from("set +o allexport\n");
    for (name, value) in variables {
        if let Ok(value) = shlex::try_quote(&value) {
            script += &format!("{name}={value}\n");
        }
    }
    script + SHELL
}

/// What the join worked out, from the files that it wrote.
fn of_files(root: &Root) -> Vec<(&'static str, Option<String>)> {
    let read = |path: &str| root.read_text(path).ok().flatten();
    let config = kubelet::flag(root, "config").and_then(|path| read(&path));
    let config: Json = serde_json::from_str(&config.unwrap_or_default()).unwrap_or_default();
    let servers: Option<Vec<String>> = serde_json::from_value(config["clusterDNS"].clone()).ok();
    let authority = format!("{AUTHORITY_FOLDER}/ca.crt");
    let address = kubelet::flag(root, "node-ip");
    let family = address.as_ref().map(|address| match address.contains(':') {
        true => "ipv6".to_owned(),
        false => "ipv4".to_owned(),
    });
    let version = read("/etc/eks/kubelet-version.txt").and_then(|text| {
        let mut numbers = text.split(|c: char| !c.is_ascii_digit() && c != '.');
        numbers.find(|word| !word.is_empty()).map(str::to_owned)
    });
    let max_pods = config["maxPods"].as_u64().map(|count| count.to_string());
    vec![
        ("APISERVER_ENDPOINT", endpoint::server(root).ok()),
        (
            "B64_CLUSTER_CA",
            read(&authority).map(|it| STANDARD.encode(it)),
        ),
        ("CA_CERTIFICATE_FILE_PATH", Some(authority)),
        ("DNS_CLUSTER_IP", servers.map(|servers| servers.join(","))),
        ("INTERNAL_IP", address),
        ("IP_FAMILY", family),
        ("KUBELET_VERSION", version),
        ("MACHINE", Some(std::env::consts::ARCH.to_owned())),
        ("MAX_PODS", max_pods),
    ]
}

async fn of_instance() -> Vec<(&'static str, Option<String>)> {
    let Ok(imds) = Imds::from_env().map(|imds| imds.with_time_limit(METADATA_TIME_LIMIT)) else {
        return Vec::new();
    };
    let Ok(identity) = imds.identity().await else {
        return Vec::new();
    };
    let domain = identity.region.services_domain();
    vec![
        ("AWS_DEFAULT_REGION", Some(identity.region.to_string())),
        ("AWS_SERVICES_DOMAIN", Some(domain.to_owned())),
        ("INSTANCE_TYPE", Some(identity.instance_type)),
        ("MAC", imds.require("meta-data/mac").await.ok()),
    ]
}
