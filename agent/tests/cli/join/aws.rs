//! What a join asks of AWS, and how it takes the answers.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value as Json, json};
use stand_ins::{ALWAYS, Fault, Instance, Reply};

use super::effective::Kubelet;
use super::{ENDPOINT, bootstrap, ca, g4dn, image, init, node_config};
use crate::node::{Node, Run};

pub fn cluster() -> Json {
    json!({
        "name": "heron",
        "status": "ACTIVE",
        "endpoint": ENDPOINT,
        "certificateAuthority": {"data": ca()},
        "kubernetesNetworkConfig": {"ipFamily": "ipv4", "serviceIpv4Cidr": "10.100.0.0/16"},
    })
}

fn node_with(cluster: Json) -> Node {
    image(Instance {
        describe_cluster: Some(cluster),
        ipv6s: vec!["2001:db8::7".into()],
        ..Instance::default()
    })
}

#[test]
fn a_node_config_takes_four_metadata_items_and_one_call() {
    let node = g4dn();
    init(&node, node_config("")).exits(0);
    let paths: Vec<_> = node
        .metadata
        .requests()
        .into_iter()
        .map(|request| request.path)
        .collect();
    let facts = paths
        .iter()
        .filter(|path| !path.starts_with("meta-data/iam/"));
    let expected = [
        "api/token",
        "user-data",
        "dynamic/instance-identity/document",
        "meta-data/local-ipv4",
    ];
    assert_eq!(Vec::from_iter(facts), expected);
    assert_eq!(node.aws.actions(), ["DescribeInstances"]);
}

#[test]
fn throttling_and_outages_are_waited_out() {
    let node = node_with(cluster());
    node.aws.fail(
        "DescribeCluster",
        3,
        Fault::Error(429, "TooManyRequestsException"),
    );
    node.aws.fail("DescribeInstances", 2, Fault::Status(503));
    node.metadata
        .fail("meta-data/local-ipv4", 2, Fault::Status(500));
    node.run(&["bootstrap", "heron"]).exits(0);
    assert_eq!(
        node.aws.actions(),
        [["DescribeCluster"; 4].as_slice(), &["DescribeInstances"; 3]].concat()
    );
    assert_eq!(
        Kubelet::of(&node).config["clusterDNS"],
        json!(["10.100.0.10"])
    );
}

#[test]
fn a_cluster_that_is_being_created_is_waited_for() {
    let node = g4dn();
    let calls = AtomicUsize::new(0);
    node.aws.on("DescribeCluster", move |_| {
        match calls.fetch_add(1, Ordering::Relaxed) {
            0 => Reply::json(&json!({"cluster": {"name": "heron", "status": "CREATING"}})),
            _ => Reply::json(&json!({"cluster": cluster()})),
        }
    });
    node.run(&["bootstrap", "heron"])
        .exits(0)
        .says("heron is CREATING");
}

#[test]
fn a_lasting_failure_names_its_cause_and_writes_nothing() {
    let node = g4dn();
    let before = node.files();
    node.run(&["bootstrap", "heron"])
        .exits(1)
        .says("No cluster found");
    node.aws.fail(
        "DescribeCluster",
        ALWAYS,
        Fault::Error(429, "ThrottlingException"),
    );
    node.run(&["bootstrap", "heron", "--aws-api-retry-attempts", "0"])
        .exits(1)
        .says("ThrottlingException");
    bootstrap(&node, &["--service-ipv6-cidr", "fd00::/108"])
        .exits(1)
        .says("no IPv6 address");
    assert_eq!(node.aws.calls().len(), 2);
    assert!(node.files() == before);
}

#[test]
fn eks_says_when_a_cluster_is_ipv6_or_on_an_outpost() {
    let mut described = cluster();
    described["kubernetesNetworkConfig"] =
        json!({"ipFamily": "ipv6", "serviceIpv6Cidr": "fd00:1::/108"});
    described["outpostConfig"] =
        json!({"outpostArns": ["arn:aws:outposts:us-west-2:111122223333:outpost/op-1"]});
    described["id"] = json!("5f0c2a9e");
    described["endpoint"] = json!("https://localhost:6443");
    let node = node_with(described);
    node.run(&["bootstrap", "heron"]).exits(0);
    let kubelet = Kubelet::of(&node);
    assert_eq!(kubelet.flag("node-ip"), Some("2001:db8::7"));
    assert_eq!(kubelet.config["clusterDNS"], json!(["fd00:1::a"]));
    assert_eq!(
        kubelet.kubeconfig(&node)["users"][0]["user"]["exec"]["args"][2],
        "5f0c2a9e"
    );
    assert_eq!(node.read("/etc/hosts"), "127.0.0.1 localhost\n");
}

