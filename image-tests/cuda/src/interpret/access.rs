//! A warp's loads, stores and atomics.

use std::array;

use super::warp::Warp;
use super::{Lanes, each_lane};
use crate::code::{Answer, ILLEGAL_ADDRESS, MISALIGNED_ADDRESS, require};
use crate::ptx::{Address, Function, LANES, Register, Row, Type};

/// The most bytes that a lane moves at once.
const WIDEST: usize = 16;

impl Warp<'_> {
    fn check(&self, address: u64, alignment: usize) -> Answer {
        require(address & (alignment as u64 - 1) == 0, MISALIGNED_ADDRESS)?;
        let hardware = &self.hardware;
        let found = hardware.memory.find(address, 1).ok_or(ILLEGAL_ADDRESS)?;
        let is_mapped = found.device == hardware.device
            || found.is_on_host()
            || hardware.peers.contains(&found.device);
        require(is_mapped, ILLEGAL_ADDRESS)
    }

    pub fn read(&mut self, address: u64, alignment: usize, bytes: &mut [u8]) -> Answer {
        self.check(address, alignment)?;
        self.hardware
            .memory
            .read(address, bytes)
            .ok_or(ILLEGAL_ADDRESS)
    }

    pub fn write(&mut self, address: u64, alignment: usize, bytes: &[u8]) -> Answer {
        self.check(address, alignment)?;
        self.hardware
            .memory
            .write(address, bytes)
            .ok_or(ILLEGAL_ADDRESS)
    }

    fn addresses(&self, address: Address) -> Row {
        self.rows[address.base].map(|base| base.wrapping_add(address.offset))
    }

    pub fn load(&mut self, to: &[Register], address: Address, of: Type, lanes: Lanes) -> Answer {
        let (addresses, width) = (self.addresses(address), to.len() * of.bytes());
        let mut bytes = [0; LANES * WIDEST];
        if are_adjacent(&addresses, width, lanes) {
            self.read(addresses[0], width, &mut bytes[..LANES * width])?;
        } else {
            for lane in each_lane(lanes) {
                self.read(addresses[lane], width, &mut bytes[lane * width..][..width])?;
            }
        }
        for (index, &register) in to.iter().enumerate() {
            let values =
                array::from_fn(|lane| of.read(&bytes[lane * width + index * of.bytes()..]));
            self.set(register, lanes, &values);
        }
        Ok(())
    }

    pub fn store(&mut self, from: &[Register], address: Address, of: Type, lanes: Lanes) -> Answer {
        let (addresses, width) = (self.addresses(address), from.len() * of.bytes());
        // Each value is written as eight bytes, and the next one covers the excess.
        let mut bytes = [0; LANES * WIDEST + 8];
        for lane in 0..LANES {
            for (index, &register) in from.iter().enumerate() {
                let place = &mut bytes[lane * width + index * of.bytes()..][..8];
                place.copy_from_slice(&self.rows[register][lane].to_le_bytes());
            }
        }
        if are_adjacent(&addresses, width, lanes) {
            return self.write(addresses[0], width, &bytes[..LANES * width]);
        }
        each_lane(lanes).try_for_each(|lane| {
            self.write(addresses[lane], width, &bytes[lane * width..][..width])
        })
    }

    /// Applies an atomic for one lane after another, and returns what each found.
    pub fn update(
        &mut self,
        address: Address,
        [b, c]: [Register; 2],
        function: &Function,
        of: Type,
        lanes: Lanes,
    ) -> Answer<Row> {
        let (addresses, width) = (self.addresses(address), of.bytes());
        let (mut old, mut new) = ([0; LANES], [0; LANES]);
        for lane in each_lane(lanes) {
            let mut bytes = [0; 8];
            self.read(addresses[lane], width, &mut bytes[..width])?;
            old[lane] = of.read(&bytes);
            function(&old, &self.rows[b], &self.rows[c], &mut new);
            self.write(addresses[lane], width, &new[lane].to_le_bytes()[..width])?;
        }
        Ok(old)
    }
}

/// Whether the whole warp covers one range, which one access can serve.
fn are_adjacent(addresses: &Row, width: usize, lanes: Lanes) -> bool {
    lanes == Lanes::MAX
        && addresses
            .windows(2)
            .all(|pair| pair[1].wrapping_sub(pair[0]) == width as u64)
}
