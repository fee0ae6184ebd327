//! The allocator's limits, for the commands that stay running.

use anyhow::Result;

use super::environment::Variables;
use super::system;

const LIMITS: [(&str, &str); 2] = [
    // Our threads are short-lived and seldom at work together, and with a heap of its own
    // each would keep the most that it ever needed.
    ("MALLOC_ARENA_MAX", "1"),
    // A large buffer, such as a list of pods, goes back to the kernel when it is freed.
    ("MALLOC_MMAP_THRESHOLD_", "65536"),
];
/// glibc hides the limits from a binary with file capabilities, which would start afresh for ever.
const HAS_TRIED: (&str, &str) = ("_GPU_NODE_AGENT_HEAP", "limited");

/// Starts this command afresh, since glibc reads its limits only as a program starts.
/// A limit that the caller has set is kept. Children, such as the probes, inherit the limits.
pub fn limit() -> Result<()> {
    system::adopt_variables(&to_set(|name| std::env::var_os(name).is_some()))
}

fn to_set(is_set: impl Fn(&str) -> bool) -> Variables {
    let wanted = LIMITS.into_iter().chain([HAS_TRIED]);
    wanted
        .filter(|(name, _)| !is_set(name) && !is_set(HAS_TRIED.0))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_starts_afresh_only_once_and_keeps_the_callers_limit() {
        let first = to_set(|name| name == "MALLOC_ARENA_MAX");
        assert!(first.contains_key("MALLOC_MMAP_THRESHOLD_"));
        assert!(!first.contains_key("MALLOC_ARENA_MAX"));
        let is_left_by_glibc = |name: &str| first.contains_key(name) && !name.starts_with("MALLOC");
        assert_eq!(to_set(is_left_by_glibc), Variables::new());
    }
}
