//! Kubelet's configuration, credentials and command line, as nodeadm lays them out.

use std::path::Path;

use serde_json::{Value as Json, json};

use super::Service::{Kubelet, Watch};
use super::containerd::{SOCI_SOCKET, SOCKET};
use super::{File, Plan, PlanInputs, legacy, reserved};
use crate::bootstrap::plan::Facts;
use crate::bootstrap::problem::{Place, Problems};
use crate::bootstrap::systemd_text;
use crate::cluster::{BOOTSTRAP_KUBECONFIG, KUBECONFIG};
use crate::host::BINARY;
use crate::kubelet::flags::{self, Flag};
use crate::kubelet::{ARGUMENTS_VARIABLE, KUBELET_ENVIRONMENT};
use crate::merge::merge_json;

pub const CONFIG: &str = "/etc/kubernetes/kubelet/config.json";
pub const KUBELET_DROP_INS: &str = "/etc/kubernetes/kubelet/config.json.d";
pub const USER_DROP_IN: &str = "/etc/kubernetes/kubelet/config.json.d/40-nodeadm.conf";
const AUTHORITY: &str = "/etc/kubernetes/pki/ca.crt";
const CREDENTIAL_PROVIDERS: &str = "/etc/eks/image-credential-provider/config.json";
const SUPPORTED_MINORS: std::ops::RangeInclusive<u32> = 30..=36;

pub fn add(given: &PlanInputs<'_>, plan: &mut Plan, problems: &mut Problems) {
    let PlanInputs { spec, facts, .. } = given;
    let minor = facts.machine.kubelet_minor;
    if !SUPPORTED_MINORS.contains(&minor) {
        let (first, last) = SUPPORTED_MINORS.into_inner();
        let message =
            format!("1.{minor} is outside the range that this agent knows, 1.{first} to 1.{last}");
        problems.warning(&Place::named("kubelet"), message);
    }

    // On an Outpost kubelet trades its token for a certificate, which works offline.
    let kubeconfig_path = if facts.membership.local_outpost {
        BOOTSTRAP_KUBECONFIG
    } else {
        KUBECONFIG
    };
    plan.files.extend([
        File::new(AUTHORITY, &facts.membership.authority, &[Kubelet, Watch]),
        File::new(kubeconfig_path, kubeconfig(facts), &[Kubelet, Watch]),
        File::json(
            CREDENTIAL_PROVIDERS,
            &credential_providers(facts),
            &[Kubelet],
        ),
    ]);

    let config = config(given, plan.containerd.soci, problems);
    if spec.from_script {
        legacy::add(given, config, plan, problems);
    } else {
        plan.files.push(File::json(CONFIG, &config, &[Kubelet]));
    }
    if let Some(users) = &spec.kubelet.config {
        let mut drop_in = type_fields();
        merge_json(&mut drop_in, users);
        plan.files
            .push(File::json(USER_DROP_IN, &drop_in, &[Kubelet]));
    }
    let words: Vec<_> = flags(given)
        .into_iter()
        .flat_map(|flag| flag.words)
        .collect();
    let line = systemd_text::words_line(ARGUMENTS_VARIABLE, &words);
    plan.files
        .push(File::new(KUBELET_ENVIRONMENT, line, &[Kubelet, Watch]));
}

fn type_fields() -> Json {
    json!({"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"})
}

/// What every node has, whatever its instance, cluster and version.
pub fn common_config() -> Json {
    let mut config = json!({
        "address": "0.0.0.0",
        "readOnlyPort": 0,
        "authentication": {
            "anonymous": {"enabled": false},
            "webhook": {"enabled": true, "cacheTTL": "2m0s"},
            "x509": {"clientCAFile": AUTHORITY},
        },
        "authorization": {
            "mode": "Webhook",
            "webhook": {"cacheAuthorizedTTL": "5m0s", "cacheUnauthorizedTTL": "30s"},
        },
        "serverTLSBootstrap": true,
        "featureGates": {"RotateKubeletServerCertificate": true},
        "tlsCipherSuites": [
            "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
            "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
            "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305",
            "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256",
            "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384",
            "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305",
            "TLS_RSA_WITH_AES_128_GCM_SHA256",
            "TLS_RSA_WITH_AES_256_GCM_SHA384",
        ],
        "cgroupDriver": "systemd",
        "cgroupRoot": "/",
        "clusterDomain": "cluster.local",
        "containerRuntimeEndpoint": format!("unix://{SOCKET}"),
        "hairpinMode": "hairpin-veth",
        "logging": {"verbosity": 2},
        "protectKernelDefaults": true,
        "serializeImagePulls": false,
    });
    merge_json(&mut config, &type_fields());
    config
}

