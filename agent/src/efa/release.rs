//! Which EFA release to install, and from where.

use std::path::PathBuf;

use anyhow::Result;
use url::Url;

use crate::error::invalid;
use crate::host::installer::fetch::Place;
use crate::version::Version;

const AWS: &str = "https://efa-installer.amazonaws.com/";
const DEFAULT: &str = "1.49.0";
const PINNED: [(&str, &str); 5] = [
    (
        "1.34.0",
        "bd68839e741b0afd3ec2e37d50603803cfa7a279c120f0a736cc57c2ff2d7fdc",
    ),
    (
        "1.41.0",
        "3506354cdfbe31ff552fe75f5d0d9bb7efd29cf79bd99457347d29c751c38f9f",
    ),
    (
        "1.49.0",
        "cf2e9281a2328a243c76f911a490faed43ca0fecfe4733c25e34b2e92a32c309",
    ),
    (
        "1.50.0",
        "fa6dff8593d866866c13cb4640d9059835cd4efa427971f100ab40c97bef2841",
    ),
    (
        "1.51.0",
        "83993044fa4df3dc2f8b5c2f7051d61b9689441be023a2c92ea51d3f53f2465c",
    ),
];

#[derive(Clone, Debug)]
pub enum Source {
    Aws,
    /// A folder with AWS's file names, or the archive's own address.
    Mirror(Url),
    File(PathBuf),
}

/// What the user said of the release, which may be nothing.
#[derive(Debug)]
pub struct Request<'a> {
    pub version: Option<&'a str>,
    pub sha256: Option<&'a str>,
    pub source: Source,
}

/// A release that is known well enough to be verified.
#[derive(Debug)]
pub(super) struct Release {
    pub(super) name: String,
    pub(super) version: Version,
    pub(super) sha256: String,
    pub(super) place: Place,
}

impl Release {
    /// `incomplete` is the installed release, if it lacks something that is asked for.
    pub fn choose(request: Request<'_>, incomplete: Option<&str>) -> Result<Self> {
        let Request {
            version,
            sha256,
            source,
        } = request;
        let sha256 = sha256.map(|digest| digest.trim().to_ascii_lowercase());
        if let Some(digest) = sha256
            .as_ref()
            .filter(|digest| hex::decode(digest).map_or(true, |bytes| bytes.len() != 32))
        {
            return Err(invalid!(
                "--sha256 `{digest}` is not a SHA-256; give the 64 hex digits that sha256sum prints"
            ));
        }
        let pinned_for_digest = PINNED
            .iter()
            .find(|(_, pinned)| Some(*pinned) == sha256.as_deref())
            .map(|(name, _)| *name);
        let named = version.or(source.named_version()).or(pinned_for_digest);
        // Ours would be a downgrade, which the installer of the image's own release is not.
        let to_complete = incomplete
            .filter(|name| named.is_none() && Version::parse(name) > Version::parse(DEFAULT));
        let name = match named.or(to_complete) {
            Some(name) => name.to_owned(),
            None if sha256.is_none() => DEFAULT.to_owned(),
            None => {
                return Err(invalid!(
                    "--sha256 is not that of a known release; say which it is with --version, or in Packer with efa_version"
                ));
            }
        };
        let Some(version) = Version::parse(&name) else {
            return Err(invalid!(
                "--version `{name}` is not a release number; give one such as {DEFAULT}, since only a fixed release can be verified"
            ));
        };
        let pinned = PINNED
            .iter()
            .find(|(pinned, _)| *pinned == name)
            .map(|(_, digest)| digest.to_string());
        let Some(sha256) = sha256.or(pinned) else {
            if to_complete.is_some() {
                return Err(invalid!(
                    "EFA {name} is only partly installed, and completing it takes its installer, whose checksum is not built in; \
                     give --version {name} and --sha256, or in Packer set efa_version = \"{name}\" and efa_sha256. \
                     sha256sum of {} prints the checksum",
                    below(Url::parse(AWS)?, &name)
                ));
            }
            let known = PINNED.map(|(name, _)| name).join(", ");
            return Err(invalid!(
                "EFA {name} has no built-in checksum; give --sha256, or in Packer efa_sha256, or choose one of {known}"
            ));
        };
        let place = match source {
            Source::File(path) => Place::File(path),
            Source::Aws => Place::Url(below(Url::parse(AWS)?, &name)),
            Source::Mirror(url) if matches!(url.scheme(), "http" | "https") => {
                Place::Url(below(url, &name))
            }
            Source::Mirror(_) => {
                return Err(invalid!(
                    "the EFA mirror must be an http or https address; for a local archive use --file"
                ));
            }
        };
        Ok(Self {
            name,
            version,
            sha256,
            place,
        })
    }
}

fn below(mut url: Url, version: &str) -> Url {
    if !url.path().ends_with(".tar.gz") {
        url.set_path(&format!(
            "{}/aws-efa-installer-{version}.tar.gz",
            url.path().trim_end_matches('/')
        ));
    }
    url
}

impl Source {
    /// The version in a file name such as `aws-efa-installer-1.49.0.tar.gz`.
    fn named_version(&self) -> Option<&str> {
        let path = match self {
            Self::Aws => return None,
            Self::Mirror(url) => url.path(),
            Self::File(path) => path.to_str()?,
        };
        let name = path
            .rsplit('/')
            .next()?
            .strip_prefix("aws-efa-installer-")?
            .strip_suffix(".tar.gz")?;
        Version::parse(name).map(|_| name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(version: Option<&str>, source: Source) -> Release {
        let request = Request {
            version,
            sha256: None,
            source,
        };
        Release::choose(request, None).unwrap()
    }

    #[test]
    fn the_default_is_a_pinned_release_from_aws() {
        let release = choose(None, Source::Aws);
        assert_eq!(
            release.place.to_string(),
            "https://efa-installer.amazonaws.com/aws-efa-installer-1.49.0.tar.gz"
        );
        assert!(release.sha256.starts_with("cf2e9281"));
    }

    #[test]
    fn a_mirror_keeps_its_folder_and_its_secrets() {
        let mirror = Url::parse("https://me:secret@mirror.example/efa?signature=secret").unwrap();
        let release = choose(Some("1.41.0"), Source::Mirror(mirror));
        assert_eq!(
            release.place.to_string(),
            "https://mirror.example/efa/aws-efa-installer-1.41.0.tar.gz"
        );
    }
}