#[test]
fn china_and_govcloud_are_called_in_their_own_region() {
    for region in ["cn-north-1", "us-gov-west-1"] {
        let node = image(Instance {
            region: region.into(),
            ..Instance::default()
        });
        bootstrap(&node, &[]).exits(0);
        assert_eq!(node.aws.calls()[0].region, region);
        assert_eq!(
            Kubelet::of(&node).kubeconfig(&node)["users"][0]["user"]["exec"]["args"][4],
            region
        );
        let providers = node.read("/etc/eks/image-credential-provider/config.json");
        assert!(
            providers.contains("*.dkr.ecr.*.amazonaws.com.cn")
                && providers.contains("*.dkr.ecr-fips.*.amazonaws.com")
        );
    }
}

#[test]
fn a_changed_private_dns_name_is_reported() {
    let node = g4dn();
    bootstrap(&node, &[]).exits(0);
    node.aws.describe(&Instance {
        private_dns_name: "ip-10-20-3-17.ec2.internal".into(),
        ..Instance::default()
    });
    node.run(&["init", "--resume"])
        .exits(0)
        .says("EC2's name for this instance has changed");
    assert_eq!(
        Kubelet::of(&node).flag("hostname-override"),
        Some("ip-10-20-3-17.ec2.internal")
    );
}

/// The AWS stand-in plays the proxy, and the endpoint's name does not resolve.
#[test]
fn aws_is_reached_through_the_configured_proxy_and_metadata_never_is() {
    let behind_proxy = |node: &Node| {
        let mut command = node.command();
        command
            .env("AWS_ENDPOINT_URL", "http://aws.invalid")
            .env("PRIVATE_DNS_NAME_MAX_ATTEMPTS", "1");
        command
    };
    let node = g4dn();
    let more = format!(
        "instance: {{environment: {{default: {{HTTP_PROXY: '{}'}}}}}}",
        node.aws.url()
    );
    node.metadata.set_user_data(node_config(&more));
    Run::of(behind_proxy(&node).arg("init")).exits(0);
    assert_eq!(node.aws.actions(), ["DescribeInstances"]);

    // A script's exported proxy is remembered for the next boot.
    let node = node_with(cluster());
    Run::of(
        behind_proxy(&node)
            .env("http_proxy", node.aws.url())
            .args(["bootstrap", "heron"]),
    )
    .exits(0);
    Run::of(behind_proxy(&node).args(["init", "--resume"])).exits(0);
    assert_eq!(
        node.aws.actions(),
        ["DescribeCluster", "DescribeInstances", "DescribeInstances"]
    );
}

#[test]
fn the_table_is_regenerated_from_ec2s_answers_and_keeps_other_rows() {
    let node = g4dn();
    let answer = json!({"InstanceTypes": [{
        "InstanceType": "g9f.large",
        "GpuInfo": {"Gpus": [{"Manufacturer": "NVIDIA", "Name": "L9", "Count": 0}]},
        "NetworkInfo": {
            "DefaultNetworkCardIndex": 0,
            "Ipv4AddressesPerInterface": 10,
            "EfaInfo": {"MaximumEfaInterfaces": 2},
            "NetworkCards": [
                {"NetworkCardIndex": 1, "MaximumNetworkInterfaces": 8},
                {"NetworkCardIndex": 0, "MaximumNetworkInterfaces": 3},
            ],
        },
    }]});
    node.write("/answer.json", answer.to_string());
    node.write("/table.tsv", "heading\ng9f.large\tstale\na1.large\tkept\n");
    let mut command = node.command_for(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/src/aws/instance_types/regenerate"
    ));
    let answer = std::fs::File::open(node.path("/answer.json")).unwrap();
    Run::of(command.arg(node.path("/table.tsv")).stdin(answer)).exits(0);
    assert!(
        node.read("/table.tsv")
            .ends_with("gpu_model\na1.large\tkept\ng9f.large\t3\t10\t1\t2\t1\t1\tL9\n")
    );
}
