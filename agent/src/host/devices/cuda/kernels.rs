//! Launching the kernels of `agent/kernels/prove.cu`.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use super::calls::*;
use super::{Buffer, Context, Error, Result};

const PTX: &str = concat!(include_str!("../../../../kernels/prove.ptx"), "\0");
const LOG_BYTES: usize = 400;

const TILE_THREADS: u32 = 256;
/// What one block of `fill` or `verify` covers.
pub const TILE_BYTES: usize = TILE_THREADS as usize * 4 * 16;
pub const ARITHMETIC_THREADS: u32 = 256;
/// A warp for each of an SM's four groups of tensor cores.
pub const TENSOR_THREADS: u32 = 128;

/// Each call only starts its kernel.
pub struct Kernels<'a> {
    pub context: &'a Context,
    fill: CUfunction,
    verify: CUfunction,
    arithmetic: CUfunction,
    tensor: CUfunction,
}

impl<'a> Kernels<'a> {
    /// Has the driver compile them for this GPU.
    pub fn load(context: &'a Context) -> Result<Self> {
        let (driver, mut module, mut log) = (context.current()?, null_mut(), [0u8; LOG_BYTES]);
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast(), LOG_BYTES as *mut c_void];
        let (options, values) = (options.as_mut_ptr(), values.as_mut_ptr());
        // SAFETY: the text ends in a zero, there are two options, and the log has the size that is given.
        let mut loaded = unsafe {
            driver.cuModuleLoadDataEx(&mut module, PTX.as_ptr().cast(), 2, options, values)
        };
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
        if let Err(Error::Call { detail, .. }) = &mut loaded
            && let Some(line) = log.to_string_lossy().lines().next()
        {
            *detail += &format!(": {line}");
        }
        loaded?;
        let function = |name: &CStr| {
            let mut function = null_mut();
            // SAFETY: the module is never unloaded, and the result is written to a local.
            unsafe { driver.cuModuleGetFunction(&mut function, module, name.as_ptr()) }?;
            Ok(function)
        };
        Ok(Self {
            context,
            fill: function(c"fill")?,
            verify: function(c"verify")?,
            arithmetic: function(c"arithmetic")?,
            tensor: function(c"tensor")?,
        })
    }

    pub fn fill(&self, memory: &Buffer, first_word: u64, mask: u64) -> Result<()> {
        let (tiles, parameters) = (
            memory.bytes / TILE_BYTES,
            [memory.address, first_word, mask, 0],
        );
        self.launch(self.fill, tiles, TILE_THREADS, parameters)
    }

    pub fn verify(
        &self,
        memory: &Buffer,
        first_word: u64,
        mask: u64,
        tally: &Buffer,
    ) -> Result<()> {
        let parameters = [memory.address, first_word, mask, tally.address];
        self.launch(
            self.verify,
            memory.bytes / TILE_BYTES,
            TILE_THREADS,
            parameters,
        )
    }

    /// It runs a block for each number that `sms` has room for.
    pub fn arithmetic(&self, answers: &Buffer, sms: &Buffer, seed: u32, rounds: u32) -> Result<()> {
        let parameters = [answers.address, sms.address, seed.into(), rounds.into()];
        self.launch(
            self.arithmetic,
            sms.bytes / 4,
            ARITHMETIC_THREADS,
            parameters,
        )
    }

    /// So does this.
    pub fn tensor(
        &self,
        answers: &Buffer,
        sms: &Buffer,
        matrices: &Buffer,
        rounds: u32,
    ) -> Result<()> {
        let parameters = [
            answers.address,
            sms.address,
            matrices.address,
            rounds.into(),
        ];
        self.launch(self.tensor, sms.bytes / 4, TENSOR_THREADS, parameters)
    }

    /// A 32-bit parameter is read from the first half of its word, which on both of our
    /// architectures is the low one.
    fn launch(
        &self,
        kernel: CUfunction,
        blocks: usize,
        threads: u32,
        mut parameters: [u64; 4],
    ) -> Result<()> {
        let mut pointers = parameters
            .each_mut()
            .map(|it| std::ptr::from_mut(it).cast());
        let (driver, blocks, pointers) = (
            self.context.current()?,
            blocks as u32,
            pointers.as_mut_ptr(),
        );
        // SAFETY: no kernel has more than four parameters or a wider one, and the driver copies them at once.
        unsafe {
            driver.cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                null_mut(),
                pointers,
                null_mut(),
            )
        }
    }
}
