//! Loading modules and launching their kernels.

use std::sync::Arc;

use super::queue::Work;
use super::*;
use crate::interpret::Launch;
use crate::ptx;

/// The PTX that goes with the version that `cuDriverGetVersion` gives.
const NEWEST_PTX: (u32, u32) = (8, 8);

impl Driver {
    /// An error comes with its log.
    pub fn load(&mut self, device: usize, text: &str) -> Result<Handle, (Code, String)> {
        let module = ptx::parse(text).map_err(|log| (INVALID_PTX, log))?;
        if module.version > NEWEST_PTX {
            let (major, minor) = module.version;
            return Err((
                UNSUPPORTED_PTX_VERSION,
                format!("unsupported .version {major}.{minor}"),
            ));
        }
        if module.target > COMPUTE_CAPABILITY {
            return Err((
                INVALID_PTX,
                format!("sm_{} is newer than the device", module.target),
            ));
        }
        let add = |kernel: Kernel| {
            (
                kernel.name.clone(),
                self.add(device, Object::Function(Arc::new(kernel))),
            )
        };
        let functions = module.kernels.into_iter().map(add).collect();
        Ok(self.add(device, Object::Module(functions)))
    }

    pub fn function(&mut self, device: usize, module: Handle, name: &str) -> Answer<Handle> {
        let Object::Module(functions) = self.object(device, module)? else {
            return Err(INVALID_HANDLE);
        };
        let found = functions.iter().find(|(known, _)| known == name);
        found.map(|&(_, handle)| handle).ok_or(NOT_FOUND)
    }

    pub fn kernel(&mut self, device: usize, function: Handle) -> Answer<Arc<Kernel>> {
        match self.object(device, function)? {
            Object::Function(kernel) => Ok(Arc::clone(kernel)),
            _ => Err(INVALID_HANDLE),
        }
    }

    pub fn launch(&mut self, device: usize, launch: Launch, shared_bytes: u32) -> Answer {
        let fits = |shape: [u32; 3], limits: [u32; 3]| {
            (0..3).all(|axis| (1..=limits[axis]).contains(&shape[axis]))
        };
        require(
            fits(launch.grid, MAX_GRID) && fits(launch.block, MAX_BLOCK),
            INVALID_VALUE,
        )?;
        let threads = launch.block.iter().product::<u32>();
        require(
            threads <= MAX_THREADS.min(launch.kernel.max_threads),
            INVALID_VALUE,
        )?;
        require(shared_bytes <= MAX_SHARED_BYTES, INVALID_VALUE)?;
        self.submit(&[device], Work::Kernel(launch));
        Ok(())
    }
}
