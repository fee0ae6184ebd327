//! How many pods a node takes, and what it sets aside for kubelet and containerd.

use cel::{Context, Program, Value};
use serde_json::{Value as Json, json};

use super::PlanInputs;
use crate::aws::instance_types::InstanceType;
use crate::bootstrap::problem::{Place, Problems};
use crate::kubelet::flags;
use crate::settings::join::Bootstrap;

/// Kubelet's own default.
const DEFAULT_PODS: u32 = 110;
const EXPRESSION_LIMIT: usize = 1000;

/// The pod limit and `kubeReserved`.
pub fn compute(given: &PlanInputs<'_>, problems: &mut Problems) -> (u32, Json) {
    let PlanInputs {
        spec,
        facts,
        settings,
        ..
    } = given;
    let vcpus = facts.machine.vcpus;
    let limits = facts.instance_type.as_ref();
    let usual = limits.map_or(DEFAULT_PODS, |limits| max_pods(limits, settings, vcpus));
    let mut pods = usual;
    if let (Some(expression), Some(limits)) = (&spec.kubelet.max_pods_expression, limits) {
        match evaluate(
            &expression.value,
            limits.interfaces,
            limits.ipv4_per_interface,
            usual,
        ) {
            Ok(result) => pods = result,
            Err(why) => problems.suspect(
                &expression.place,
                format!("maxPodsExpression {why}; using {usual} pods"),
            ),
        }
    }

    let from_flag = flags::last(&spec.kubelet.flags, "max-pods").and_then(|pods| pods.parse().ok());
    let from_config = spec
        .kubelet
        .config
        .as_ref()
        .and_then(|config| config["maxPods"].as_u64());
    let omitted = spec.kubelet.omit_max_pods.then_some(DEFAULT_PODS.into());
    let users = from_flag
        .or(from_config)
        .or(omitted)
        .filter(|_| settings.reserve_for_max_pods);
    let mut memory = memory_mib(users.unwrap_or(pods.into()));
    let most = facts
        .machine
        .memory_mib
        .map(|total| (total / 2).max(memory_mib(usual.into())));
    if let Some(most) = most.filter(|most| memory > *most) {
        let message = format!(
            "so many pods would reserve {memory} MiB, over half of the memory; reserving {most} MiB, but set fewer pods"
        );
        problems.warning(&Place::named("maxPods"), message);
        memory = most;
    }
    let reserved = json!({
        "cpu": format!("{}m", cpu_millicores(vcpus)),
        "ephemeral-storage": "1Gi",
        "memory": format!("{memory}Mi"),
    });
    (pods, reserved)
}

/// Each interface keeps one address for itself, and two pods use the host's network.
fn max_pods(limits: &InstanceType, settings: &Bootstrap, vcpus: u32) -> u32 {
    let interfaces = limits
        .interfaces
        .saturating_sub(settings.custom_networking.into());
    let per_slot = if settings.prefix_delegation && limits.nitro {
        16
    } else {
        1
    };
    let pods = interfaces * limits.ipv4_per_interface.saturating_sub(1) * per_slot + 2;
    match settings.prefix_delegation || settings.custom_networking {
        true => pods.min(if vcpus > 30 { 250 } else { 110 }),
        false => pods,
    }
}

fn memory_mib(pods: u64) -> u64 {
    pods.saturating_mul(11).saturating_add(255)
}

fn cpu_millicores(vcpus: u32) -> u32 {
    let tenths = |cpu| match cpu {
        0 => 600,
        1 => 100,
        2 | 3 => 50,
        _ => 25,
    };
    (0..vcpus).map(tenths).sum::<u32>() / 10
}

/// Tries an expression on a mid-sized instance, for `validate`.
pub fn check_expression(expression: &str) -> Result<(), String> {
    evaluate(expression, 8, 30, 234)
        .map(drop)
        .map_err(|why| format!("maxPodsExpression {why}"))
}

