// A product of the resident kernel, from the choice of its experts to its results.
#pragma once

#include "decoder/resident/one_token.cuh"
#include "decoder/resident/router.cuh"
#include "decoder/resident/several_tokens.cuh"
#include "products/epilogue.cuh"

// A thread finishes one row. Where there are threads to spare, several have the same row, and take its tokens in turn.
template <bool SEVERAL>
class Product {
  using Sums = std::conditional_t<SEVERAL, SeveralTokens, OneToken>;

  Worker& worker;
  const Layer& layer;
  Share share = Share(layer);

  // What a row needs is asked for before the product, since it may have to come from DRAM.
  float scales[2] = {1, 1}, gain = 1, bias = 0, residual = 0;

  struct Place {
    u32 band, chosen, row, first_token;
    bool is_there;
  };

  DEVICE u32 threads_of_a_row() const { return SEVERAL ? THREADS / BAND_ROWS / u32(share.bands) : 1; }

  DEVICE Place own_place() const {
    const u32 thread = fresh_thread_x(), first_token = SEVERAL ? thread / BAND_ROWS / share.bands : 0;
    const u32 band = thread / BAND_ROWS - first_token * share.bands;
    const auto [chosen, first_row] = share.place(layer, band);
    const u32 row = first_row + thread % BAND_ROWS;
    const bool has_band = SEVERAL ? first_token < min(threads_of_a_row(), worker.p.tokens) : band < share.bands;
    return {band, u32(chosen), row, first_token, has_band && row < layer.rows};
  }

  DEVICE float& residual_at(u32 token, u32 row) const {
    return worker.p.residual[token * worker.p.residual_pitch + row];
  }

  DEVICE void load_terms(const Place& own) {
    const Batch expert = {layer.has_slots() ? choice.experts[own.chosen] : 0u, 0};
    if (!layer.is_summed()) scales[0] = layer.scale[0].at(expert, own.row);
    if (layer.sides == 2) scales[1] = layer.scale[1].at(expert, own.row);
    if (layer.has_slots()) gain = layer.down_scale.at(expert, 0);
    if (layer.gain) gain = layer.gain[own.row];
    if (layer.bias) bias = layer.bias[own.row];
    if (layer.kind == Kind::residual) residual = residual_at(own.first_token, own.row);
  }

  DEVICE void finish(const Sums& sums, const Place& own, u32 token, u32 slot, u32 lanes) {
    const float norm = layer.x_squares ? inverse_rms(sums.squares_of(token), layer.columns, layer.epsilon) : 1;
    const auto result = [&](int side) {
      return sums.sum_of(own.band * layer.sides + side, own.row % BAND_ROWS, token) * norm * scales[side];
    };
    const u32 index = slot * layer.rows + own.row, offset = token * worker.p.handoff_pitch;
    float y = result(0) + bias;
    if (layer.kind == Kind::plain) {
      worker.handoff.send(layer.out + offset + index, bit_cast<u32>(y));
    } else if (layer.kind == Kind::gated) {
      y = layer.gates ? silu(worker.receive(layer.gates + offset + index)) * y : silu(y) * result(1);
      if (layer.has_experts) y *= choice.topk_weights[token][slot] * gain;
      if (layer.shared_gate) y *= sigmoid(worker.receive(layer.shared_gate + offset));
      worker.send_pair(layer.out + offset, index, y, lanes);
    } else {
      y += token == own.first_token ? residual : residual_at(token, own.row);
      residual_at(token, own.row) = y;
      if (!layer.gain) return;
      worker.send_pair(layer.out + offset, index, y * gain, lanes);
      float squares = y * y;
#pragma unroll
      for (int bit = 1; bit < BAND_ROWS; bit *= 2) squares += __shfl_xor_sync(lanes, squares, bit);
      if (index % BAND_ROWS == 0)
        worker.handoff.send(layer.out_squares + offset + index / BAND_ROWS, bit_cast<u32>(squares));
    }
  }

 public:
  DEVICE Product(Worker& worker, const Layer& layer) : worker(worker), layer(layer) {}

  DEVICE void run(const int& phase) {
    if (share.bands <= 0) return;
    Place own = own_place();
    if (own.is_there) load_terms(own);
    worker.cursor.find_ring();
    Sums sums(worker, layer, share);
    sums.run(phase);
    worker.mark(phase, 2);

    if (SEVERAL) share = Share(layer), own = own_place();  // again, since x needed the registers
#pragma unroll 1
    for (u32 turn = 0; turn < (SEVERAL ? worker.p.tokens : 1); turn += threads_of_a_row()) {
      const u32 token = own.first_token + turn;
      const bool has_token = own.is_there && (!SEVERAL || tokens.is_running(token));
      const u32 slot = has_token && layer.has_slots() ? choice.slots[own.chosen][token] : 0;
      const bool is_wanted = has_token && slot != Choice::NO_SLOT;
      const u32 lanes = __ballot_sync(ALL_LANES, is_wanted);
      if (is_wanted) finish(sums, own, token, slot, lanes);
    }
  }
};

template <bool SEVERAL>
DEVICE void run_product(Worker& worker, const Layer& layer, const int& phase) {
  if (layer.router.logits) SEVERAL ? route_several(worker, layer.router) : route_one(worker, layer.router);
  Product<SEVERAL>(worker, layer).run(phase);
}
