//! Nearly all of a GPU's memory, written and read back, and again with every bit turned over.

use super::rate;
use crate::health::prove::trial::{Score, Stop, Test, Wrong};
use crate::host::devices::cuda::{self, Buffer, Context, Kernels, TILE_BYTES, code};

/// The kernels count within one in 32 bits.
const PIECE_BYTES: usize = 1 << 30;
/// Left to the driver, which needs some to launch a kernel.
const SPARE_BYTES: usize = 256 << 20;

/// As in `prove.cu`.
struct Tally {
    tiles: u64,
    wrong_words: u64,
    first_wrong_word: u64,
    wrong_bits: u64,
}

struct Memory<'a> {
    kernels: &'a Kernels<'a>,
    tally: Buffer<'a>,
    /// Each with the number of its first word.
    pieces: Vec<(u64, Buffer<'a>)>,
}

pub fn test(kernels: &Kernels, seed: u32) -> Result<Score, Stop> {
    let context = kernels.context;
    let mut memory = Memory {
        kernels,
        tally: context.allocate(size_of::<Tally>())?,
        pieces: vec![(0, context.allocate(TILE_BYTES)?)],
    };
    let mut score = Score {
        test: Test::Memory,
        wrong: None,
        covered: 0,
        rounds: 1,
        missed_sms: 0,
        rates: Vec::new(),
    };
    // A verifier that finds nothing proves nothing, so it is first shown a tile that is all wrong.
    memory.fill(0)?;
    let (planted, _) = memory.verify(!0)?;
    if planted.wrong_words != TILE_BYTES as u64 / 8 {
        score.wrong = Some(Wrong {
            is_total: true,
            detail: "the memory test missed errors that were planted for it".into(),
        });
        return Ok(score);
    }

    memory.pieces.clear();
    memory.pieces = take_all(context)?;
    score.covered = memory.pieces.iter().map(|(_, it)| it.bytes as u64).sum();
    let mask = super::answers::pattern(seed.into(), 0).rotate_left(32);
    let mut seconds = 0.0;
    for mask in [mask, !mask] {
        // All is written before any is read, or a write to the wrong address would hide.
        seconds += memory.fill(mask)?;
        let (tally, reading) = memory.verify(mask)?;
        seconds += reading;
        score.wrong = tally.wrong(score.covered);
        if score.wrong.is_some() {
            return Ok(score);
        }
    }
    score.rates.push(rate(4.0 * score.covered as f64, seconds));
    Ok(score)
}

/// Free memory need not be in one piece, and another process may take some meanwhile.
fn take_all(context: &Context) -> Result<Vec<(u64, Buffer<'_>)>, cuda::Error> {
    let (free, _) = context.memory()?;
    let wanted = free - SPARE_BYTES.min(free / 16);
    let (mut pieces, mut taken, mut largest) = (Vec::new(), 0, PIECE_BYTES.min(wanted));
    let smallest = (largest / 16).max(TILE_BYTES);
    while wanted - taken >= TILE_BYTES && largest >= smallest {
        let bytes = largest.min(wanted - taken) / TILE_BYTES * TILE_BYTES;
        match context.allocate(bytes) {
            Ok(piece) => {
                pieces.push((taken as u64 / 8, piece));
                taken += bytes;
            }
            Err(error) if error.code() == Some(code::OUT_OF_MEMORY) => largest = bytes / 2,
            Err(error) => return Err(error),
        }
    }
    if taken == 0 || taken < wanted / 2 {
        return Err(cuda::Error::Nonsense(format!(
            "CUDA gave only {} of the {} MiB that it said were free",
            taken >> 20,
            free >> 20
        )));
    }
    Ok(pieces)
}

impl Memory<'_> {
    fn fill(&self, mask: u64) -> Result<f64, cuda::Error> {
        let fill = |(first, piece): &(u64, Buffer)| self.kernels.fill(piece, *first, mask);
        self.kernels
            .context
            .time(|| self.pieces.iter().try_for_each(fill))
    }

    fn verify(&self, mask: u64) -> Result<(Tally, f64), cuda::Error> {
        let verify =
            |(first, piece): &(u64, Buffer)| self.kernels.verify(piece, *first, mask, &self.tally);
        let mut words = [0, 0, u64::MAX, 0];
        self.tally.write(&words)?;
        let seconds = self
            .kernels
            .context
            .time(|| self.pieces.iter().try_for_each(verify))?;
        self.tally.read_into(&mut words)?;
        let [tiles, wrong_words, first_wrong_word, wrong_bits] = words;
        let tally = Tally {
            tiles,
            wrong_words,
            first_wrong_word,
            wrong_bits,
        };
        Ok((tally, seconds))
    }
}

impl Tally {
    fn wrong(&self, bytes: u64) -> Option<Wrong> {
        let (words, tiles) = (bytes / 8, bytes / TILE_BYTES as u64);
        if self.tiles != tiles {
            return Some(Wrong {
                is_total: true,
                detail: format!(
                    "the memory test counted {} of its {tiles} parts",
                    self.tiles
                ),
            });
        }
        (self.wrong_words > 0).then(|| Wrong {
            is_total: self.wrong_words >= words,
            detail: format!(
                "{} of {words} words of memory read back wrong, from byte {:#x} of the test on, in bits {:#x}",
                self.wrong_words,
                self.first_wrong_word.wrapping_mul(8),
                self.wrong_bits
            ),
        })
    }
}
