// One thread block's share of DeltaNet or Mamba-2 in a decode step, in a launch of its own or in the resident kernel.
// It has one value head, for up to TOKENS tokens of one sequence.
//
// All warps hold the state, which is loaded before the inputs have arrived. Each thread also prepares one column of the
// head's q, k, v or z.
//
// With KEEPS_PENDING, updates are kept beside the state, as PendingUpdates explains. Without it the state is written
// after the result, so the next step has none to apply before its own. That is sooner, but cannot be undone for a
// draft.
#pragma once

#include "decoder/delta_net.cuh"
#include "decoder/links.cuh"
#include "wrappers/arithmetic.cuh"

template <int TOKENS, bool IS_MAMBA, bool KEEPS_PENDING>
struct DeltaStep {
  static_assert(KEEPS_PENDING || TOKENS == 1);
  static constexpr int THREADS = 32 * STATE_WARPS;
  static_assert(THREADS == 4 * STATE_SIZE);
  enum Part { QUERY, KEY, VALUE, GAINS };

  // Shared memory has a copy of the head's PendingUpdates, and then one of these for each token.
  struct Prepared {
    float vectors[4][STATE_SIZE];  // These are indexed by Part. The result later replaces the value.
    float4 squares[2];             // These are each warp's sums of squares, for the query and the key.
    float2 gates;
  };
  static_assert(sizeof(Prepared) == DELTA_TOKEN_BYTES);

  const DeltaNetParams& p;
  int head, first, count, position;  // `first` is the index in the batch of the token at `position`
  float* state;

  // Calls write(token's index, column, value) in all lanes of a warp, for STATE_SIZE columns.
  template <class Link, class Write>
  DEVICE void run(Link& link, u8* scratch, Write write) const {
    PendingUpdates& copy = *reinterpret_cast<PendingUpdates*>(scratch);
    Prepared* prepared = reinterpret_cast<Prepared*>(&copy + 1);
    const u32 thread = fresh_thread_x(), column = thread / 8 * 2;
    int pending = count_before(pending_of(p, state, head), position);
    const bool has_columns = !IS_MAMBA || column < p.state_columns;
    const float skip = IS_MAMBA ? p.skips[head] : 0;
    StateColumns columns(column_of(p, state, head, column), position == 0 || !has_columns, thread);
    prepare(link, prepared, [&] { fetch_updates(copy, pending); });
    cp_async_wait_all();
    bar_sync(0, THREADS);

    if (has_columns) columns.catch_up(copy, pending, column);
    const auto store_state = [&](int next_position) {
      if (has_columns) columns.store(column_of(p, state, head, column));
      if (thread == 0) pending_of(p, state, head).position = next_position;
    };
    if (KEEPS_PENDING && (position == 0 || pending + count > FEW_TOKENS)) store_state(position), pending = 0;

#pragma unroll 1
    for (int i = 0; i < (TOKENS == 1 ? 1 : count); i++) {
      auto& [vectors, squares, gates] = prepared[i];
      const auto unit = [](float4 parts) { return inverse_length((parts.x + parts.y) + (parts.z + parts.w)); };
      float2& value = reinterpret_cast<float2&>(vectors[VALUE][column]);
      const float2 given = value;
      const float2 deltas = IS_MAMBA ? float2{gates.y * given.x, gates.y * given.y}
                                     : columns.deltas(vectors[KEY], unit(squares[KEY]), given, gates);
      columns.decay(gates.x), columns.add(vectors[KEY], deltas);
      if constexpr (KEEPS_PENDING) {
        PendingUpdates& stored = pending_of(p, state, head);
        if (thread % 8 == 0) reinterpret_cast<float2&>(stored.updates[pending + i].deltas[column]) = deltas;
        if (thread < STATE_SIZE) stored.updates[pending + i].key[thread] = vectors[KEY][thread];
        if (thread == 0) stored.decays[pending + i] = gates.x;
      }
      const float2 result = columns.times(vectors[QUERY]);
      const float scale = IS_MAMBA ? 1 : unit(squares[QUERY]) * rsqrtf(p.key_size);
      const float2 skipped = IS_MAMBA ? float2{skip * given.x, skip * given.y} : float2{};
      __syncwarp();  // Other lanes must have read the value before it is replaced.
      if (thread % 8 == 0) value = {fmaf(result.x, scale, skipped.x), fmaf(result.y, scale, skipped.y)};
    }
    bar_sync(0, THREADS);

    if (const int i = thread / 32; i < count) {
      HeadVector gains;
#pragma unroll
      for (int n = 0; n < LANE_COLUMNS; n++) gains[n] = prepared[i].vectors[GAINS][lane_column(n, thread)];
      finish_head(p, IS_MAMBA, prepared[i].vectors[VALUE], gains, thread,
                  [&](int at, float y) { write(first + i, at, y); });
    }
    if (!KEEPS_PENDING) store_state(position + 1);
  }

