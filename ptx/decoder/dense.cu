// Products with dense weights: the head, routers, and layers that a checkpoint left in 16 bits.
//
//   grid x: tokens, up to 8 * GROUPS at a time, or one with experts     y: 16 rows each     z: unsummed slots
//
// The warps divide K among them. Lane 4g+t loads octets of rows g and g+8, and the same columns of vector g in each
// group, straight into a tensor core's registers. That permutes the columns, which does not matter to a sum.
//
// A kernel that runs BESIDE the launch before needs nothing from it, and so does not wait until its own end. That launch
// must let it start only once all earlier ones have ended.

#include "core/decode.cuh"
#include "decoder/params.cuh"
#include "products/epilogue.cuh"

extern __shared__ float shared_sums[];

namespace {

constexpr int ROWS = DENSE_ROWS, STEP_COLUMNS = DENSE_COLUMNS, OCTETS = STEP_COLUMNS / 32;

// XPair is the type of two values of x.
template <class Element, class XPair>
struct Weights {
  static constexpr bool BOTH_FLOAT16 = std::is_same_v<Element, half> && std::is_same_v<XPair, half2>;
  using Values = Octet<std::conditional_t<BOTH_FLOAT16, half2, nv_bfloat162>>;

  u32 words[sizeof(Element) / 2][4];

  DEVICE void read(const u8* row, int column) {
#pragma unroll
    for (int i = 0; i < sizeof(Element) / 2; i++)
      ld_global_streaming(words[i], row + column * sizeof(Element) + 16 * i);
  }

  // Two bfloat16 terms hold all of a float16, and 16 bits of a float32.
  static constexpr int TERMS = std::is_same_v<Element, nv_bfloat16> || BOTH_FLOAT16 ? 1 : 2;

  DEVICE Values term(int which) const {
    Values term;
    if constexpr (TERMS == 1) {
      memcpy(&term, words, sizeof term);
    } else {
      Element values[8];
      memcpy(values, words, sizeof values);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float low = values[2 * i], high = values[2 * i + 1];
        const nv_bfloat162 head = __floats2bfloat162_rn(low, high);
        term.pairs[i] = which ? __floats2bfloat162_rn(low - __low2float(head), high - __high2float(head)) : head;
      }
    }
    return term;
  }
};

template <class Element, class XPair, int GROUPS, bool BESIDE>
DEVICE void add_products(float (&sums)[GROUPS][4], const DenseParams& p, BatchIndex first, u32 vectors, u32 expert) {
  const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, row = blockIdx.y * ROWS + g;
  const u8 *upper = p.w.at({expert, 0}, min(row, p.rows - 1)), *lower = p.w.at({expert, 0}, min(row + 8, p.rows - 1));
#pragma unroll 1
  for (int step = threadIdx.x / 32 * STEP_COLUMNS; step < p.pitch; step += blockDim.x / 32 * STEP_COLUMNS) {
    Weights<Element, XPair> w[OCTETS][2];
#pragma unroll
    for (int i = 0; i < OCTETS; i++) {
      const int column = min(step + 32 * i + 8 * t, p.pitch - 8);  // Past the end, x is zero.
      w[i][0].read(upper, column), w[i][1].read(lower, column);
    }
    griddepcontrol_launch_dependents();
    if (!BESIDE) griddepcontrol_wait();
#pragma unroll
    for (int n = 0; n < OCTETS * GROUPS; n++) {
      const int i = n / GROUPS, group = n % GROUPS, column = step + 32 * i + 8 * t;
      const u8* address = p.x.at({first.outer + 8 * group + g, first.inner}) + 2 * column;
      const uint4 x = 8 * group + g < vectors && column < p.pitch ? load<uint4>(address) : uint4{};
#pragma unroll
      for (int term = 0; term < Weights<Element, XPair>::TERMS; term++) {
        multiply_add(sums[group], w[i][0].term(term), w[i][1].term(term), bit_cast<Octet<XPair>>(x));
      }
    }
  }
}

template <class Element, class XPair, int GROUPS, bool BESIDE>
DEVICE void run(const DenseParams& p) {
  const auto of_warps = reinterpret_cast<float (*)[8 * GROUPS][ROWS]>(shared_sums);
  const u32 most = p.experts.data ? 1 : 8 * GROUPS, token = blockIdx.x * most, vectors = min(most, p.tokens - token);
  if (p.experts.data) griddepcontrol_wait();

  float totals[GROUPS][4] = {};
#pragma unroll 1
  for (u32 slot = blockIdx.z; slot < blockIdx.z + p.summed_slots; slot++) {
    float sums[GROUPS][4] = {};
    const int expert = p.experts.data ? load<int>(p.experts.at({token, slot})) : 0;
    if (expert < 0) continue;
    add_products<Element, XPair, GROUPS, BESIDE>(sums, p, {token, slot}, vectors, expert);
    const float weight = p.topk_weights.data ? load<float>(p.topk_weights.at({token, slot})) : 1;
#pragma unroll
    for (int n = 0; n < 4 * GROUPS; n++) totals[n / 4][n % 4] += weight * sums[n / 4][n % 4];
  }

  if (!BESIDE) griddepcontrol_wait();  // A warp that had no columns has not waited yet.
  const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int n = 0; n < 4 * GROUPS; n++) {
    of_warps[threadIdx.x / 32][n / 4 * 8 + 2 * t + n % 2][g + n % 4 / 2 * 8] = totals[n / 4][n % 4];
  }
  __syncthreads();
  const u32 row = blockIdx.y * ROWS + threadIdx.x % ROWS;
  for (u32 vector = threadIdx.x / ROWS; vector < vectors && row < p.rows; vector += blockDim.x / ROWS) {
    u8* out = p.out.at({token + vector, blockIdx.z}, row);
    float y = p.bias ? p.bias[row] : 0;
    const float before = p.adds ? load<float>(out) : 0;
    for (u32 warp = 0; warp < blockDim.x / 32; warp++) y += of_warps[warp][vector][row % ROWS];
    store_float(out, p.out_type, before + activated_result(p.activation, y));
  }
  // The next launch assumes that when this one has ended, so has the one before it.
  if (BESIDE && blockIdx.x + blockIdx.y == 0) griddepcontrol_wait();
}

}  // namespace

// Each kernel is named by the most tokens in a pass, which is 8 for `beside`, and by the types of the weights and of x.
#define KERNEL(name, threads, ...)                                                                    \
  extern "C" __global__ __launch_bounds__(threads) void name(const __grid_constant__ DenseParams p) { \
    run<__VA_ARGS__>(p);                                                                              \
  }
#define WIDTHS(types, Element, XPair)                        \
  KERNEL(dense_8_##types, 512, Element, XPair, 1, false)     \
  KERNEL(dense_beside_##types, 512, Element, XPair, 1, true) \
  KERNEL(dense_32_##types, 128, Element, XPair, 4, false)
#define KERNELS(type, Element) WIDTHS(type##_float16, Element, half2) WIDTHS(type##_bfloat16, Element, nv_bfloat162)

KERNELS(float16, half)
KERNELS(bfloat16, nv_bfloat16)
KERNELS(float32, float)
