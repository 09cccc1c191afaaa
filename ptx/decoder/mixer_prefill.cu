// A mixer for hundreds of tokens or more. It is four launches:
//
//   mixer_norm     adds the last block's result to the streams, and norms each into bfloat16
//   mixer_terms    multiplies each normed stream by its own columns of `down`
//   mixer_hidden   adds those terms up, and makes the x of the next product, and the shares
//   mixer_mix      multiplies by `up`, and mixes the normed streams
//
// In the two products, a thread block has a tile of 128 tokens by 128 rows of weights. K is split only by stream, so a
// token's bits do not depend on the others.

#include "decoder/mixers.cuh"

extern __shared__ __align__(16) u8 shared[];

namespace {

constexpr int THREADS = 32 * MIXER_TILE_WARPS, STAGE_COLUMNS = 32, ROW_BYTES = 2 * STAGE_COLUMNS;
constexpr int STAGE_BYTES = 2 * MIXER_TILE * ROW_BYTES, STAGES = MIXER_SHARED_BYTES / STAGE_BYTES;
static_assert(MIXER_TILE == 128 && THREADS == 256);

// A stage has 32 columns of the tile's tokens, and then of its weights. The 16-byte pieces of each of its rows are
// swizzled, so that ldmatrix finds eight rows in different banks.
DEVICE u32 piece_offset(int row, int piece) { return row * ROW_BYTES + 16 * (piece ^ row / 2 % 4); }

// Returns which of the tile's rows of weights a stage has in a place. In this order, a lane's sums from four products
// of a tensor core are for eight consecutive rows.
DEVICE int weights_row(int place) { return place / 32 * 32 + place % 8 / 2 * 8 + place % 32 / 8 * 2 + place % 2; }

// A warp has 64 tokens by 32 rows of the tile. Lane 4g+t has every eighth of those tokens from g on, and rows 8t to
// 8t+7.
struct Sums {
  static constexpr int TOKENS = 8, ROWS = 8;
  float values[TOKENS / 2][ROWS / 2][4] = {};

  DEVICE static int warps_first_token() { return threadIdx.x / 32 % 2 * 64; }
  DEVICE static int token(int i) { return warps_first_token() + 8 * i + threadIdx.x % 32 / 4; }
  DEVICE static int warps_first_row() { return threadIdx.x / 64 * 32; }
  DEVICE static int first_row() { return warps_first_row() + ROWS * (threadIdx.x % 4); }
  DEVICE float at(int i, int row) const { return values[i / 2][row / 2][i % 2 * 2 + row % 2]; }

  DEVICE void add(u32 stage) {
    const u32 lane = threadIdx.x % 32, x_offset = piece_offset(warps_first_token() + lane % 16, lane / 16);
    const u32 w_offset = piece_offset(MIXER_TILE + warps_first_row() + lane % 8, lane / 8);
    Values w[ROWS / 2];
#pragma unroll
    for (int j = 0; j < ROWS / 2; j++) w[j] = bit_cast<Values>(ldmatrix_x4(stage + w_offset + 8 * j * ROW_BYTES));
#pragma unroll
    for (int n = 0; n < TOKENS; n++) {
      const int i = n % 4, piece = n / 4 * 2;
      const Values x = bit_cast<Values>(ldmatrix_x4(stage + (x_offset ^ 16 * piece) + 16 * i * ROW_BYTES));
#pragma unroll
      for (int j = 0; j < ROWS / 2; j++)
        mma_m16n8k16(values[i][j], x.pairs, {w[j].pairs[piece], w[j].pairs[piece + 1]});
    }
  }
};

// A tile's rows of a bfloat16 matrix. The last one stands in for any past `count`.
struct Rows {
  const u8* first;
  int row_bytes, count;

  DEVICE const u8* at(int row) const { return first + min(row, count - 1) * row_bytes; }
};

// Multiplies a tile of x by one or more tiles of weights in turn, through a ring of stages in shared memory.
class Products {
  const Rows x;
  Rows w;  // This is the tile that is being fetched.
  const int columns;
  const i64 tile_step;  // Each tile of weights is this many bytes after the last.
  int tiles_to_fetch, next_column = 0;
  u32 stage = 0;

  DEVICE static u32 address_of(u32 stage) { return shared_address(shared) + stage % STAGES * STAGE_BYTES; }

  DEVICE void fetch(u32 stage) {
    if (tiles_to_fetch) {
      const int column = next_column + 8 * (threadIdx.x % 4);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int place = 64 * i + threadIdx.x / 4;
        const u8* row = i < 2 ? x.at(place) : w.at(weights_row(place - MIXER_TILE));
        cp_async<16>(address_of(stage) + piece_offset(place, threadIdx.x % 4), row + 2 * min(column, columns - 8),
                     column < columns ? 16 : 0);
      }
      if ((next_column += STAGE_COLUMNS) >= columns) next_column = 0, w.first += tile_step, tiles_to_fetch--;
    }
    cp_async_commit_group();
  }

 public:
  DEVICE Products(Rows x, Rows w, int columns, int tiles = 1, i64 tile_step = 0)
      : x(x), w(w), columns(columns), tile_step(tile_step), tiles_to_fetch(tiles) {
#pragma unroll
    for (int i = 0; i < STAGES - 1; i++) fetch(i);
  }

  DEVICE Sums next() {
    Sums sums;
#pragma unroll 1
    for (int column = 0; column < columns; column += STAGE_COLUMNS, stage++) {
      cp_async_wait_group<STAGES - 2>();
      __syncthreads();
      if (Sums::warps_first_row() < w.count) sums.add(address_of(stage));
      fetch(stage + STAGES - 1);
    }
    return sums;
  }
};

