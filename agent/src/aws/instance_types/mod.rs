//! What each instance type has: a built-in table, and EC2 for newer types.
//!
//! `make instance-types` updates the table. Its rows come from the
//! DescribeInstanceTypes answers that moto 5.2.7 carries and, for types absent
//! there, from the interface limits in awslabs/amazon-eks-ami v20260714.

mod answer;

use serde::{Deserialize, Serialize};

use super::{ApiError, Aws};

const TABLE: &str = include_str!("table.tsv");
const DESCRIBE: &str = "ec2:DescribeInstanceTypes";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InstanceType {
    /// On the default network card, the only one that the VPC CNI gives to pods.
    pub interfaces: u32,
    pub ipv4_per_interface: u32,
    /// Nitro or bare metal, which prefix delegation needs.
    pub nitro: bool,
    pub max_efas: u32,
    /// The NVIDIA devices that the instance sees; a slice of a GPU counts as one.
    pub gpus: u32,
    /// Whether the GPU is a slice of one, as on g6f.
    pub fractional: bool,
    pub gpu_model: Option<String>,
}

/// The built-in table's row, without any request.
pub fn lookup(name: &str) -> Option<InstanceType> {
    TABLE
        .lines()
        .find_map(|row| row.strip_prefix(name)?.strip_prefix('\t'))
        .and_then(parse_row)
}

/// The GPUs of a type that has no row, where its name tells. Each instance of an UltraServer
/// is at least a whole tray. The table lacks them, since it would have to guess their interfaces.
pub fn gpus_by_name(name: &str) -> Option<u32> {
    let (_, size) = name.strip_prefix("p6e-gb")?.split_once('.')?;
    let multiple = size
        .strip_suffix("xlarge")
        .and_then(|it| it.parse::<u32>().ok());
    (multiple >= Some(36) || size.starts_with("metal")).then_some(4)
}

fn parse_row(columns: &str) -> Option<InstanceType> {
    let mut columns = columns.split('\t');
    let mut number = || columns.next()?.parse::<u32>().ok();
    Some(InstanceType {
        interfaces: number()?,
        ipv4_per_interface: number()?,
        nitro: number()? == 1,
        max_efas: number()?,
        gpus: number()?,
        fractional: number()? == 1,
        gpu_model: Some(columns.next()?.to_owned()).filter(|model| model != "-"),
    })
}

impl Aws {
    /// The table's row, or else EC2's answer.
    pub async fn instance_type(&self, name: &str) -> Result<InstanceType, ApiError> {
        if let Some(known) = lookup(name) {
            return Ok(known);
        }
        let parameters = [("InstanceType.1", name)];
        let answer: answer::Answer = self.ask_ec2(DESCRIBE, &parameters).await?;
        let described = answer.first();
        described.ok_or_else(|| ApiError {
            transient: false,
            ..ApiError::not_yet(DESCRIBE, format!("no interface limits for {name}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_parses() {
        for row in TABLE.lines().skip(1) {
            let (_, columns) = row.split_once('\t').unwrap();
            let parsed = parse_row(columns).unwrap_or_else(|| panic!("{row}"));
            assert!(
                parsed.interfaces > 0 && parsed.ipv4_per_interface > 1,
                "{row}"
            );
        }
    }

    #[test]
    fn gpus_and_efas_are_known() {
        let facts = |name| lookup(name).map(|row| (row.gpus, row.fractional, row.max_efas));
        assert_eq!(facts("p5.48xlarge"), Some((8, false, 32)));
        assert_eq!(facts("g6f.large"), Some((1, true, 0)));
        assert_eq!(facts("g4ad.xlarge"), Some((0, false, 0)));
        assert_eq!(lookup("g5.xlarge").unwrap().gpu_model.unwrap(), "A10G");
    }

    #[test]
    fn an_ultraservers_instance_has_a_tray_of_gpus() {
        for name in [
            "p6e-gb200.36xlarge",
            "p6e-gb300.72xlarge",
            "p6e-gb300.metal",
        ] {
            assert_eq!(gpus_by_name(name), Some(4), "{name}");
        }
        for name in ["p6e-gb200.9xlarge", "p6e-gb200.xlarge", "p6-b200.48xlarge"] {
            assert_eq!(gpus_by_name(name), None, "{name}");
        }
    }

    #[test]
    fn part_of_a_name_matches_nothing() {
        for name in ["", "name", "g5", "g5.x", "g99.4xlarge"] {
            assert_eq!(lookup(name), None);
        }
    }
}