fn config(given: &PlanInputs<'_>, soci: bool, problems: &mut Problems) -> Json {
    let PlanInputs { spec, facts, .. } = given;
    let (identity, minor) = (&facts.identity, facts.machine.kubelet_minor);
    let (max_pods, reserved) = reserved::compute(given, problems);
    let mut config = common_config();
    config["clusterDNS"] = json!(facts.membership.dns);
    config["providerID"] = json!(format!(
        "aws:///{}/{}",
        identity.availability_zone, identity.instance_id
    ));
    config["kubeReserved"] = reserved;
    config["evictionHard"] =
        json!({"memory.available": "100Mi", "nodefs.available": "10%", "nodefs.inodesFree": "5%"});
    if !spec.kubelet.omit_max_pods {
        config["maxPods"] = json!(max_pods);
    }
    // Kubelet refuses reserved cgroups beside reserved CPUs.
    let by_flag =
        flags::last(&spec.kubelet.flags, "reserved-cpus").is_some_and(|cpus| !cpus.is_empty());
    if !by_flag && !spec.kubelet.config.as_ref().is_some_and(reserves_cpus) {
        config["kubeReservedCgroup"] = json!("/runtime");
        config["systemReservedCgroup"] = json!("/system");
    }
    if soci {
        config["imageServiceEndpoint"] = json!(format!("unix://{SOCI_SOCKET}"));
    }
    if minor >= 33 {
        config["featureGates"]["DynamicResourceAllocation"] = json!(true);
    }
    if minor >= 34 {
        config["featureGates"]["MutableCSINodeAllocatableCount"] = json!(true);
        config["shutdownGracePeriod"] = json!("2m30s");
        config["shutdownGracePeriodCriticalPods"] = json!("30s");
    }
    config
}

pub fn reserves_cpus(config: &Json) -> bool {
    config["reservedSystemCPUs"]
        .as_str()
        .is_some_and(|cpus| !cpus.is_empty())
}

/// Ours first, so that the user's win.
fn flags(given: &PlanInputs<'_>) -> Vec<Flag> {
    let PlanInputs { spec, facts, .. } = given;
    let minor = facts.machine.kubelet_minor;
    let provider_folder = Path::new(&facts.credential_provider)
        .parent()
        .unwrap_or(Path::new("/"));
    let mut flags = vec![
        Flag::new("config", CONFIG),
        Flag::new("kubeconfig", KUBECONFIG),
        Flag::new("cloud-provider", "external"),
        Flag::new("hostname-override", &facts.node_name),
        Flag::new("node-ip", &facts.node_ip.to_string()),
        Flag::new("runtime-cgroups", "/runtime.slice/containerd.service"),
        Flag::new("image-credential-provider-config", CREDENTIAL_PROVIDERS),
        Flag::new(
            "image-credential-provider-bin-dir",
            &provider_folder.to_string_lossy(),
        ),
    ];
    if spec.kubelet.config.is_some() || facts.disk.foreign_kubelet_drop_ins {
        flags.push(Flag::new("config-dir", KUBELET_DROP_INS));
    }
    if facts.membership.local_outpost {
        flags.push(Flag::new("bootstrap-kubeconfig", BOOTSTRAP_KUBECONFIG));
    }
    if minor >= 35 && facts.machine.nvidia_device {
        flags.push(Flag::new("node-labels", "nvidia.com/gpu.present=true"));
    }
    let accepted = |flag: &&Flag| flag.removed_in().is_none_or(|removed| minor < removed);
    flags.extend(spec.kubelet.flags.iter().filter(accepted).cloned());
    flags
}

/// Block YAML, since scripts read and edit it line by line.
fn kubeconfig(facts: &Facts) -> String {
    let server = facts.membership.endpoint.as_str().trim_end_matches('/');
    let (audience, region) = (
        json!(facts.membership.audience),
        json!(facts.identity.region),
    );
    format!(
        "apiVersion: v1
kind: Config
current-context: kubelet
contexts:
  - name: kubelet
    context:
      cluster: kubernetes
      user: kubelet
clusters:
  - name: kubernetes
    cluster:
      server: {server}
      certificate-authority: {AUTHORITY}
users:
  - name: kubelet
    user:
      exec:
        apiVersion: client.authentication.k8s.io/v1beta1
        command: {BINARY}
        args:
          - token
          - --cluster-name
          - {audience}
          - --region
          - {region}
"
    )
}

fn credential_providers(facts: &Facts) -> Json {
    let private = [
        (
            "ecr",
            "amazonaws.com amazonaws.com.cn amazonaws.eu c2s.ic.gov sc2s.sgov.gov cloud.adc-e.uk csp.hci.ic.gov",
        ),
        ("ecr-fips", "amazonaws.com"),
    ];
    let dual_stack = [
        ("ecr", "on.aws on.amazonwebservices.com.cn"),
        ("ecr-fips", "on.aws"),
    ];
    let mut images = vec!["public.ecr.aws".to_owned()];
    for (separator, registries) in [('.', private), ('-', dual_stack)] {
        for (service, domains) in registries {
            images.extend(
                domains
                    .split(' ')
                    .map(|domain| format!("*.dkr{separator}{service}.*.{domain}")),
            );
        }
    }
    if facts.machine.kubelet_minor >= 32 {
        images.push("ecr-public.aws.com".into());
    }
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1",
        "kind": "CredentialProviderConfig",
        "providers": [{
            "name": facts.credential_provider.rsplit('/').next(),
            "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
            "matchImages": images,
            "defaultCacheDuration": "12h0m0s",
        }],
    })
}
