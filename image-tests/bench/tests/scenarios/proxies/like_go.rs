//! Our route to the API server beside that of kubectl, which has kubelet's client.
//!
//! No server exists and both proxies refuse, so each client shows its route by how it fails.

use anyhow::{Result, ensure};
use bench::{agent_binary, run, tool_set};
use serde_json::json;
use stand_ins::{Passage, Proxy};
use tokio::process::Command;

const NAME: &str = "api.eks.example";
const IPV4: &str = "192.0.2.7";
const IPV6: &str = "[2001:db8::7]";

#[derive(Debug, PartialEq)]
enum Route {
    Direct,
    /// Through the first or the second proxy.
    Through(usize, Passage),
    /// Through a proxy that is not there.
    Astray,
}

struct Judge {
    proxies: [Proxy; 2],
    kubectl: std::path::PathBuf,
    root: tempfile::TempDir,
}

impl Judge {
    async fn new() -> Result<Self> {
        Ok(Self {
            proxies: [Proxy::start(), Proxy::start()],
            kubectl: tool_set("kubernetes").await?.join("bin/kubectl"),
            root: tempfile::tempdir()?,
        })
    }

    /// The route that both take. `<0>` and `<1>` stand for the proxies' addresses.
    async fn route(&self, host: &str, variables: &[(&str, &str)], named: &str) -> Result<Route> {
        let fill = |text: &str| {
            let text = text.replace("<0>", self.proxies[0].address());
            text.replace("<1>", self.proxies[1].address())
        };
        let cluster = json!({
            "server": format!("https://{host}"),
            "insecure-skip-tls-verify": true,
            "proxy-url": fill(named),
        });
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "a",
            "clusters": [{"name": "a", "cluster": cluster}],
            "users": [{"name": "a", "user": {"token": "a"}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        });
        let path = self.root.path().join("var/lib/kubelet/kubeconfig");
        std::fs::create_dir_all(path.parent().unwrap())?;
        std::fs::write(&path, kubeconfig.to_string())?;

        let mut kubectl = Command::new(&self.kubectl);
        kubectl
            .args(["get", "--raw=/", "-v=4", "--kubeconfig"])
            .arg(path);
        let mut agent = Command::new(agent_binary()?);
        agent.args(["drain", "--dry-run", "--root"]);
        agent.arg(self.root.path());
        let mut routes = Vec::new();
        for (mut command, tried, blames_proxy) in [
            (kubectl, "Connection error", "proxyconnect"),
            (agent, "cannot reach the API server", "through the proxy"),
        ] {
            command.envs(variables.iter().map(|(name, value)| (name, fill(value))));
            let said = run(&mut command, b"").await?.stderr;
            let seen = self.proxies.each_ref().map(|proxy| proxy.take().pop());
            routes.push(match seen {
                [Some(passage), None] => Route::Through(0, passage),
                [None, Some(passage)] => Route::Through(1, passage),
                _ if said.contains(blames_proxy) => Route::Astray,
                _ if said.contains(tried) => Route::Direct,
                _ => anyhow::bail!("{host} with {variables:?} was not tried: {said}"),
            });
            ensure!(!said.contains("hunter2"), "{said}");
        }
        ensure!(
            routes[0] == routes[1],
            "{host} with {variables:?}: kubectl's route and ours are {routes:?}"
        );
        Ok(routes.remove(0))
    }
}

