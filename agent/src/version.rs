//! Dotted release numbers, such as a driver's 580.95.05 or EFA's 1.41.0.

/// Compares by number. Trailing zeros do not count, so 570 equals 570.0.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(Vec<u32>);

impl Version {
    pub fn parse(text: &str) -> Option<Self> {
        let number = |part: &str| {
            part.parse()
                .ok()
                .filter(|_| part.bytes().all(|byte| byte.is_ascii_digit()))
        };
        let mut parts = text.split('.').map(number).collect::<Option<Vec<u32>>>()?;
        while parts.last() == Some(&0) {
            parts.pop();
        }
        Some(Self(parts))
    }
}

#[cfg(test)]
mod tests {
    use super::Version;

    #[test]
    fn versions_compare_by_number() {
        let version = |text| Version::parse(text).unwrap();
        assert!(version("1.9.0") < version("1.41.0"));
        assert!(version("470.57.02") < version("470.82.01"));
        assert!(version("470") < version("470.57.02"));
        assert_eq!(version("1.41"), version("1.41.0"));
        for text in ["", "latest", "1..2", "+1", "1.41.0/../x"] {
            assert_eq!(Version::parse(text), None, "{text}");
        }
    }
}
