//! Seeded choices, so that a scenario plays the same way each time.

/// The number at `index` in the SplitMix64 sequence of `seed`.
pub fn draw(seed: u64, index: u64) -> u64 {
    let mut bits = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

pub fn shuffle<T>(items: &mut [T], seed: u64) {
    for last in 1..items.len() {
        items.swap(last, draw(seed, last as u64) as usize % (last + 1));
    }
}
