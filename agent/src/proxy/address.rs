//! A proxy's address, read with the grammar of Go's `net/url`. The `url` crate
//! follows browsers instead, and the two disagree on much that people write.

use std::fmt;
use std::net::Ipv6Addr;

use url::Host;

/// Stands for a host that nothing can dial, so that the request fails as it does in Go.
const NOWHERE: &str = "unreadable-proxy-address.invalid";

/// Neither `Display` nor `Debug` shows the credentials.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    /// `http`, `https` or `socks5h`.
    scheme: &'static str,
    /// `USER:PASSWORD`, each percent-encoded.
    credentials: Option<String>,
    /// `HOST:PORT`
    place: String,
    misread: bool,
}

/// What `url.Parse` finds, as far as a proxy needs it.
#[derive(Default)]
struct Parts<'a> {
    scheme: String,
    credentials: Option<&'a str>,
    /// With its port.
    host: &'a str,
}

impl Address {
    /// From a variable. `None` is text that Go ignores.
    pub fn read(text: &str) -> Option<Self> {
        let as_written = parse(text);
        if let Some(parts) = as_written.as_ref().filter(|parts| parts.is_whole()) {
            return Some(Self::from_parts(parts, text));
        }
        let completed = format!("http://{text}");
        let mut address = Self::from_parts(&parse(&completed).or(as_written)?, text);
        // Go goes on to dial a host called "http".
        address.misread |= text.contains("://");
        Some(address)
    }

    /// From a kubeconfig's `proxy-url`, where client-go demands a scheme that it knows.
    pub fn of_kubeconfig(text: &str) -> Option<Self> {
        let parts = parse(text)?;
        let known = matches!(parts.scheme.as_str(), "http" | "https" | "socks5");
        known.then(|| Self::from_parts(&parts, text))
    }

    fn from_parts(parts: &Parts<'_>, text: &str) -> Self {
        // Go speaks HTTP to a proxy of any other scheme, but knows no port for it.
        let (scheme, usual_port) = match parts.scheme.as_str() {
            "http" => ("http", "80"),
            "https" => ("https", "443"),
            "socks5" | "socks5h" => ("socks5h", "1080"),
            _ => ("http", ""),
        };
        let (host, port) = split_port(parts.host);
        let port = port.filter(|port| !port.is_empty()).unwrap_or(usual_port);
        // Such an `@` ends a password that has been taken for a host and a path.
        let stray_password = parts.credentials.is_none() && text.contains('@');
        let host = Host::parse(host).ok().map(|host| host.to_string());
        let place = host.filter(|host| is_made_of(host, "-._[:]"));
        let place = place.zip(port.parse::<u16>().ok());
        let credentials = parts.credentials.map(|credentials| {
            let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
            let encode = |part: &str| part.replace('@', "%40").replace(':', "%3A");
            format!("{}:{}", encode(user), encode(password))
        });
        Self {
            scheme,
            credentials,
            misread: stray_password || place.is_none(),
            place: place.map_or(format!("{NOWHERE}:80"), |(host, port)| {
                format!("{host}:{port}")
            }),
        }
    }

    pub(super) fn is_misread(&self) -> bool {
        self.misread
    }

    pub fn is_socks(&self) -> bool {
        self.scheme == "socks5h"
    }

    pub fn has_credentials(&self) -> bool {
        self.credentials.is_some()
    }

