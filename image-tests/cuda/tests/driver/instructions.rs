//! Small kernels, against answers that follow from the PTX manual.

use cuda_stand_in::exports::*;

use crate::caller::*;

const STORE_R0_BY_THREAD: &str = "mad.wide.u32 %rd0, %t, 4, %data; st.global.u32 [%rd0], %r0;";

#[test]
fn instructions_respect_sign_width_and_rounding() {
    // Each leaves its answer in %r0 or, if it names it, in %rd0.
    let cases: &[(&str, u64)] = &[
        ("shr.s32 %r0, -8, 1;", 0xffff_fffc),
        ("shr.u32 %r0, -8, 1;", 0x7fff_fffc),
        ("shr.s32 %r0, -8, 99;", 0xffff_ffff),
        ("shl.b32 %r0, 1, 32;", 0),
        ("add.s32 %r1, 0xffffffff, 3; shr.u32 %r0, %r1, 1;", 1),
        ("mul.wide.s32 %rd0, -2, 3;", -6_i64 as u64),
        ("mul.wide.u32 %rd0, -2, 3;", 0x2_ffff_fffa),
        ("mul.hi.u64 %rd0, -1, -1;", u64::MAX - 1),
        ("mul.hi.s32 %r0, -2, 3;", 0xffff_ffff),
        ("mad.lo.s32 %r0, 0x10000, 0x10001, 5;", 0x1_0005),
        ("div.s32 %r0, -7, 2;", 0xffff_fffd),
        ("rem.u32 %r0, -7, 10;", 9),
        ("min.s32 %r0, -1, 1;", 0xffff_ffff),
        ("min.u32 %r0, -1, 1;", 1),
        ("setp.lt.s32 %p0, -1, 1; selp.u32 %r0, 5, 6, %p0;", 5),
        ("setp.lt.u32 %p0, -1, 1; selp.u32 %r0, 5, 6, %p0;", 6),
        (
            "setp.ne.f32 %p0, 0f7FC00000, 1.0; selp.u32 %r0, 5, 6, %p0;",
            6,
        ),
        (
            "setp.neu.f32 %p0, 0f7FC00000, 1.0; selp.u32 %r0, 5, 6, %p0;",
            5,
        ),
        ("mov.u32 %r1, -1; cvt.s64.s32 %rd0, %r1;", u64::MAX),
        ("mov.u32 %r1, -1; cvt.u64.u32 %rd0, %r1;", 0xffff_ffff),
        ("cvt.rzi.s32.f32 %r0, -2.75;", 0xffff_fffe),
        ("cvt.rzi.u32.f32 %r0, -2.75;", 0),
        (
            "cvt.rn.f32.u32 %f0, 16777217; mov.b32 %r0, %f0;",
            0x4b80_0000,
        ),
        ("bfe.u32 %r0, 0xabcd, 4, 8;", 0xbc),
        ("clz.b32 %r0, 0xff;", 24),
        ("shf.l.wrap.b32 %r0, 0x80000001, 0x80000001, 1;", 3),
        (
            "mov.u64 %rd1, 0x100000002; mov.b64 {%r1, %r2}, %rd1; mov.b64 %rd0, {%r2, %r1};",
            0x2_0000_0001,
        ),
        (
            "st.global.u8 [%data], 0x80; ld.global.s8 %r0, [%data];",
            0xffff_ff80,
        ),
        // (1 + e)(1 - e) - 1 is -e², and would be 0 if the product were rounded.
        (
            "fma.rn.f32 %f0, 0f3F800001, 0f3F7FFFFE, -1.0; mov.b32 %r0, %f0;",
            0xa880_0000,
        ),
        (
            "fma.rn.f64 %fd0, 0d3FF0000000000001, 0d3FEFFFFFFFFFFFFE, -1.0; mov.b64 %rd0, %fd0;",
            0xb970 << 48,
        ),
    ];
    on(&healthy(1), || {
        for &(code, answer) in cases {
            let store = if code.contains("%rd0") {
                "u64 [%data], %rd0"
            } else {
                "u32 [%data], %r0"
            };
            let data = holding(&[0_u64]);
            assert_eq!(
                launch(kernel(&format!("{code} st.global.{store};")), 1, 1, &[data]),
                0
            );
            assert_eq!(download::<u64>(data, 1), [answer], "{code}");
        }
    });
}

#[test]
fn lanes_loop_and_leave_on_their_own() {
    on(&healthy(1), || {
        let triangle = kernel(&format!(
            "setp.eq.u32 %p0, %t, 3; @%p0 ret;
            mov.u32 %r0, 0; mov.u32 %r1, %t;
            again: setp.gt.u32 %p0, %r1, 0; @!%p0 bra done;
            add.u32 %r0, %r0, %r1; sub.u32 %r1, %r1, 1; bra again;
            done: {STORE_R0_BY_THREAD}"
        ));
        let data = holding(&[9999_u32; 64]);
        assert_eq!(launch(triangle, 1, 40, &[data]), 0);
        let sum = |t: u32| {
            if t == 3 || t >= 40 {
                9999
            } else {
                t * (t + 1) / 2
            }
        };
        assert_eq!(
            download::<u32>(data, 64),
            (0..64).map(sum).collect::<Vec<_>>()
        );
    });
}