#[tokio::test]
async fn each_no_proxy_list_gives_kubectls_route() -> Result<()> {
    // A host, the lists that exempt it, and those that do not.
    #[rustfmt::skip]
    let table: [(&str, &[&str], &[&str]); 11] = [
        (NAME, &[
            "*", "a, * ", NAME, "eks.example", ".eks.example", "*.eks.example", "EKS.Example",
            "example", "a,eks.example,", ",, eks.example ,b", "eks.example:443", ".example:",
            "10.0.0.0/33,[,:,eks.example",
        ], &[
            "", ",", " ", ".", "*.", "*:443", "ks.example", ".api.eks.example", "*.api.eks.example",
            "*eks.example", "api.*.example", "eks.example.", "eks.example:80", "eks.example:0443",
            "a eks.example", "a;eks.example", "\"eks.example\"", "https://api.eks.example",
            "0.0.0.0/0", ":443",
        ]),
        ("API.eks.example:6443", &["api.eks.example", "eks.example:6443"], &["eks.example:443"]),
        ("api.eks.example.", &["example.", "."], &["eks.example"]),
        ("xn--bcher-kva.example", &["bücher.example"], &["bucher.example"]),
        (IPV4, &[
            "*", IPV4, "192.0.2.7:443", "192.0.2.0/24", "a, 192.0.2.200/24", "0.0.0.0/0",
            "192.0.2.0/024", "::ffff:192.0.2.7", "::ffff:192.0.2.0/120", "192.000.002.0/24",
            "[192.0.2.7]:443",
        ], &[
            "192.0.2.70", "192.0.2.7:80", "192.0.3.0/24", "192.0.2.*", "192.0.2.", ".2.7", "2.7",
            "192.0.2/24", "192.0.2.0/24:443", "192.0.2.0/255.255.255.0", "192.0.2.007", "::/0",
            "a, 192.000.002.0/24", "192.0.2.0/+24",
        ]),
        (IPV6, &["2001:db8::7", "2001:DB8:0::7", "[2001:db8::7]:443", "2001:db8::/32", "::/0"],
            &["[2001:db8::7]", "[2001:db8::7]:80", "2001:db9::/32", "0.0.0.0/0"]),
        ("[::ffff:192.0.2.7]", &[IPV4, "192.0.2.0/24"], &["::/0"]),
        ("localhost:1", &["", "a"], &[]),
        ("127.9.9.9:1", &[""], &[]),
        ("[::1]:1", &[""], &[]),
        ("a.localhost:1", &["localhost"], &[""]),
    ];
    let judge = Judge::new().await?;
    for (host, exempting, others) in table {
        for list in exempting.iter().chain(others) {
            let variables = [("HTTPS_PROXY", "http://<0>"), ("NO_PROXY", list)];
            let route = judge.route(host, &variables, "").await?;
            let is_direct = route == Route::Direct;
            assert_eq!(is_direct, exempting.contains(list), "{host}, {list:?}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn each_way_to_write_a_proxy_gives_kubectls_route_and_credentials() -> Result<()> {
    let judge = Judge::new().await?;
    let route = async |address| judge.route(NAME, &[("HTTPS_PROXY", address)], "").await;
    for (address, credentials) in [
        ("<0>", None),
        ("<0>/", None),
        ("HTTP://<0>/path?query#fragment", None),
        ("tcp://<0>", None),
        ("socks5://<0>", None),
        ("socks5h://<0>", None),
        ("me@<0>", Some("me:")),
        ("me:hunter2@<0>", Some("me:hunter2")),
        ("http://:hunter2@<0>", Some(":hunter2")),
        ("http://a%5Cb:hunter2%40%2f%25@<0>", Some("a\\b:hunter2@/%")),
        (
            "http://me@corp:hunter2@:!$@<0>",
            Some("me@corp:hunter2@:!$"),
        ),
        ("http://me:hunter2%C3%A9+;=@<0>", Some("me:hunter2é+;=")),
    ] {
        let passage = Passage {
            target: format!("{NAME}:443"),
            credentials: credentials.map(str::to_owned),
        };
        assert_eq!(route(address).await?, Route::Through(0, passage));
    }
    for address in ["", " <0>", "\"<0>\"", "http://<0>\r"] {
        assert_eq!(route(address).await?, Route::Direct, "{address:?}");
    }
    for address in [
        "http://<0> ",
        "http://me:hunter2^@<0>",
        "http://me:hunter2/@<0>",
        "me:hunter2/@<0>",
        "me:hunter2^@<0>",
        "http://127.0.0.1:99999",
    ] {
        assert_eq!(route(address).await?, Route::Astray, "{address:?}");
    }
    Ok(())
}

#[tokio::test]
async fn the_variables_and_the_kubeconfig_rank_as_for_kubectl() -> Result<()> {
    let judge = Judge::new().await?;
    type Variables<'a> = &'a [(&'a str, &'a str)];
    #[rustfmt::skip]
    let table: [(Variables, &str, Option<usize>); 10] = [
        (&[("https_proxy", "<0>")], "", Some(0)),
        (&[("HTTPS_PROXY", "<0>"), ("https_proxy", "<1>")], "", Some(0)),
        (&[("HTTPS_PROXY", ""), ("https_proxy", "<1>")], "", Some(1)),
        (&[("HTTPS_PROXY", " "), ("https_proxy", "<1>")], "", None),
        (&[("Https_Proxy", "<0>"), ("HTTP_PROXY", "<0>")], "", None),
        (&[("ALL_PROXY", "http://<0>"), ("all_proxy", "http://<0>")], "", None),
        (&[("HTTPS_PROXY", "<0>"), ("NO_PROXY", "a"), ("no_proxy", "*")], "", Some(0)),
        (&[("HTTPS_PROXY", "<0>"), ("NO_PROXY", ""), ("no_proxy", "*")], "", None),
        (&[("HTTPS_PROXY", "<0>")], "http://me:hunter2@<1>", Some(1)),
        (&[("NO_PROXY", "*")], "http://<1>", Some(1)),
    ];
    for (variables, named, expected) in table {
        let chosen = match judge.route(NAME, variables, named).await? {
            Route::Through(proxy, _) => Some(proxy),
            _ => None,
        };
        assert_eq!(chosen, expected, "{variables:?}");
    }
    let to_this_host = judge.route("localhost:1", &[], "http://<1>").await?;
    assert!(matches!(to_this_host, Route::Through(1, _)));
    Ok(())
}
