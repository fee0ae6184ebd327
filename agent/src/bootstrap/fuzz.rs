//! What holds of the join's parsers for any input.

use super::{systemd_text, validate};
use crate::kubelet::flags;

/// Every problem has words, and a line that can be shown.
pub fn user_data(bytes: &[u8]) {
    for problem in validate("user data", bytes) {
        assert!(!problem.message.is_empty() && !problem.place.to_string().is_empty());
        assert!(
            problem
                .place
                .excerpt()
                .is_none_or(|line| !line.contains('\n'))
        );
    }
}

/// Arguments are refused, or come out of the environment file's one line as they went in.
pub fn kubelet_arguments(bytes: &[u8]) {
    let Ok(mut words) = flags::split(&String::from_utf8_lossy(bytes)) else {
        return;
    };
    for flag in flags::group(&words).into_iter().flat_map(|flag| flag.1) {
        assert!(flag.faults().iter().all(|fault| !fault.contains('\n')));
    }
    words.insert(0, "--first".into());
    let file = systemd_text::words_line("ARGS", &words);
    assert_eq!(file.lines().count(), 1);
    assert_eq!(
        crate::host::environment::words_of(&file, "ARGS"),
        Some(words)
    );
}