DEVICE u8* normed_at(const MixerParams& p, int token, int stream, int column = 0) {
  return p.normed + 2 * (i64{token * p.sum.count + stream} * p.sum.width + column);
}

}  // namespace

// grid x: streams     y: tokens
extern "C" __global__ __launch_bounds__(THREADS) void mixer_norm(const __grid_constant__ MixerParams p) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int stream = blockIdx.x, token = blockIdx.y, width = p.sum.width;
  float* own = p.sum.streams + (token * p.sum.count + stream) * width;
  float squares = 0;
#pragma unroll 1
  for (int first = 4 * threadIdx.x; first < width; first += 8 * THREADS) {
    const int columns[2] = {first, first + 4 * THREADS};
    const float4 quads[2] = {updated_quad(p.sum, token, stream, columns[0]),
                             updated_quad(p.sum, token, stream, columns[1], columns[1] < width)};
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const auto [a, b, c, d] = quads[i];
      if (p.sum.result && columns[i] < width) *reinterpret_cast<float4*>(own + columns[i]) = quads[i];
      squares += a * a + b * b + c * c + d * d;
    }
  }
  const float scale = inverse_rms(across_block(squares, Sum{}), width, p.epsilon);
#pragma unroll 2
  for (int column = 4 * threadIdx.x; column < width; column += 4 * THREADS) {
    const float4 x = quad_at(own + column), gain = quad_at(p.gains + stream * width + column);
    const float y[4] = {x.x * scale * gain.x, x.y * scale * gain.y, x.z * scale * gain.z, x.w * scale * gain.w};
    store_floats(normed_at(p, token, stream, column), Type::bfloat16, y);
  }
}

// grid x: tiles of tokens     y: streams     z: tiles of the rows of `down`, of which the last often has very few
extern "C" __global__ __launch_bounds__(THREADS, 2) void mixer_terms(const __grid_constant__ MixerParams p) {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const int first = blockIdx.x * MIXER_TILE, stream = blockIdx.y, start = blockIdx.z * MIXER_TILE, width = p.sum.width;
  const Rows x = {normed_at(p, first, stream), 2 * p.sum.count * width, p.tokens - first};
  const Rows w = {p.down + start * p.down_row_bytes + 2 * stream * width, p.down_row_bytes, p.down_rows - start};
  const Sums sums = Products(x, w, width).next();
#pragma unroll
  for (int n = 0; n < 2 * Sums::TOKENS; n++) {
    const int i = n / 2, own = n % 2 * 4, token = first + Sums::token(i), row = start + Sums::first_row() + own;
    if (token >= p.tokens || row >= p.down_rows) continue;
    const float4 quad = {sums.at(i, own), sums.at(i, own + 1), sums.at(i, own + 2), sums.at(i, own + 3)};
    *reinterpret_cast<float4*>(p.terms + (token * p.sum.count + stream) * p.terms_pitch + row) = quad;
  }
}

// grid x: tokens
//
// A thread has four values of a row of `hidden`.
extern "C" __global__ void mixer_hidden(const __grid_constant__ MixerParams p) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int token = blockIdx.x, offset = 8 * threadIdx.x;
  if (offset < p.up_row_bytes) store(p.hidden + token * p.up_row_bytes + offset, hidden_quad(p, token, offset / 2));
  if (p.new_shares && threadIdx.x < p.sum.count) write_new_share(p, token, threadIdx.x);
}

// grid x: tiles of tokens     y: tiles of the columns of `out`
extern "C" __global__ __launch_bounds__(THREADS, 1) void mixer_mix(const __grid_constant__ MixerParams p) {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const int first = blockIdx.x * MIXER_TILE, start = blockIdx.y * MIXER_TILE, width = p.sum.width;
  const int column = start + Sums::first_row(), row_bytes = p.up_row_bytes;
  const Rows x = {p.hidden + first * row_bytes, row_bytes, p.tokens - first};
  const Rows w = {p.up + start * row_bytes, row_bytes, width - start};
  Products products(x, w, row_bytes / 2, p.sum.count, i64{width} * row_bytes);

  float mixed[Sums::TOKENS][Sums::ROWS] = {};
#pragma unroll 1
  for (int stream = 0; stream < p.sum.count; stream++) {
    Values normed[Sums::TOKENS];
#pragma unroll
    for (int i = 0; i < Sums::TOKENS; i++) {
      const u8* own = normed_at(p, min(first + Sums::token(i), p.tokens - 1), stream, min(column, width - Sums::ROWS));
      normed[i] = bit_cast<Values>(load<uint4>(own));
    }
    const Sums gates = products.next();
#pragma unroll
    for (int n = 0; n < Sums::TOKENS * Sums::ROWS; n++) {
      const int i = n / Sums::ROWS, row = n % Sums::ROWS;
      const float2 pair = __bfloat1622float2(normed[i].pairs[row / 2]);
      mixed[i][row] += __fdividef(row % 2 ? pair.y : pair.x, 1 + __expf(-gates.at(i, row)));
    }
  }

  const float mean = __fdividef(1, p.sum.count);
#pragma unroll
  for (int i = 0; i < Sums::TOKENS; i++) {
    const int token = first + Sums::token(i);
    const auto rounded_quad = [&](const float* y) {
      return round_to_16_bits({y[0] * mean, y[1] * mean, y[2] * mean, y[3] * mean}, p.out_type);
    };
    const uint2 low = rounded_quad(mixed[i]), high = rounded_quad(mixed[i] + 4);
    if (token < p.tokens && column < width)
      store(p.out + 2 * (token * width + column), uint4{low.x, low.y, high.x, high.y});
  }
}
