//! Proxies on the way to AWS and to a mirror. Those on the way to the cluster are tested on the bench.

use stand_ins::{Instance, Passage, Proxy};

use crate::node::{Node, Run};

const AWS: &str = "http://aws.corp.invalid";
const CLUSTER: &str = "cluster: {name: heron, apiServerEndpoint: 'https://heron.eks.example', \
                       certificateAuthority: CA, cidr: 172.20.0.0/16}";

fn node_with(more: &str) -> Node {
    let node = Node::new(Instance::default());
    node.instance.write_machine(node.root()).unwrap();
    node.metadata.set_user_data(node_config(more));
    node
}

fn node_config(more: &str) -> String {
    let cluster = CLUSTER.replace("CA", &crate::join::ca());
    format!("apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n  {cluster}\n  {more}\n")
}

#[track_caller]
fn keeps_the_password(run: Run) -> Run {
    let printed = format!("{}{}", run.stdout, run.stderr);
    assert!(!printed.contains("hunter2"), "{printed}");
    run
}

#[test]
fn aws_is_reached_through_a_proxy_however_its_address_is_written() {
    for (address, credentials) in [
        ("", None),
        ("socks5://", None),
        ("me:hunter2@", Some("me:hunter2")),
        ("http://a%5Cb:hunter2%40%25@", Some("a\\b:hunter2@%")),
    ] {
        let (node, proxy) = (node_with(""), Proxy::start());
        proxy.allow(AWS, node.aws.url());
        let mut command = node.command();
        command
            .args(["init", "--log-level", "debug"])
            .env("AWS_ENDPOINT_URL", AWS)
            .env("http_proxy", format!("{address}{}", proxy.address()))
            .env("no_proxy", ".aws.corp.invalid,rp.invalid,corp.invalid:443,");
        keeps_the_password(Run::of(&mut command).exits(0));
        let passage = Passage {
            target: "aws.corp.invalid:80".into(),
            credentials: credentials.map(str::to_owned),
        };
        assert_eq!(proxy.take(), [passage]);
        assert_eq!(node.aws.actions(), ["DescribeInstances"]);
    }
}

/// `token`, with a profile that has the SDK get its keys from STS.
fn token_by_profile(node: &Node, variables: &[(&str, &str)]) -> Run {
    let profile = "[default]\nrole_arn = arn:aws:iam::111122223333:role/a\n\
                   credential_source = Ec2InstanceMetadata\n";
    node.write("/root/.aws/config", profile);
    let mut command = node.command();
    command.args(["token", "--cluster-name", "heron"]);
    keeps_the_password(Run::of(command.envs(variables.iter().copied())))
}

#[test]
fn a_credential_provider_follows_the_proxy_except_to_the_metadata_service() {
    let (node, proxy) = (node_with(""), Proxy::start());
    let address = format!("me:hunter2@{}", proxy.address());
    // This address of the stand-in is not a loopback one, which no proxy would be asked for.
    let metadata = node.metadata.url().replace("127.0.0.1", "0.0.0.0");
    let variables = [
        ("HTTP_PROXY", address.as_str()),
        ("HTTPS_PROXY", address.as_str()),
        ("AWS_EC2_METADATA_SERVICE_ENDPOINT", &metadata),
        ("AWS_ENDPOINT_URL", "https://sts.corp.invalid"),
    ];
    token_by_profile(&node, &variables)
        .exits(1)
        .says(&format!("through the proxy http://{}", proxy.address()));
    let seen = proxy.take();
    assert!(!seen.is_empty());
    for passage in seen {
        assert!(passage.target.starts_with("sts."), "{passage:?}");
        assert_eq!(passage.credentials.unwrap(), "me:hunter2");
    }
}

#[test]
fn a_node_configs_proxy_wins_over_that_of_the_units_environment_file() {
    let proxies = [Proxy::start(), Proxy::start()];
    let [in_file, in_config] = proxies.each_ref().map(Proxy::address);
    let more = format!("instance: {{environment: {{default: {{HTTP_PROXY: '{in_config}'}}}}}}");
    for (node, chosen) in [node_with(""), node_with(&more)].iter().zip(&proxies) {
        chosen.allow(AWS, node.aws.url());
        node.write("/environment", format!("HTTP_PROXY=\"{in_file}\"\n"));
        let mut command = node.command();
        command.arg("init").env("AWS_ENDPOINT_URL", AWS);
        let file = node.path("/environment");
        Run::of(command.env("GPU_NODE_AGENT_ENVIRONMENT_FILE", file)).exits(0);
        assert_eq!(chosen.take().len(), 1);
    }
}

