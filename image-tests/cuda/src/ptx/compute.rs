//! What each instruction that reads and writes only registers computes.
//!
//! A form that is not listed is refused, so no modifier is ever ignored.

use std::cmp::Ordering;

use super::types::{Kind, single};
use super::{Function, LANES, Row, Type, Unit};

pub struct Form {
    pub result: Type,
    pub operands: Vec<Type>,
    pub function: Function,
    pub unit: Unit,
}

/// Makes a function of one lane's operands into one of a warp's.
pub fn lanewise(each: impl Fn(u64, u64, u64) -> u64 + Send + Sync + 'static) -> Function {
    #[inline(always)]
    fn apply(each: &impl Fn(u64, u64, u64) -> u64, a: &Row, b: &Row, c: &Row, out: &mut Row) {
        for lane in 0..LANES {
            out[lane] = each(a[lane], b[lane], c[lane]);
        }
    }

    // Without these features each fused multiply-add is a call into libm.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn vectorised(
            each: &impl Fn(u64, u64, u64) -> u64,
            a: &Row,
            b: &Row,
            c: &Row,
            out: &mut Row,
        ) {
            apply(each, a, b, c, out);
        }
        // SAFETY: this CPU has both features.
        return Box::new(move |a, b, c, out| unsafe { vectorised(&each, a, b, c, out) });
    }
    Box::new(move |a, b, c, out| apply(&each, a, b, c, out))
}

fn form(
    result: Type,
    operands: &[Type],
    each: impl Fn(u64, u64, u64) -> u64 + Send + Sync + 'static,
) -> Form {
    Form {
        result,
        operands: operands.to_vec(),
        function: lanewise(each),
        unit: Unit::Other,
    }
}

/// `words` is an opcode without its last type, which is `of`.
pub fn find(words: &[&str], of: Type) -> Option<Form> {
    match words {
        ["mov"] => Some(form(of, &[of], |a, _, _| a)),
        // Global addresses are the same in the generic address space.
        ["cvta", "global"] | ["cvta", "to", "global"] if of == Type::U64 => find(&["mov"], of),
        ["selp"] => Some(form(of, &[of, of, Type::PREDICATE], |a, b, c| {
            if c & 1 == 1 { a } else { b }
        })),
        ["setp", comparison] => compare(comparison, of),
        ["cvt", rounding @ .., to] => convert(rounding, Type::named(to)?, of),
        _ => match of.kind {
            Kind::Float => float(words, of),
            Kind::Signed | Kind::Unsigned => integer(words, of),
            Kind::Bits | Kind::Predicate => bitwise(words, of),
        },
    }
}

/// From the old value and the operands to the new value.
pub fn atomic(name: &str, of: Type) -> Option<Form> {
    let is_bits = of.kind == Kind::Bits;
    Some(match name {
        "add" | "min" | "max" | "and" | "or" | "xor" => find(&[name], of)?,
        "exch" if is_bits => form(of, &[of; 2], |_, b, _| b),
        "cas" if is_bits => form(
            of,
            &[of; 3],
            move |old, b, c| if old == of.extend(b) { c } else { old },
        ),
        "inc" if of == Type::U32 => {
            form(
                of,
                &[of; 2],
                move |old, b, _| if old >= of.extend(b) { 0 } else { old + 1 },
            )
        }
        _ => return None,
    })
}

