//! A call of bootstrap.sh: its flags, its variables and the cluster's name.
//!
//! Flags come in any order, as `--flag value` or `--flag=value`. The last repeat wins, and
//! a flag overrides its variable.

use std::collections::BTreeMap;

use crate::bootstrap::problem::{At, Place, Problems};
use crate::text::with_plain_spaces;
use crate::text::{UNKNOWN, nearest, quoted};

/// Each flag, its variable and its help.
#[rustfmt::skip]
pub const FLAGS: [(&str, &str, &str); 19] = [
    ("--apiserver-endpoint", "APISERVER_ENDPOINT", "The API server's URL"),
    ("--b64-cluster-ca", "B64_CLUSTER_CA", "The cluster's CA in base64. Without both, EKS is asked"),
    ("--kubelet-extra-args", "KUBELET_EXTRA_ARGS", "More kubelet flags, as one argument"),
    ("--use-max-pods", "USE_MAX_PODS", "true (default) sets maxPods from the instance type"),
    ("--dns-cluster-ip", "DNS_CLUSTER_IP", "The cluster's DNS addresses, with commas"),
    ("--ip-family", "IP_FAMILY", "ipv4 or ipv6"),
    ("--service-ipv4-cidr", "SERVICE_IPV4_CIDR", "The service range, which gives the DNS address"),
    ("--service-ipv6-cidr", "SERVICE_IPV6_CIDR", "The same for IPv6; implies --ip-family ipv6"),
    ("--enable-local-outpost", "ENABLE_LOCAL_OUTPOST", "true for a local cluster on an Outpost"),
    ("--cluster-id", "CLUSTER_ID", "That cluster's ID"),
    ("--local-disks", "LOCAL_DISKS", "raid0, raid10, mount or none"),
    ("--mount-bpf-fs", "MOUNT_BPF_FS", "true (default) mounts /sys/fs/bpf"),
    ("--containerd-config-file", "CONTAINERD_CONFIG_FILE", "A file that replaces containerd's configuration"),
    ("--aws-api-retry-attempts", "API_RETRY_ATTEMPTS", "Ask EKS for as long as so many retries took"),
    ("--container-runtime", "CONTAINER_RUNTIME", "containerd"),
    ("--pause-container-version", "PAUSE_CONTAINER_VERSION", "The tag for PAUSE_CONTAINER_IMAGE"),
    ("--pause-container-account", "PAUSE_CONTAINER_ACCOUNT", "Obsolete"),
    ("--enable-docker-bridge", "ENABLE_DOCKER_BRIDGE", "Obsolete"),
    ("--docker-config-json", "DOCKER_CONFIG_JSON", "Obsolete"),
];

/// The variables that have no flag.
const VARIABLES: [&str; 8] = [
    "PAUSE_CONTAINER_IMAGE",
    "PRIVATE_DNS_NAME_MAX_ATTEMPTS",
    "PRIVATE_DNS_NAME_ATTEMPT_INTERVAL",
    "IMDS_RETRIES",
    "IMDS_RETRY_DELAY_SECONDS",
    "IMDS_TOKEN_TTL_SECONDS",
    "IMDS_DEBUG",
    "MOUNT_BPF_FS_DEBUG",
];

/// The key of the cluster's name among the variables.
pub const CLUSTER_NAME: &str = "CLUSTER_NAME";

/// Values by the name of their variable. An empty value counts as unset, so none is empty.
#[derive(Clone, Debug, Default)]
pub struct Call(pub BTreeMap<String, At<String>>);

pub fn variable_of(flag: &str) -> Option<&'static str> {
    let mut flags = FLAGS.iter();
    flags.find(|known| known.0 == flag).map(|known| known.1)
}

/// How the user would name a variable: by its flag, if it has one.
pub fn spelling(variable: &str) -> &str {
    match FLAGS.iter().find(|known| known.1 == variable) {
        Some(known) => known.0,
        None if variable == CLUSTER_NAME => "the cluster name",
        None => variable,
    }
}

impl Call {
    pub fn parse(
        words: &[At<String>],
        variable: impl Fn(&str) -> Option<At<String>>,
        problems: &mut Problems,
    ) -> Self {
        let names = FLAGS.iter().map(|flag| flag.1).chain(VARIABLES);
        let mut values: BTreeMap<_, _> = names
            .filter_map(|name| Some((name.to_owned(), variable(name)?)))
            .collect();
        // Each with whether it follows an unknown flag, whose value it then probably is.
        let mut loose = Vec::new();
        let mut after_unknown = false;
        let mut words = words.iter().peekable();
        while let Some(At { value: word, place }) = words.next() {
            let word = word.trim();
            let follows_unknown = std::mem::take(&mut after_unknown);
            if word.is_empty() || word == "--" {
                continue;
            }
            if !word.starts_with('-') {
                loose.push((follows_unknown, At::new(word.to_owned(), place)));
                continue;
            }
            let (flag, attached) = match word.split_once('=') {
                Some((flag, value)) => (flag, Some(At::new(value.to_owned(), place))),
                None => (word, None),
            };
            let Some(name) = variable_of(flag) else {
                problems.suspect(place, unknown_flag(flag));
                after_unknown = attached.is_none();
                continue;
            };
            // An empty, unquoted shell variable leaves the next flag in the value's place.
            let is_value = |next: &&At<String>| {
                variable_of(next.value.split('=').next().unwrap_or_default()).is_none()
            };
            match attached.or_else(|| words.next_if(is_value).cloned()) {
                Some(value) => drop(values.insert(name.to_owned(), value)),
                None => problems.error(
                    place,
                    format!("{flag} has no value; give one or drop the flag"),
                ),
            }
        }
        values.extend(cluster_name(loose, problems).map(|name| (CLUSTER_NAME.to_owned(), name)));
        // A script with CRLF line ends leaves a CR on each line's last word.
        for given in values.values_mut() {
            given.value = with_plain_spaces(given.value.trim());
        }
        values.retain(|_, given| !given.value.is_empty());
        Self(values)
    }