#[test]
fn a_download_goes_by_gos_rules() {
    let (node, proxy) = (node_with(""), Proxy::start());
    let address = format!("me:hunter2%21@{}", proxy.address());
    for (variable, list, is_proxied) in [
        ("HTTP_PROXY", ".mirror.corp.invalid", true),
        ("HTTP_PROXY", "a, *.corp.invalid:80,", false),
        ("ALL_PROXY", "", false),
    ] {
        let mut command = node.command();
        command
            .args(["efa", "install", "--mirror", "http://mirror.corp.invalid"])
            .env(variable, &address)
            .env("NO_PROXY", list);
        keeps_the_password(Run::of(&mut command).exits(1));
        let credentials = proxy.take().pop().and_then(|seen| seen.credentials);
        assert_eq!(credentials, is_proxied.then(|| "me:hunter2!".into()));
    }
}

#[test]
fn an_address_that_go_would_misread_is_named_and_not_shown() {
    let node = node_with("");
    let mut command = node.command();
    command
        .arg("init")
        .env("https_proxy", "http://me:hunter2^@proxy:3128");
    keeps_the_password(Run::of(&mut command).exits(0)).says("https_proxy is not an address");
}

#[test]
fn a_dry_run_shows_the_proxy_without_its_password_and_a_real_run_writes_it_whole() {
    let node = node_with(
        "instance: {environment: {default: {HTTPS_PROXY: 'http://me:hunter2%40@proxy:3128'}, \
         kubelet: {https_proxy: 'me:\"hunter2 @proxy'}}}",
    );
    for format in ["text", "json"] {
        let run = keeps_the_password(
            node.run(&["init", "--dry-run", "--output", format])
                .exits(0),
        );
        assert!(
            run.stdout
                .contains("HTTPS_PROXY=http://REDACTED@proxy:3128")
        );
        assert!(run.stdout.contains("https_proxy=REDACTED@proxy"));
        assert!(format == "text" || run.json()["files"].is_array());
    }
    keeps_the_password(node.run(&["init"]).exits(0));
    let written = node.read("/etc/systemd/system.conf.d/environment.conf");
    assert!(written.contains("me:hunter2%%40@proxy"));
}

#[test]
fn an_error_that_quotes_an_address_drops_its_password_even_where_it_is_cut_short() {
    let node = node_with("");
    for password in ["hunter2".to_owned(), "hunter2".repeat(30)] {
        let word = format!("HTTPS_PROXY=me:{password}@proxy");
        let text = node_config(&format!("kubelet: {{flags: ['{word}']}}"));
        node.metadata.set_user_data(text.as_str());
        keeps_the_password(node.run(&["init"]).exits(2)).says("REDACTED@proxy");
        node.write("/user-data", text);
        for format in ["text", "json"] {
            let mut command = node.command();
            command.args(["validate", "--output", format]);
            keeps_the_password(Run::of(command.arg(node.path("/user-data"))).exits(2));
        }
    }
}

#[test]
fn a_plugins_message_and_the_bundles_files_lose_their_passwords() {
    let node = node_with("");
    let proxy = "HTTPS_PROXY=me:hunter2@proxy";
    let kubeconfig = serde_json::json!({
        "current-context": "a",
        "clusters": [{"name": "a", "cluster": {"server": "https://heron.eks.invalid"}}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "users": [{"name": "a", "user": {"exec": {
            "apiVersion": "client.authentication.k8s.io/v1beta1",
            "command": "sh",
            "args": ["-c", "env | grep PROXY >&2; false"],
            "env": [{"name": "HTTPS_PROXY", "value": "me:hunter2@proxy"}],
        }}}],
    });
    node.write("/var/lib/kubelet/kubeconfig", kubeconfig.to_string());
    node.write("/etc/eks/kubelet/environment", format!("{proxy}\n"));
    keeps_the_password(node.run(&["drain", "--dry-run"]).exits(1)).says("REDACTED@proxy");

    let bundle = node.path("/bundle.tar.gz");
    keeps_the_password(Run::of(
        node.command().args(["doctor", "--bundle"]).arg(&bundle),
    ));
    let unpacked = Run::of(node.command_for("tar").arg("-xzOf").arg(bundle)).exits(0);
    assert!(
        keeps_the_password(unpacked)
            .stdout
            .contains("HTTPS_PROXY=REDACTED@proxy")
    );
}
