//! Makes `registry.mirrors` and `registry.configs.*.tls` take effect.
//!
//! containerd refuses either beside `config_path`, and containerd 2 ignores the
//! second. So `config_path` gives way if nothing needs it. Otherwise both are
//! written as the `hosts.toml` files that have replaced them.

use std::collections::BTreeSet;

use serde_json::{Value as Json, json};

use super::built_in::REGISTRY_FOLDERS;
use super::schema::IMAGES;
use super::text::render;
use super::tree::{entry, get, items, list, take, text};
use super::{CONFIG, File};
use crate::bootstrap::problem::{Place, Problems};
use crate::host::system::Machine;
use crate::text::quoted;

const OWN_FOLDER: &str = "/etc/containerd/gpu-node-agent/certs.d";
/// The host that serves `docker.io`.
const DOCKER_HUB: &str = "registry-1.docker.io";
const LOCAL_PULLS: &str = "use_local_image_pull";
const REGISTRY: [&str; 3] = ["plugins", IMAGES, "registry"];

pub fn has_mirrors(config: &Json) -> bool {
    items(get(config, &REGISTRY), &["mirrors"]).next().is_some()
}

pub fn has_logins(config: &Json) -> bool {
    let registry = get(config, &REGISTRY);
    let mut hosts = items(registry, &["configs"]);
    hosts.any(|(_, host)| !host["auth"].is_null())
        || ["auths", "headers"]
            .iter()
            .any(|table| items(registry, &[table]).next().is_some())
}

/// containerd 2 hands pulls to a service that takes a list of folders for one folder,
/// and so finds no hosts. It does not if layers are discarded, as they are by default here.
pub fn needs_local_pulls(config: &Json, problems: &mut Problems) -> bool {
    let images = get(config, &["plugins", IMAGES]);
    let folders = text(images, &["registry", "config_path"]);
    if !folders.contains(':') || images["discard_unpacked_layers"] == true {
        return false;
    }
    let declined = images[LOCAL_PULLS] == false && !folders.contains(OWN_FOLDER);
    if declined {
        let message = format!(
            "with {LOCAL_PULLS} = false, containerd finds no hosts.toml through a list of folders; give config_path one folder"
        );
        problems.warning(&Place::named(CONFIG), message);
    }
    !declined
}

pub fn pull_locally(config: &mut Json) {
    *entry(config, &["plugins", IMAGES, LOCAL_PULLS]) = true.into();
}

/// `hosts_in_use` is whether the usual folders have any hosts. Returns the files to write.
pub fn reconcile(
    config: &mut Json,
    machine: &Machine,
    hosts_in_use: bool,
    problems: &mut Problems,
) -> Vec<File> {
    let old = get(config, &REGISTRY).clone();
    let secured = items(&old, &["configs"]).filter(|(_, host)| !host["tls"].is_null());
    let secured: Vec<_> = secured.map(|(name, _)| name.as_str()).collect();
    if secured.is_empty() && !has_mirrors(config) {
        return Vec::new();
    }
    let registry = entry(config, &REGISTRY);
    let folders = text(&old, &["config_path"]);
    let needs_folders = !folders.is_empty() && (hosts_in_use || folders != REGISTRY_FOLDERS);
    let understood = match machine.containerd_version {
        // These fill in an empty `config_path`, and then refuse it.
        (2, 2, 0 | 1) => false,
        (major, ..) => major < 2 || secured.is_empty(),
    };
    if understood && !needs_folders {
        registry["config_path"] = "".into();
        return Vec::new();
    }

    take(registry, &["mirrors"]);
    for name in &secured {
        take(registry, &["configs", name, "tls"]);
    }
    let others = folders
        .split(':')
        .filter(|folder| !["", OWN_FOLDER].contains(folder));
    let mut folders: Vec<_> = [OWN_FOLDER].into_iter().chain(others).collect();
    if !old["mirrors"]["*"].is_null() {
        // The first folder with a default would hide every later one.
        folders.rotate_left(1);
    }
    registry["config_path"] = folders.join(":").into();

    let mirrored = items(&old, &["mirrors"]).map(|(name, _)| name.as_str());
    let mut names: BTreeSet<_> = mirrored.chain(secured).collect();
    if names.contains(DOCKER_HUB) {
        names.insert("docker.io");
    }
    let file = |name| {
        let path = format!("{OWN_FOLDER}/{}/hosts.toml", folder_of(name)?);
        // containerd reads these at each pull.
        Ok(File::new(path, hosts_file(&old, name), &[]))
    };
    let place = Place::named(CONFIG);
    let files = names.into_iter().map(file);
    files
        .filter_map(|file| problems.accept(&place, file))
        .collect()
}

fn folder_of(name: &str) -> Result<&str, String> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.:[]".contains(c);
    match name {
        "*" => Ok("_default"),
        _ if name.chars().all(plain) && name.contains(char::is_alphanumeric) => Ok(name),
        _ => Err(format!(
            "{} cannot name a registry; give its host and port alone, as in registry.example:5000",
            quoted(name)
        )),
    }
}

/// The mirrors in their order, with the registry itself as the last resort.
fn hosts_file(registry: &Json, name: &str) -> String {
    let itself = if name == "docker.io" {
        DOCKER_HUB
    } else {
        name
    };
    let mut file = render(&tls(registry, itself));
    let mirrors = match get(registry, &["mirrors", name]) {
        Json::Null => get(registry, &["mirrors", "*"]),
        own => own,
    };
    let mut seen = BTreeSet::new();
    for endpoint in list(mirrors, &["endpoint"]) {
        let (scheme, rest) = endpoint.split_once("://").unwrap_or(("", endpoint));
        let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
        let local = ["localhost", "127.", "[::1]"].map(|start| host.starts_with(start));
        let url = match scheme {
            "" if local.contains(&true) => format!("http://{rest}"),
            "" => format!("https://{rest}"),
            _ => endpoint.to_owned(),
        };
        let mut settings = tls(registry, host);
        settings["capabilities"] = json!(["pull", "resolve"]);
        if !path.is_empty() {
            // An endpoint's path was the whole path, with no /v2 added.
            settings["override_path"] = true.into();
        }
        if seen.insert(url.clone()) {
            file += &format!("\n{}", render(&json!({"host": {url: settings}})));
        }
    }
    file
}

fn tls(registry: &Json, host: &str) -> Json {
    let old = get(registry, &["configs", host, "tls"]);
    let mut new = json!({});
    if old["insecure_skip_verify"] == true {
        new["skip_verify"] = true.into();
    }
    let [authority, certificate, key] =
        ["ca_file", "cert_file", "key_file"].map(|key| text(old, &[key]));
    if !authority.is_empty() {
        new["ca"] = authority.into();
    }
    if !certificate.is_empty() {
        new["client"] = json!([[certificate, key]]);
    }
    new
}
