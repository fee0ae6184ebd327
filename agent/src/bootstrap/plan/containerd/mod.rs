//! containerd's configuration: the user's TOML from every source, made into one
//! file that this version of containerd reads as it was meant.

mod built_in;
mod edit;
mod imports;
mod registry;
mod runtimes;
mod schema;
#[cfg(test)]
mod tests;
mod text;
mod tree;

use serde_json::Value as Json;

pub use imports::Imports;
use schema::Prefer;

use super::Service::Containerd;
use super::{File, Plan};
use crate::bootstrap::edits::Edits;
use crate::bootstrap::plan::Disk;
use crate::bootstrap::problem::{At, Place, Problems, Severity, Text};
use crate::bootstrap::saved::ContainerdConfig;
use crate::bootstrap::spec::Spec;
use crate::host::system::Machine;
use crate::merge::{drop_nulls, merge_json};

pub const SOCKET: &str = "/run/containerd/containerd.sock";
pub const SOCI_SOCKET: &str = "/run/soci-snapshotter-grpc/soci-snapshotter-grpc.sock";
/// Baked into the image and pinned, so that no pod waits for a registry.
pub const PAUSE_IMAGE: &str = "localhost/kubernetes/pause:latest";
pub const CONFIG: &str = "/etc/containerd/config.toml";
pub use built_in::REGISTRY_FOLDERS;
const BASE_RUNTIME_SPEC: &str = "/etc/containerd/base-runtime-spec.json";
const SOCI_CONFIG: &str = "/etc/soci-snapshotter-grpc/config.toml";
const SOCI_DROP_IN: &str = "/etc/systemd/system/containerd.service.d/10-soci-snapshotter.conf";

/// What containerd's files follow from. None of it comes from AWS.
pub struct Sources<'a> {
    pub spec: &'a Spec,
    pub machine: &'a Machine,
    pub disk: &'a Disk,
    pub edits: Edits,
}

/// What the run phase needs to know of the configuration.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub soci: bool,
    pub baked_pause_image: bool,
    pub socket: String,
    pub has_imports: bool,
    /// The files that are left for containerd to import.
    pub imported: Vec<String>,
    pub record: ContainerdConfig,
}

pub fn add(sources: &Sources<'_>, plan: &mut Plan, problems: &mut Problems) {
    let (wanted, machine) = (&sources.spec.containerd, sources.machine);
    let roomy = machine.vcpus >= 4 && machine.memory_mib.is_some_and(|mib| mib >= 7 * 1024);
    plan.containerd.soci = wanted.fast_image_pull && roomy && wanted.template.is_none();
    if wanted.fast_image_pull && !plan.containerd.soci {
        let message =
            "ignored, since it needs 4 vCPUs, 7 GiB and the built-in containerd configuration";
        problems.warning(&Place::named("FastImagePull"), message);
    }

    let mut runtime_spec = built_in::base_runtime_spec();
    if let Some(users) = &wanted.base_runtime_spec {
        merge_json(&mut runtime_spec, users);
    }
    plan.files
        .push(File::json(BASE_RUNTIME_SPEC, &runtime_spec, &[Containerd]));
    if plan.containerd.soci {
        let unit = "[Unit]\nRequires=soci-snapshotter.service\nAfter=soci-snapshotter.service\n";
        plan.files.extend([
            File::new(
                SOCI_CONFIG,
                text::render(&built_in::soci_config()),
                &[Containerd],
            ),
            File::new(SOCI_DROP_IN, unit, &[Containerd]),
        ]);
    }

    let (config, version) = merge_inputs(sources, plan.containerd.soci, problems);
    let mut found = Problems::default();
    add_config(sources, config, version, plan, &mut found);
    for mut problem in found.0 {
        // Scripts are still to run, and may write an import or mend the file.
        if sources.edits == Edits::SetAside {
            problem.severity = Severity::Warning;
        }
        problems.0.push(problem);
    }
}

/// The patterns of every file that [`add`] may need, besides those that these files import.
pub fn import_patterns(spec: &Spec, disk: &Disk) -> Vec<String> {
    let wanted = &spec.containerd;
    let inputs = wanted.template.iter().chain(&wanted.al2_files);
    let inputs = inputs
        .chain(&wanted.configs)
        .map(|input| text::to_json(&input.value));
    let documents = inputs.chain(edit::each(disk));
    let patterns = documents.flat_map(|document| imports::patterns(&document, CONFIG));
    patterns.collect()
}

/// The patterns that an imported file imports in its turn.
pub fn nested_patterns(file: &Text) -> Vec<String> {
    imports::patterns(&text::parse(&file.body).unwrap_or_default(), &file.origin)
}

/// A file that a boot hook has appended the same table to on several boots, with that table once.
pub fn without_repeats(file: Text) -> Text {
    match (
        text::parse(&file.body),
        text::parse_with_repeats(&file.body, ""),
    ) {
        (None, Some(document)) => Text::new(file.origin, text::render(&document)),
        _ => file,
    }
}

/// The program of the NVIDIA runtime and of the default one, in what `containerd config dump` prints.
pub fn runtime_programs(dump: &str) -> [Option<String>; 2] {
    let config = text::parse(dump).unwrap_or_default();
    runtimes::programs(&schema::upgrade(config, Prefer::Schema3))
}

