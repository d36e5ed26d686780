/* Written by npufit. real = (raw - zero_point) * scale.
 * Tensors are dense and in row order here: take out a runtime's padding first. */
#pragma once
#include <math.h>
#include <stddef.h>
#include <stdint.h>

/* Input x: int8 [1 x 3 x 8 x 8] */
static const float integers_x_scale[1] = {
    2.999999933e-02f
};
static const int32_t integers_x_zero_point[1] = {
    -4
};

static inline int8_t integers_x_raw(float real, size_t i) {
    (void)i;
    float raw = rintf(real / integers_x_scale[0]) + (float)integers_x_zero_point[0];
    return (int8_t)fminf(fmaxf(raw, -128.0f), 127.0f);
}

/* Output 0, y: int8 [1 x 4 x 8 x 8] */
static const float integers_y_scale[4] = {
    9.999999776e-03f, 1.999999955e-02f, 2.999999933e-02f, 3.999999911e-02f
};
static const int32_t integers_y_zero_point[4] = {
    0, 3, -5, 9
};

static inline float integers_y_real(const int8_t *raw, size_t i) {
    return (float)(raw[i] - integers_y_zero_point[i / 64 % 4 * 1]) * integers_y_scale[i / 64 % 4 * 1];
}
