//! The workspace denies unsafe code, and these tests keep the exceptions from spreading.

use std::fs::read_to_string;
use std::path::Path;

/// In two parts, so that this file does not name it.
const LINT: &str = concat!("unsafe", "_code");
const AGENT: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn only_the_modules_that_load_nvidias_libraries_lift_the_ban() {
    let source = Path::new(AGENT).join("src");
    let pattern = glob::Pattern::escape(source.to_str().unwrap()) + "/**/*.rs";
    let files = glob::glob(&pattern).unwrap().map(Result::unwrap);
    let lifting = Vec::from_iter(files.filter(|file| read_to_string(file).unwrap().contains(LINT)));
    let expected = ["host/devices/cuda/mod.rs", "host/devices/nvml/mod.rs"];
    assert_eq!(lifting, expected.map(|file| source.join(file)));
}

#[test]
fn every_member_of_the_workspace_inherits_the_ban() {
    let manifest = |folder: &str| -> toml::Table {
        let path = Path::new(AGENT).join("..").join(folder).join("Cargo.toml");
        read_to_string(path).unwrap().parse().unwrap()
    };
    let workspace = &manifest(".")["workspace"];
    assert_eq!(workspace["lints"]["rust"][LINT].as_str(), Some("deny"));
    for member in workspace["members"].as_array().unwrap() {
        let manifest = manifest(member.as_str().unwrap());
        let inherits = manifest.get("lints").and_then(|it| it.get("workspace"));
        assert_eq!(inherits, Some(&true.into()), "{member}");
    }
}
