//! Each GPU's memory cells, and the one address space that maps them all and pinned host memory.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ptr;

use crate::code::{Answer, OUT_OF_MEMORY};
use crate::random::draw;
use crate::{Fault, Gpu};

const PAGE: u64 = 64 << 10;
const ALIGNMENT: u64 = 256;
/// Far from where Linux maps a process's own memory.
const FIRST_ADDRESS: u64 = 0x0200_0000_0000;
/// Left between allocations, so that an overrun lands in none.
const GAP: u64 = 1 << 32;

/// One GPU's memory, by physical address. A page exists once it is touched.
struct Cells {
    pages: Vec<Option<Box<[u8]>>>,
    seed: u64,
    /// What other processes leave.
    usable: u64,
    stuck_bits: Vec<(u64, u8, bool)>,
    stuck_lines: u64,
}

impl Cells {
    fn new(gpu: &Gpu, seed: u64) -> Self {
        let mut cells = Self {
            pages: vec![None; gpu.memory_bytes.div_ceil(PAGE) as usize],
            seed,
            usable: gpu.memory_bytes.saturating_sub(gpu.used_bytes) / ALIGNMENT * ALIGNMENT,
            stuck_bits: Vec::new(),
            stuck_lines: 0,
        };
        for fault in &gpu.faults {
            match *fault {
                Fault::StuckBit {
                    address,
                    bit,
                    value,
                } => {
                    cells
                        .stuck_bits
                        .push((address + u64::from(bit / 8), bit % 8, value));
                }
                Fault::AliasedAddress { line } => cells.stuck_lines |= 1 << line,
                _ => {}
            }
        }
        cells
    }

    /// The adjacent cells that `address` reaches, `limit` at most.
    fn run(&mut self, address: u64, limit: usize) -> &mut [u8] {
        let span = 1 << (self.stuck_lines | PAGE).trailing_zeros();
        let length = limit.min((span - (address & (span - 1))) as usize);
        let cell = address & !self.stuck_lines;
        let page = self.pages[(cell / PAGE) as usize].get_or_insert_with(|| {
            let mut page = vec![0; PAGE as usize];
            fill_with_garbage(&mut page, self.seed, cell / PAGE * PAGE);
            page.into()
        });
        let run = &mut page[(cell % PAGE) as usize..][..length];
        // Every read comes this way, so a write to a stuck bit is undone before anyone sees it.
        for &(stuck, bit, value) in &self.stuck_bits {
            if let Some(byte) = run.get_mut(stuck.wrapping_sub(cell) as usize) {
                *byte = *byte & !(1 << bit) | u8::from(value) << bit;
            }
        }
        run
    }

    /// Keeps what an earlier allocation held from passing for a new result.
    fn forget(&mut self, mut start: u64, end: u64) {
        while start < end {
            let length = (end - start).min(PAGE - start % PAGE);
            if let Some(page) = &mut self.pages[(start / PAGE) as usize] {
                let cells = &mut page[(start % PAGE) as usize..][..length as usize];
                fill_with_garbage(cells, self.seed, start);
            }
            start += length;
        }
    }
}

fn fill_with_garbage(bytes: &mut [u8], seed: u64, address: u64) {
    for (index, word) in (address / 8..).zip(bytes.as_chunks_mut().0) {
        *word = draw(seed, index).to_le_bytes();
    }
}

#[derive(Clone, Copy)]
pub struct Allocation {
    pub start: u64,
    bytes: u64,
    /// The device whose context owns it.
    pub device: usize,
    /// `None` for pinned host memory.
    physical: Option<u64>,
}

impl Allocation {
    pub fn is_on_host(&self) -> bool {
        self.physical.is_none()
    }

    pub fn holds(&self, address: u64, bytes: usize) -> bool {
        let offset = address.wrapping_sub(self.start);
        offset < self.bytes && bytes as u64 <= self.bytes - offset
    }
}

pub struct Memory {
    cells: Vec<Cells>,
    allocations: BTreeMap<u64, Allocation>,
    next_address: u64,
}

impl Memory {
    pub fn new(gpus: &[Gpu], seed: u64) -> Self {
        let cells = |(index, gpu)| Cells::new(gpu, draw(seed, index));
        Self {
            cells: (0..).zip(gpus).map(cells).collect(),
            allocations: BTreeMap::new(),
            next_address: FIRST_ADDRESS,
        }
    }

