//! What bootstrap.sh's flags and variables mean.

use std::time::Duration;

use super::draft::{Draft, judge, parse_toml};
use super::{TimeLimits, cluster};
use crate::bootstrap::input::Inputs;
use crate::bootstrap::input::call::{CLUSTER_NAME, Call, spelling};
use crate::bootstrap::problem::{At, Place, Problems};
use crate::text::quoted;

const LONGEST_TIME_LIMIT: u64 = 3600;

pub fn apply(call: &Call, inputs: &Inputs, draft: &mut Draft, problems: &mut Problems) {
    let given = |variable| call.get(variable).cloned();
    let first = call.0.get(CLUSTER_NAME).or(call.0.values().next());
    draft.cluster_place = first.map_or(Place::named("bootstrap.sh"), |given| given.place.clone());
    draft.can_ask_eks = true;
    draft.name = given(CLUSTER_NAME);
    draft.endpoint = given("APISERVER_ENDPOINT");
    draft.authority = given("B64_CLUSTER_CA");
    draft.id = given("CLUSTER_ID");
    draft.disk_strategy = given("LOCAL_DISKS");
    // Read even when part of it is unknown, since the rest can still be checked.
    if let Some(flags) = call.0.get("KUBELET_EXTRA_ARGS") {
        draft.add_kubelet_flags(flags, problems);
    }

    let spec = &mut draft.spec;
    spec.cluster.local_outpost = switch(call, "ENABLE_LOCAL_OUTPOST", problems);
    spec.kubelet.omit_max_pods = switch(call, "USE_MAX_PODS", problems) == Some(false);
    spec.instance.mount_bpf = switch(call, "MOUNT_BPF_FS", problems).unwrap_or(true);
    spec.containerd.pause_image = pause_image(call, problems);
    spec.time_limits = time_limits(call, problems);
    network(call, &mut spec.cluster, problems);
    obsolete(call, problems);

    if let Some(text) = &inputs.containerd_template {
        spec.containerd.template = parse_toml(&text.body, &Place::within(text.clone()), problems);
    }
}

/// To bootstrap.sh, anything but `true` is false.
fn switch(call: &Call, variable: &str, problems: &mut Problems) -> Option<bool> {
    let At { value, place } = call.get(variable)?;
    if value != "true" && !value.eq_ignore_ascii_case("false") {
        let (flag, value) = (spelling(variable), quoted(value));
        problems.suspect(
            place,
            format!("{flag} is {value}, which counts as false; write true or false"),
        );
    }
    Some(value == "true")
}

fn network(call: &Call, cluster: &mut cluster::Cluster, problems: &mut Problems) {
    let family = |text: &str| match text.to_lowercase().as_str() {
        "ipv4" => Ok(false),
        "ipv6" => Ok(true),
        _ => Err(format!(
            "--ip-family is {}; give ipv4 or ipv6",
            quoted(text)
        )),
    };
    cluster.ipv6 = judge(&call.get("IP_FAMILY").cloned(), family, problems);
    let dns = judge(
        &call.get("DNS_CLUSTER_IP").cloned(),
        cluster::addresses,
        problems,
    );
    cluster.dns = dns.unwrap_or_default();
    for (variable, ipv6) in [("SERVICE_IPV4_CIDR", false), ("SERVICE_IPV6_CIDR", true)] {
        // `aws --output text` prints None for the range of the other family.
        let Some(At { value, place }) = call.get(variable).filter(|given| given.value != "None")
        else {
            continue;
        };
        let Some(range) = problems.accept(place, cluster::cidr(value)) else {
            continue;
        };
        if range.addr().is_ipv6() != ipv6 {
            let flag = spelling(variable);
            problems.error(
                place,
                format!("{flag} is given {range}, a range of the other family; use the other flag"),
            );
        } else if ipv6 && cluster.ipv6.replace(true) == Some(false) {
            problems.error(
                place,
                "--service-ipv6-cidr contradicts --ip-family ipv4; drop one of them",
            );
        }
        cluster.service_cidrs.push(range);
    }
}

/// containerd pulls the pause image itself, without kubelet's credentials for ECR.
pub fn is_in_private_ecr(image: &str) -> bool {
    let host = image.split('/').next().unwrap_or_default();
    host.contains(".dkr.ecr") || host.contains(".dkr-ecr")
}

fn pause_image(call: &Call, problems: &mut Problems) -> Option<String> {
    let version = call.get("PAUSE_CONTAINER_VERSION");
    let image = call.get("PAUSE_CONTAINER_IMAGE");
    let Some(image) = image.filter(|image| !is_in_private_ecr(&image.value)) else {
        if let Some(ignored) = image.or(version) {
            problems.warning(
                &ignored.place,
                "the image's own pause container is used instead of one from ECR; drop this",
            );
        }
        return None;
    };
    let tag = version.map_or("3.5", |version| &version.value);
    let name = format!("{}:{tag}", image.value);
    let valid = name
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c));
    let refusal = format!(
        "{} cannot name an image; correct PAUSE_CONTAINER_IMAGE",
        quoted(&name)
    );
    problems.accept(&image.place, valid.then_some(name).ok_or(refusal))
}

/// Counts of attempts become the time that bootstrap.sh would have spent on them.
fn time_limits(call: &Call, problems: &mut Problems) -> TimeLimits {
    let mut number = |variable| {
        let At { value, place } = call.get(variable)?;
        let refusal = || {
            format!(
                "{} is {}; give a whole number",
                spelling(variable),
                quoted(value)
            )
        };
        problems.accept(
            place,
            value.parse::<u32>().map(u64::from).map_err(|_| refusal()),
        )
    };
    let seconds = |seconds: u64| Duration::from_secs(seconds.min(LONGEST_TIME_LIMIT));
    let retries = number("API_RETRY_ATTEMPTS");
    let mut product = |(count, usual_count), (interval, usual_interval)| match (
        number(count),
        number(interval),
    ) {
        (None, None) => None,
        (count, interval) => Some(seconds(
            count.unwrap_or(usual_count) * interval.unwrap_or(usual_interval),
        )),
    };
    TimeLimits {
        cluster: retries
            .map(|retries| seconds((0..retries.min(10)).map(|retry| (10 << retry) + 10).sum())),
        node_name: product(
            ("PRIVATE_DNS_NAME_MAX_ATTEMPTS", 20),
            ("PRIVATE_DNS_NAME_ATTEMPT_INTERVAL", 6),
        ),
        metadata: product(("IMDS_RETRIES", 10), ("IMDS_RETRY_DELAY_SECONDS", 1)),
    }
}

fn obsolete(call: &Call, problems: &mut Problems) {
    if let Some(At { value, place }) = call.get("CONTAINER_RUNTIME")
        && value != "containerd"
    {
        let message = format!(
            "--container-runtime is {}, but Kubernetes has needed containerd since 1.24; drop the flag",
            quoted(value)
        );
        problems.error(place, message);
    }
    for variable in [
        "ENABLE_DOCKER_BRIDGE",
        "DOCKER_CONFIG_JSON",
        "PAUSE_CONTAINER_ACCOUNT",
        "IMDS_TOKEN_TTL_SECONDS",
        "IMDS_DEBUG",
        "MOUNT_BPF_FS_DEBUG",
    ] {
        if let Some(given) = call.0.get(variable) {
            let name = spelling(variable);
            problems.warning(
                &given.place,
                format!("{name} is obsolete and has no effect; drop it"),
            );
        }
    }
}
