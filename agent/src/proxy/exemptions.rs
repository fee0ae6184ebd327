//! `NO_PROXY`: the hosts that are reached directly.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Net};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exemptions {
    rules: Vec<Rule>,
    /// client-go reads the ranges once more, and allows leading zeros.
    client_go_ranges: Vec<Ipv4Net>,
}

/// Ports are text, as they are to Go. An empty one is any.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Rule {
    Everything,
    Range(IpNet),
    Address {
        address: IpAddr,
        port: String,
    },
    Domain {
        /// With a leading dot.
        suffix: String,
        /// Whether the domain itself counts, beside the names below it.
        itself: bool,
        port: String,
    },
}

impl Exemptions {
    /// No entry is an error: one that means nothing matches nothing.
    pub fn read(list: &str) -> Self {
        Self {
            rules: list.split(',').filter_map(Rule::read).collect(),
            client_go_ranges: list.split(',').filter_map(padded_range).collect(),
        }
    }

    /// A name is never resolved, so no address or range covers one.
    pub fn cover(&self, host: &str, port: u16) -> bool {
        let address = address_of(host);
        if host == "localhost" || address.is_some_and(|address| address.is_loopback()) {
            return true;
        }
        let (name, port) = (host.to_lowercase(), port.to_string());
        let port_fits = |wanted: &str| wanted.is_empty() || wanted == port;
        self.rules.iter().any(|rule| match (rule, address) {
            (Rule::Everything, _) => true,
            (Rule::Range(range), Some(address)) => range.contains(&address),
            (Rule::Address { address, port }, Some(ours)) => *address == ours && port_fits(port),
            (
                Rule::Domain {
                    suffix,
                    itself,
                    port,
                },
                None,
            ) => (name.ends_with(suffix) || *itself && name == suffix[1..]) && port_fits(port),
            _ => false,
        })
    }

    pub fn cover_for_client_go(&self, host: &str) -> bool {
        let mut ranges = self.client_go_ranges.iter();
        match address_of(host) {
            Some(IpAddr::V4(address)) => ranges.any(|range| range.contains(&address)),
            _ => false,
        }
    }
}

impl Rule {
    fn read(entry: &str) -> Option<Self> {
        let entry = entry.trim().to_lowercase();
        if entry == "*" {
            return Some(Self::Everything);
        }
        if let Some(range) = range(&entry) {
            return Some(Self::Range(range));
        }
        let (host, port) = split_port(&entry).unwrap_or((&entry, ""));
        let port = port.to_owned();
        if let Ok(address) = host.parse::<IpAddr>() {
            let address = address.to_canonical();
            return Some(Self::Address { address, port });
        }
        let below = host.strip_prefix("*.").or(host.strip_prefix('.'));
        let mut domain = below.unwrap_or(host).to_owned();
        if !domain.is_ascii() {
            domain = url::Host::parse(&domain).ok()?.to_string();
        }
        (!host.is_empty()).then(|| Self::Domain {
            suffix: format!(".{domain}"),
            itself: below.is_none(),
            port,
        })
    }
}

/// Go takes `::ffff:10.0.0.1` for `10.0.0.1` throughout.
fn address_of(host: &str) -> Option<IpAddr> {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    address.ok().map(|address| address.to_canonical())
}

fn range(entry: &str) -> Option<IpNet> {
    let (address, length) = entry.split_once('/')?;
    let range = IpNet::new(address.parse().ok()?, number(length)?).ok()?;
    match range.network().to_canonical() {
        IpAddr::V4(address) if range.addr().is_ipv6() => {
            IpNet::new(address.into(), range.prefix_len().checked_sub(96)?).ok()
        }
        _ => Some(range),
    }
}

/// A range such as `010.020.0.0/16`. client-go does not trim its entries.
fn padded_range(entry: &str) -> Option<Ipv4Net> {
    let (address, length) = entry.split_once('/')?;
    let octets: Vec<u8> = address.split('.').map(number).collect::<Option<_>>()?;
    let address = Ipv4Addr::from(<[u8; 4]>::try_from(octets).ok()?);
    Ipv4Net::new(address, number(length)?).ok()
}

fn number(text: &str) -> Option<u8> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

/// `HOST:PORT` or `[HOST]:PORT`. So `[::1]` alone is no address to Go, though `::1` is.
fn split_port(entry: &str) -> Option<(&str, &str)> {
    let (host, port) = entry.rsplit_once(':')?;
    let host = match host.strip_prefix('[') {
        Some(inner) => inner.strip_suffix(']')?,
        None if host.contains(':') => return None,
        None => host,
    };
    let has_bracket = |text: &str| text.contains(['[', ']']);
    (!has_bracket(host) && !has_bracket(port)).then_some((host, port))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const NAME: &str = "[a-c]{1,2}(\\.[a-c]{1,2}){0,3}";
    const ENTRY: &str = "[ *.:/\\[\\]a-cé0-2]{0,8}";

    fn covers(list: &str, host: &str) -> bool {
        Exemptions::read(list).cover(host, 443)
    }

    proptest! {
        #![proptest_config(crate::seeded(1024))]

        #[test]
        fn a_domain_covers_whole_labels_and_a_dot_leaves_out_the_domain_itself(
            domain in NAME,
            host in NAME,
        ) {
            let labels = |name: &str| Vec::from_iter(name.split('.').map(str::to_owned));
            let below = labels(&host).ends_with(&labels(&domain));
            prop_assert_eq!(covers(&domain, &host), below);
            for dotted in [format!(".{domain}"), format!("*.{domain}")] {
                prop_assert_eq!(covers(&dotted, &host), below && host != domain);
            }
        }

        #[test]
        fn a_range_covers_the_addresses_that_share_its_bits(
            base in 0x0a00_0000_u32..0x0b00_0000,
            flipped in 0..24_u32,
            length in 0..=32_u32,
        ) {
            let host = Ipv4Addr::from(base ^ (1 << flipped));
            let list = format!("{}/{length}", Ipv4Addr::from(base));
            let inside = flipped < 32 - length;
            prop_assert_eq!(covers(&list, &host.to_string()), inside);
            prop_assert_eq!(covers(&list, &format!("[::ffff:{host}]")), inside);
        }

        #[test]
        fn a_list_covers_what_any_entry_does_whatever_its_spaces_commas_and_case(
            entries in prop::collection::vec(prop_oneof![NAME, ENTRY], 0..5),
            host in NAME,
        ) {
            let any = entries.iter().any(|entry| covers(entry, &host));
            prop_assert_eq!(covers(&entries.join(","), &host), any);
            let untidy = format!(", {} ,", entries.join(" ,, ").to_uppercase());
            prop_assert_eq!(covers(&untidy, &host), any);
        }

        #[test]
        fn the_node_itself_is_covered_by_any_list(list in ENTRY) {
            for host in ["localhost", "127.0.0.1", "127.9.9.9", "[::1]"] {
                prop_assert!(covers(&list, host));
            }
        }
    }
}