#[test]
fn atomics_count_every_thread_once() {
    on(&healthy(1), || {
        let count = kernel(
            "atom.global.add.u32 %r0, [%data], 1;
            red.global.add.u32 [%data+4], %r0;
            sub.s32 %r1, %t, 5;
            atom.global.min.s32 %r2, [%data+8], %r1;
            atom.global.max.u32 %r2, [%data+12], %r1;
            atom.global.cas.b32 %r2, [%data+16], 0, 7;
            atom.global.cas.b32 %r2, [%data+16], 0, 8;",
        );
        let data = holding(&[0; 5]);
        assert_eq!(launch(count, 2, 50, &[data]), 0);
        assert_eq!(download::<i32>(data, 5), [100, 4950, -5, -1, 7]);
    });
}

/// For whole numbers of up to 11 bits.
pub fn half(value: i32) -> u16 {
    let bits = (value as f32).to_bits();
    let magnitude = (bits << 1 >> 14).saturating_sub(112 << 10);
    (bits >> 31 << 15 | magnitude) as u16
}

/// Both by rows.
pub fn product(a: &[i32], b: &[i32]) -> Vec<i32> {
    let element = |at: usize| {
        (0..16)
            .map(|k| a[at / 16 * 16 + k] * b[k * 16 + at % 16])
            .sum()
    };
    (0..256).map(element).collect()
}

const A: &str = "{%r0, %r1, %r2, %r3, %r4, %r5, %r6, %r7}";
const B: &str = "{%r8, %r9, %r10, %r11, %r12, %r13, %r14, %r15}";
const C: &str = "{%f0, %f1, %f2, %f3, %f4, %f5, %f6, %f7}";

#[test]
fn wmma_multiplies_matrices_once_the_warp_has_joined() {
    on(&healthy(1), || {
        let multiply = kernel(&format!(
            "setp.lt.u32 %p0, %t, 9; @%p0 bra aside;
            joined:
            wmma.load.a.sync.aligned.row.m16n16k16.global.f16 {A}, [%data], 16;
            wmma.load.b.sync.aligned.col.m16n16k16.global.f16 {B}, [%data+512], 16;
            wmma.load.c.sync.aligned.row.m16n16k16.global.f32 {C}, [%data+1024], 16;
            wmma.mma.sync.aligned.row.col.m16n16k16.f32.f32 {C}, {A}, {B}, {C};
            wmma.store.d.sync.aligned.col.m16n16k16.global.f32 [%data+1024], {C}, 16;
            ret;
            aside: bra joined;"
        ));
        let turn = |matrix: &[i32]| -> Vec<_> {
            (0..256).map(|at| matrix[at % 16 * 16 + at / 16]).collect()
        };
        let a: Vec<_> = (0..256).map(|at| at % 23 - 11).collect();
        let b: Vec<_> = (0..256).map(|at| at * at % 19 - 7).collect();
        let data = allocate(2048);
        let halves: Vec<_> = a
            .iter()
            .chain(&turn(&b))
            .map(|&value| half(value))
            .collect();
        assert_eq!(upload(data, &halves), 0);
        assert_eq!(
            upload(
                data + 1024,
                &(0..256).map(|at| at as f32).collect::<Vec<_>>()
            ),
            0
        );
        assert_eq!(launch(multiply, 1, 32, &[data]), 0);
        let sums: Vec<_> = (0..).zip(product(&a, &b)).map(|(c, sum)| c + sum).collect();
        let expected: Vec<_> = turn(&sums).into_iter().map(|sum| sum as f32).collect();
        assert_eq!(download::<f32>(data + 1024, 256), expected);
    });
}

#[test]
fn wmma_needs_a_whole_warp_and_an_aligned_matrix() {
    on(&healthy(2), || {
        for (device, threads, offset, code) in [(0, 31, 0, 715), (1, 32, 16, 716)] {
            enter(device);
            let load = kernel(&format!(
                "wmma.load.a.sync.aligned.row.m16n16k16.global.f16 {A}, [%data], 16;"
            ));
            assert_eq!(launch(load, 1, threads, &[allocate(1024) + offset]), 0);
            assert_eq!(cuCtxSynchronize(), code);
        }
    });
}

#[test]
fn what_it_does_not_know_is_refused_with_a_log() {
    on(&healthy(1), || {
        for (code, complaint) in [
            ("frobnicate.u32 %r0, %r1;", "frobnicate.u32: unknown"),
            ("add.sat.s32 %r0, %r1, %r2;", "add.sat.s32: unknown"),
            ("add.s32 %r0, %r1, %r16;", "unknown register '%r16'"),
            ("add.s64 %r0, %r1, %r2;", "'%r0' has the wrong type"),
            ("add.s32 %r0, %r1;", "wrong number of operands"),
            ("bra nowhere;", "unknown label"),
        ] {
            let (error, log) = load(&module(code)).unwrap_err();
            assert_eq!(error, 218);
            assert!(
                log.starts_with("line 7: ") && log.contains(complaint),
                "{log}"
            );
        }
        assert_eq!(load(&"x".repeat(200)).unwrap_err().1.len(), 79);
        assert_eq!(load(&module("").replace("7.8", "99.0")).unwrap_err().0, 222);
        assert_eq!(
            load(&module("").replace("sm_70", "sm_90")).unwrap_err().0,
            218
        );
    });
}
