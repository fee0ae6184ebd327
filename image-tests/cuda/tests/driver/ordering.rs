//! When queued work runs, and what the virtual clock says of it.

use cuda_stand_in::exports::*;

use crate::caller::*;

fn recorded() -> usize {
    let event = get(|out| cuEventCreate(out, 0));
    assert_eq!(cuEventRecord(event, 0), 0);
    event
}

#[test]
fn a_kernel_runs_only_when_it_is_awaited() {
    on(&healthy(1), || {
        let pinned = get(|out| cuMemAllocHost_v2(out, 4)).cast::<u32>();
        // SAFETY: the four bytes are allocated, and no kernel runs between calls.
        let read = || unsafe { pinned.read_volatile() };
        let (garbage, before) = (read(), recorded());
        assert_eq!(
            launch(kernel("st.u32 [%data], 5;"), 1, 1, &[pinned as u64]),
            0
        );
        let after = recorded();
        assert_eq!(cuEventSynchronize(before), 0);
        assert_eq!(read(), garbage);
        assert_eq!(cuEventElapsedTime(Some(&mut 0.0), before, after), 600);
        assert_eq!(cuEventSynchronize(after), 0);
        assert_eq!(read(), 5);
        let unrecorded = get(|out| cuEventCreate(out, 0));
        assert_eq!(cuEventElapsedTime(Some(&mut 0.0), before, unrecorded), 400);
    });
}

#[test]
fn the_clock_counts_instructions_and_bytes() {
    let mut machine = healthy(1);
    machine.gpus[0].slowdown = 3;
    on(&machine, || {
        let (three_instructions, start) = (kernel("ret;"), recorded());
        assert_eq!(launch(three_instructions, 2, 50, &[0]), 0);
        download::<u8>(holding(&[0_u8; 1000]), 500);
        let end = recorded();
        assert_eq!(cuCtxSynchronize(), 0);
        // 3 × (100 × 3 × 10 + 1,500) ns
        assert_eq!(get(|out| cuEventElapsedTime(out, start, end)), 0.0135);
    });
}

#[test]
fn a_peer_copy_keeps_its_place_among_the_work_of_both_devices() {
    on(&healthy(2), || {
        let (source, from) = (enter(0), allocate(1000));
        assert_eq!(cuMemsetD8_v2(from, 1, 1000), 0);
        let (target, to, start) = (enter(1), allocate(1000), recorded());
        assert_eq!(cuMemcpyPeer(to, source, from, target, 1000), 400);
        assert_eq!(cuMemcpyPeer(to, target, from, source, 1000), 0);
        let end = recorded();
        assert_eq!(cuEventElapsedTime(Some(&mut 0.0), start, end), 600);
        enter(0);
        assert_eq!(cuMemsetD8_v2(from, 2, 1000), 0);
        enter(1);
        assert_eq!(download::<u8>(to, 1000), [1; 1000]);
        // The copy waited for the first memset.
        assert_eq!(get(|out| cuEventElapsedTime(out, start, end)), 0.002);
    });
}
