// The program of predict_c.py. Both sides have one thread, and take turns.
#include <algorithm>
#include <cstdio>
#include <ctime>
#include <opencv2/imgproc.hpp>
#include <vector>

#include "yolo_model.h"

extern "C" const float *skip_the_model(yolo_model *);
extern "C" const void *input_of(yolo_model *);

constexpr int CELLS = 8400, CLASSES = 80, SIDE = 640, TOP = 140, TURNS = 201;

struct Box {
    cv::Rect2f place;
    float score;
    int kind;
};

// Every buffer is made once, and the picture is resized straight into its border.
struct WithOpenCV {
    cv::Mat rgb, planes[3], boxed = cv::Mat(SIDE, SIDE, CV_8UC3), input = cv::Mat(3 * SIDE, SIDE, CV_32F);
    std::vector<Box> found, kept;

    void before(const cv::Mat &nv12, bool floats) {
        cv::cvtColor(nv12, rgb, cv::COLOR_YUV2RGB_NV12);
        cv::Mat inner = boxed.rowRange(TOP, SIDE - TOP);
        cv::resize(rgb, inner, inner.size(), 0, 0, cv::INTER_LINEAR);
        for (int top : {0, SIDE - TOP}) boxed.rowRange(top, top + TOP).reshape(1).setTo(114);
        if (!floats) return;
        cv::split(boxed, planes);
        for (int c = 0; c < 3; c++)
            planes[c].convertTo(input.rowRange(c * SIDE, (c + 1) * SIDE), CV_32F, 1 / 255.0);
    }

    void after(const float *head) {
        found.clear();
        kept.clear();
        for (int cell = 0; cell < CELLS; cell++) {
            const float *own = head + cell;
            Box box{{}, 0, 0};
            for (int kind = 0; kind < CLASSES; kind++)
                if (own[(4 + kind) * CELLS] > box.score) box = {{}, own[(4 + kind) * CELLS], kind};
            if (box.score < YOLO_MODEL_THRESHOLD) continue;
            float width = own[2 * CELLS], height = own[3 * CELLS];
            box.place = {(own[0] - width / 2) * 3, (own[CELLS] - height / 2 - TOP) * 3, width * 3, height * 3};
            found.push_back(box);
        }
        std::sort(found.begin(), found.end(), [](auto &a, auto &b) { return a.score > b.score; });
        for (const Box &box : found)
            if (std::none_of(kept.begin(), kept.end(), [&](const Box &better) {
                    float shared = (box.place & better.place).area();
                    float all = box.place.area() + better.place.area() - shared;
                    return box.kind == better.kind && shared / all > YOLO_MODEL_OVERLAP;
                }))
                kept.push_back(box);
    }
};

static double now() {
    timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return 1e3 * time.tv_sec + 1e-6 * time.tv_nsec;
}

static double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
}

int main(int, char **words) {
    bool floats = words[1][0] == 'f';
    cv::setNumThreads(1);
    cv::Mat coarse(27, 48, CV_8UC3), scene, planar, nv12(1620, 1920, CV_8U);
    cv::randu(coarse, 0, 256);
    cv::resize(coarse, scene, {1920, 1080});
    cv::cvtColor(scene, planar, cv::COLOR_RGB2YUV_I420);
    planar.copyTo(nv12);
    for (int i = 0, luma = 1920 * 1080; i < luma / 2; i++)
        nv12.data[luma + i] = planar.data[luma + i % 2 * luma / 4 + i / 2];

    yolo_model *model;
    npufit_options one_thread = {1, 0};
    npufit_frame frame = {NPUFIT_NV12_VIDEO, 1920, 1080, nv12.data, 0, nullptr};
    npufit_result result;
    if (yolo_model_open(&model, "model", &one_thread) || yolo_model_predict(model, &frame, nullptr, &result))
        return puts(yolo_model_error(model)), 1;
    const float *head = skip_the_model(model);

    WithOpenCV plain;
    std::vector<double> ours, before, after, ratios;
    for (int turn = 0; turn < TURNS; turn++) {
        double start = now();
        if (yolo_model_predict(model, &frame, nullptr, &result)) return 1;
        double second = now();
        plain.before(nv12, floats);
        double third = now();
        plain.after(head);
        double end = now();
        ours.push_back(second - start);
        before.push_back(third - second);
        after.push_back(end - third);
        ratios.push_back((second - start) / (end - second));
    }

    // Both must have done the same work.
    const cv::Mat &wanted = floats ? plain.input : plain.boxed;
    cv::Mat got(wanted.size(), wanted.type(), const_cast<void *>(input_of(model)));
    double distance = cv::norm(got, wanted, cv::NORM_L1) / (3 * SIDE * SIDE) * (floats ? 255 : 1);
    bool agree = distance < 1 && result.count && size_t(result.count) == plain.kept.size();
    for (int n = 0; agree && n < result.count; n++)
        agree = std::abs(result.items[n].box[1] - plain.kept[n].place.y) < 0.01 &&
                result.items[n].class_id == plain.kept[n].kind;
    printf("%s: npufit %.2f ms; OpenCV %s %.2f ms and the loop %.2f ms; ratio %.2f "
           "(medians of %d turns; %d boxes; the inputs differ by %.2f of 255)\n",
           words[1], median(ours), CV_VERSION, median(before), median(after), median(ratios), TURNS,
           result.count, distance);
    yolo_model_close(model);
    return agree ? 0 : (puts("The results differ."), 1);
}
