//! OCI images, built in memory.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

const TYPE: &str = "application/vnd.oci.image";

/// An image of one layer.
pub struct Image {
    name: String,
    config: Value,
    files: BTreeMap<String, Vec<u8>>,
    links: BTreeMap<String, String>,
}

impl Image {
    /// `config` is the OCI `config` object, such as `{"Entrypoint": ["/bin/x"], "User": "65532"}`.
    pub fn new(name: &str, config: Value) -> Self {
        Self {
            name: name.to_owned(),
            config,
            files: BTreeMap::new(),
            links: BTreeMap::new(),
        }
    }

    /// Adds the host's file `from` at `path`, executable.
    pub fn copy(mut self, from: impl AsRef<Path>, path: &str) -> Result<Self> {
        let from = from.as_ref();
        let bytes = std::fs::read(from).with_context(|| format!("reading {}", from.display()))?;
        self.files.insert(path.trim_matches('/').to_owned(), bytes);
        Ok(self)
    }

    pub fn file(mut self, path: &str, text: &str) -> Self {
        self.files
            .insert(path.trim_matches('/').to_owned(), text.into());
        self
    }

    /// Adds a dynamically linked program at `path`, with the host's libraries that it needs.
    pub fn program(self, from: impl AsRef<Path>, path: &str) -> Result<Self> {
        let listing = std::process::Command::new("ldd")
            .arg(from.as_ref())
            .output();
        let listing = String::from_utf8(listing.context("running ldd")?.stdout)?;
        let mut libraries = listing.split_whitespace().filter(|w| w.starts_with('/'));
        libraries.try_fold(self.copy(from, path)?, |image, lib| image.copy(lib, lib))
    }

    /// An image whose `torchrun` is the script `launcher`. The frameworks are too large for it, so
    /// runc's wrapper mounts at `$FRAMEWORKS` what the node was lent as `frameworks`.
    pub fn training(name: &str, frameworks: &Path, launcher: &str) -> Result<Self> {
        let frameworks = format!("FRAMEWORKS={}", frameworks.display());
        let others = "PATH=/bin USER=root HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1".split(' ');
        let variables = Vec::from_iter(others.chain([frameworks.as_str()]));
        let image = Self::new(name, json!({"Env": variables})).program("/bin/sh", "bin/sh")?;
        let image = image.file("bin/torchrun", launcher).file("tmp/.keep", "");
        let mut libraries = "m.so.6 dl.so.2 pthread.so.0 rt.so.1 util.so.1 resolv.so.2".split(' ');
        libraries.try_fold(image, |image, library| {
            let path = format!("/lib/{}-linux-gnu/lib{library}", std::env::consts::ARCH);
            image.copy(&path, &path)
        })
    }

    pub fn link(mut self, path: &str, target: &str) -> Self {
        let path = path.trim_matches('/').to_owned();
        self.links.insert(path, target.to_owned());
        self
    }

    /// The archive that `ctr images import` reads.
    pub fn archive(images: &[Self]) -> Result<Vec<u8>> {
        tar(&Self::layout(images)?, &BTreeMap::new())
    }

    /// The files of an OCI image layout, by path.
    pub fn layout(images: &[Self]) -> Result<BTreeMap<String, Vec<u8>>> {
        let layout = json!({"imageLayoutVersion": "1.0.0"});
        let mut files = BTreeMap::from([("oci-layout".to_owned(), bytes(&layout))]);
        let mut blob = |kind: &str, data: Vec<u8>| {
            let (digest, size) = (hex::encode(Sha256::digest(&data)), data.len());
            files.insert(format!("blobs/sha256/{digest}"), data);
            json!({"mediaType": format!("{TYPE}.{kind}"), "digest": format!("sha256:{digest}"), "size": size})
        };
        let architecture = match std::env::consts::ARCH {
            "aarch64" => "arm64",
            _ => "amd64",
        };
        let mut manifests = Vec::new();
        for image in images {
            let layer = blob("layer.v1.tar", tar(&image.files, &image.links)?);
            let config = json!({
                "architecture": architecture,
                "os": "linux",
                "config": image.config,
                "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
            });
            let manifest = json!({
                "schemaVersion": 2,
                "mediaType": format!("{TYPE}.manifest.v1+json"),
                "config": blob("config.v1+json", bytes(&config)),
                "layers": [layer],
            });
            let mut entry = blob("manifest.v1+json", bytes(&manifest));
            entry["annotations"] = json!({"io.containerd.image.name": image.name});
            manifests.push(entry);
        }
        let index = json!({"schemaVersion": 2, "manifests": manifests});
        files.insert("index.json".to_owned(), bytes(&index));
        Ok(files)
    }
}

fn bytes(value: &Value) -> Vec<u8> {
    value.to_string().into_bytes()
}

fn tar(files: &BTreeMap<String, Vec<u8>>, links: &BTreeMap<String, String>) -> Result<Vec<u8>> {
    let header = |kind, size: usize| {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(size as u64);
        header
    };
    let mut archive = Builder::new(Vec::new());
    for (path, data) in files {
        let mut header = header(EntryType::Regular, data.len());
        archive.append_data(&mut header, path, data.as_slice())?;
    }
    for (path, target) in links {
        archive.append_link(&mut header(EntryType::Symlink, 0), path, target)?;
    }
    Ok(archive.into_inner()?)
}
