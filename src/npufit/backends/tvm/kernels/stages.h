// The three kinds of work on an image with its channels last. L is a struct from source.py.
//
// `compute` makes the output's rows from `begin` to `end`. `in` and `out` are where row 0 would be.
#pragma once
#include "vectors.h"

// What a stage reads beside its input.
struct Operands {
    const void* weights;
    // Rows with a value for each channel. Sums start from the first.
    const float* table;
    // Tensors of the output's shape, such as a residual.
    const void* const* others;
};

// N channels of COUNT pixels. All are finished before any is stored, so the table is read once.
template <class L, int COUNT, int N>
static INLINE void write_out(const typename L::Sums* sums, const Operands& with,
                             typename L::Out* out, long pixel, int channel) {
    Floats results[COUNT];
    UNROLLED for (int x = 0; x < COUNT; x++) {
        long place = (pixel + x) * L::out_channels + channel;
        results[x] = L::template finish<N>(sums[x], with.table + channel, with.others, place);
    }
    UNROLLED for (int x = 0; x < COUNT; x++) store<N>(out + x * L::out_pitch + channel, results[x]);
}

// Every pixel times one matrix, in tiles of results that stay in registers.
template <class L>
struct Product {
    using In = typename L::In;
    using Out = typename L::Out;
    static constexpr bool IN_BYTES = sizeof(In) == 1;
    // A step of the sum takes four bytes of each pixel, and as many of weights for each channel.
    static constexpr int STEPS = L::channels * sizeof(In) / 4, PANEL = L::vectors * LANES;

    struct Work {
        const In* in;
        Out* out;
        Operands with;
        // While one block of weights serves all pixels, the next is fetched, at these bytes a step.
        const char* coming;
        long pace;
    };

    template <int ROWS, int COLUMNS, bool NATIVE>
    static APART void tile(Work& work, long pixel, int channel) {
        const Work own = work;
        work.coming += work.pace * STEPS;
        constexpr int VECTORS = (COLUMNS + LANES - 1) / LANES;
        const float* weights = (const float*)own.with.weights + (long)channel * STEPS;
        const float* table = own.with.table + channel;
        const In* pixels = own.in + pixel * L::in_pitch;
        typename L::Sums sums[VECTORS][ROWS];
        UNROLLED for (int row = 0; row < ROWS; row++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[v][row] = (typename L::Sums)load(table + v * LANES);
        _Pragma("GCC unroll 2") for (long step = 0; step < STEPS; step++) {
            if constexpr (L::block < L::out_channels)
                __builtin_prefetch(own.coming + step * own.pace, 0, 2);
            UNROLLED for (int row = 0; row < ROWS; row++)
                UNROLLED for (int v = 0; v < VECTORS; v++) {
                    Floats factors = load(weights + (step * VECTORS + v) * LANES);
                    if constexpr (IN_BYTES) {
                        int32_t four;
                        memcpy(&four, pixels + row * L::in_pitch + 4 * step, 4);
                        sums[v][row] =
                            add_products<NATIVE>(sums[v][row], Ints{} + four, (Ints)factors);
                    } else {
                        sums[v][row] += pixels[row * L::in_pitch + step] * factors;
                    }
                }
        }
        constexpr int LAST = VECTORS - 1, REST = COLUMNS - LAST * LANES;
        Out* out = own.out + pixel * L::out_pitch;
        UNROLLED for (int v = 0; v < LAST; v++)
            write_out<L, ROWS, LANES>(sums[v], own.with, out, pixel, channel + v * LANES);
        write_out<L, ROWS, REST>(sums[LAST], own.with, out, pixel, channel + LAST * LANES);
    }

    // One tile for each panel of channels from `first` to `last`.
    template <int ROWS, bool NATIVE>
    static INLINE void panels(Work& work, long pixel, int first, int last) {
        constexpr int REST = L::out_channels % PANEL;
        if constexpr (L::out_channels >= PANEL)
            for (; first + PANEL <= last; first += PANEL)
                tile<ROWS, PANEL, NATIVE>(work, pixel, first);
        if constexpr (REST > 0)
            if (first < last) tile<ROWS, REST, NATIVE>(work, pixel, first);
    }

    // Tiles of two heights cover all but the smallest counts of pixels with none left over.
    template <bool NATIVE>
    static void pixels(Work work, long begin, long end) {
        constexpr int HIGH = L::rows, LOW = most(HIGH - 1, 1);
        long count = end - begin, low = (HIGH - count % HIGH) % HIGH;
        long first_low = end - (low * LOW <= count ? low * LOW : count % HIGH);
        work.pace = PANEL * 4 * HIGH / most(count, HIGH) + 1;
        for (int first = 0; first < L::out_channels; first += L::block) {
            int last = least(first + L::block, L::out_channels);
            work.coming = (const char*)work.with.weights + 4L * last * STEPS;
            long pixel = begin;
            for (; pixel < first_low; pixel += HIGH) panels<HIGH, NATIVE>(work, pixel, first, last);
            for (; pixel + LOW <= end; pixel += LOW) panels<LOW, NATIVE>(work, pixel, first, last);
            for (; pixel < end; pixel++) panels<1, NATIVE>(work, pixel, first, last);
        }
    }

    static void compute(const In* in, Out* out, const Operands& with, long begin, long end) {
        Work work{in, out, with};
        if constexpr (IN_BYTES && ASKS_THE_PROCESSOR)
            if (!has_dot_products()) return pixels<false>(work, begin * L::width, end * L::width);
        pixels<true>(work, begin * L::width, end * L::width);
    }
};

// A window over each channel alone: a depthwise Conv, or a pool.
template <class L>
struct Depthwise {
    using In = typename L::In;
    using Out = typename L::Out;
    static constexpr int TAPS = L::window_height * L::window_width;
    static constexpr long ROW = (long)L::width * L::in_pitch;

