//! The grammar of a module: directives, kernels and statements.

use super::decode::decode;
use super::scope::{Operand, Scope};
use super::tokens::Tokens;
use super::{Instruction, Kernel, Module, Operation, Parameter, Parsed, Type};

/// An instruction as written. It is decoded once every label is known.
struct Statement<'a> {
    line: usize,
    guard: Option<(&'a str, bool)>,
    opcode: &'a str,
    operands: Vec<Operand<'a>>,
}

pub fn parse(text: &str) -> Parsed<Module> {
    let mut tokens = Tokens::new(text);
    module(&mut tokens).map_err(|error| format!("line {}: {error}", tokens.line))
}

fn module(tokens: &mut Tokens) -> Parsed<Module> {
    tokens.expect(".version")?;
    let version = tokens.word()?.split_once('.');
    let version = version.and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
    let version = version.ok_or("bad .version")?;
    tokens.expect(".target")?;
    let target = tokens
        .word()?
        .strip_prefix("sm_")
        .and_then(|number| number.parse().ok());
    let target = target.ok_or("unsupported .target")?;
    tokens.expect(".address_size")?;
    tokens.expect("64")?;

    let mut kernels: Vec<Kernel> = Vec::new();
    while !tokens.peek().is_empty() {
        tokens.accept(".visible");
        match tokens.take()? {
            ".entry" => {
                let kernel = kernel(tokens)?;
                if kernels.iter().any(|other| other.name == kernel.name) {
                    return Err(format!("'{}' is defined twice", kernel.name));
                }
                kernels.push(kernel);
            }
            // The compiler keeps variables that no kernel uses. A use of one is refused.
            ".global" | ".const" | ".pragma" => tokens.skip_statement()?,
            other => return Err(format!("unsupported directive '{other}'")),
        }
    }
    Ok(Module {
        version,
        target,
        kernels,
    })
}

fn kernel(tokens: &mut Tokens) -> Parsed<Kernel> {
    let name = tokens.word()?.to_owned();
    let mut scope = Scope::default();
    if tokens.accept("(") && !tokens.accept(")") {
        scope.parameters = tokens.list(parameter)?;
        tokens.expect(")")?;
    }
    let mut max_threads = u32::MAX;
    while !tokens.accept("{") {
        match tokens.take()? {
            ".maxntid" => {
                let sizes = tokens.list(Tokens::integer)?.into_iter();
                max_threads = sizes.fold(1, |all: u32, size| all.saturating_mul(size as u32));
            }
            ".minnctapersm" | ".maxnreg" => _ = tokens.integer()?,
            other => return Err(format!("unsupported directive '{other}'")),
        }
    }

    let statements = body(tokens, &mut scope)?;
    let mut instructions = Vec::new();
    for statement in &statements {
        instructions.push(instruction(statement, &mut scope).map_err(|error| {
            tokens.line = statement.line;
            format!("{}: {error}", statement.opcode)
        })?);
    }
    instructions.push(Instruction {
        guard: None,
        operation: Operation::Exit,
    });
    Ok(Kernel {
        name,
        parameters: scope.parameters,
        max_threads,
        rows: scope.rows,
        instructions,
    })
}

fn instruction(statement: &Statement, scope: &mut Scope) -> Parsed<Instruction> {
    let guard = match statement.guard {
        Some((name, value)) => Some((scope.declared(name, Type::PREDICATE)?, value)),
        None => None,
    };
    let operation = decode(statement.opcode, &statement.operands, scope)?;
    Ok(Instruction { guard, operation })
}

fn declared_type(tokens: &mut Tokens) -> Parsed<Type> {
    let word = tokens.word()?;
    let known = word.strip_prefix('.').and_then(Type::named);
    known.ok_or_else(|| format!("unsupported type '{word}'"))
}

fn parameter(tokens: &mut Tokens) -> Parsed<Parameter> {
    tokens.expect(".param")?;
    if tokens.accept(".align") {
        tokens.integer()?;
    }
    let mut bytes = declared_type(tokens)?.bytes();
    let name = tokens.word()?.to_owned();
    if tokens.accept("[") {
        bytes = bytes.saturating_mul(tokens.integer()? as usize);
        tokens.expect("]")?;
    }
    Ok(Parameter { name, bytes })
}

fn body<'a>(tokens: &mut Tokens<'a>, scope: &mut Scope) -> Parsed<Vec<Statement<'a>>> {
    let mut statements = Vec::new();
    let mut depth = 1;
    while depth > 0 {
        match tokens.take()? {
            "{" => depth += 1,
            "}" => depth -= 1,
            ".pragma" => tokens.skip_statement()?,
            ".reg" => registers(tokens, scope)?,
            "@" => {
                let value = !tokens.accept("!");
                let guard = Some((tokens.word()?, value));
                let opcode = tokens.word()?;
                statements.push(statement(tokens, guard, opcode)?);
            }
            other if other.starts_with('.') => {
                return Err(format!("unsupported directive '{other}'"));
            }
            label if tokens.accept(":") => scope.define_label(label, statements.len())?,
            opcode => statements.push(statement(tokens, None, opcode)?),
        }
    }
    Ok(statements)
}

fn registers(tokens: &mut Tokens, scope: &mut Scope) -> Parsed<()> {
    let of = declared_type(tokens)?;
    tokens.list(|tokens| {
        let name = tokens.word()?;
        if !tokens.accept("<") {
            return scope.declare(name.to_owned(), of);
        }
        for index in 0..tokens.integer()? {
            scope.declare(format!("{name}{index}"), of)?;
        }
        tokens.expect(">")
    })?;
    tokens.expect(";")
}

fn statement<'a>(
    tokens: &mut Tokens<'a>,
    guard: Option<(&'a str, bool)>,
    opcode: &'a str,
) -> Parsed<Statement<'a>> {
    let line = tokens.line;
    let operands = if tokens.peek() == ";" {
        Vec::new()
    } else {
        tokens.list(operand)?
    };
    tokens.expect(";")?;
    Ok(Statement {
        line,
        guard,
        opcode,
        operands,
    })
}

fn operand<'a>(tokens: &mut Tokens<'a>) -> Parsed<Operand<'a>> {
    if tokens.accept("{") {
        let elements = tokens.list(scalar)?;
        tokens.expect("}")?;
        Ok(Operand::Vector(elements))
    } else if tokens.accept("[") {
        let base = tokens.word()?;
        let offset = if tokens.accept("+") {
            tokens.integer()?
        } else {
            0
        };
        tokens.expect("]")?;
        Ok(Operand::Address { base, offset })
    } else {
        scalar(tokens)
    }
}

fn scalar<'a>(tokens: &mut Tokens<'a>) -> Parsed<Operand<'a>> {
    let negative = tokens.accept("-");
    let word = tokens.word()?;
    if negative || word.starts_with(|first: char| first.is_ascii_digit()) {
        Ok(Operand::Number { word, negative })
    } else {
        Ok(Operand::Name(word))
    }
}
