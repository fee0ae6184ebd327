//! Runs a kernel: block after block, and in each block warp after warp.

mod access;
mod tensor;
mod warp;

use std::array;
use std::sync::Arc;

use crate::code::{Answer, NEVER, require};
use crate::memory::Memory;
use crate::ptx::{Kernel, LANES, Start};
use crate::random::{draw, shuffle};
use crate::{Fault, Gpu};
use warp::{Defects, Warp};

pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// The bytes of each parameter.
    pub arguments: Vec<Vec<u8>>,
}

pub struct Hardware<'a> {
    pub gpu: &'a Gpu,
    pub device: usize,
    /// The other devices whose memory the kernel may reach.
    pub peers: &'a [usize],
    pub memory: &'a mut Memory,
    pub seed: u64,
}

/// A bit for each lane.
type Lanes = u32;

fn each_lane(lanes: Lanes) -> impl Iterator<Item = usize> {
    (0..LANES).filter(move |lane| lanes >> lane & 1 == 1)
}

/// Returns the number of thread-instructions. `order` seeds the order of the SMs.
pub fn run(launch: &Launch, hardware: Hardware, order: u64) -> Answer<u64> {
    let (gpu, seed) = (hardware.gpu, hardware.seed);
    let mut sms = gpu.sms.clone();
    sms.retain(|&sm| !gpu.has(&Fault::IdleSm { sm }));
    require(!sms.is_empty(), NEVER)?;

    let starts = &launch.kernel.rows;
    let rows = (0..).zip(starts).map(|(index, start)| {
        [match *start {
            Start::Constant(value) => value,
            Start::BlockSize(axis) => launch.block[axis].into(),
            Start::GridSize(axis) => launch.grid[axis].into(),
            Start::SmLimit => gpu.sms.iter().max().map_or(0, |&last| u64::from(last) + 1),
            _ => draw(order, index),
        }; LANES]
    });
    let is_special = |row: &usize| !matches!(starts[*row], Start::Undefined | Start::Constant(_));
    let specials: Vec<_> = (0..starts.len()).filter(is_special).collect();
    let threads = size(launch.block);
    let thread_ids: Vec<[_; 3]> = (0..threads)
        .step_by(LANES)
        .map(|first| {
            array::from_fn(|axis| {
                array::from_fn(|lane| coordinate(first + lane as u64, launch.block, axis))
            })
        })
        .collect();

    let mut warp = Warp::new(launch, hardware, rows.collect());
    for block in 0..size(launch.grid) {
        let turn = block as usize % sms.len();
        if turn == 0 {
            shuffle(&mut sms, draw(order, block));
        }
        let sm = sms[turn];
        let defects = Defects::of(gpu, sm, seed);
        for (index, ids) in (0..).zip(&thread_ids) {
            for &row in &specials {
                warp.rows[row] = match starts[row] {
                    Start::Thread(axis) => ids[axis],
                    Start::Block(axis) => [coordinate(block, launch.grid, axis); LANES],
                    Start::Lane => array::from_fn(|lane| lane as u64),
                    Start::Warp => [index; LANES],
                    Start::Sm => [sm.into(); LANES],
                    _ => continue,
                };
            }
            let absent = ((index + 1) * LANES as u64).saturating_sub(threads);
            warp.run(Lanes::MAX >> absent, defects)?;
        }
    }
    Ok(warp.executed)
}

fn size(shape: [u32; 3]) -> u64 {
    shape.map(u64::from).iter().product()
}

fn coordinate(index: u64, shape: [u32; 3], axis: usize) -> u64 {
    let below: u64 = shape[..axis].iter().map(|&size| u64::from(size)).product();
    index / below % u64::from(shape[axis])
}
