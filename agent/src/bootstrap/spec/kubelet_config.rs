//! Checks `spec.kubelet.config`. Kubelet ignores a misspelt field and exits on a mistyped one.

use serde_json::Value as Json;

use crate::bootstrap::input::yaml::{Node, Value};
use crate::bootstrap::problem::Problems;
use crate::kubelet::flags;
use crate::text::quoted;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Switch,
    Number,
    Text,
    List,
    /// A map whose values are text, though users write `cpu: 1`.
    Quantities,
    Map,
}

/// KubeletConfiguration's fields as of Kubernetes 1.34.
const FIELDS: [(Kind, &str); 6] = [
    (
        Kind::Switch,
        "cgroupsPerQOS cpuCFSQuota enableContentionProfiling enableControllerAttachDetach \
         enableDebugFlagsHandler enableDebuggingHandlers enableProfilingHandler enableServer \
         enableSystemLogHandler enableSystemLogQuery failCgroupV1 failSwapOn \
         kernelMemcgNotification localStorageCapacityIsolation makeIPTablesUtilChains \
         mergeDefaultEvictionSettings protectKernelDefaults registerNode rotateCertificates \
         runOnce seccompDefault serializeImagePulls serverTLSBootstrap singleProcessOOMKill",
    ),
    (
        Kind::Number,
        "containerLogMaxFiles containerLogMaxWorkers eventBurst eventRecordQPS \
         evictionMaxPodGracePeriod healthzPort imageGCHighThresholdPercent \
         imageGCLowThresholdPercent iptablesDropBit iptablesMasqueradeBit kubeAPIBurst kubeAPIQPS \
         maxOpenFiles maxParallelImagePulls maxPods memoryThrottlingFactor \
         nodeLeaseDurationSeconds nodeStatusMaxImages oomScoreAdj podPidsLimit podsPerCore port \
         readOnlyPort registryBurst registryPullQPS",
    ),
    (
        Kind::Text,
        "address apiVersion cgroupDriver cgroupRoot clusterDomain \
         configMapAndSecretChangeDetectionStrategy containerLogMaxSize containerLogMonitorInterval \
         containerRuntimeEndpoint contentType cpuCFSQuotaPeriod cpuManagerPolicy \
         cpuManagerReconcilePeriod evictionPressureTransitionPeriod fileCheckFrequency hairpinMode \
         healthzBindAddress httpCheckFrequency imageMaximumGCAge imageMinimumGCAge \
         imagePullCredentialsVerificationPolicy imageServiceEndpoint kind kubeReservedCgroup \
         kubeletCgroups memoryManagerPolicy nodeStatusReportFrequency nodeStatusUpdateFrequency \
         podCIDR podLogsDir providerID reservedSystemCPUs resolvConf runtimeRequestTimeout \
         showHiddenMetricsForVersion shutdownGracePeriod shutdownGracePeriodCriticalPods \
         staticPodPath staticPodURL streamingConnectionIdleTimeout syncFrequency systemCgroups \
         systemReservedCgroup tlsCertFile tlsMinVersion tlsPrivateKeyFile topologyManagerPolicy \
         topologyManagerScope volumePluginDir volumeStatsAggPeriod",
    ),
    (
        Kind::List,
        "allowedUnsafeSysctls clusterDNS enforceNodeAllocatable \
         preloadedImagesVerificationAllowlist registerWithTaints reservedMemory \
         shutdownGracePeriodByPodPriority tlsCipherSuites",
    ),
    (
        Kind::Quantities,
        "cpuManagerPolicyOptions evictionHard evictionMinimumReclaim evictionSoft \
         evictionSoftGracePeriod kubeReserved qosReserved systemReserved \
         topologyManagerPolicyOptions",
    ),
    (
        Kind::Map,
        "authentication authorization crashLoopBackOff featureGates logging memorySwap \
         staticPodURLHeader tracing userNamespaces",
    ),
];

fn fields() -> impl Iterator<Item = (&'static str, Kind)> {
    let names = |(kind, names): (Kind, &'static str)| {
        names.split_whitespace().map(move |name| (name, kind))
    };
    FIELDS.into_iter().flat_map(names)
}

/// The configuration as kubelet needs it.
pub fn judge(config: &Node, problems: &mut Problems) -> Json {
    let Value::Map(entries) = &config.value else {
        return config.to_json();
    };
    let judged = entries.iter().map(|(name, node)| {
        let value = match fields().find(|field| field.0 == name) {
            Some((_, kind)) => typed(name, kind, node, problems),
            None => {
                doubt_name(name, node, problems);
                node.to_json()
            }
        };
        (name.clone(), value)
    });
    judged.collect()
}

fn doubt_name(name: &str, node: &Node, problems: &mut Problems) {
    let given: String = name.to_lowercase().chars().take(100).collect();
    let distance = |known: &str| strsim::damerau_levenshtein(&given, &known.to_lowercase());
    let closest = fields().map(|(known, _)| (distance(known), known)).min();
    let name = quoted(name);
    match closest {
        Some((0..=2, meant)) => {
            problems.suspect(
                &node.place,
                format!("unknown field {name} in spec.kubelet.config; did you mean `{meant}`?"),
            );
        }
        // It may belong to a newer kubelet than this list.
        _ => problems.warning(
            &node.place,
            format!("kubelet 1.34 has no field {name}; it is passed on as it is"),
        ),
    }
}

fn typed(name: &str, kind: Kind, node: &Node, problems: &mut Problems) -> Json {
    let as_text = |node: &Node| match &node.value {
        Value::Scalar(value, written) if !value.is_null() => written.as_str().into(),
        _ => node.to_json(),
    };
    let expected = match (kind, &node.value) {
        (_, Value::Scalar(Json::Null, _))
        | (Kind::Switch, Value::Scalar(Json::Bool(_), _))
        | (Kind::Number, Value::Scalar(Json::Number(_), _))
        | (Kind::Map, Value::Map(_)) => return node.to_json(),
        (Kind::Text, Value::Scalar(..)) => return as_text(node),
        (Kind::Quantities, Value::Map(entries)) => {
            return entries
                .iter()
                .map(|(key, node)| (key.clone(), as_text(node)))
                .collect();
        }
        (Kind::List, Value::List(items)) if name == "registerWithTaints" => {
            return items.iter().map(|item| taint(item, problems)).collect();
        }
        (Kind::List, Value::List(_)) => return node.to_json(),
        (Kind::Switch, _) => "true or false, without quotes",
        (Kind::Number, _) => "a number, without quotes",
        (Kind::Text, _) => "text",
        (Kind::List, _) => "a list; start each item with `- `",
        (Kind::Quantities | Kind::Map, _) => "a map of `key: value` lines",
    };
    problems.error(
        &node.place,
        format!("spec.kubelet.config.{name} must be {expected}"),
    );
    Json::Null
}

fn taint(node: &Node, problems: &mut Problems) -> Json {
    let Json::Object(mut taint) = node.to_json() else {
        problems.error(
            &node.place,
            "a taint here must be a map of key, value and effect",
        );
        return Json::Null;
    };
    let field = |name| node.get(name).and_then(Node::text).unwrap_or_default();
    let checked = flags::taint_of(field("key"), field("value"), field("effect"));
    // `value: true` is meant as text.
    if let Some(value) = problems
        .accept(&node.place, checked)
        .and_then(|taint| taint.value)
    {
        taint.insert("value".into(), value.into());
    }
    taint.into()
}
