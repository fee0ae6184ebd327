//! What holds of the notices' parsers for any input.

use jiff::Timestamp;

use super::metadata::{Feed, Reading};
use super::{message, relayed};
use crate::host::clock::is_plausible;

/// A notice is plain text, and one from the queue reaches its node as it was read.
pub fn notices(bytes: &[u8]) {
    let now = Timestamp::constant(1_800_000_000, 0);
    for feed in Feed::ALL {
        if let Ok(Reading::Notices(_, notices) | Reading::Maintenance(notices, _)) =
            feed.parse(Some(bytes), now)
        {
            for notice in notices {
                assert!(notice.deadline.iter().all(is_plausible));
                assert!(!notice.to_string().contains(char::is_control));
            }
        }
    }
    let text = String::from_utf8_lossy(bytes);
    for entry in relayed::read(Some(&text)) {
        assert!(!entry.notice.to_string().contains(char::is_control));
        relayed::add(Some(&text), &entry, now);
    }
    if let Ok(Some((_, entry))) = message::parse(&text)
        && !entry.has_lapsed(now)
    {
        assert_eq!(
            relayed::read(Some(&relayed::add(None, &entry, now))),
            [entry]
        );
    }
}
