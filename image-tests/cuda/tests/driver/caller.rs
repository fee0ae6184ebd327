//! A process for each test, and short forms of the calls that are meant to succeed.

use std::ffi::{CString, c_void};
use std::path::{Path, PathBuf};
use std::process::{self, Command, Output};
use std::ptr::null_mut;
use std::{env, fs, thread};

use cuda_stand_in::exports::*;
use cuda_stand_in::{Fault, Gpu, Machine, SCENARIO_VARIABLE};

const CASE_VARIABLE: &str = "CUDA_STAND_IN_TEST_CASE";

pub fn uuid(index: usize) -> String {
    format!("GPU-00000000-0000-4000-8000-{index:012x}")
}

pub fn healthy(count: usize) -> Machine {
    Machine {
        gpus: (0..count).map(|index| Gpu::new(&uuid(index))).collect(),
        seed: 7,
    }
}

/// One GPU for each fault.
pub fn faulty(faults: &[Fault]) -> Machine {
    let mut machine = healthy(faults.len());
    for (gpu, fault) in machine.gpus.iter_mut().zip(faults) {
        gpu.faults.push(fault.clone());
    }
    machine
}

/// The driver starts once in a process, so a test runs itself again for each start.
pub struct Scenario(pub PathBuf);

impl Scenario {
    /// In the test's own process, writes the scenario. In a child, runs `body` on its case and exits.
    pub fn new(machine: &Machine, body: impl FnOnce(&str)) -> Self {
        if let Ok(case) = env::var(CASE_VARIABLE) {
            body(&case);
            println!("finished");
            process::exit(0);
        }
        let folder = format!("{}-{}", test_name().replace(':', "-"), process::id());
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(folder);
        fs::create_dir_all(&folder).unwrap();
        let path = folder.join("cuda.json");
        machine.write(&path).unwrap();
        Self(path)
    }

    pub fn output(&self, visible: Option<&str>, case: &str) -> Output {
        Command::new(env::current_exe().unwrap())
            .args(["--exact", &test_name(), "--nocapture"])
            .env(SCENARIO_VARIABLE, &self.0)
            .env(CASE_VARIABLE, case)
            .env_remove("CUDA_VISIBLE_DEVICES")
            .envs(visible.map(|list| ("CUDA_VISIBLE_DEVICES", list)))
            .output()
            .unwrap()
    }

    pub fn run(&self, visible: Option<&str>, case: &str) {
        let output = self.output(visible, case);
        let finished = output.stdout.ends_with(b"finished\n");
        assert!(
            finished,
            "{visible:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
}

impl Drop for Scenario {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(self.0.parent().unwrap());
    }
}

fn test_name() -> String {
    thread::current().name().unwrap().to_owned()
}

/// Runs `body` with the first GPU's context current.
pub fn on(machine: &Machine, body: impl FnOnce()) {
    let started = |_: &str| {
        assert_eq!(cuInit(0), 0);
        enter(0);
        body();
    };
    Scenario::new(machine, started).run(None, "");
}

#[track_caller]
pub fn get<T: Default>(call: impl FnOnce(Option<&mut T>) -> u32) -> T {
    let mut value = T::default();
    assert_eq!(call(Some(&mut value)), 0);
    value
}

/// Makes the device's context current, and returns it.
pub fn enter(device: i32) -> usize {
    let context = get(|out| cuDevicePrimaryCtxRetain(out, device));
    assert_eq!(cuCtxSetCurrent(context), 0);
    context
}

pub fn allocate(bytes: usize) -> u64 {
    get(|out| cuMemAlloc_v2(out, bytes))
}

pub fn upload<T: Copy>(to: u64, values: &[T]) -> u32 {
    // SAFETY: the size is the slice's.
    unsafe { cuMemcpyHtoD_v2(to, values.as_ptr().cast(), size_of_val(values)) }
}

pub fn holding<T: Copy>(values: &[T]) -> u64 {
    let address = allocate(size_of_val(values));
    assert_eq!(upload(address, values), 0);
    address
}

/// For numbers only.
pub fn download<T: Copy + Default>(from: u64, count: usize) -> Vec<T> {
    let mut values = vec![T::default(); count];
    // SAFETY: the size is the vector's, and any bits make a number.
    let code = unsafe { cuMemcpyDtoH_v2(values.as_mut_ptr().cast(), from, count * size_of::<T>()) };
    assert_eq!(code, 0);
    values
}

/// An error comes with its log, which has room for 80 bytes.
pub fn load(text: &str) -> Result<usize, (u32, String)> {
    let text = CString::new(text).unwrap();
    let (mut module, mut log) = (0, [0_u8; 80]);
    let mut options = [5, 6];
    let mut values = [log.as_mut_ptr().cast(), log.len() as *mut c_void];
    // SAFETY: there are two options, and the log has the size given.
    let code = unsafe {
        cuModuleLoadDataEx(
            Some(&mut module),
            text.as_ptr().cast(),
            2,
            options.as_mut_ptr(),
            values.as_mut_ptr(),
        )
    };
    match code {
        0 => Ok(module),
        _ => Err((
            code,
            String::from_utf8_lossy(&log[..values[1] as usize]).into(),
        )),
    }
}

pub fn function(text: &str, name: &str) -> usize {
    let (module, name) = (load(text).unwrap(), CString::new(name).unwrap());
    // SAFETY: the name is a C string.
    get(|out| unsafe { cuModuleGetFunction(out, module, name.as_ptr()) })
}

/// A module with the kernel `test`. Its parameter is in `%data`, and the thread's index in `%t`.
pub fn module(body: &str) -> String {
    format!(
        ".version 7.8\n.target sm_70\n.address_size 64
        .visible .entry test(.param .u64 data) {{
        .reg .pred %p<4>; .reg .b32 %t, %r<16>; .reg .b64 %data, %rd<4>; .reg .f32 %f<8>; .reg .f64 %fd<2>;
        ld.param.u64 %data, [data]; mov.u32 %t, %tid.x;
        {body}
        }}"
    )
}

pub fn kernel(body: &str) -> usize {
    function(&module(body), "test")
}

/// A narrower parameter takes the low bytes of its argument.
pub fn launch(function: usize, blocks: u32, threads: u32, arguments: &[u64]) -> u32 {
    let mut pointers: Vec<*mut c_void> = arguments
        .iter()
        .map(|one| (&raw const *one).cast_mut().cast())
        .collect();
    // SAFETY: each test gives its kernel all of its arguments.
    unsafe {
        cuLaunchKernel(
            function,
            blocks,
            1,
            1,
            threads,
            1,
            1,
            0,
            0,
            pointers.as_mut_ptr(),
            null_mut(),
        )
    }
}
