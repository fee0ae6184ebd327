//! One warp: its lanes run together, part at branches, and join again.

use super::{Hardware, Lanes, Launch, each_lane};
use crate::code::{Answer, ILLEGAL_INSTRUCTION, require};
use crate::ptx::{Instruction, LANES, Operation, Register, Row, Tensor, Unit};
use crate::random::draw;
use crate::{Fault, Gpu};

/// A faulty unit gets one result in this many wrong.
const FAULT_PERIOD: u64 = 7;
/// How many instructions a `wmma.mma` counts as.
const MULTIPLY_COST: u64 = 8;

/// The faults of the SM that a warp runs on.
#[derive(Clone, Copy, Default)]
pub struct Defects {
    /// For a faulty unit, how many results it has given this warp.
    float: Option<u64>,
    integer: Option<u64>,
    pub tensor: bool,
    pub lane: usize,
}

impl Defects {
    pub fn of(gpu: &Gpu, sm: u32, seed: u64) -> Self {
        let has =
            |fault: fn(Option<u32>) -> Fault| gpu.has(&fault(None)) || gpu.has(&fault(Some(sm)));
        Self {
            float: has(|sm| Fault::WrongFloat { sm }).then_some(0),
            integer: has(|sm| Fault::WrongInteger { sm }).then_some(0),
            tensor: has(|sm| Fault::WrongTensor { sm }),
            lane: draw(seed, 0) as usize % LANES,
        }
    }

    fn spoil(&mut self, unit: Unit, result: &mut Row) {
        let count = match unit {
            Unit::FloatFma => &mut self.float,
            Unit::IntegerMultiplier => &mut self.integer,
            Unit::Other => return,
        };
        if let Some(count) = count {
            *count += 1;
            result[self.lane] ^= u64::from(*count % FAULT_PERIOD == 0);
        }
    }
}

/// The lanes that are at one instruction.
#[derive(Clone, Copy)]
struct Path {
    next: usize,
    lanes: Lanes,
}

pub struct Warp<'a> {
    launch: &'a Launch,
    pub hardware: Hardware<'a>,
    pub rows: Vec<Row>,
    pub defects: Defects,
    /// Thread-instructions, over all runs.
    pub executed: u64,
    /// The paths other than the one that is running.
    waiting: Vec<Path>,
}

impl<'a> Warp<'a> {
    pub fn new(launch: &'a Launch, hardware: Hardware<'a>, rows: Vec<Row>) -> Self {
        Self {
            launch,
            hardware,
            rows,
            defects: Defects::default(),
            executed: 0,
            waiting: Vec::new(),
        }
    }

    pub fn run(&mut self, lanes: Lanes, defects: Defects) -> Answer {
        let instructions = &self.launch.kernel.instructions;
        self.defects = defects;
        let mut result = [0; LANES];
        let mut path = Path { next: 0, lanes };
        loop {
            if path.lanes == 0 || !self.waiting.is_empty() {
                self.suspend(path);
                match self.resume() {
                    Some(next) => path = next,
                    None => return require(self.waiting.is_empty(), ILLEGAL_INSTRUCTION),
                }
            }
            let instruction = &instructions[path.next];
            let active = path.lanes & self.enabled(instruction);
            self.executed += u64::from(path.lanes.count_ones());
            path.next += 1;
            match instruction.operation {
                _ if active == 0 => {}
                Operation::Branch(target) if active == path.lanes => path.next = target,
                Operation::Branch(target) => {
                    self.suspend(Path {
                        next: target,
                        lanes: active,
                    });
                    path.lanes &= !active;
                }
                Operation::Exit => path.lanes &= !active,
                ref operation => self.execute(operation, active, &mut result)?,
            }
        }
    }

    fn suspend(&mut self, path: Path) {
        match self
            .waiting
            .iter_mut()
            .find(|other| other.next == path.next)
        {
            Some(other) => other.lanes |= path.lanes,
            None if path.lanes != 0 => self.waiting.push(path),
            None => {}
        }
    }

    /// The path that is furthest behind goes first, so that it catches up with the others.
    /// One that needs the whole warp waits for it, wherever the rest are.
    fn resume(&mut self) -> Option<Path> {
        let instructions = &self.launch.kernel.instructions;
        let can_run = |path: &Path| {
            path.lanes == Lanes::MAX
                || !matches!(instructions[path.next].operation, Operation::Tensor(_))
        };
        let ready = self
            .waiting
            .iter()
            .enumerate()
            .filter(|(_, path)| can_run(path));
        let (index, _) = ready.min_by_key(|(_, path)| path.next)?;
        Some(self.waiting.swap_remove(index))
    }

    fn enabled(&self, instruction: &Instruction) -> Lanes {
        let Some((predicate, wanted)) = instruction.guard else {
            return Lanes::MAX;
        };
        let row = &self.rows[predicate];
        let set = (0..LANES).fold(0, |set, lane| set | (row[lane] as Lanes & 1) << lane);
        if wanted { set } else { !set }
    }

    /// `result` is scratch space, which costs too much to clear for each instruction.
    fn execute(&mut self, operation: &Operation, lanes: Lanes, result: &mut Row) -> Answer {
        match *operation {
            Operation::Compute {
                to,
                from: [a, b, c],
                ref function,
                unit,
            } => {
                function(&self.rows[a], &self.rows[b], &self.rows[c], result);
                self.defects.spoil(unit, result);
                self.set(to, lanes, result);
            }
            Operation::Split {
                to: [low, high],
                from,
                bits,
            } => {
                let whole = self.rows[from];
                self.set(low, lanes, &whole);
                self.set(high, lanes, &whole.map(|value| value >> bits));
            }
            Operation::Argument {
                to,
                parameter,
                offset,
                of,
            } => {
                let value = of.read(&self.launch.arguments[parameter][offset..]);
                self.set(to, lanes, &[value; LANES]);
            }
            Operation::Load {
                ref to,
                address,
                of,
            } => self.load(to, address, of, lanes)?,
            Operation::Store {
                ref from,
                address,
                of,
            } => self.store(from, address, of, lanes)?,
            Operation::Atomic {
                to,
                address,
                operands,
                ref function,
                of,
            } => {
                let old = self.update(address, operands, function, of, lanes)?;
                if let Some(to) = to {
                    self.set(to, lanes, &old);
                }
            }
            Operation::Tensor(ref tensor) => {
                require(lanes == Lanes::MAX, ILLEGAL_INSTRUCTION)?;
                match tensor {
                    Tensor::Load(tile) => self.load_tile(tile)?,
                    Tensor::Store(tile) => self.store_tile(tile)?,
                    Tensor::Multiply { to, a, b, c } => {
                        self.multiply(to, a, b, c);
                        self.executed += (MULTIPLY_COST - 1) * LANES as u64;
                    }
                }
            }
            Operation::Branch(_) | Operation::Exit => {
                unreachable!("`run` follows the control flow")
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn set(&mut self, register: Register, lanes: Lanes, values: &Row) {
        let row = &mut self.rows[register];
        if lanes == Lanes::MAX {
            *row = *values;
        } else {
            each_lane(lanes).for_each(|lane| row[lane] = values[lane]);
        }
    }
}
