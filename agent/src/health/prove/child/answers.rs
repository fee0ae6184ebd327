//! What the kernels of `agent/kernels/prove.cu` have to come to, computed on the CPU.

pub const LANES: usize = 32;
/// The side of a matrix, and how many numbers it has.
const SIDE: usize = 16;
pub const MATRIX: usize = SIDE * SIDE;
/// Beyond this the matrices would have to be all but empty to keep the sums exact.
pub const MOST_ROUNDS: u32 = 1 << 14;

/// The floating-point operations in one round: of a thread, and of a warp's tensor cores.
pub const ARITHMETIC_OPERATIONS: u32 = 4 * 8 * 2;
pub const TENSOR_OPERATIONS: u32 = 4 * (MATRIX * SIDE) as u32 * 2;

pub fn pattern(word: u64, mask: u64) -> u64 {
    (word + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ mask
}

/// One lane's answer, before its block's number is added.
pub fn arithmetic(lane: usize, seed: u32, rounds: u32) -> u32 {
    let fold = |digest: u32, value| digest.wrapping_mul(0x0100_0193).wrapping_add(value);
    let mut digest = (lane as u32 + 1).wrapping_mul(0x9e37_79b1) ^ seed;
    let mut chains = [0, 1, 2, 3].map(|chain| {
        digest = fold(digest, chain);
        f32::from_bits(0x3f00_0000 | digest >> 9)
    });
    for _ in 0..rounds {
        for x in &mut chains {
            for _ in 0..8 {
                *x = x.mul_add(*x, -1.9);
            }
            digest = fold(digest, x.to_bits());
        }
    }
    let mut y = f64::from_bits(0x3fe0_0000_0000_0000 | u64::from(digest) << 20);
    for _ in 0..rounds / 32 + 4 {
        y = y.mul_add(y, -1.9);
    }
    digest ^ y.to_bits() as u32 ^ (y.to_bits() >> 32) as u32
}

/// A0, A1, B0 and B1.
pub struct Matrices(Vec<i32>);

impl Matrices {
    /// Whole numbers as large as keeps every sum within 2^22. Tensor cores cut off what
    /// lies 23 bits below a sum's largest term, and each generation does so in its own way.
    pub fn new(seed: u32, rounds: u32) -> Self {
        let size = (4 * MOST_ROUNDS / rounds).isqrt() as i32;
        let mut random = fastrand::Rng::with_seed(seed.into());
        Self((0..4 * MATRIX).map(|_| random.i32(-size..=size)).collect())
    }

    /// As 16-bit floats, which hold numbers this small exactly.
    pub fn halves(&self) -> Vec<u16> {
        let half = |&value: &i32| match (value as f32).to_bits() {
            0 => 0,
            bits => {
                (bits >> 16 & 0x8000 | ((bits >> 23 & 0xff) - 112) << 10 | bits >> 13 & 0x3ff)
                    as u16
            }
        };
        self.0.iter().map(half).collect()
    }

    /// Every warp's answer.
    pub fn product(&self, rounds: u32) -> Vec<f32> {
        let sum = |pair: usize, row: usize, column: usize| {
            let at = 2 * pair * MATRIX + row * SIDE + column;
            self.0[at] + self.0[at + MATRIX]
        };
        let element = |at: usize| {
            let terms = (0..SIDE).map(|k| sum(0, at / SIDE, k) * sum(1, k, at % SIDE));
            (terms.sum::<i32>() * rounds as i32) as f32
        };
        (0..MATRIX).map(element).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn halves_have_ieees_bits() {
        let halves = Matrices(vec![0, 1, -2, 3, 127, -128]).halves();
        assert_eq!(halves, [0, 0x3c00, 0xc000, 0x4200, 0x57f0, 0xd800]);
    }

    proptest! {
        #![proptest_config(crate::seeded(64))]

        #[test]
        fn no_sum_leaves_the_range_in_which_it_is_exact(seed: u32, rounds in 1..=MOST_ROUNDS) {
            let matrices = Matrices::new(seed, rounds);
            let largest = matrices.0.iter().map(|value| i64::from(value.abs())).max().unwrap();
            prop_assert!((2..=2048).contains(&largest));
            prop_assert!(4 * 16 * largest * largest * i64::from(rounds) <= 1 << 22);
            prop_assert!(matrices.product(rounds).iter().any(|&value| value != 0.0));
        }
    }
}
