//! Which cluster to join, and how to reach it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Result, anyhow};
use ipnet::IpNet;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use url::Url;

use crate::aws::eks::Description;
use crate::bootstrap::input::encoding;
use crate::error::invalid;
use crate::text::quoted;

/// What the user said. EKS fills in the rest when the endpoint or CA is missing.
#[derive(Clone, Debug, Default)]
pub struct Cluster {
    pub name: String,
    pub endpoint: Option<Url>,
    /// PEM.
    pub authority: Option<String>,
    pub ipv6: Option<bool>,
    pub service_cidrs: Vec<IpNet>,
    pub dns: Vec<IpAddr>,
    pub local_outpost: Option<bool>,
    pub id: Option<String>,
    /// Whether the instance's tags complete it, so that EKS is asked for a missing range too.
    pub is_from_tags: bool,
}

/// A cluster with nothing left to ask EKS.
#[derive(Clone, Debug)]
pub struct Membership {
    pub endpoint: Url,
    pub authority: String,
    /// What the token names: the cluster's name, or its ID on an Outpost.
    pub audience: String,
    pub ipv6: bool,
    pub local_outpost: bool,
    /// Empty when only the VPC's ranges can tell.
    pub dns: Vec<IpAddr>,
}

impl Cluster {
    pub fn needs_describing(&self) -> bool {
        self.endpoint.is_none()
            || self.authority.is_none()
            || self.is_from_tags && self.service_cidrs.is_empty()
    }

    /// EKS's answer overrides the user, but for the IP family and Outpost mode.
    pub fn described(&self, answer: &Description) -> Result<Self> {
        let unusable = |why| anyhow!("EKS's description of {} is unusable: {why}", self.name);
        let ranges = [&answer.service_ipv4_cidr, &answer.service_ipv6_cidr];
        let ranges = ranges.into_iter().flatten().map(|range| cidr(range));
        let mut service_cidrs = ranges.collect::<Result<Vec<_>, _>>().map_err(unusable)?;
        service_cidrs.extend(&self.service_cidrs);
        Ok(Self {
            endpoint: Some(endpoint(&answer.endpoint).map_err(unusable)?),
            authority: Some(authority(&answer.certificate_authority).map_err(unusable)?),
            ipv6: self.ipv6.or(Some(answer.ipv6)),
            service_cidrs,
            local_outpost: self.local_outpost.or(Some(answer.local_outpost)),
            id: answer.id.clone().or(self.id.clone()),
            ..self.clone()
        })
    }

    pub fn membership(&self) -> Result<Membership> {
        self.resolve().map_err(|message| invalid!("{message}"))
    }

    pub(super) fn resolve(&self) -> Result<Membership, String> {
        let ipv6 = self.ipv6.unwrap_or(false);
        let mut dns = self.dns.clone();
        if dns.is_empty() {
            let mut ranges = self.service_cidrs.iter();
            dns.extend(
                ranges
                    .find(|range| range.addr().is_ipv6() == ipv6)
                    .map(dns_address),
            );
        }
        if ipv6 && dns.is_empty() {
            return Err("an IPv6 cluster has no default DNS address; give --service-ipv6-cidr or --dns-cluster-ip".into());
        }
        let local_outpost = self.local_outpost.unwrap_or(false);
        let audience = match &self.id {
            _ if !local_outpost => self.name.clone(),
            Some(id) => id.clone(),
            None => {
                return Err("a local cluster on an Outpost needs its ID; give spec.cluster.id or --cluster-id".into());
            }
        };
        Ok(Membership {
            endpoint: self
                .endpoint
                .clone()
                .ok_or("the API server's endpoint is missing")?,
            authority: self
                .authority
                .clone()
                .ok_or("the cluster's CA is missing")?,
            audience,
            ipv6,
            local_outpost,
            dns,
        })
    }
}

/// The address that ends in 10, or the range's tenth if that one lies outside it.
fn dns_address(range: &IpNet) -> IpAddr {
    match range {
        IpNet::V4(range) => {
            let usual = Ipv4Addr::from_bits(range.addr().to_bits() & !0xff | 10);
            let tenth = Ipv4Addr::from_bits(range.network().to_bits() | 10);
            if range.contains(&usual) { usual } else { tenth }.into()
        }
        IpNet::V6(range) => Ipv6Addr::from_bits(range.addr().to_bits() & !0xf | 10).into(),
    }
}

/// A cluster's name or ID.
pub(super) fn name(text: &str) -> Result<String, String> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if text.len() <= 253
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(plain)
    {
        Ok(text.to_owned())
    } else {
        Err(format!(
            "{} cannot name a cluster; use letters, digits, `-` and `_`",
            quoted(text)
        ))
    }
}

pub(super) fn endpoint(text: &str) -> Result<Url, String> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.:/[]".contains(c);
    let url = match text.contains("://") {
        true => Url::parse(text).ok(),
        // Kubelet takes a bare host name too.
        false if text.contains('.') => Url::parse(&format!("https://{text}")).ok(),
        false => None,
    };
    url.filter(|url| ["https", "http"].contains(&url.scheme()) && text.chars().all(plain))
        .ok_or_else(|| format!("{} is not the API server's URL; give one such as https://ABC.gr7.us-west-2.eks.amazonaws.com", quoted(text)))
}

/// The PEM text of a CA that is given in base64, or as it is.
pub(super) fn authority(text: &str) -> Result<String, String> {
    let refuse = |why: &str| {
        format!(
            "the cluster's CA certificate {why}; copy certificateAuthority.data from `aws eks describe-cluster`"
        )
    };
    let pem = match text.starts_with("-----BEGIN") {
        true => format!("{text}\n").into_bytes(),
        false => encoding::base64(text.as_bytes()).ok_or_else(|| refuse("is not valid base64"))?,
    };
    let mut store = rustls::RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(&pem) {
        let added = certificate.is_ok_and(|certificate| store.add(certificate).is_ok());
        if !added {
            return Err(refuse("is damaged or cut short"));
        }
    }
    let pem = String::from_utf8(pem).ok().filter(|_| !store.is_empty());
    pem.ok_or_else(|| refuse("does not decode to a PEM certificate"))
}

pub(super) fn cidr(text: &str) -> Result<IpNet, String> {
    text.parse().map_err(|_| {
        format!(
            "{} is not a CIDR range; give one such as 172.20.0.0/16",
            quoted(text)
        )
    })
}

pub(super) fn addresses(text: &str) -> Result<Vec<IpAddr>, String> {
    let items = text
        .split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty());
    let parse = |item: &str| {
        item.parse().map_err(|_| {
            format!(
                "{} is not an IP address; give one such as 172.20.0.10",
                quoted(item)
            )
        })
    };
    items.map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_dns_address_lies_in_the_service_range() {
        for (range, address) in [
            ("10.100.0.0/16", "10.100.0.10"),
            ("10.100.5.0/16", "10.100.5.10"),
            ("192.168.7.128/25", "192.168.7.138"),
            ("fd12:3456:789a::/108", "fd12:3456:789a::a"),
        ] {
            assert_eq!(dns_address(&cidr(range).unwrap()).to_string(), address);
        }
    }
}
