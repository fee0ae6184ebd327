//! A kernel's names, and the rows that its operands stand for.

use std::collections::HashMap;

use super::tokens::integer;
use super::types::Kind;
use super::{Address, Parameter, Parsed, Register, Start, Type};

pub enum Operand<'a> {
    Name(&'a str),
    Number { word: &'a str, negative: bool },
    Vector(Vec<Operand<'a>>),
    Address { base: &'a str, offset: u64 },
}

impl Operand<'_> {
    /// A lone operand counts as a vector of one.
    pub fn elements(&self, count: usize) -> Parsed<&[Self]> {
        match self {
            Self::Vector(elements) if elements.len() == count => Ok(elements),
            Self::Name(_) | Self::Number { .. } if count == 1 => Ok(std::slice::from_ref(self)),
            _ => Err(format!("expected {count} elements")),
        }
    }
}

#[derive(Default)]
pub struct Scope {
    pub parameters: Vec<Parameter>,
    pub rows: Vec<Start>,
    registers: HashMap<String, (Register, Type)>,
    labels: HashMap<String, usize>,
}

impl Scope {
    pub fn declare(&mut self, name: String, of: Type) -> Parsed<()> {
        // Inline assembly declares the same name in one pair of braces after another.
        match self.registers.get(&name) {
            Some((_, earlier)) if *earlier != of => return Err(format!("'{name}' has two types")),
            Some(_) => {}
            None => {
                self.registers.insert(name, (self.rows.len(), of));
                self.rows.push(Start::Undefined);
            }
        }
        Ok(())
    }

    pub fn define_label(&mut self, name: &str, instruction: usize) -> Parsed<()> {
        match self.labels.insert(name.to_owned(), instruction) {
            Some(_) => Err(format!("'{name}' is defined twice")),
            None => Ok(()),
        }
    }

    pub fn label(&self, operand: &Operand) -> Parsed<usize> {
        let Operand::Name(name) = operand else {
            return Err("expected a label".to_owned());
        };
        self.labels
            .get(*name)
            .copied()
            .ok_or_else(|| format!("unknown label '{name}'"))
    }

    pub fn declared(&self, name: &str, of: Type) -> Parsed<Register> {
        let &(register, declared) = self
            .registers
            .get(name)
            .ok_or_else(|| format!("unknown register '{name}'"))?;
        // Loads, stores and conversions may use part of a wider register.
        if declared.bits < of.bits || (declared == Type::PREDICATE) != (of == Type::PREDICATE) {
            return Err(format!("'{name}' has the wrong type"));
        }
        Ok(register)
    }

    /// A row that no instruction writes.
    pub fn fixed(&mut self, start: Start) -> Register {
        self.rows
            .iter()
            .position(|row| *row == start)
            .unwrap_or_else(|| {
                self.rows.push(start);
                self.rows.len() - 1
            })
    }

    pub fn destination(&self, operand: &Operand, of: Type) -> Parsed<Register> {
        match operand {
            Operand::Name(name) => self.declared(name, of),
            _ => Err("expected a register".to_owned()),
        }
    }

    pub fn source(&mut self, operand: &Operand, of: Type) -> Parsed<Register> {
        match *operand {
            Operand::Name(name) if let Some(start) = special(name) => Ok(self.fixed(start)),
            Operand::Number { word, negative } => {
                let value =
                    constant(word, negative, of).ok_or_else(|| format!("bad number '{word}'"))?;
                Ok(self.fixed(Start::Constant(value)))
            }
            _ => self.destination(operand, of),
        }
    }

    pub fn destinations(&self, operand: &Operand, count: usize, of: Type) -> Parsed<Vec<Register>> {
        operand
            .elements(count)?
            .iter()
            .map(|element| self.destination(element, of))
            .collect()
    }

    pub fn sources(&mut self, operand: &Operand, count: usize, of: Type) -> Parsed<Vec<Register>> {
        operand
            .elements(count)?
            .iter()
            .map(|element| self.source(element, of))
            .collect()
    }

    pub fn address(&self, operand: &Operand) -> Parsed<Address> {
        let Operand::Address { base, offset } = *operand else {
            return Err("expected an address".to_owned());
        };
        Ok(Address {
            base: self.declared(base, Type::U64)?,
            offset,
        })
    }

    /// The index of a parameter, and an offset in it.
    pub fn parameter(&self, operand: &Operand, of: Type) -> Parsed<(usize, usize)> {
        let Operand::Address { base, offset } = *operand else {
            return Err("expected a parameter".to_owned());
        };
        let offset = offset as usize;
        let holds =
            |one: &Parameter| one.name == base && offset.saturating_add(of.bytes()) <= one.bytes;
        let index = self.parameters.iter().position(holds);
        Ok((
            index.ok_or_else(|| format!("no parameter holds [{base}+{offset}]"))?,
            offset,
        ))
    }
}

fn special(name: &str) -> Option<Start> {
    let (name, axis) = name.split_once('.').unwrap_or((name, ""));
    Some(
        match (
            name,
            ["x", "y", "z"].iter().position(|known| *known == axis),
        ) {
            ("%tid", Some(axis)) => Start::Thread(axis),
            ("%ntid", Some(axis)) => Start::BlockSize(axis),
            ("%ctaid", Some(axis)) => Start::Block(axis),
            ("%nctaid", Some(axis)) => Start::GridSize(axis),
            _ if !axis.is_empty() => return None,
            ("%laneid", _) => Start::Lane,
            ("%warpid", _) => Start::Warp,
            ("%smid", _) => Start::Sm,
            ("%nsmid", _) => Start::SmLimit,
            ("WARP_SZ", _) => Start::Constant(32),
            _ => return None,
        },
    )
}

fn constant(word: &str, negative: bool, of: Type) -> Option<u64> {
    if let Some(value) = integer(word) {
        return (of.kind != Kind::Float).then_some(if negative {
            value.wrapping_neg()
        } else {
            value
        });
    }
    if !matches!(of.kind, Kind::Float | Kind::Bits) || of.bits < 32 {
        return None;
    }
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let bits = match word.split_at_checked(2)? {
        ("0f" | "0F", digits) if digits.len() == 8 && of.bits == 32 => hex(digits)?,
        ("0f" | "0F", digits) if digits.len() == 8 => of.encode(Type::F32.float(hex(digits)?)),
        ("0d" | "0D", digits) if digits.len() == 16 => of.encode(f64::from_bits(hex(digits)?)),
        _ => of.encode(word.parse().ok()?),
    };
    Some(bits ^ u64::from(negative) << (of.bits - 1))
}
