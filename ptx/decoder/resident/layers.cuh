// Runs a product phase of the resident kernel, from the choice of its experts to the sending of its results.
#pragma once

#include "decoder/resident/one_token.cuh"
#include "decoder/resident/router.cuh"
#include "decoder/resident/several_tokens.cuh"
#include "products/epilogue.cuh"

// Each thread turns the sums of one row into results. Where there are threads to spare, several have the same row, and
// take its tokens in turn.
template <bool SEVERAL>
class Product {
  using Sums = std::conditional_t<SEVERAL, SeveralTokens, OneToken>;

  Worker& worker;
  const ProductParams& layer;
  AssignedBands assigned = AssignedBands(layer);

  // These are loaded before the multiplication, since they may have to come from DRAM.
  float scale = 0, gain = 0, bias = 0;
  // In a residual product this is the residual stream's value for the thread's first token. Otherwise it is up's scale.
  float other = 0;

  struct Place {
    u32 band, chosen, row, first_token, token_step;
    bool is_there;
  };

  DEVICE Place own_place() const {
    const u32 thread = fresh_thread_x(), band_bits = SEVERAL ? 32 - __clz(assigned.bands - 1) : 5;
    const u32 band = thread / BOX_ROWS & (1 << band_bits) - 1, first_token = thread / BOX_ROWS >> band_bits;
    const auto [chosen, first_row] = assigned.place(layer, band);
    const u32 row = first_row + thread % BOX_ROWS;
    const bool is_there = band < assigned.bands && row < layer.rows && (!SEVERAL || first_token < worker.p.tokens);
    return {is_there ? band : 0,
            u32(chosen),
            row,
            SEVERAL ? first_token : 0,
            u32(THREADS / BOX_ROWS) >> band_bits,
            is_there};
  }

  DEVICE float& residual_at(u32 token, u32 row) const {
    return worker.p.residual[token * worker.p.residual_pitch + row];
  }

  DEVICE void load_terms(const Place& own) {
    const u32 expert = routing.experts[own.chosen];
    scale = layer.scales[0].at(expert, own.row), gain = layer.gain.at(expert, own.row),
    bias = layer.bias.at(expert, own.row);
    other = layer.kind == Kind::residual ? residual_at(own.first_token, own.row) : layer.scales[1].at(expert, own.row);
  }

  // Computes and sends one token's results. A whole warp calls this, so even lanes that are not wanted must pass a band
  // and a token that exist.
  DEVICE void finish(const Sums& sums, const Place& own, u32 token, u32 slot, bool is_wanted) {
    const float of_x = inverse_rms(squares_of(token), layer.columns, layer.epsilon);
    const float norm = layer.x_squares ? of_x : 1;
    const auto result = [&](int side) {
      return sums.sum_of(own.band * layer.sides + side, own.row % BOX_ROWS, token) * norm * (side ? other : scale);
    };
    const u32 index = slot * layer.rows + own.row, offset = token * worker.p.handoff_pitch;
    float y = result(0) + bias;
    if (layer.kind == Kind::plain) {
      if (is_wanted) worker.handoff.send(layer.out + offset + index, bit_cast<u32>(y));
    } else if (layer.kind == Kind::gated) {
      y = layer.gates ? silu(worker.receive(layer.gates + offset + index, is_wanted)) * y : silu(y) * result(1);
      if (layer.has_slots && is_wanted) y *= routing.topk_weights[token][slot] * gain;
      if (layer.shared_gate) y *= sigmoid(worker.receive(layer.shared_gate + offset, is_wanted));
      worker.send_pair(layer.out + offset, index, y, is_wanted);
    } else {
      y += token == own.first_token || !is_wanted ? other : residual_at(token, own.row);
      if (is_wanted) residual_at(token, own.row) = y;
      if (!layer.out) return;
      BandWord band;
      if (layer.out_is_float16) {
        band = BandWord::with_unit(y, y * gain);
        worker.send_pair<Type::float16>(layer.out + offset, index, y * gain * band.inverse_unit(), is_wanted);
      } else {
        worker.send_pair(layer.out + offset, index, y * gain, is_wanted);
        band = BandWord::without_unit(y);
      }
      if (is_wanted && index % BOX_ROWS == 0)
        worker.handoff.send(layer.out_squares + index / BOX_ROWS * (SEVERAL ? FEW_TOKENS : 1) + token, band.word);
    }
  }

 public:
  DEVICE Product(Worker& worker, const ProductParams& layer) : worker(worker), layer(layer) {}

  DEVICE void run(const int& phase) {
    if (assigned.bands <= 0) return;
    Place own = own_place();
    if (own.is_there) load_terms(own);
    Sums sums(worker, layer, assigned);
    sums.run(phase);
    worker.record_time(phase, 2);

    // These are computed again rather than kept, since x needed the registers.
    if (SEVERAL) assigned = AssignedBands(layer), own = own_place();
#pragma unroll 1
    for (u32 turn = 0; turn < (SEVERAL ? worker.p.tokens : 1); turn += own.token_step) {
      const u32 token = own.first_token + turn;
      const bool has_token = own.is_there && (!SEVERAL || tokens.is_running(token));
      const u32 slot = has_token && layer.has_slots ? routing.slots[own.chosen][token] : 0;
      const bool is_wanted = has_token && slot != Routing::NO_SLOT;
      if (__any_sync(ALL_LANES, is_wanted)) finish(sums, own, token % FEW_TOKENS, slot, is_wanted);
    }
  }
};

template <bool SEVERAL>
DEVICE void run_product(Worker& worker, const ProductParams& layer, const int& phase) {
  if (layer.router.logits) SEVERAL ? route_several(worker, layer.router) : route_one(worker, layer.router);
  Product<SEVERAL>(worker, layer).run(phase);
}
