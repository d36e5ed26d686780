"""What the benchmarks of speed share: times taken in turns, and this machine's peak."""

import statistics
import subprocess
import time

_PEAK = """#include <stdio.h>
#include <time.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif
#if !INT8
typedef float Lanes __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
#define STEP(sum, a, b) sum * a + b
#elif __AVX512VNNI__
typedef __m512i Lanes;
#define STEP _mm512_dpbusd_epi32
#elif __AVXVNNI__
typedef __m256i Lanes;
#define STEP _mm256_dpbusd_avx_epi32
#else
typedef __m256i Lanes;
static inline Lanes STEP(Lanes sum, Lanes a, Lanes b) {
    Lanes pairs;
    asm volatile("vpmaddubsw %1, %2, %0" : "=x"(pairs) : "x"(a), "x"(b));
    return _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, b));
}
#endif
volatile Lanes seeds[14];
int main(void) {
    Lanes sums[12], a = seeds[12], b = seeds[13];
    for (int i = 0; i < 12; i++) sums[i] = seeds[i];
    clock_t start = clock();
    for (int turn = 0; turn < 20000000; turn++)
        for (int i = 0; i < 12; i++) sums[i] = STEP(sums[i], a, b);
    for (int i = 0; i < 12; i++) seeds[i] = sums[i];
    double products = 20e6 * 12 * sizeof(Lanes) / (INT8 ? 1 : 4);
    printf("%g", 2 * products * CLOCKS_PER_SEC / (clock() - start));
}
"""


def in_turns(runs, seconds=20):
    """The median of each. A turn's first run is not counted, and waits for others' idle threads."""
    times, end = {name: [] for name in runs}, time.monotonic() + seconds
    while time.monotonic() < end or min(map(len, times.values())) < 3:
        for name, run in runs.items():
            own = []
            while len(own) < 2 or sum(own) < 0.2:
                start = time.perf_counter()
                run()
                own.append(time.perf_counter() - start)
            times[name].append(statistics.median(own[1:]))
    return {name: statistics.median(taken) for name, taken in times.items()}


def peak(scratch, threads=1, precision="fp32"):
    """Operations a second in a loop of nothing but multiply-adds, on one core times the threads.

    In int8 it needs an x86 processor.
    """
    (scratch / "peak.c").write_text(_PEAK)
    flags = ["-O3", "-march=native", "-ffast-math", f"-DINT8={int(precision == 'int8')}"]
    subprocess.run(["cc", *flags, "peak.c"], cwd=scratch, check=True)
    return threads * max(float(subprocess.check_output(scratch / "a.out")) for _ in range(20))