fn integer(words: &[&str], of: Type) -> Option<Form> {
    let wide = Type {
        bits: of.bits * 2,
        ..of
    };
    let multiplier = |form| Form {
        unit: Unit::IntegerMultiplier,
        ..form
    };
    let product = move |a, b| of.extend(a).wrapping_mul(of.extend(b));
    let high = move |a, b| (of.integer(a).wrapping_mul(of.integer(b)) >> of.bits) as u64;
    let signed = of.kind == Kind::Signed;
    Some(match words {
        ["add"] => form(of, &[of; 2], |a, b, _| a.wrapping_add(b)),
        ["sub"] => form(of, &[of; 2], |a, b, _| a.wrapping_sub(b)),
        ["mul", "lo"] => multiplier(form(of, &[of; 2], |a, b, _| a.wrapping_mul(b))),
        ["mad", "lo"] => multiplier(form(of, &[of; 3], |a, b, c| {
            a.wrapping_mul(b).wrapping_add(c)
        })),
        ["mul", "hi"] => multiplier(form(of, &[of; 2], move |a, b, _| high(a, b))),
        ["mad", "hi"] => multiplier(form(of, &[of; 3], move |a, b, c| {
            high(a, b).wrapping_add(c)
        })),
        ["mul", "wide"] if of.bits < 64 => form(wide, &[of; 2], move |a, b, _| product(a, b)),
        ["mad", "wide"] if of.bits < 64 => form(wide, &[of, of, wide], move |a, b, c| {
            product(a, b).wrapping_add(c)
        }),
        // The manual leaves the result of dividing by zero to the machine.
        ["div"] => form(of, &[of; 2], move |a, b, _| {
            of.integer(a).checked_div(of.integer(b)).unwrap_or(-1) as u64
        }),
        ["rem"] => form(of, &[of; 2], move |a, b, _| {
            of.integer(a).checked_rem(of.integer(b)).unwrap_or(-1) as u64
        }),
        ["min"] => form(of, &[of; 2], move |a, b, _| {
            of.integer(a).min(of.integer(b)) as u64
        }),
        ["max"] => form(of, &[of; 2], move |a, b, _| {
            of.integer(a).max(of.integer(b)) as u64
        }),
        ["neg"] if signed => form(of, &[of], |a, _, _| a.wrapping_neg()),
        ["abs"] if signed => form(of, &[of], move |a, _, _| {
            of.integer(a).unsigned_abs() as u64
        }),
        ["shr"] => shift_right(of),
        ["bfe"] if !signed => form(of, &[of, Type::U32, Type::U32], move |a, start, length| {
            of.extend(a).unbounded_shr(start as u32 & 0xff)
                & !u64::MAX.unbounded_shl(length as u32 & 0xff)
        }),
        _ => return None,
    })
}

fn shift_right(of: Type) -> Form {
    let operands = [of, Type::U32];
    match of.kind {
        Kind::Signed => form(of, &operands, move |a, b, _| {
            (of.extend(a) as i64).unbounded_shr(b as u32) as u64
        }),
        _ => form(of, &operands, move |a, b, _| {
            of.extend(a).unbounded_shr(b as u32)
        }),
    }
}

fn bitwise(words: &[&str], of: Type) -> Option<Form> {
    let spare = 64 - of.bits;
    let joined = |low: u64, high: u64| high << 32 | Type::U32.extend(low);
    Some(match words {
        ["and"] => form(of, &[of; 2], |a, b, _| a & b),
        ["or"] => form(of, &[of; 2], |a, b, _| a | b),
        ["xor"] => form(of, &[of; 2], |a, b, _| a ^ b),
        ["not"] => form(of, &[of], |a, _, _| !a),
        _ if of == Type::PREDICATE => return None,
        ["shl"] => form(of, &[of, Type::U32], |a, b, _| a.unbounded_shl(b as u32)),
        ["shr"] => shift_right(of),
        ["popc"] => form(Type::U32, &[of], move |a, _, _| {
            of.extend(a).count_ones().into()
        }),
        ["clz"] => form(Type::U32, &[of], move |a, _, _| {
            (of.extend(a).leading_zeros() - spare).into()
        }),
        ["brev"] => form(of, &[of], move |a, _, _| a.reverse_bits() >> spare),
        ["shf", "l", "wrap"] if of.bits == 32 => form(of, &[of; 3], move |a, b, c| {
            (joined(a, b) << (c & 31)) >> 32
        }),
        ["shf", "r", "wrap"] if of.bits == 32 => {
            form(of, &[of; 3], move |a, b, c| joined(a, b) >> (c & 31))
        }
        _ => return None,
    })
}

/// Only rounding to the nearest is known. A double has so many more digits than a single
/// that rounding twice changes no result, other than a fused one.
fn float(words: &[&str], of: Type) -> Option<Form> {
    fn binary(of: Type, each: impl Fn(f64, f64) -> f64 + Send + Sync + 'static) -> Form {
        form(of, &[of; 2], move |a, b, _| {
            of.encode(each(of.float(a), of.float(b)))
        })
    }
    let sign = 1 << (of.bits - 1);
    Some(match words {
        ["add"] | ["add", "rn"] => binary(of, |a, b| a + b),
        ["sub"] | ["sub", "rn"] => binary(of, |a, b| a - b),
        ["mul"] | ["mul", "rn"] => binary(of, |a, b| a * b),
        ["div", "rn"] => binary(of, |a, b| a / b),
        ["min"] => binary(of, f64::min),
        ["max"] => binary(of, f64::max),
        ["sqrt", "rn"] => form(of, &[of], move |a, _, _| of.encode(of.float(a).sqrt())),
        ["rcp", "rn"] => form(of, &[of], move |a, _, _| of.encode(of.float(a).recip())),
        ["neg"] => form(of, &[of], move |a, _, _| a ^ sign),
        ["abs"] => form(of, &[of], move |a, _, _| a & !sign),
        ["fma" | "mad", "rn"] if of == Type::F32 => {
            let value = |bits: u64| f32::from_bits(bits as u32);
            let fused = move |a, b, c| single(value(a).mul_add(value(b), value(c)));
            Form {
                unit: Unit::FloatFma,
                ..form(of, &[of; 3], fused)
            }
        }
        ["fma" | "mad", "rn"] => form(of, &[of; 3], |a, b, c| {
            f64::from_bits(a)
                .mul_add(f64::from_bits(b), f64::from_bits(c))
                .to_bits()
        }),
        _ => return None,
    })
}

