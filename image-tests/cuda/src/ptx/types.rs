//! PTX's fundamental types.

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Bits,
    Unsigned,
    Signed,
    Float,
    Predicate,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Type {
    pub kind: Kind,
    pub bits: u32,
}

impl Type {
    pub const PREDICATE: Self = Self {
        kind: Kind::Predicate,
        bits: 1,
    };
    pub const U32: Self = Self {
        kind: Kind::Unsigned,
        bits: 32,
    };
    pub const U64: Self = Self {
        kind: Kind::Unsigned,
        bits: 64,
    };
    pub const F32: Self = Self {
        kind: Kind::Float,
        bits: 32,
    };

    /// From a name without its dot.
    pub fn named(name: &str) -> Option<Self> {
        let (kind, bits) = match name.split_at_checked(1)? {
            ("p", "red") => return Some(Self::PREDICATE),
            ("f", bits @ ("32" | "64")) => (Kind::Float, bits),
            ("b", bits) => (Kind::Bits, bits),
            ("u", bits) => (Kind::Unsigned, bits),
            ("s", bits) => (Kind::Signed, bits),
            _ => return None,
        };
        let bits = bits
            .parse()
            .ok()
            .filter(|bits| [8, 16, 32, 64].contains(bits))?;
        Some(Self { kind, bits })
    }

    pub fn bytes(self) -> usize {
        self.bits as usize / 8
    }

    pub fn is_number(self) -> bool {
        matches!(self.kind, Kind::Signed | Kind::Unsigned)
    }

    /// Fills the bits above the type's width with the sign, or with zeros if it has none.
    #[inline(always)]
    pub fn extend(self, value: u64) -> u64 {
        let mask = u64::MAX >> (64 - self.bits);
        let sign = u64::from(self.kind == Kind::Signed) << (self.bits - 1);
        (value & mask ^ sign).wrapping_sub(sign)
    }

    #[inline(always)]
    pub fn integer(self, value: u64) -> i128 {
        match self.kind {
            Kind::Signed => i128::from(self.extend(value) as i64),
            _ => i128::from(self.extend(value)),
        }
    }

    #[inline(always)]
    pub fn float(self, value: u64) -> f64 {
        match self.bits {
            32 => f64::from(f32::from_bits(value as u32)),
            _ => f64::from_bits(value),
        }
    }

    /// Rounds to the nearest value of a float type.
    #[inline(always)]
    pub fn encode(self, value: f64) -> u64 {
        match self.bits {
            32 => single(value as f32),
            _ => value.to_bits(),
        }
    }

    /// The value that the bytes begin with.
    #[inline(always)]
    pub fn read(self, bytes: &[u8]) -> u64 {
        fn first<const N: usize>(bytes: &[u8]) -> [u8; N] {
            *bytes.first_chunk().expect("the bytes hold a whole value")
        }
        self.extend(match self.bits {
            8 => bytes[0].into(),
            16 => u16::from_le_bytes(first(bytes)).into(),
            32 => u32::from_le_bytes(first(bytes)).into(),
            _ => u64::from_le_bytes(first(bytes)),
        })
    }
}

/// The bits of a result. NVIDIA's GPUs have one NaN of this width.
#[inline(always)]
pub fn single(value: f32) -> u64 {
    u64::from(if value.is_nan() {
        0x7fff_ffff
    } else {
        value.to_bits()
    })
}

#[inline(always)]
pub fn half_to_float(half: u16) -> f32 {
    let sign = u32::from(half & 0x8000) << 16;
    let rest = u32::from(half & 0x7fff);
    let magnitude = match rest >> 10 {
        0 => (rest as f32 / (1 << 24) as f32).to_bits(),
        31 => rest << 13 | 0x7f80_0000,
        _ => (rest << 13) + ((127 - 15) << 23),
    };
    f32::from_bits(sign | magnitude)
}
