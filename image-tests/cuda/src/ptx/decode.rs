//! From an opcode and its operands to an operation.

use super::compute::{self, lanewise};
use super::scope::{Operand, Scope};
use super::types::Kind;
use super::{
    Fragment, Layout, Matrix, Operation, Parsed, Register, Start, Tensor, Tile, Type, Unit,
};

/// Qualifiers for caches and ordering, which change nothing where threads take turns.
const HINTS: &[&str] = &[
    "global", "volatile", "weak", "relaxed", "acquire", "release", "acq_rel", "cta", "gpu", "sys",
    "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt",
];

fn unsupported() -> String {
    "unknown or unsupported instruction".to_owned()
}

fn exactly<'a, 'b, const N: usize>(operands: &'a [Operand<'b>]) -> Parsed<&'a [Operand<'b>; N]> {
    operands
        .try_into()
        .map_err(|_| format!("expected {N} operands"))
}

pub fn decode(opcode: &str, operands: &[Operand], scope: &mut Scope) -> Parsed<Operation> {
    let mut words: Vec<&str> = opcode.split('.').collect();
    match words[..] {
        ["bra"] | ["bra", "uni"] => {
            return Ok(Operation::Branch(scope.label(&exactly::<1>(operands)?[0])?));
        }
        ["ret" | "exit"] | ["ret", "uni"] => {
            return exactly::<0>(operands).map(|_| Operation::Exit);
        }
        ["wmma", ..] => return tensor(&words[1..], operands, scope).map(Operation::Tensor),
        ["ld" | "st" | "atom" | "red", ..] => words.retain(|word| !HINTS.contains(word)),
        _ => {}
    }
    let of = words.pop().and_then(Type::named).ok_or_else(unsupported)?;
    match (&words[..], operands) {
        (["ld" | "st" | "atom" | "red", ..], _) if of == Type::PREDICATE => Err(unsupported()),
        (["ld", "param"], _) => {
            let [to, from] = exactly(operands)?;
            let (parameter, offset) = scope.parameter(from, of)?;
            Ok(Operation::Argument {
                to: scope.destination(to, of)?,
                parameter,
                offset,
                of,
            })
        }
        (["ld", vector @ ..], _) => {
            let [to, address] = exactly(operands)?;
            let to = scope.destinations(to, elements(vector, of)?, of)?;
            Ok(Operation::Load {
                to,
                address: scope.address(address)?,
                of,
            })
        }
        (["st", vector @ ..], _) => {
            let [address, from] = exactly(operands)?;
            let from = scope.sources(from, elements(vector, of)?, of)?;
            Ok(Operation::Store {
                from,
                address: scope.address(address)?,
                of,
            })
        }
        (["atom", name], [to, rest @ ..]) => {
            atomic(name, of, Some(scope.destination(to, of)?), rest, scope)
        }
        (["red", name], _) => atomic(name, of, None, operands, scope),
        (["mov"], [to @ Operand::Vector(_), from]) => {
            let half = half_of(of)?;
            let to = scope.destinations(to, 2, half)?;
            Ok(Operation::Split {
                to: [to[0], to[1]],
                from: scope.source(from, of)?,
                bits: half.bits,
            })
        }
        (["mov"], [to, from @ Operand::Vector(_)]) => {
            let half = half_of(of)?;
            let from = scope.sources(from, 2, half)?;
            Ok(Operation::Compute {
                to: scope.destination(to, of)?,
                from: [from[0], from[1], from[1]],
                function: lanewise(move |low, high, _| half.extend(low) | high << half.bits),
                unit: Unit::Other,
            })
        }
        _ => {
            let form = compute::find(&words, of).ok_or_else(unsupported)?;
            let (to, from) = operands.split_first().ok_or("expected operands")?;
            Ok(Operation::Compute {
                to: scope.destination(to, form.result)?,
                from: sources(from, &form.operands, scope)?,
                function: form.function,
                unit: form.unit,
            })
        }
    }
}

