//! The Terraform, run for real: AWS is moto, and the cluster is the bench. This file applies it from nothing.

mod account;
mod addons;
mod charts;
mod eks;
mod first_run;
mod iam;
mod inputs;
mod karpenter;
mod leftovers;
mod node_group;
mod queue;
mod recipes;
mod root;
mod second_day;
mod upgrade;
mod world;

use anyhow::{Result, ensure};
use bench::Bench;
use serde_json::{Value, json};

use self::account::{Account, element};
use self::root::{Root, State};
use self::world::World;

fn variables() -> Value {
    // moto cannot create a placement group, but takes the name of one.
    let efa = |instance_type| json!({"instance_type": instance_type, "efa": true, "min_size": 0, "placement_group_name": "given"});
    json!({
        "region": account::REGION,
        "cluster_name": Bench::CLUSTER,
        "create_cluster": {"kubernetes_version": "1.34"},
        "metrics": {},
        "node_group_defaults": {
            "max_size": 4,
            "max_drain_seconds": 600,
            "node_labels": {"team": "default", "tier": "gpu"},
            "node_taints": [{"key": "nvidia.com/gpu"}],
        },
        "node_groups": {
            "t4": {
                "instance_type": "g4dn.xlarge",
                "node_labels": {"team": "vision"},
                "node_taints": [{"key": "team", "value": "vision"}],
                "headroom": {"units": 1, "gpus": 1, "cpu": "10m", "memory": "16Mi"},
                "user_script": node_group::SCRIPT,
                "agent_settings": "[notices]\nrebalance = \"cordon\"\n",
                "extra_node_config": "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec: {kubelet: {config: {maxPods: 17}}}\n",
            },
            "spot": {"instance_type": "g5.xlarge", "additional_instance_types": ["g6.xlarge"], "capacity_type": "spot", "min_size": 0},
            "warm": {"instance_type": "g6.xlarge", "warm_pool": {}, "instance_refresh": {}, "min_size": 0},
            "metal": efa("g4dn.metal"),
            "p4d": efa("p4d.24xlarge"),
            "p5": efa("p5.48xlarge"),
        },
        // The device plugins' charts are on the internet.
        "addons": {"nvidia_device_plugin": false, "efa_device_plugin": false, "relay": true},
    })
}

/// One apply serves every check, since it spends a minute waiting for SQS to settle.
#[tokio::test(flavor = "multi_thread")]
async fn from_nothing_to_a_gpu_pod() -> Result<()> {
    let world = World::start().await?;
    let (bench, account, root) = (&world.bench, &world.account, &world.root);
    root.check_out(".").await?;
    account.publish_ami("1.33").await?;
    a_missing_ami_fails_the_first_plan(root).await?;
    let ami = account.publish_ami("1.34").await?;
    account.publish_ami("1.35").await?;

    root.apply(&variables(), &[]).await?;
    let state = root.state()?;
    let template = node_group::launch_template(account, &state, "t4").await?;
    ensure!(
        element(&template, "imageId")? == ami,
        "not {ami}: {template}"
    );

    node_group::efa_follows_the_instance_type(account, &state).await?;
    queue::notices_arrive_and_nothing_else(account, &state).await?;
    iam::every_call_is_allowed_and_no_more(&state)?;
    iam::only_named_services_are_trusted(&state)?;
    an_autoscaler_is_not_undone(account, root).await?;
    refusals_give_their_reasons(root, &state).await?;

    let node = node_group::the_user_data_joins_a_node(bench, &template).await?;
    addons::a_real_pod_displaces_a_placeholder(bench, &node).await?;
    for group in ["t4", "p5"] {
        let template = node_group::launch_template(account, &state, group).await?;
        node_group::the_agent_accepts(bench, &node_group::user_data(&template)?).await?;
    }
    addons::is_like_its_plain_manifest(bench, "relay").await?;
    addons::the_controller_takes_over_from_the_relay(bench, root, variables()).await
}

async fn an_autoscaler_is_not_undone(account: &Account, root: &Root) -> Result<()> {
    let scale = "Action=SetDesiredCapacity&AutoScalingGroupName=bench-t4&DesiredCapacity=3";
    account.query("autoscaling", scale).await?;
    let plan = root
        .plan(&variables(), "-refresh=true")
        .await?
        .stdout_if_ok()?;
    // moto does not give back all that it was given for mixed groups.
    let group = format!("{}.aws_autoscaling_group.this", root::node_group("t4"));
    for settled in [&group, ".aws_launch_template.this", ".helm_release.this"] {
        ensure!(!plan.contains(&format!("{settled} will be")), "{plan}");
    }
    ensure!(
        plan.contains("Plan: 0 to add") && plan.contains(" 0 to destroy"),
        "{plan}"
    );
    Ok(())
}

async fn refusals_give_their_reasons(root: &Root, state: &State) -> Result<()> {
    let subnets = state.all("module.cluster", "aws_subnet");
    let two_zones = [&subnets[0]["id"], &subnets[1]["id"]];
    for (group, reason) in [
        (
            json!({"instance_type": "g4dn.xlarge", "efa": true}),
            "g4dn.xlarge has no EFA",
        ),
        (
            json!({"instance_type": "p5.48xlarge", "efa": true, "subnets": two_zones}),
            "these subnets are in us-west-2a, us-west-2b",
        ),
        (json!({"instance_type": "g5g.xlarge"}), "no arm64 AMI"),
    ] {
        plan_fails(root, group, reason).await?;
    }
    Ok(())
}

/// Creating the cluster first would cost the user a quarter of an hour.
async fn a_missing_ami_fails_the_first_plan(root: &Root) -> Result<()> {
    let reason = "no x86_64 AMI tagged gpu-node-agent/kubernetes-version=1.34";
    plan_fails(root, json!({"instance_type": "g4dn.xlarge"}), reason).await
}

async fn plan_fails(root: &Root, group: Value, reason: &str) -> Result<()> {
    let mut variables = variables();
    variables["node_groups"] = json!({"refused": group});
    let refused = root.plan(&variables, "-refresh=false").await?;
    let said = Vec::from_iter(refused.stderr.split_whitespace()).join(" ");
    ensure!(
        refused.code == Some(1) && said.contains(reason),
        "no {reason:?} in {said}"
    );
    Ok(())
}
