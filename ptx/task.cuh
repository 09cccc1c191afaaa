// What a thread block works on, and how its sums become results. Every GEMV kernel shares this.
//
//   grid x: groups of cta_rows rows     y: the inner axis, `vectors` at a time     z: the outer axis
#pragma once

#include "memory.cuh"
#include "params.cuh"

DEVICE u32 thread_index() { return threadIdx.y * blockDim.x + threadIdx.x; }
DEVICE u32 thread_count() { return blockDim.y * blockDim.x; }

struct Task {
  Batch vector;   // where x and out are; the first, if several vectors share the pass
  Batch weights;  // where the weights, their global scales and the bias are
  u32 first_row;
  int rows;
  bool done;      // an expert id chose no weights, and the results are already written

  DEVICE explicit Task(const Gemv& p, int vectors) {
    vector = {p.origin.outer + blockIdx.z, p.origin.inner + blockIdx.y * vectors};
    weights = vector;
    first_row = blockIdx.x * p.cta_rows;
    rows = min(p.cta_rows, p.rows - int(first_row));
    done = false;
    if (p.ids.data) choose_expert(p);
  }

  DEVICE void choose_expert(const Gemv& p) {
    griddepcontrol_wait();
    const u8* address = p.ids.at(vector);
    const i64 id = p.ids_type == Type::int64 ? load<i64>(address) : load<int>(address);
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
  DEVICE void prefetch_epilogue(const Gemv& p) const {
    if (!p.has_row_operands) return;
#pragma unroll 1
    for (int row = thread_index(); row < rows; row += thread_count()) {
      if (p.bias.data) prefetch_l2(p.bias.at(weights, first_row + row));
      if (p.w_scale[0].rows.data) prefetch_l2(p.w_scale[0].rows.at(weights, first_row + row));
      if (p.w_scale[1].rows.data) prefetch_l2(p.w_scale[1].rows.at(weights, first_row + row));
    }
  }
};

// Finishes the results of one vector.
struct Epilogue {
  const Gemv& p;
  Batch weights;
  u8* out;
  float x_scale;

  // `index` counts from the task's first vector.
  DEVICE Epilogue(const Gemv& p, const Task& task, int index) : p(p) {
    const Batch vector = {task.vector.outer, task.vector.inner + index};
    weights = {task.weights.outer, task.weights.inner + index};
    out = p.out.at(vector);
    x_scale = p.x_scale.at(vector, 0);
  }

  // `up_sum` counts only in a gated call.
  DEVICE void finish(u32 row, float sum, float up_sum) const {
    float y = sum * (p.w_scale[0].at(weights, row) * x_scale);
    if (p.gated) y = silu(y) * (up_sum * (p.w_scale[1].at(weights, row) * x_scale));
    if (p.bias.data) y += load_float(p.bias.at(weights, row), p.bias_type);
    store_float(out + row * p.out.step, p.out_type, y);
  }

  // The exponent is never positive, so nothing overflows and the quick division is good to 2 ulps.
  DEVICE static float silu(float gate) {
    const float decay = expf(-fabsf(gate));
    return __fdividef(gate < 0 ? gate * decay : gate, 1 + decay);
  }
};
