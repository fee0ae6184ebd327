// The kernels of `gpu-node-agent prove`. `make kernels` compiles them to prove.ptx.
// agent/src/health/prove/child/answers.rs computes the same results on the CPU.

#include <mma.h>

typedef unsigned int u32;
typedef unsigned long long u64;

// Memory is tested in tiles, one for each block. Each thread has four 16-byte accesses in
// flight, and a warp's are adjacent, which is what it takes to fill the memory bus.
constexpr u32 TILE_THREADS = 256;
constexpr u32 ACCESSES = 4;

// What `verify` found, over all its launches.
struct Tally {
    u64 tiles;
    u64 wrong_words;
    u64 first_wrong_word;
    u64 wrong_bits;
};

// No two words get the same value, so a write that lands at another address shows.
__device__ u64 pattern(u64 word, u64 mask) { return (word + 1) * 0x9e3779b97f4a7c15ull ^ mask; }

__device__ u32 place(u32 access) { return (blockIdx.x * ACCESSES + access) * TILE_THREADS + threadIdx.x; }

__device__ void note_sm(u32 *sms) {
    u32 sm;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    if (threadIdx.x == 0) sms[blockIdx.x] = sm;
}

extern "C" __global__ void fill(ulonglong2 *memory, u64 first_word, u64 mask) {
#pragma unroll
    for (u32 access = 0; access < ACCESSES; access++) {
        u64 word = first_word + 2ull * place(access);
        memory[place(access)] = {pattern(word, mask), pattern(word + 1, mask)};
    }
}

extern "C" __global__ void verify(const ulonglong2 *memory, u64 first_word, u64 mask, Tally *tally) {
    u64 flipped[ACCESSES][2], bits = 0;
#pragma unroll
    for (u32 access = 0; access < ACCESSES; access++) {
        u64 word = first_word + 2ull * place(access);
        ulonglong2 read = memory[place(access)];
        flipped[access][0] = read.x ^ pattern(word, mask);
        flipped[access][1] = read.y ^ pattern(word + 1, mask);
        bits |= flipped[access][0] | flipped[access][1];
    }
    if (threadIdx.x == 0) atomicAdd(&tally->tiles, 1ull);
    if (bits == 0) return;

    u64 wrong = 0, first = 0;
#pragma unroll
    for (int index = 2 * ACCESSES - 1; index >= 0; index--) {
        if (flipped[index / 2][index % 2] != 0) {
            wrong++;
            first = first_word + 2ull * place(index / 2) + index % 2;
        }
    }
    atomicAdd(&tally->wrong_words, wrong);
    atomicMin(&tally->first_wrong_word, first);
    atomicOr(&tally->wrong_bits, bits);
}

// x * x - 1.9 stays within 2 of zero and is chaotic, so even most errors in the last bit grow. IEEE 754
// fixes each fused result, and the CPU gets the same bits. Every warp computes the same 32 answers.
extern "C" __global__ void arithmetic(u32 *answers, u32 *sms, u32 seed, u32 rounds) {
    u32 digest = (threadIdx.x % 32 + 1) * 0x9e3779b1u ^ seed;
    float x[4];
#pragma unroll
    for (u32 chain = 0; chain < 4; chain++) {
        digest = digest * 0x01000193u + chain;
        x[chain] = __uint_as_float(0x3f000000u | digest >> 9);
    }
#pragma unroll 1
    for (u32 round = 0; round < rounds; round++) {
#pragma unroll
        for (u32 chain = 0; chain < 4; chain++) {
#pragma unroll
            for (u32 step = 0; step < 8; step++) x[chain] = __fmaf_rn(x[chain], x[chain], -1.9f);
            digest = digest * 0x01000193u + __float_as_uint(x[chain]);
        }
    }
    // Most models have few units for doubles, and more of this would hide the speed of the rest.
    double y = __longlong_as_double(0x3fe0000000000000ull | (u64)digest << 20);
#pragma unroll 1
    for (u32 round = 0; round < rounds / 32 + 4; round++) y = __fma_rn(y, y, -1.9);
    u64 bits = __double_as_longlong(y);
    answers[blockIdx.x * blockDim.x + threadIdx.x] = (digest ^ (u32)bits ^ (u32)(bits >> 32)) + blockIdx.x;
    note_sm(sms);
}

// `matrices` holds A0, A1, B0 and B1, each 16 by 16. Every warp computes rounds * (A0 + A1)(B0 + B1)
// as four products that do not wait for each other. With small integers, any order of summing is exact.
extern "C" __global__ void tensor(float *answers, u32 *sms, const half *matrices, u32 rounds) {
    using namespace nvcuda::wmma;
    fragment<matrix_a, 16, 16, 16, half, row_major> a[2];
    fragment<matrix_b, 16, 16, 16, half, row_major> b[2];
    fragment<accumulator, 16, 16, 16, float> sums[4];
#pragma unroll
    for (u32 index = 0; index < 2; index++) {
        load_matrix_sync(a[index], matrices + 256 * index, 16);
        load_matrix_sync(b[index], matrices + 256 * (index + 2), 16);
    }
#pragma unroll
    for (u32 index = 0; index < 4; index++) fill_fragment(sums[index], 0.0f);
#pragma unroll 1
    for (u32 round = 0; round < rounds; round++) {
#pragma unroll
        for (u32 index = 0; index < 4; index++) mma_sync(sums[index], a[index / 2], b[index % 2], sums[index]);
    }
#pragma unroll
    for (u32 index = 0; index < sums[0].num_elements; index++)
        sums[0].x[index] += sums[1].x[index] + sums[2].x[index] + sums[3].x[index];
    u32 warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    store_matrix_sync(answers + 256 * warp, sums[0], 16, mem_row_major);
    note_sm(sms);
}