    /// The physical start and size of each of the device's allocations.
    fn taken(&self, device: usize) -> impl Iterator<Item = (u64, u64)> {
        let owned = self
            .allocations
            .values()
            .filter(move |one| one.device == device);
        owned.filter_map(|one| Some((one.physical?, one.bytes.next_multiple_of(ALIGNMENT))))
    }

    pub fn free_bytes(&self, device: usize) -> u64 {
        self.cells[device].usable - self.taken(device).map(|(_, size)| size).sum::<u64>()
    }

    pub fn allocate(&mut self, device: usize, bytes: u64) -> Answer<u64> {
        let size = bytes
            .checked_next_multiple_of(ALIGNMENT)
            .ok_or(OUT_OF_MEMORY)?;
        let mut taken: Vec<_> = self.taken(device).collect();
        taken.push((self.cells[device].usable, 0));
        taken.sort_unstable();
        let mut physical = 0;
        for (next, next_size) in taken {
            if next - physical >= size {
                self.cells[device].forget(physical, physical + size);
                // Aligned no better than the driver promises, and never used again.
                let start = self.next_address + ALIGNMENT;
                self.next_address += size.next_multiple_of(GAP) + GAP;
                let physical = Some(physical);
                self.allocations.insert(
                    start,
                    Allocation {
                        start,
                        bytes,
                        device,
                        physical,
                    },
                );
                return Ok(start);
            }
            physical = next + next_size;
        }
        Err(OUT_OF_MEMORY)
    }

    pub fn allocate_on_host(&mut self, device: usize, bytes: u64) -> Answer<u64> {
        let layout = host_layout(bytes).ok_or(OUT_OF_MEMORY)?;
        // SAFETY: the layout is not empty.
        let pointer = unsafe { alloc::alloc(layout) };
        if pointer.is_null() {
            return Err(OUT_OF_MEMORY);
        }
        // SAFETY: these bytes have just been allocated.
        unsafe { pointer.write_bytes(0xa5, layout.size()) };
        let start = pointer as u64;
        self.allocations.insert(
            start,
            Allocation {
                start,
                bytes,
                device,
                physical: None,
            },
        );
        Ok(start)
    }

    pub fn free(&mut self, start: u64) {
        let on_host = self
            .allocations
            .remove(&start)
            .filter(Allocation::is_on_host);
        if let Some(layout) = on_host.and_then(|freed| host_layout(freed.bytes)) {
            // SAFETY: `allocate_on_host` made it with this layout, and it has just left the map.
            unsafe { alloc::dealloc(start as *mut u8, layout) };
        }
    }

    pub fn free_all(&mut self, device: usize) {
        let owned = self.allocations.values().filter(|one| one.device == device);
        for start in owned.map(|one| one.start).collect::<Vec<_>>() {
            self.free(start);
        }
    }

    /// The allocation that holds all of these bytes.
    pub fn find(&self, address: u64, bytes: usize) -> Option<Allocation> {
        let (_, below) = self.allocations.range(..=address).next_back()?;
        below.holds(address, bytes).then_some(*below)
    }

    /// Returns `None` unless one allocation holds all of the bytes.
    pub fn read(&mut self, address: u64, bytes: &mut [u8]) -> Option<()> {
        self.visit(address, bytes.len(), |offset, run| {
            bytes[offset..][..run.len()].copy_from_slice(run);
        })
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Option<()> {
        self.visit(address, bytes.len(), |offset, run| {
            run.copy_from_slice(&bytes[offset..][..run.len()]);
        })
    }

    pub fn fill(&mut self, address: u64, bytes: usize, value: u8) -> Option<()> {
        self.visit(address, bytes, |_, run| run.fill(value))
    }

    fn visit(
        &mut self,
        address: u64,
        bytes: usize,
        mut each: impl FnMut(usize, &mut [u8]),
    ) -> Option<()> {
        let allocation = self.find(address, bytes)?;
        let Some(physical) = allocation.physical else {
            // SAFETY: the bytes lie in a live host allocation, which only the caller
            // shares, and the caller is waiting for the driver.
            each(0, unsafe {
                &mut *ptr::slice_from_raw_parts_mut(address as *mut u8, bytes)
            });
            return Some(());
        };
        let first = physical + (address - allocation.start);
        let mut done = 0;
        while done < bytes {
            let run = self.cells[allocation.device].run(first + done as u64, bytes - done);
            each(done, run);
            done += run.len();
        }
        Some(())
    }
}

fn host_layout(bytes: u64) -> Option<Layout> {
    Layout::from_size_align(bytes.max(1) as usize, ALIGNMENT as usize).ok()
}