/// The inputs in the places of schema 3, and the schema that they ask for.
fn merge_inputs(sources: &Sources<'_>, soci: bool, problems: &mut Problems) -> (Json, Option<u64>) {
    let (wanted, machine) = (&sources.spec.containerd, sources.machine);
    let mut version = None;
    let mut read = |input: &At<toml::Table>| {
        let document = text::to_json(&input.value);
        let asked = schema::of(&document);
        if asked > Some(2) && machine.containerd_version.0 < 2 {
            let message = format!(
                "this is schema 3, which containerd 1.7 cannot read; use the plugin \"{}\"",
                schema::CRI
            );
            problems.error(&input.place, message);
        }
        version = version.max(asked);
        schema::upgrade(document, Prefer::Schema3)
    };
    let mut config = match &wanted.template {
        Some(template) => read(template),
        None => built_in::config(soci, machine),
    };
    if wanted.template.is_some() && machine.nvidia_runtime {
        runtimes::make_nvidia_the_default(&mut config);
    }
    for file in &wanted.al2_files {
        let mut file = read(file);
        runtimes::forget_copied_default(&mut file);
        merge_json(&mut config, &file);
    }
    for users in &wanted.configs {
        merge_json(&mut config, &read(users));
    }
    (config, version)
}

/// Lays the edits and the imports over `config`, and plans the result.
fn add_config(
    sources: &Sources<'_>,
    mut config: Json,
    version: Option<u64>,
    plan: &mut Plan,
    problems: &mut Problems,
) {
    let Sources {
        spec,
        machine,
        disk,
        edits,
    } = *sources;
    let mut record = edit::take_in(disk, edits, problems);
    let mut version = version;
    if let Some(edit) = record.edit.as_ref().filter(|_| edits == Edits::Keep) {
        merge_json(&mut config, edit);
        drop_nulls(&mut config);
        version = edit["version"].as_u64().or(version);
        edit::drop_uninstalled_imports(&mut config, disk, problems);
    }
    let patterns = imports::patterns(&config, CONFIG);
    let imported = imports::resolve(&config, CONFIG, &disk.imports, problems);
    tree::take(&mut config, &["imports"]);
    let mut whole = config.clone();
    for At { value: import, .. } in &imported {
        version = version.max(schema::of(import));
        let mut import = schema::upgrade(import.clone(), Prefer::Schema3);
        if spec.from_script {
            runtimes::forget_copied_default(&mut import);
        }
        merge_json(&mut whole, &import);
    }

    let complete = |config: &mut Json, problems: &mut Problems| {
        runtimes::complete(config, machine, problems);
        runtimes::choose_pause_image(config, spec.containerd.pause_image.as_deref(), problems);
        registry::reconcile(config, machine, disk.has_registry_hosts, problems)
    };
    plan.files.extend(complete(&mut whole, problems));
    plan.containerd.baked_pause_image = tree::text(&whole, &runtimes::PAUSE) == PAUSE_IMAGE;
    let socket = Some(tree::text(&whole, &["grpc", "address"])).filter(|path| !path.is_empty());
    plan.containerd.socket = socket.unwrap_or(SOCKET).to_owned();
    let has_logins = registry::has_logins(&whole);
    let version = choose_version(sources, version);
    if machine.containerd_version.0 >= 2 && registry::needs_local_pulls(&whole, problems) {
        registry::pull_locally(&mut whole);
        registry::pull_locally(&mut config);
    }
    let mut document = schema::convert(whole, version);

    // An import that stays also takes the files that are put there later.
    if !patterns.is_empty() {
        complete(&mut config, &mut Problems::default());
        let mut own = schema::convert(config, version);
        let loaded = imports::as_loaded(&own, &imported, machine.containerd_version.0);
        if tree::same(&loaded, &document) {
            own["imports"] = patterns.into();
            document = own;
            plan.containerd.has_imports = true;
            let places = imported.iter().map(|file| file.place.origin().to_owned());
            plan.containerd.imported = places.collect();
        }
    }

    // An edited file that needs no mending keeps its layout and comments.
    let sound = disk.containerd_config.as_ref().filter(|found| {
        edits == Edits::Keep
            && text::parse(found).is_some_and(|found| tree::same(&found, &document))
    });
    let text = sound.cloned().unwrap_or_else(|| text::render(&document));
    plan.files.push(File {
        shared: true,
        secret: has_logins,
        ..File::new(CONFIG, &text, &[Containerd])
    });
    record.left = Some(text);
    plan.containerd.record = record;
}

/// containerd 2 reads schema 2 as well, so the file is in the one that the user writes.
/// If no source says, a call of bootstrap.sh alone gets schema 2, as scripts for AL2 expect.
fn choose_version(sources: &Sources<'_>, asked: Option<u64>) -> u64 {
    match (sources.machine.containerd_version.0, asked) {
        (..2, _) => 2,
        (_, Some(asked)) => asked.max(2),
        (_, None) if sources.spec.containerd.expects_al2 => 2,
        (_, None) => 3,
    }
}
