//! PTX, from text to the instructions that the interpreter runs.

mod compute;
mod decode;
mod parse;
mod scope;
mod tokens;
mod types;

pub use parse::parse;
pub use types::{Type, half_to_float};

pub const LANES: usize = 32;

/// One register, in each lane of a warp. The bits above a value's width mean
/// nothing, so whatever depends on them extends the value first.
pub type Row = [u64; LANES];

/// The index of a row. Constants and special registers have rows too.
pub type Register = usize;

/// Computes a row from three. An instruction with fewer operands ignores the rest.
pub type Function = Box<dyn Fn(&Row, &Row, &Row, &mut Row) + Send + Sync>;

/// An error is a line for the log.
type Parsed<T> = Result<T, String>;

pub struct Module {
    pub version: (u32, u32),
    /// 70 for `sm_70`.
    pub target: u32,
    pub kernels: Vec<Kernel>,
}

pub struct Kernel {
    pub name: String,
    pub parameters: Vec<Parameter>,
    pub max_threads: u32,
    /// What each row holds when a warp starts.
    pub rows: Vec<Start>,
    /// The last one is always an exit.
    pub instructions: Vec<Instruction>,
}

pub struct Parameter {
    pub name: String,
    pub bytes: usize,
}

/// A number in a variant is an axis, unless it is a constant.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    Undefined,
    Constant(u64),
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Lane,
    Warp,
    Sm,
    SmLimit,
}

pub struct Instruction {
    /// A predicate, and the value that lets a lane act.
    pub guard: Option<(Register, bool)>,
    pub operation: Operation,
}

pub enum Operation {
    Compute {
        to: Register,
        from: [Register; 3],
        function: Function,
        unit: Unit,
    },
    Split {
        to: [Register; 2],
        from: Register,
        bits: u32,
    },
    Argument {
        to: Register,
        parameter: usize,
        offset: usize,
        of: Type,
    },
    Load {
        to: Vec<Register>,
        address: Address,
        of: Type,
    },
    Store {
        from: Vec<Register>,
        address: Address,
        of: Type,
    },
    /// `function` gets the old value and the operands.
    Atomic {
        to: Option<Register>,
        address: Address,
        operands: [Register; 2],
        function: Function,
        of: Type,
    },
    Branch(usize),
    Exit,
    Tensor(Tensor),
}

/// The hardware that computes a result, as far as faults tell it apart.
#[derive(Clone, Copy)]
pub enum Unit {
    FloatFma,
    IntegerMultiplier,
    Other,
}

#[derive(Clone, Copy)]
pub struct Address {
    pub base: Register,
    pub offset: u64,
}

/// A warp's registers for one 16 by 16 matrix.
pub type Fragment = [Register; 8];

#[derive(Clone, Copy, PartialEq)]
pub enum Matrix {
    A,
    B,
    Accumulator,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Rows,
    Columns,
}

/// A matrix in memory, and the fragment that it comes from or goes to.
pub struct Tile {
    pub matrix: Matrix,
    pub layout: Layout,
    pub fragment: Fragment,
    pub address: Address,
    pub stride: Register,
}

pub enum Tensor {
    Load(Tile),
    Store(Tile),
    Multiply {
        to: Fragment,
        a: (Fragment, Layout),
        b: (Fragment, Layout),
        c: Fragment,
    },
}
