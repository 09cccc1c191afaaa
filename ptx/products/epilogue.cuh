// Turns sums into results. Every GEMV kernel shares this epilogue.
//
// The functions take ROWS consecutive rows of one vector, so that those share the branches and their loads are in
// flight together. Rows past the last are read as if they were the last, and are not written.
#pragma once

#include "core/params.cuh"
#include "wrappers/memory.cuh"

// Returns the place of a vector, or of its expert id, given its index among all of a call's.
DEVICE BatchIndex place_of(const Gemv& p, u32 index) { return {index / p.sizes.inner, index % p.sizes.inner}; }

// expert_at returns these for an expert id that selects no weights.
enum : int { NEGATIVE_ID = -1, ID_TOO_LARGE = -2 };
// Kernels that group ids count them in a bin for each expert. These two have bins too, so that their results are
// written like any others.
constexpr int FIRST_EXPERT_BIN = -ID_TOO_LARGE;

DEVICE int expert_of(const Gemv& p, i64 id) { return id < 0 ? NEGATIVE_ID : id >= p.expert_count ? ID_TOO_LARGE : id; }

DEVICE int expert_at(const Gemv& p, BatchIndex vector) {
  const u8* address = p.experts.at(vector);
  return expert_of(p, p.experts_type == Type::int64 ? load<i64>(address) : load<int>(address));
}

DEVICE float product_without_weights(int expert) { return expert == NEGATIVE_ID ? 0 : not_a_number(); }

// Returns a slot's term in the sum over experts. It is rounded on its own, so that every kernel sums the same terms.
DEVICE float weighted(const Gemv& p, BatchIndex slot, int expert, float product) {
  return expert == NEGATIVE_ID ? 0 : __fmul_rn(load_float(p.expert_weights.at(slot), p.expert_weights_type), product);
}

// The epilogue runs while memory is idle, so it should not have to wait for DRAM.
// This is only a hint, so it may come before griddepcontrol_wait.
DEVICE void prefetch_epilogue(const Gemv& p, BatchIndex weights, u32 row) {
  const auto prefetch = [&](const Strided& operand) {
    if (operand.data && (operand.step || row == 0)) prefetch_l2(operand.at(weights, row));
  };
  prefetch(p.bias);
  prefetch(p.w_scale[0].rows);
  if (p.gated) prefetch(p.w_scale[1].rows);
}

// Returns x · sigmoid(z). The exponent is never positive, so nothing overflows and the division is good to 2 ulps.
DEVICE float times_sigmoid(float x, float z) {
  const float decay = expf(-fabsf(z));
  return __fdividef(z < 0 ? x * decay : x, 1 + decay);
}

DEVICE float silu(float x) { return times_sigmoid(x, x); }

// GELU's usual form is x · (1 + tanh(u)) / 2, with u = √(2/π) · (x + 0.044715 x³). That equals x · sigmoid(2u).
DEVICE float activated_gate(Activation activation, float x) {
  return times_sigmoid(x, activation == Activation::gelu_tanh ? x * fmaf(x * x, 0.0713548163f, 1.59576912f) : x);
}

// In this form, whatever is not finite stays so.
DEVICE float relu2(float x) { return x * fmaxf(x, 0); }
DEVICE float activated_result(Activation activation, float x) { return activation == Activation::relu2 ? relu2(x) : x; }

template <int ROWS, class Work>
DEVICE void for_rows(const Gemv& p, u32 first_row, Work work) {
#pragma unroll
  for (int i = 0; i < ROWS; i++) work(i, i ? min(first_row + i, p.rows - 1) : first_row);
}

// The global scales and the bias of some rows, which turn their sums into products.
template <int ROWS>
struct RowTerms {
  float scale[ROWS], up_scale[ROWS], bias[ROWS] = {};

  // `vector` is where x is, and `weights` where the weights, their global scales and the bias are.
  DEVICE RowTerms(const Gemv& p, BatchIndex vector, BatchIndex weights, u32 first_row) {
    const auto each = [&](auto work) { for_rows<ROWS>(p, first_row, work); };
    each([&](int i, u32) {
      scale[i] = p.w_scale[0].number * p.x_scale.number;
      up_scale[i] = p.w_scale[1].number * p.x_scale.number;
    });
    if (!p.has_epilogue_arrays) return;
    const float x_scale = p.x_scale.at(vector, 0);
    each([&](int i, u32 row) { scale[i] = p.w_scale[0].at(weights, row) * x_scale; });
    if (p.gated) each([&](int i, u32 row) { up_scale[i] = p.w_scale[1].at(weights, row) * x_scale; });
    if (p.bias.data) each([&](int i, u32 row) { bias[i] = load_float(p.bias.at(weights, row), p.bias_type); });
  }

  DEVICE float plain(const Gemv& p, int i, float sum) const {
    return activated_result(p.activation, fmaf(sum, scale[i], bias[i]));
  }
  DEVICE float gated(const Gemv& p, int i, float sum, float up_sum) const {
    return activated_gate(p.activation, sum * scale[i]) * (up_sum * up_scale[i]);
  }
};

// Adds the residual, which may be `out` itself, and stores the results in the type of `out`.
template <int ROWS>
DEVICE void write_results(const Gemv& p, BatchIndex vector, u32 first_row, float (&y)[ROWS]) {
  const auto each = [&](auto work) { for_rows<ROWS>(p, first_row, work); };
  if (p.residual.data) each([&](int i, u32 row) { y[i] += load_float(p.residual.at(vector, row), p.residual_type); });
  each([&](int i, u32 row) {
    if (row == first_row + i) store_float(p.out.at(vector, row), p.out_type, y[i]);
  });
}