    /// With the credentials, in a form that every HTTP library reads alike.
    pub fn reveal(&self) -> String {
        match &self.credentials {
            Some(credentials) => format!("{}://{credentials}@{}", self.scheme, self.place),
            None => format!("{}://{}", self.scheme, self.place),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.misread {
            // Its host and port may be pieces of a password.
            true => out.write_str("with the unreadable address"),
            false => write!(out, "{}://{}", self.scheme, self.place),
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

impl Parts<'_> {
    fn is_whole(&self) -> bool {
        !self.scheme.is_empty() && !self.host.is_empty()
    }
}

/// `None` where `url.Parse` fails.
fn parse(text: &str) -> Option<Parts<'_>> {
    let (text, fragment) = text.split_once('#').unwrap_or((text, ""));
    if text.contains(|c: char| c.is_ascii_control()) || text.starts_with(':') {
        return None;
    }
    let is_scheme =
        |word: &str| word.starts_with(|c: char| c.is_ascii_alphabetic()) && is_made_of(word, "+-.");
    let split = text.split_once(':').filter(|(word, _)| is_scheme(word));
    let (scheme, rest) = split.unwrap_or(("", text));
    let rest = rest.split('?').next().unwrap_or_default();
    let mut parts = Parts {
        scheme: scheme.to_ascii_lowercase(),
        ..Parts::default()
    };
    let mut path = rest;
    if let Some(rest) = rest.strip_prefix("//") {
        let authority;
        (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        (parts.credentials, parts.host) = match authority.rsplit_once('@') {
            Some((credentials, host)) => (Some(credentials), host),
            None => (None, authority),
        };
    } else if !rest.starts_with('/') && !scheme.is_empty() {
        path = "";
    } else if rest.split('/').next().is_some_and(|it| it.contains(':')) {
        return None;
    }
    let credentials = parts.credentials.unwrap_or_default();
    let sound = is_made_of(credentials, "-._:~!$&'()*+,;=%@")
        && [credentials, path, fragment].into_iter().all(escapes_hold)
        && is_host(parts.host);
    sound.then_some(parts)
}

fn is_host(text: &str) -> bool {
    let (host, port) = split_port(text);
    let name_holds = match host.strip_prefix('[') {
        Some(inner) => inner.strip_suffix(']').is_some_and(|inner| {
            let address = inner.split("%25").next().unwrap_or_default();
            address.parse::<Ipv6Addr>().is_ok()
        }),
        None => {
            let ascii: String = host.chars().filter(char::is_ascii).collect();
            is_made_of(&ascii, "-._~!$&'()*+,;=:]<>\"")
        }
    };
    name_holds && port.is_none_or(|port| port.bytes().all(|byte| byte.is_ascii_digit()))
}

fn split_port(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((host, port)) if !(text.starts_with('[') && port.contains(']')) => (host, Some(port)),
        _ => (text, None),
    }
}

fn is_made_of(text: &str, marks: &str) -> bool {
    text.chars()
        .all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

fn escapes_hold(text: &str) -> bool {
    let mut escapes = text.split('%').skip(1);
    escapes.all(|rest| rest.get(..2).is_some_and(|code| hex::decode(code).is_ok()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn what_people_write_becomes_one_form() {
        for (text, meant) in [
            ("proxy", "http://proxy:80"),
            ("proxy.corp:3128", "http://proxy.corp:3128"),
            ("10.0.0.1:3128/", "http://10.0.0.1:3128"),
            ("[fd00::1]:3128", "http://[fd00::1]:3128"),
            ("HTTPS://proxy", "https://proxy:443"),
            ("tcp://proxy:3128", "http://proxy:3128"),
            ("socks5://proxy", "socks5h://proxy:1080"),
            ("me:p@s:s%2F@proxy:1", "http://me:p%40s%3As%2F@proxy:1"),
            ("http://token@proxy:1", "http://token:@proxy:1"),
        ] {
            let address = Address::read(text).unwrap();
            assert_eq!(address.reveal(), meant);
            assert!(!address.is_misread(), "{text}");
        }
    }

    #[test]
    fn a_password_that_needed_encoding_is_noticed_and_not_shown() {
        for password in ["12/34", "12^34", "12#34", "12 34", "12?34", "12%zz"] {
            for scheme in ["", "http://"] {
                if let Some(address) = Address::read(&format!("{scheme}me:{password}@proxy:1")) {
                    assert!(address.is_misread(), "{password}");
                    assert!(!format!("{address} {address:?}").contains("12"));
                }
            }
        }
    }

    #[test]
    fn a_kubeconfig_needs_the_scheme() {
        assert!(Address::of_kubeconfig("socks5://proxy:1").is_some());
        assert_eq!(Address::of_kubeconfig("proxy:1"), None);
    }

    proptest! {
        #![proptest_config(crate::seeded(2048))]

        /// A library that cannot read the address would connect directly instead.
        #[test]
        fn whatever_is_read_can_be_handed_to_a_library(
            text in r#"(http://|socks5://|x:)?([a1:@%/;=! ]{0,6}@)?([a1é.:<"%_-]{0,6}|\[::1\])(:[0-9]{0,6})?[/?#a ]{0,3}"#,
        ) {
            if let Some(address) = Address::read(&text) {
                let revealed = address.reveal();
                prop_assert!(url::Url::parse(&revealed).is_ok(), "{revealed}");
                let config = kube::Config::new(revealed.parse()?);
                prop_assert!(config.cluster_url.port_u16().is_some());
                prop_assert_eq!(Address::read(&revealed).map(|again| again.reveal()), Some(revealed));
            }
        }
    }
}