fn evaluate(expression: &str, interfaces: u32, addresses: u32, pods: u32) -> Result<u32, String> {
    // CEL has no loops but its list macros, and nesting those takes exponential time.
    let macros = ["map", "filter", "all", "exists", "exists_one", "existsOne"];
    let words = expression.split(|c: char| !c.is_alphanumeric() && c != '_');
    let loops = words.filter(|word| macros.contains(word)).count();
    // The parser takes a lot of stack for each bracket.
    let brackets = expression.matches(['(', '[', '{']).count();
    if expression.len() > EXPRESSION_LIMIT || loops > 2 || brackets > 24 {
        return Err("is too long or too deeply nested".into());
    }
    let first_line = |error: String| error.lines().next().unwrap_or_default().to_owned();
    let program = Program::compile(expression)
        .map_err(|error| format!("is not valid CEL ({})", first_line(error.to_string())))?;
    let mut context = Context::default();
    for (name, value) in [
        ("default_enis", interfaces),
        ("ips_per_eni", addresses),
        ("max_pods", pods),
    ] {
        context.add_variable_from_value(name, i64::from(value));
    }
    let result = program.execute(&context).map_err(|error| {
        let error = first_line(error.to_string());
        format!("fails ({error}), and may use only default_enis, ips_per_eni and max_pods")
    })?;
    let number = match result {
        Value::Int(number) => Some(number),
        Value::UInt(number) => number.try_into().ok(),
        Value::Float(number) => Some(number as i64),
        Value::String(text) => text.parse().ok(),
        _ => None,
    };
    let valid = number.filter(|number| (1..=i32::MAX.into()).contains(number));
    valid
        .map(|number| number as u32)
        .ok_or("does not give a positive number".into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::aws::instance_types::lookup;

    #[test]
    fn the_table_gives_every_gpu_type_its_published_limit() {
        let published = include_str!("../../../tests/cases/max-pods.tsv");
        for (name, pods) in published
            .lines()
            .skip(1)
            .map(|row| row.split_once('\t').unwrap())
        {
            let limits = lookup(name).unwrap_or_else(|| panic!("{name} is not in the table"));
            assert_eq!(
                max_pods(&limits, &Bootstrap::default(), 4).to_string(),
                pods,
                "{name}"
            );
        }
    }

    #[test]
    fn the_cni_modes_are_capped_by_vcpus() {
        for (name, vcpus, prefix_delegation, custom_networking, pods) in [
            ("g4dn.xlarge", 4, true, false, 110),
            ("g4dn.xlarge", 4, false, true, 20),
            ("g4dn.8xlarge", 32, true, false, 250),
            ("g4dn.metal", 96, true, true, 250),
            ("t3.nano", 2, true, true, 18),
            ("m4.large", 2, true, false, 20),
        ] {
            let settings = Bootstrap {
                prefix_delegation,
                custom_networking,
                ..Bootstrap::default()
            };
            assert_eq!(
                max_pods(&lookup(name).unwrap(), &settings, vcpus),
                pods,
                "{name}"
            );
        }
    }

    #[test]
    fn cpu_is_reserved_on_a_falling_scale() {
        assert_eq!(
            [1, 2, 4, 5, 48, 192].map(cpu_millicores),
            [60, 70, 80, 82, 190, 550]
        );
    }

    #[test]
    fn expressions_give_a_positive_number_or_an_error() {
        let result = |expression: &str| evaluate(expression, 3, 10, 29).ok();
        assert_eq!(
            result("max_pods < 30 ? default_enis * ips_per_eni : 1"),
            Some(30)
        );
        assert_eq!(result("double(max_pods) * 0.5"), Some(14));
        let deep = format!("{}1{}", "(".repeat(400), ")".repeat(400));
        for bad in [
            "max_pods - 29",
            "1 / 0",
            "pods",
            "1 +",
            "true",
            "9223372036854775807 + 1",
            "4294967297",
            &deep,
        ] {
            assert_eq!(result(bad), None, "{bad}");
        }
    }
}