    pub fn get(&self, variable: &str) -> Option<&At<String>> {
        self.0
            .get(variable)
            .filter(|given| !given.value.contains(UNKNOWN))
    }

    /// A command line has no lines to point at, so each value's flag is its place.
    pub fn name_places_after_flags(&mut self) {
        for (variable, given) in &mut self.0 {
            if variable != CLUSTER_NAME && !given.place.origin().starts_with('$') {
                given.place = Place::named(spelling(variable));
            }
        }
    }

    /// The values without their places, for the saved state.
    pub fn values(&self) -> BTreeMap<String, String> {
        let values = self.0.iter();
        values
            .map(|(name, given)| (name.clone(), given.value.clone()))
            .collect()
    }

    pub fn from_values(values: &BTreeMap<String, String>) -> Self {
        let place = Place::named("the saved bootstrap.sh call");
        let values = values.iter();
        Self(
            values
                .map(|(name, value)| (name.clone(), At::new(value.clone(), &place)))
                .collect(),
        )
    }
}

fn unknown_flag(flag: &str) -> String {
    let known = FLAGS.iter().map(|known| known.0.trim_start_matches('-'));
    let kubelets = ["--node-labels", "--register-with-taints", "--max-pods"];
    let remedy = match nearest(flag.trim_start_matches('-'), known) {
        Some(name) if !kubelets.contains(&flag) => format!("did you mean --{name}?"),
        _ => "remove it, or if it is kubelet's, put it inside the quotes of --kubelet-extra-args"
            .into(),
    };
    format!("unknown flag {}; {remedy}", quoted(flag))
}

fn cluster_name(loose: Vec<(bool, At<String>)>, problems: &mut Problems) -> Option<At<String>> {
    let (doubtful, certain): (Vec<_>, Vec<_>) = loose.into_iter().partition(|word| word.0);
    if let ([], [_, (_, second), ..]) = (certain.as_slice(), doubtful.as_slice()) {
        let message =
            "cannot tell the cluster name from the values of unknown flags; remove those flags";
        problems.error(&second.place, message);
    }
    let mut certain = certain.into_iter().map(|word| word.1);
    let name = certain
        .next()
        .or_else(|| Some(doubtful.into_iter().next()?.1))?;
    for extra in certain {
        if !extra.value.contains(UNKNOWN) && !name.value.contains(UNKNOWN) {
            let (extra_word, name) = (quoted(&extra.value), quoted(&name.value));
            let message =
                format!("{extra_word} is ignored, since the cluster is {name}; check the quotes");
            problems.suspect(&extra.place, message);
        }
    }
    Some(name)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(words: &[&str]) -> (BTreeMap<String, String>, Problems) {
        let words: Vec<_> = words
            .iter()
            .map(|word| At::new(word.to_string(), &Place::default()))
            .collect();
        let mut problems = Problems::default();
        (
            Call::parse(&words, |_| None, &mut problems).values(),
            problems,
        )
    }

    #[test]
    fn the_name_is_found_among_unknown_flags() {
        for words in [
            &["--odd", "x", "heron"][..],
            &["--odd", "heron"],
            &["heron", "--odd", "x"],
        ] {
            let (values, problems) = parse(words);
            assert_eq!(values[CLUSTER_NAME], "heron");
            assert!(!problems.has_errors());
        }
        assert!(parse(&["--odd", "x", "--odder", "heron"]).1.has_errors());
    }

    #[test]
    fn a_flag_is_not_taken_for_a_value() {
        assert!(
            parse(&["heron", "--b64-cluster-ca", "--ip-family", "ipv4"])
                .1
                .has_errors()
        );
        assert!(parse(&["heron", "--ip-family"]).1.has_errors());
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn spelling_and_order_do_not_matter(
            flags in prop::sample::subsequence(FLAGS.to_vec(), 0..8).prop_shuffle(),
            value in "[a-z=, -]{0,12}",
        ) {
            let mut apart = vec!["heron"];
            apart.extend(flags.iter().flat_map(|flag| [flag.0, &value]));
            let joined: Vec<_> = flags.iter().rev().map(|flag| format!("{}={value}", flag.0)).collect();
            let joined: Vec<_> = joined.iter().map(String::as_str).chain(["heron"]).collect();
            prop_assert_eq!(parse(&apart).0, parse(&joined).0);
        }
    }
}