/// Row 0 fills the places that the instruction does not use.
fn sources<const N: usize>(
    operands: &[Operand],
    types: &[Type],
    scope: &mut Scope,
) -> Parsed<[Register; N]> {
    if operands.len() != types.len() {
        return Err("wrong number of operands".to_owned());
    }
    let mut registers = [0; N];
    for (register, (operand, &of)) in registers.iter_mut().zip(operands.iter().zip(types)) {
        *register = scope.source(operand, of)?;
    }
    Ok(registers)
}

fn half_of(whole: Type) -> Parsed<Type> {
    let splits = whole.kind == Kind::Bits && whole.bits >= 32;
    splits
        .then_some(Type {
            bits: whole.bits / 2,
            ..whole
        })
        .ok_or_else(unsupported)
}

fn elements(vector: &[&str], of: Type) -> Parsed<usize> {
    match vector {
        [] => Ok(1),
        ["v2"] => Ok(2),
        ["v4"] if of.bits <= 32 => Ok(4),
        _ => Err(unsupported()),
    }
}

fn atomic(
    name: &str,
    of: Type,
    to: Option<Register>,
    operands: &[Operand],
    scope: &mut Scope,
) -> Parsed<Operation> {
    let form = compute::atomic(name, of).ok_or_else(unsupported)?;
    let (address, operands) = operands.split_first().ok_or("expected an address")?;
    Ok(Operation::Atomic {
        to,
        address: scope.address(address)?,
        operands: sources(operands, &form.operands[1..], scope)?,
        function: form.function,
        of,
    })
}

fn tensor(words: &[&str], operands: &[Operand], scope: &mut Scope) -> Parsed<Tensor> {
    // The compiler and the manual put the shape and the layouts in different orders.
    const REQUIRED: [&str; 3] = ["sync", "aligned", "m16n16k16"];
    if !REQUIRED.iter().all(|word| words.contains(word)) {
        return Err(unsupported());
    }
    let mut words = words.to_vec();
    words.retain(|word| !REQUIRED.contains(word) && *word != "global");
    let (matrix, order) = match words[..] {
        ["mma", a_order, b_order, "f32", "f32"] => {
            let [to, a, b, c] = exactly(operands)?;
            return Ok(Tensor::Multiply {
                to: fragment(to, scope)?,
                a: (fragment(a, scope)?, layout(a_order)?),
                b: (fragment(b, scope)?, layout(b_order)?),
                c: fragment(c, scope)?,
            });
        }
        ["load", "a", order, "f16"] => (Matrix::A, order),
        ["load", "b", order, "f16"] => (Matrix::B, order),
        ["load", "c", order, "f32"] | ["store", "d", order, "f32"] => (Matrix::Accumulator, order),
        _ => return Err(unsupported()),
    };
    let (first, second, stride) = match operands {
        [first, second] => (first, second, scope.fixed(Start::Constant(16))),
        [first, second, stride] => (first, second, scope.source(stride, Type::U32)?),
        _ => return Err("wrong number of operands".to_owned()),
    };
    let tile = |registers, address| -> Parsed<Tile> {
        let (fragment, address) = (fragment(registers, scope)?, scope.address(address)?);
        Ok(Tile {
            matrix,
            layout: layout(order)?,
            fragment,
            address,
            stride,
        })
    };
    match words[0] {
        "load" => tile(first, second).map(Tensor::Load),
        _ => tile(second, first).map(Tensor::Store),
    }
}

fn fragment(operand: &Operand, scope: &Scope) -> Parsed<Fragment> {
    let registers = scope.destinations(operand, 8, Type::U32)?;
    Ok(std::array::from_fn(|index| registers[index]))
}

fn layout(word: &str) -> Parsed<Layout> {
    match word {
        "row" => Ok(Layout::Rows),
        "col" => Ok(Layout::Columns),
        _ => Err(unsupported()),
    }
}
