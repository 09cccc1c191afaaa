// What a thread block works on, and how its sums become results. Every GEMV kernel shares this.
//
//   grid x: groups of cta_rows rows     y: the inner axis, `vectors` at a time     z: the outer axis
#pragma once

#include "core/params.cuh"
#include "wrappers/memory.cuh"

DEVICE u32 thread_index() { return threadIdx.y * blockDim.x + threadIdx.x; }
DEVICE u32 thread_count() { return blockDim.y * blockDim.x; }

// One row's sum for one vector, which is counted from the task's first.
struct Result {
  u32 row, vector;
  float sum, up_sum;  // the second only in a gated call
  bool wanted;
};

struct Task {
  Batch vector;   // where x and out are; the first, if several vectors share the pass
  Batch weights;  // where the weights, their global scales and the bias are
  u32 first_row;
  int rows;
  bool done;  // an expert id chose no weights, and the results are already written

  DEVICE explicit Task(const Gemv& p, int vectors) {
    vector = {p.origin.outer + blockIdx.z, p.origin.inner + blockIdx.y * vectors};
    weights = vector;
    first_row = blockIdx.x * p.cta_rows;
    rows = min(p.cta_rows, p.rows - int(first_row));
    done = false;
    if (p.expert_count) choose_expert(p);
  }

  DEVICE void choose_expert(const Gemv& p) {
    const u8* address = p.experts.at(vector);
    // Only a hint: L2 will see whatever the kernel before writes there.
    if (first_row + thread_index() == 0) prefetch_l2(address);
    griddepcontrol_wait();
    const i64 id = p.experts_type == Type::int64 ? load<i64>(address) : load<int>(address);
    weights = {u32(id), 0};
    done = id < 0 || id >= p.expert_count;
    if (!done) return;
#pragma unroll 1
    for (int row = thread_index(); row < rows; row += thread_count()) {
      store_float(p.out.at(vector, first_row + row), p.out_type, id < 0 ? 0 : not_a_number());
    }
  }

  // The epilogue runs while memory is idle, so it should not have to wait for DRAM.
  // This is only a hint, so it may come before griddepcontrol_wait.
  DEVICE void prefetch_epilogue(const Gemv& p, u32 row) const {
    if (!p.has_epilogue_arrays || row >= rows) return;
    const auto prefetch = [&](const Strided& operand) {
      if (operand.data && (operand.step || first_row + row == 0)) prefetch_l2(operand.at(weights, first_row + row));
    };
    prefetch(p.bias);
    prefetch(p.w_scale[0].rows);
    if (p.gated) prefetch(p.w_scale[1].rows);
  }

  // Takes several results, so that they share the branches and their loads are in flight together.
  template <int COUNT>
  DEVICE void finish(const Gemv& p, const Result (&results)[COUNT]) const {
    float scale[COUNT], up_scale[COUNT], y[COUNT];
    const auto each = [&](auto work) {
#pragma unroll
      for (int i = 0; i < COUNT; i++) work(i, results[i]);
    };
    each([&](int i, const Result&) {
      scale[i] = p.w_scale[0].number * p.x_scale.number;
      up_scale[i] = p.w_scale[1].number * p.x_scale.number;
      y[i] = 0;
    });
    if (p.has_epilogue_arrays) {
      each([&](int i, const Result& result) {
        if (!result.wanted) return;
        const Batch matrix = weights.after(result.vector);
        const float x_scale = p.x_scale.at(vector.after(result.vector), 0);
        scale[i] = p.w_scale[0].at(matrix, result.row) * x_scale;
        if (p.gated) up_scale[i] = p.w_scale[1].at(matrix, result.row) * x_scale;
        if (p.bias.data) y[i] = load_float(p.bias.at(matrix, result.row), p.bias_type);
      });
    }
    if (p.gated) {
      each([&](int i, const Result& result) { y[i] = silu(result.sum * scale[i]) * (result.up_sum * up_scale[i]); });
    } else {
      each([&](int i, const Result& result) { y[i] = fmaf(result.sum, scale[i], y[i]); });
    }
    each([&](int i, const Result& result) {
      if (result.wanted) store_float(p.out.at(vector.after(result.vector), result.row), p.out_type, y[i]);
    });
  }

  // The exponent is never positive, so nothing overflows and the quick division is good to 2 ulps.
  DEVICE static float silu(float gate) {
    const float decay = expf(-fabsf(gate));
    return __fdividef(gate < 0 ? gate * decay : gate, 1 + decay);
  }
};
