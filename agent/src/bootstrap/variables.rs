//! The environment that the agent itself needs in order to reach AWS, such as a proxy.

use std::collections::BTreeMap;

use anyhow::Result;

use super::facts::CREDENTIAL_PROVIDER_VARIABLE;
use super::input::call::Call;
use super::problem::{At, Place, Problems};
use super::saved::Saved;
use super::spec::{EVERY_SERVICE, Spec};
use crate::host::{Root, state, system};

type Variables = BTreeMap<String, String>;

/// Takes on the spec's variables, and the `saved` ones that are unset now.
/// That may start the command again, so nothing should be logged before it.
pub fn adopt(spec: &Spec, saved: &Variables) -> Result<()> {
    let unset = saved
        .iter()
        .filter(|(name, _)| std::env::var_os(name).is_none());
    let mut wanted: BTreeMap<_, _> = unset.chain(configured(spec)).collect();
    // None may change which inputs we read, or each start could ask for another.
    let is_sdks = |name: &str| name.starts_with("AWS_") && !name.starts_with("AWS_EC2_METADATA");
    wanted.retain(|name, _| is_sdks(name) || is_worth_saving(name));
    system::adopt_variables(wanted)
}

/// What the calling script exported and a reboot would lack.
pub fn exported(spec: &Spec) -> Variables {
    let variables = std::env::vars_os();
    variables
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        .filter(|(name, _)| is_worth_saving(name))
        .filter(|(name, _)| configured(spec).all(|(other, _)| other != name))
        .collect()
}

/// What [`exported`] gave at the last join.
pub fn saved(root: &Root) -> Variables {
    state::recall::<Saved>(root).variables
}

/// bootstrap.sh's variables, as its arguments and this process's environment set them.
pub fn of_call(arguments: &[String]) -> Variables {
    let given = |value| At::new(value, &Place::default());
    let words: Vec<_> = arguments.iter().cloned().map(given).collect();
    let variable = |name: &str| std::env::var(name).ok().map(given);
    Call::parse(&words, variable, &mut Problems::default()).values()
}

fn configured(spec: &Spec) -> impl Iterator<Item = (&String, &String)> {
    spec.instance
        .environment
        .get(EVERY_SERVICE)
        .into_iter()
        .flatten()
}

/// Never the SDK's variables, which may hold keys.
fn is_worth_saving(name: &str) -> bool {
    let proxies = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"];
    let others = [
        "SSL_CERT_FILE",
        "SSL_CERT_DIR",
        CREDENTIAL_PROVIDER_VARIABLE,
    ];
    proxies.contains(&name.to_lowercase().as_str()) || others.contains(&name)
}