    // Where one tile is: its first window's corner, and which of the window's rows are no padding.
    struct Place {
        const In* corner;
        Out* out;
        long pixel;
        int first_row, end_row;
    };

    // COUNT pixels in a row. Of the columns that they read, those from LOW to HIGH are no padding.
    template <int COUNT, int LOW, int HIGH, int N>
    static INLINE void lanes(const Place& at, const Operands& with, int channel) {
        const float* table = with.table + channel;
        const float* weights = (const float*)with.weights + (long)channel * TAPS;
        Floats sums[COUNT];
        UNROLLED for (int x = 0; x < COUNT; x++) sums[x] = load(table);
        _Pragma("GCC unroll 1") for (long y = at.first_row; y < at.end_row; y++)
            UNROLLED for (int x = 0; x < COUNT; x++)
                UNROLLED for (int tap = 0; tap < L::window_width; tap++) {
                    long column = x * L::step_across + tap * L::gap_across;
                    if (column < LOW || column >= HIGH) continue;
                    const In* from = at.corner + y * L::gap_down * ROW + column * L::in_pitch;
                    Floats value = L::start(load<N>(from + channel), table);
                    if constexpr (L::takes_largest)
                        sums[x] = at_least(value, sums[x]);
                    else
                        sums[x] += value * load(weights + (y * L::window_width + tap) * LANES);
                }
        write_out<L, COUNT, N>(sums, with, at.out, at.pixel, channel);
    }

    template <int COUNT, int LOW, int HIGH>
    static APART void tile(Place at, Operands with) {
        constexpr int REST = L::channels % LANES;
        for (int channel = 0; channel < L::channels - REST; channel += LANES)
            lanes<COUNT, LOW, HIGH, LANES>(at, with, channel);
        if constexpr (REST > 0) lanes<COUNT, LOW, HIGH, REST>(at, with, L::channels - REST);
    }

    // The tiles from X on. All that lie clear of both edges share one loop.
    template <int X>
    static INLINE void across(Place at, const Operands& with) {
        constexpr int COUNT = least(L::rows, L::out_width - X), STEP = COUNT * L::step_across;
        constexpr int SPAN = STEP - L::step_across + (L::window_width - 1) * L::gap_across + 1;
        constexpr int FIRST = X * L::step_across - L::left, ROOM = L::width - FIRST;
        constexpr int ALIKE = FIRST < 0 || ROOM < SPAN
                                  ? 1
                                  : least((ROOM - SPAN) / STEP + 1, (L::out_width - X) / COUNT);
        for (int each = 0; each < ALIKE; each++) {
            tile<COUNT, most(-FIRST, 0), least(ROOM, SPAN)>(at, with);
            at.corner += STEP * L::in_pitch, at.out += COUNT * L::out_pitch, at.pixel += COUNT;
        }
        if constexpr (X + ALIKE * COUNT < L::out_width) across<X + ALIKE * COUNT>(at, with);
    }

    static void compute(const In* in, Out* out, const Operands& with, long begin, long end) {
        for (long y = begin; y < end; y++) {
            long top = y * L::step_down - L::top, pixel = y * L::out_width;
            Place at{in + top * ROW - L::left * L::in_pitch, out + pixel * L::out_pitch, pixel};
            at.end_row = L::window_height;
            while (top + at.first_row * L::gap_down < 0) at.first_row++;
            while (top + (at.end_row - 1) * L::gap_down >= L::height) at.end_row--;
            across<0>(at, with);
        }
    }
};

// Each window's values side by side, which makes any Conv a Product.
template <class L>
struct Patches {
    using In = typename L::In;
    using Out = In;
    static constexpr int RUN = L::window_width * L::channels;

    static void compute(const In* in, Out* out, const Operands& with, long begin, long end) {
        const int zero = with.table[0];
        for (long y = begin; y < end; y++)
            for (long x = 0; x < L::out_width; x++) {
                Out* to = out + (y * L::out_width + x) * L::out_pitch;
                long left = x * L::step_across - L::left;
                bool whole = L::gap_across == 1 && L::in_pitch == L::channels && left >= 0 &&
                             left + L::window_width <= L::width;
                for (int down = 0; down < L::window_height; down++, to += RUN) {
                    long row = y * L::step_down - L::top + down * L::gap_down;
                    const In* from = in + (row * L::width + left) * L::in_pitch;
                    if (row < 0 || row >= L::height)
                        memset(to, zero, RUN * sizeof(In));
                    else if (whole)
                        memcpy(to, from, RUN * sizeof(In));
                    else
                        for (int tap = 0; tap < L::window_width; tap++) {
                            long gap = tap * L::gap_across, size = L::channels * sizeof(In);
                            if (left + gap < 0 || left + gap >= L::width)
                                memset(to + tap * L::channels, zero, size);
                            else
                                memcpy(to + tap * L::channels, from + gap * L::in_pitch, size);
                        }
                }
            }
    }
};
