// Stages that follow each other go through an image together, one band of rows at a time, so that
// the tensors between them never leave the core's cache.
#pragma once
#include "stages.h"

extern "C" {
struct Team {
    void* barrier;
    int32_t size;
};
int TVMBackendParallelLaunch(int (*task)(int, Team*, void*), void* data, int tasks);
void* TVMBackendAllocWorkspace(int device, int number, uint64_t bytes, int type, int bits);
int TVMBackendFreeWorkspace(int device, int number, void* room);
}

// One image of the chain's input.
struct Source {
    static constexpr int STAGES = 0;
    const void* image;

    static long bytes(long) { return 0; }
    void start(const void* input, const Operands*, char*, long) { image = input; }
    const void* rows(long, long) { return image; }
};

template <template <class> class Kind, class L, class Before>
struct Stage {
    using Out = typename L::Out;
    static constexpr int STAGES = Before::STAGES + 1, HEIGHT = L::out_height;
    static constexpr long ROW = (long)L::out_width * L::out_pitch;

    Before before;
    Operands with;
    // The rows from `first` to `done`, for the next stage.
    Out* held;
    long first, done;

    // The rows of its input that so many of its own read, with the padding and without.
    static long span(long rows) {
        return (rows - 1) * L::step_down + (L::window_height - 1) * L::gap_down + 1;
    }
    static long reach(long rows) { return least(span(rows), L::height); }
    static long inside(long row) { return most(0, least(row, L::height)); }
    // The room that the stages before it need for so many of its rows, and with these rows too.
    static long earlier(long rows) { return Before::bytes(reach(rows)); }
    static long bytes(long rows) { return earlier(rows) + (rows * ROW * sizeof(Out) | 63) + 1; }

    void start(const void* input, const Operands* operands, char* room, long rows) {
        with = operands[STAGES - 1], held = (Out*)(room + earlier(rows)), first = done = 0;
        before.start(input, operands, room, reach(rows));
    }

    void compute(Out* out, long begin, long end) {
        long top = begin * L::step_down - L::top, bottom = top + span(end - begin);
        const void* in = before.rows(inside(top), inside(bottom));
        Kind<L>::compute((const typename L::In*)in, out, with, begin, end);
    }

    // Where row 0 would be. Calls go down the image, and the rows that two share are kept.
    const void* rows(long begin, long end) {
        if (first < begin && begin < done)
            memmove(held, held + (begin - first) * ROW, (done - begin) * ROW * sizeof(Out));
        first = begin, done = most(done, begin);
        if (done < end) compute(held - first * ROW, done, end), done = end;
        return held - first * ROW;
    }
};

// C is a struct from source.py. `tensors` are its input, constants, other tensors and output.
template <class C>
struct Chain {
    using Last = typename C::Last;
    const void* const* tensors;
    long band;

    // The threads share the rows of all images.
    int work(long member, long members) const {
        constexpr long ROWS = (long)C::images * Last::HEIGHT, PER_IMAGE = Last::HEIGHT * Last::ROW;
        char* room = (char*)TVMBackendAllocWorkspace(1, 0, Last::earlier(band) + 1, 1, 8);
        if (!room) return -1;
        long row = ROWS * member / members, stop = ROWS * (member + 1) / members;
        while (row < stop) {
            long image = row / Last::HEIGHT, begin = row % Last::HEIGHT;
            long count = least(Last::HEIGHT - begin, stop - row), bands = (count + band - 1) / band;
            const void* others[C::others + 1];
            Operands operands[Last::STAGES];
            C::find(tensors, image, others, operands);
            Last last;
            last.start((const char*)tensors[0] + image * C::image_bytes, operands, room, band);
            auto out = (typename Last::Out*)tensors[2 + C::others] + image * PER_IMAGE;
            for (long each = 0; each < bands; each++)
                last.compute(out, begin + count * each / bands, begin + count * (each + 1) / bands);
            row += count;
        }
        return TVMBackendFreeWorkspace(1, 0, room);
    }

    int run() {
        if (!C::parallel) return work(0, 1);
        auto task = [](int member, Team* team, void* chain) {
            return ((Chain*)chain)->work(member, team->size);
        };
        return TVMBackendParallelLaunch(task, this, 0);
    }
};