fn compare(name: &str, of: Type) -> Option<Form> {
    const LESS: u64 = 1;
    const EQUAL: u64 = 2;
    const GREATER: u64 = 4;
    const UNORDERED: u64 = 8;
    let is_float = of.kind == Kind::Float;
    let (name, unordered) = match name.strip_suffix('u') {
        Some(name) if is_float => (name, UNORDERED),
        _ => (name, 0),
    };
    let accepted = unordered
        | match (name, of.kind) {
            ("eq", _) => EQUAL,
            ("ne", _) => LESS | GREATER,
            (_, Kind::Bits | Kind::Predicate) => return None,
            ("lt", _) | ("lo", Kind::Unsigned) => LESS,
            ("le", _) | ("ls", Kind::Unsigned) => LESS | EQUAL,
            ("gt", _) | ("hi", Kind::Unsigned) => GREATER,
            ("ge", _) | ("hs", Kind::Unsigned) => GREATER | EQUAL,
            ("num", Kind::Float) => LESS | EQUAL | GREATER,
            ("nan", Kind::Float) => UNORDERED,
            _ => return None,
        };
    let verdict = move |order| {
        let found = match order {
            Some(Ordering::Less) => LESS,
            Some(Ordering::Equal) => EQUAL,
            Some(Ordering::Greater) => GREATER,
            None => UNORDERED,
        };
        u64::from(accepted & found != 0)
    };
    // With the sign bit flipped, signed numbers are in the order of unsigned ones.
    let bias = u64::from(of.kind == Kind::Signed) << 63;
    let rank = move |value| of.extend(value) ^ bias;
    Some(if is_float {
        form(Type::PREDICATE, &[of; 2], move |a, b, _| {
            verdict(of.float(a).partial_cmp(&of.float(b)))
        })
    } else {
        form(Type::PREDICATE, &[of; 2], move |a, b, _| {
            verdict(Some(rank(a).cmp(&rank(b))))
        })
    })
}

fn convert(rounding: &[&str], to: Type, from: Type) -> Option<Form> {
    let floats = to.kind == Kind::Float && from.kind == Kind::Float;
    let round: fn(f64) -> f64 = match rounding {
        [] if to.is_number() && from.is_number() => {
            return Some(form(to, &[from], move |a, _, _| to.extend(from.extend(a))));
        }
        // A 64-bit integer would be rounded twice on its way through a double.
        ["rn"] if to == Type::F32 && from.is_number() => {
            return Some(form(to, &[from], move |a, _, _| {
                single(from.integer(a) as f32)
            }));
        }
        ["rn"] if to.kind == Kind::Float && from.is_number() => {
            return Some(form(to, &[from], move |a, _, _| {
                to.encode(from.integer(a) as f64)
            }));
        }
        [] if floats && to.bits >= from.bits => |value| value,
        ["rn"] if floats && to.bits < from.bits => |value| value,
        _ if from.kind != Kind::Float || !(to.is_number() || to == from) => return None,
        ["rni"] => f64::round_ties_even,
        ["rzi"] => f64::trunc,
        ["rmi"] => f64::floor,
        ["rpi"] => f64::ceil,
        _ => return None,
    };
    if floats {
        return Some(form(to, &[from], move |a, _, _| {
            to.encode(round(from.float(a)))
        }));
    }
    let lowest = if to.kind == Kind::Signed {
        -1_i128 << (to.bits - 1)
    } else {
        0
    };
    let highest = lowest + (1 << to.bits) - 1;
    Some(form(to, &[from], move |a, _, _| {
        (round(from.float(a)) as i128).clamp(lowest, highest) as u64
    }))
}