 private:
  DEVICE void fetch_updates(PendingUpdates& copy, int pending) const {
    static_assert(sizeof copy.updates == 16 * THREADS);
    const auto fetch = [&](u32 offset) {
      cp_async<16>(shared_address(&copy) + offset, reinterpret_cast<const u8*>(&pending_of(p, state, head)) + offset);
    };
    const u32 offset = 16 * fresh_thread_x();
    if (offset < pending * sizeof(DeltaUpdate)) fetch(offset);
    if (offset < pending * sizeof(float)) fetch(sizeof copy.updates + offset);
  }

  // It calls before_inputs() once its own early loads are on their way.
  template <class Link, class BeforeInputs>
  DEVICE void prepare(Link& link, Prepared* prepared, BeforeInputs before_inputs) const {
    constexpr int HELD = 4;  // This many taps are loaded before the inputs have arrived.
    const u32 thread = fresh_thread_x(), part = thread / STATE_SIZE, column = thread % STATE_SIZE;
    const u32 group = u32(p.value_heads) / p.key_heads;
    const bool has_column = column < (part < VALUE ? p.key_size : p.value_size);
    const int own = part < VALUE ? part * p.key_heads + head / group : convolved_heads(p) + head;
    const int channel = first_channel(p, part == VALUE ? own - p.value_heads : own) + column;

    const KeptInputs kept(p, state, position);
    // Several value heads may share a query and a key. Only the first stores their inputs in the state.
    const bool keeps = part == VALUE || head % group == 0;
    const int taps = has_column && part != GAINS ? p.taps : 0;
    const auto tap = [&](int age) {
      return age < taps ? p.convolution[(taps - 1 - age) * p.convolution_pitch + channel] : 0;
    };
    // Returns the input `age` positions before the step's token i, if that is from before the step, and otherwise 0.
    const auto past = [&](int age, int i = 0) {
      return i < age && age < taps && age - i <= position ? kept.before(age - i)[channel] : 0;
    };
    float held_taps[HELD], window[HELD];
#pragma unroll
    for (int age = 0; age < HELD; age++) held_taps[age] = tap(age), window[age] = past(age);
    const float norm = has_column && part == GAINS ? (IS_MAMBA ? 1 : p.norm[column]) : 0;
    const float bias = IS_MAMBA && taps && p.convolution_bias ? p.convolution_bias[channel] : 0;
    const Gates gates(p, head, IS_MAMBA);
    const u32 gates_token = THREADS - 1 - thread;  // This thread computes the gates of this token, if there is one.
    before_inputs();

    const u32* inputs = reinterpret_cast<const u32*>(p.inputs) + first * p.inputs_pitch;
    float x[TOKENS], b, a;
    link.receive([&] {
      const auto read = [&](int i, int at, bool is_wanted) {
        return bit_cast<float>(link.read(inputs + (i * p.inputs_pitch + at), is_wanted));
      };
#pragma unroll
      for (int i = 0; i < TOKENS; i++) x[i] = read(i, channel, has_column && i < count);
      b = read(gates_token, gates.b, gates_token < count), a = read(gates_token, gates.a, gates_token < count);
    });
    if (gates_token < count) prepared[gates_token].gates = gates.of(b, a);

    // x rotates, so that x[0] is the present token's, and x[TOKENS - age] an earlier one's.
#pragma unroll 1
    for (int i = 0; i < (TOKENS == 1 ? 1 : count); i++) {
      const float own = window[0] = x[0];
      if (taps && keeps) kept.after(i)[channel] = own;
      float sum = bias;
#pragma unroll
      for (int age = HELD - 1; age >= 0; age--) {
        sum += held_taps[age] * window[age];
        if (age) window[age] = window[age - 1];
      }
#pragma unroll 1
      for (int age = HELD; age < p.taps; age++) {
        float earlier = past(age, i);
#pragma unroll
        for (int n = HELD; n < TOKENS; n++) earlier = n == age && age <= i ? x[TOKENS - n] : earlier;
        sum += tap(age) * earlier;
      }
#pragma unroll
      for (int n = 0; n < TOKENS; n++) x[n] = n + 1 < TOKENS ? x[n + 1] : own;

      const float z = part == GAINS ? own : sum, y = times_sigmoid(part == GAINS && p.has_sigmoid_gate ? 1 : z, z);
      const float squares = across_lanes(y * y, Sum{});
      prepared[i].vectors[part][column] = part == GAINS ? y * norm : y;
      if (part < VALUE && column % 32 == 0) (&prepared[i].squares[part].x)[column / 32] = squares;
    }
  }
};
