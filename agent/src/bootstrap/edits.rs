//! What becomes of a script's edits to the files that a join writes.
//!
//! nodeadm writes its files afresh at each boot, so boot hooks repeat their edits
//! without looking. On AL2 an edit made once lasted. Both hold here: the config phase
//! puts the original back for the hooks, and the run phase brings the edit back.

use std::collections::HashSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edits {
    /// New inputs replace them.
    Drop,
    /// A boot begins. They are remembered, and the files are the originals.
    SetAside,
    Keep,
}

/// A file with its edits, from what is on the disk and what was set aside.
pub fn latest<'a>(original: &str, found: &'a str, set_aside: Option<&'a str>) -> &'a str {
    match set_aside {
        // It has all that the hooks have done again, and perhaps more that was done once.
        Some(earlier) if found == original || pieces(found).is_subset(&pieces(earlier)) => earlier,
        _ => found,
    }
}

/// The lines, and the flags of a line that holds kubelet's.
fn pieces(text: &str) -> HashSet<&str> {
    let pieces = text.lines().flat_map(|line| line.split(" --"));
    pieces
        .map(|piece| piece.trim_matches([' ', '\t', ',']))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_earlier_edit_comes_back_unless_the_hooks_now_do_something_else() {
        let (original, earlier) = ("A=--a", "A=--a --hook=1 --once");
        for (found, expected) in [
            (original, earlier),
            ("A=--a --hook=1", earlier),
            ("A=--a --hook=2", "A=--a --hook=2"),
        ] {
            assert_eq!(latest(original, found, Some(earlier)), expected);
        }
        assert_eq!(latest(original, "A=--b", None), "A=--b");
    }
}
