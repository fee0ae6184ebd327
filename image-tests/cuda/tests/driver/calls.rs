//! What the driver accepts and what it refuses.

use std::ffi::CStr;
use std::{ptr, thread};

use cuda_stand_in::exports::*;
use cuda_stand_in::{Gpu, Machine};

use crate::caller::*;

#[test]
fn calls_need_a_start_and_a_context_in_their_thread() {
    let body = |_: &str| {
        assert_eq!(get(|out| cuDriverGetVersion(out)), 12090);
        assert_eq!(cuDeviceGetCount(Some(&mut 0)), 3);
        assert_eq!(cuInit(1), 1);
        assert_eq!(cuInit(0), 0);
        assert_eq!(cuDeviceGetCount(None), 1);
        assert_eq!(cuDeviceGet(Some(&mut 0), 1), 101);
        assert_eq!(cuDevicePrimaryCtxRelease_v2(0), 201);
        let context = get(|out| cuDevicePrimaryCtxRetain(out, 0));
        assert_eq!(cuMemAlloc_v2(Some(&mut 0), 1), 201);
        assert_eq!(cuCtxSetCurrent(context), 0);
        let data = allocate(1);
        assert_eq!(thread::spawn(|| cuCtxSynchronize()).join().unwrap(), 201);
        assert_eq!(cuDevicePrimaryCtxRelease_v2(0), 0);
        assert_eq!(cuCtxSynchronize(), 709);
        enter(0);
        assert_eq!(cuMemFree_v2(data), 1);
    };
    Scenario::new(&healthy(1), body).run(None, "");
}

#[test]
fn errors_have_their_names() {
    // SAFETY: the driver gives a static C string.
    let name = unsafe { CStr::from_ptr(get(|out| cuGetErrorName(214, out))) };
    assert_eq!(name, c"CUDA_ERROR_ECC_UNCORRECTABLE");
    let mut name = name.as_ptr();
    assert_eq!(cuGetErrorName(12345, Some(&mut name)), 1);
    assert_eq!(name, ptr::null());
}

#[test]
fn the_variable_chooses_and_orders_the_devices() {
    let mut machine = healthy(3);
    let instance = |index| uuid(index).replace("GPU", "MIG");
    machine
        .gpus
        .extend([3, 4].map(|index| Gpu::new(&instance(index))));
    let scenario = Scenario::new(&machine, |expected| {
        let last_byte = |device| get(|out| cuDeviceGetUuid_v2(out, device))[15].to_string();
        let seen = match cuInit(0) {
            0 => (0..get(|out| cuDeviceGetCount(out)))
                .map(last_byte)
                .collect(),
            code => format!("error {code}"),
        };
        assert_eq!(seen, expected);
    });
    let cases = [
        ("2,0".to_owned(), "20"),
        (format!("{},0", uuid(1)), "10"),
        ("1,9,0".to_owned(), "1"),
        (format!("{},{}", instance(4), instance(3)), "4"),
        ("GPU-0000".to_owned(), "error 100"),
        (String::new(), "error 100"),
        ("0,0".to_owned(), "error 101"),
    ];
    for (visible, expected) in &cases {
        scenario.run(Some(visible), expected);
    }
    assert_eq!(
        Machine::starts(&scenario.0),
        cases.map(|(visible, _)| visible)
    );
}

#[test]
fn memory_is_aligned_dirty_and_finite() {
    let mut machine = healthy(1);
    machine.gpus[0].used_bytes = (256 << 10) - 1024;
    on(&machine, || {
        let first = holding(&[0_u64; 3]);
        assert_eq!(first % 256, 0);
        let (mut free, mut total) = (0, 0);
        assert_eq!(cuMemGetInfo_v2(Some(&mut free), Some(&mut total)), 0);
        assert_eq!((free, total), (768, 256 << 10));
        assert_eq!(cuMemAlloc_v2(Some(&mut 0), 769), 2);
        assert_eq!(cuMemAlloc_v2(Some(&mut 0), 0), 1);
        assert_eq!(cuMemFree_v2(first), 0);
        assert_eq!(cuMemFree_v2(first), 1);
        assert!(!download::<u64>(allocate(1024), 128).contains(&0));
    });
}

#[test]
fn bad_copies_and_shapes_are_invalid() {
    on(&healthy(1), || {
        let data = allocate(100);
        assert_eq!(upload(data, &[0_u8; 101]), 1);
        assert_eq!(upload(data - 1, &[0_u8]), 1);
        assert_eq!(cuMemsetD8_v2(data + 1, 0, 100), 1);
        let pinned = get(|out| cuMemAllocHost_v2(out, 50));
        // SAFETY: the driver knows the size of pinned memory, and refuses.
        assert_eq!(unsafe { cuMemcpyDtoH_v2(pinned, data, 51) }, 1);
        assert_eq!(cuMemFree_v2(pinned as u64), 1);
        assert_eq!(cuMemFreeHost(pinned), 0);
        for (blocks, threads) in [(0, 1), (1, 0), (1, 1025), (1 << 31, 1)] {
            assert_eq!(launch(kernel(""), blocks, threads, &[data]), 1);
        }
        let module = load(&module("")).unwrap();
        // SAFETY: the name is a C string.
        let code = unsafe { cuModuleGetFunction(Some(&mut 0), module, c"other".as_ptr()) };
        assert_eq!(code, 500);
    });
}

#[test]
fn a_context_cannot_use_what_another_owns() {
    on(&healthy(2), || {
        let (data, function, event) = (allocate(8), kernel(""), get(|out| cuEventCreate(out, 0)));
        enter(1);
        assert_eq!(upload(data, &[0_u8]), 400);
        assert_eq!(cuMemFree_v2(data), 400);
        assert_eq!(launch(function, 1, 1, &[0]), 400);
        assert_eq!(cuEventRecord(event, 0), 400);
    });
}

#[test]
fn a_bad_access_fails_later_and_for_good() {
    on(&healthy(2), || {
        for (device, offset, code) in [(0, 100, 700), (1, 2, 716)] {
            enter(device);
            let data = allocate(100);
            assert_eq!(
                launch(kernel("st.global.u32 [%data], 1;"), 1, 1, &[data + offset]),
                0
            );
            assert_eq!(cuMemsetD8_v2(data, 0, 1), 0);
            assert_eq!(cuCtxSynchronize(), code);
            assert_eq!(cuMemAlloc_v2(Some(&mut 0), 1), code);
        }
    });
}

#[test]
fn peer_access_goes_one_way_between_peers() {
    let mut machine = healthy(3);
    (machine.gpus[0].peers, machine.gpus[1].peers) = (true, true);
    on(&machine, || {
        let can = [0, 1, 2].map(|peer| get(|out| cuDeviceCanAccessPeer(out, 0, peer)));
        assert_eq!(can, [0, 1, 0]);
        let (stranger, peer, theirs) = (enter(2), enter(1), allocate(4));
        let (own, ours) = (enter(0), allocate(4));
        assert_eq!(
            [own, stranger, peer, peer].map(|other| cuCtxEnablePeerAccess(other, 0)),
            [201, 217, 0, 704]
        );
        let store = "st.global.u32 [%data], 5;";
        assert_eq!(launch(kernel(store), 1, 1, &[theirs]), 0);
        assert_eq!(cuCtxSynchronize(), 0);
        enter(1);
        assert_eq!(download::<u32>(theirs, 1), [5]);
        assert_eq!(launch(kernel(store), 1, 1, &[ours]), 0);
        assert_eq!(cuCtxSynchronize(), 700);
    });
}
