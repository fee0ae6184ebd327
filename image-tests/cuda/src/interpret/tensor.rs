//! `wmma` on 16 by 16 matrices, from f16 into f32.
//!
//! The manual leaves open which lane holds which element. Here they are
//! scattered, differently for each matrix, so a kernel that assumes an order fails.

use super::warp::Warp;
use crate::code::{Answer, ILLEGAL_INSTRUCTION, require};
use crate::ptx::{Fragment, LANES, Layout, Matrix, Tile, half_to_float};

const SIDE: usize = 16;
const ELEMENTS: usize = SIDE * SIDE;
/// Each row or column in memory must be aligned to the size of a lane's fragment.
const ALIGNMENT: usize = 32;

/// The element in a slot. Slots count through the lanes, then through the
/// halves of a register if it has them, then through the registers.
///
/// A and B keep the order that they had in memory, which `mma` must be told.
/// Their last four registers repeat the first four. The accumulator is by rows.
fn element(matrix: Matrix, slot: usize) -> usize {
    let odd = match matrix {
        Matrix::A => 77,
        Matrix::B => 163,
        Matrix::Accumulator => 45,
    };
    (slot * odd + 29) % ELEMENTS
}

/// Converts between an index by rows and an index in this layout.
fn arrange(index: usize, layout: Layout) -> usize {
    match layout {
        Layout::Rows => index,
        Layout::Columns => index % SIDE * SIDE + index / SIDE,
    }
}

impl Warp<'_> {
    /// Where each row or column starts. Every lane must name the same matrix.
    fn lines(&self, tile: &Tile, element_bytes: usize) -> Answer<[u64; SIDE]> {
        let (bases, strides) = (
            self.rows[tile.address.base],
            self.rows[tile.stride].map(|stride| stride as u32),
        );
        require(
            bases == [bases[0]; LANES] && strides == [strides[0]; LANES],
            ILLEGAL_INSTRUCTION,
        )?;
        let first = bases[0].wrapping_add(tile.address.offset);
        let step = u64::from(strides[0]) * element_bytes as u64;
        Ok(std::array::from_fn(|line| {
            first.wrapping_add(line as u64 * step)
        }))
    }

    pub fn load_tile(&mut self, tile: &Tile) -> Answer {
        let size = if tile.matrix == Matrix::Accumulator {
            4
        } else {
            2
        };
        let mut bytes = [0; ELEMENTS * 4];
        for (address, line) in self
            .lines(tile, size)?
            .into_iter()
            .zip(bytes.chunks_mut(SIDE * size))
        {
            self.read(address, ALIGNMENT, line)?;
        }
        let half = |slot| {
            u64::from(u16::from_le_bytes(
                bytes.as_chunks().0[element(tile.matrix, slot)],
            ))
        };
        let float = |slot| {
            u32::from_le_bytes(
                bytes.as_chunks().0[arrange(element(tile.matrix, slot), tile.layout)],
            )
        };
        for (index, &register) in tile.fragment.iter().enumerate() {
            self.rows[register] = std::array::from_fn(|lane| match tile.matrix {
                Matrix::Accumulator => float(index * LANES + lane).into(),
                _ => half(2 * index * LANES + lane) | half((2 * index + 1) * LANES + lane) << 16,
            });
        }
        Ok(())
    }

    pub fn store_tile(&mut self, tile: &Tile) -> Answer {
        let sums = self.accumulator(&tile.fragment);
        for (line, address) in self.lines(tile, 4)?.into_iter().enumerate() {
            let values: [_; SIDE] = std::array::from_fn(|place| {
                sums[arrange(line * SIDE + place, tile.layout)].to_le_bytes()
            });
            self.write(address, ALIGNMENT, values.as_flattened())?;
        }
        Ok(())
    }

    pub fn multiply(
        &mut self,
        to: &Fragment,
        a: &(Fragment, Layout),
        b: &(Fragment, Layout),
        c: &Fragment,
    ) {
        let (a, b) = (self.factor(Matrix::A, a), self.factor(Matrix::B, b));
        let mut sums = self.accumulator(c);
        for (sums, a) in sums
            .as_chunks_mut::<SIDE>()
            .0
            .iter_mut()
            .zip(a.as_chunks::<SIDE>().0)
        {
            for (a, b) in a.iter().zip(b.as_chunks::<SIDE>().0) {
                *sums = std::array::from_fn(|column| sums[column] + a * b[column]);
            }
        }
        if self.defects.tensor {
            sums[element(Matrix::Accumulator, self.defects.lane)] += 1.0;
        }
        for (index, &register) in to.iter().enumerate() {
            let sum = |lane| sums[element(Matrix::Accumulator, index * LANES + lane)];
            self.rows[register] = std::array::from_fn(|lane| sum(lane).to_bits().into());
        }
    }

    /// By rows.
    #[inline(always)]
    fn factor(&self, matrix: Matrix, (fragment, layout): &(Fragment, Layout)) -> [f32; ELEMENTS] {
        let mut values = [0.0; ELEMENTS];
        for half in 0..ELEMENTS / LANES {
            let floats = self.rows[fragment[half / 2]]
                .map(|pair| half_to_float((pair >> (half % 2 * 16)) as u16));
            for (lane, value) in floats.into_iter().enumerate() {
                values[arrange(element(matrix, half * LANES + lane), *layout)] = value;
            }
        }
        values
    }

    /// By rows.
    fn accumulator(&self, fragment: &Fragment) -> [f32; ELEMENTS] {
        let mut values = [0.0; ELEMENTS];
        for (index, &register) in fragment.iter().enumerate() {
            for (lane, &bits) in self.rows[register].iter().enumerate() {
                values[element(Matrix::Accumulator, index * LANES + lane)] =
                    f32::from_bits(bits as u32);
            }
        }
        values
    }
}
