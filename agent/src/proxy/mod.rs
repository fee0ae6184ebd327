//! Which proxy a request goes through, by the rules of Go's `httpproxy` package.
//!
//! Kubelet and containerd follow those rules, and users write their variables for
//! them. Each HTTP library has rules of its own, so none is left to read the variables.

mod address;
mod exemptions;
mod mask;

use std::collections::BTreeMap;
use std::sync::OnceLock;

use url::Url;

pub use address::Address;
use exemptions::Exemptions;
pub use mask::{mask, mask_json};

static OWN: OnceLock<Proxies> = OnceLock::new();

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Proxies {
    http: Option<Address>,
    https: Option<Address>,
    exemptions: Exemptions,
    /// The variables that Go takes for something other than what their author meant.
    misread: Vec<&'static str>,
}

/// Where a request is bound.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    pub secure: bool,
    /// An IPv6 address may have its brackets.
    pub host: &'a str,
    pub port: Option<u16>,
}

impl<'a> From<&'a Url> for Target<'a> {
    fn from(url: &'a Url) -> Self {
        Self {
            secure: url.scheme() == "https",
            host: url.host_str().unwrap_or_default(),
            port: url.port(),
        }
    }
}

impl Proxies {
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Self {
        let first = |names: [&'static str; 2]| {
            let set = |name| Some((name, variable(name).filter(|value| !value.is_empty())?));
            names.into_iter().find_map(set)
        };
        let mut misread = Vec::new();
        let mut address = |names| {
            let (name, text) = first(names)?;
            let address = Address::read(&text);
            if address.as_ref().is_none_or(Address::is_misread) {
                misread.push(name);
            }
            address
        };
        let list = first(["NO_PROXY", "no_proxy"]).unwrap_or_default().1;
        Self {
            http: address(["HTTP_PROXY", "http_proxy"]),
            https: address(["HTTPS_PROXY", "https_proxy"]),
            exemptions: Exemptions::read(&list),
            misread,
        }
    }

    /// `None` is a direct connection.
    pub fn route(&self, target: Target<'_>) -> Option<&Address> {
        let (proxy, usual_port) = match target.secure {
            true => (&self.https, 443),
            false => (&self.http, 80),
        };
        let port = target.port.unwrap_or(usual_port);
        let proxy = proxy.as_ref();
        proxy.filter(|_| !self.exemptions.cover(target.host, port))
    }

    /// As [`Self::route`], with what client-go adds for the API server.
    pub fn route_to_cluster(&self, target: Target<'_>) -> Option<&Address> {
        self.route(target)
            .filter(|_| !self.exemptions.cover_for_client_go(target.host))
    }

    /// Go passes over such a mistake in silence.
    pub fn warn_of_misreadings(&self) {
        for variable in &self.misread {
            tracing::warn!(
                variable,
                "{variable} is not an address that kubelet or the agent can read; write it as \
                 http://USER:PASSWORD@HOST:PORT, with no spaces or quotes, and percent-encode the password"
            );
        }
    }
}

/// The proxies of this process, which serve every request but those to the API server.
pub fn own() -> &'static Proxies {
    own_or(&BTreeMap::new())
}

/// As [`own`], with `defaults` for the variables that are unset. The first call of either decides.
pub fn own_or(defaults: &BTreeMap<String, String>) -> &'static Proxies {
    OWN.get_or_init(|| {
        let variable = |name: &str| std::env::var(name).ok().or(defaults.get(name).cloned());
        let proxies = Proxies::read(variable);
        proxies.warn_of_misreadings();
        proxies
    })
}

/// A client that follows [`own`] for each request, redirected ones included.
pub fn client() -> reqwest::ClientBuilder {
    client_with(|url| own().route(url.into()).cloned())
}

pub fn client_with(
    route: impl Fn(&Url) -> Option<Address> + Send + Sync + 'static,
) -> reqwest::ClientBuilder {
    let proxy = reqwest::Proxy::custom(move |url| Some(route(url)?.reveal()));
    reqwest::Client::builder().no_proxy().proxy(proxy)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(variables: &[(&str, &str)], url: &str) -> Option<String> {
        let variable = |name: &str| {
            let found = variables.iter().find(|variable| variable.0 == name);
            found.map(|variable| variable.1.to_owned())
        };
        let url = Url::parse(url).unwrap();
        let proxies = Proxies::read(variable);
        proxies.route((&url).into()).map(Address::reveal)
    }

    #[test]
    fn each_scheme_has_its_own_variable_and_all_proxy_is_none() {
        let variables = [("HTTP_PROXY", "plain:1"), ("ALL_PROXY", "all:2")];
        assert_eq!(route(&variables, "http://a").unwrap(), "http://plain:1");
        assert_eq!(route(&variables, "https://a"), None);
        assert_eq!(route(&[("HTTPS_PROXY", "secure:1")], "http://a"), None);
    }

    #[test]
    fn upper_case_wins_unless_it_is_empty() {
        for (upper, chosen) in [("upper:1", "http://upper:1"), ("", "http://lower:2")] {
            let variables = [("HTTPS_PROXY", upper), ("https_proxy", "lower:2")];
            assert_eq!(route(&variables, "https://a").unwrap(), chosen);
        }
        for (upper, proxied) in [("b", true), ("", false)] {
            let variables = [("https_proxy", "p"), ("NO_PROXY", upper), ("no_proxy", "a")];
            assert_eq!(route(&variables, "https://a").is_some(), proxied);
        }
    }

    #[test]
    fn a_listed_port_is_compared_with_the_schemes_usual_one() {
        let variables = [
            ("HTTP_PROXY", "p"),
            ("HTTPS_PROXY", "p"),
            ("NO_PROXY", "a:80"),
        ];
        assert_eq!(route(&variables, "http://a"), None);
        assert!(route(&variables, "https://a").is_some());
    }
}
