// Adds what the table of n-grams recalls to the residual streams.

#include "decoder/reduce.cuh"
#include "decoder/segments.cuh"
#include "products/epilogue.cuh"

// grid x: tokens     y: streams
//
// Adds the value to a stream, as far as the stream matches its key, and norms what it added for the convolution.
extern "C" __global__ void ngram_gate(const __grid_constant__ NgramParams p) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int start = blockIdx.y * p.width, row = blockIdx.x * p.count * p.width + start;
  const float* keys = p.keys_and_value + blockIdx.x * (p.count + 1) * p.width;
  const float *key = keys + start, *value = keys + p.count * p.width;
  float* stream = p.streams + row;
  float match = 0, key_squares = 0, stream_squares = 0, value_squares = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < p.width; i += blockDim.x) {
    match += key[i] * stream[i] * p.match_gains[start + i];
    key_squares += key[i] * key[i], stream_squares += stream[i] * stream[i], value_squares += value[i] * value[i];
  }
  const auto scale_of = [&](float squares) { return inverse_rms(across_block(squares, Sum{}), p.width, p.epsilon); };
  match = across_block(match, Sum{}) * scale_of(key_squares) * scale_of(stream_squares);
  const float size = fabsf(match) < 1e-6f ? 1e-6f : fabsf(match), gate = sigmoid(copysignf(size * rsqrtf(size), match));
  const float scale = gate * scale_of(gate * gate * value_squares);
  for (int i = threadIdx.x; i < p.width; i += blockDim.x) {
    const float own = value[i], before = stream[i], gain = p.norm[start + i];
    stream[i] = fmaf(gate, own, before), p.normed[row + i] = own * scale * gain;
  }
}

// grid x: tokens     y: channels, one for each thread
//
// The threads of a segment's first token are the only ones to touch its state. So they also take the later tokens whose
// convolution reaches back into that.
extern "C" __global__ void ngram_convolve(const __grid_constant__ NgramParams p) {
  griddepcontrol_launch_dependents();
  const int index = blockIdx.x, channel = blockIdx.y * blockDim.x + threadIdx.x, channels = p.count * p.width;
  const BatchToken token = p.step->tokens[index];
  const auto [first_token, count] = segment_of(*p.step, index);
  griddepcontrol_wait();
  const int reach = (p.taps - 1) * p.dilation, rows = reach + FEW_TOKENS, earlier = index - first_token;
  if (token.position < 0 || channel >= channels || (earlier > 0 && earlier < reach)) return;
  u8* page = reinterpret_cast<u8*>(p.page_table[token.first_page + p.state_page]);
  float* kept = reinterpret_cast<float*>(page + p.state_offset) + channel;
  const float* x = p.normed + index * channels + channel;

#pragma unroll 1
  for (int i = 0; i == 0 || (earlier == 0 && i < min(reach, count)); i++) {
    float& out = p.streams[(index + i) * channels + channel];
    const float before = out;
    float sum = 0;
#pragma unroll 4
    for (int tap = 0; tap < p.taps; tap++) {
      const int offset = i - reach + tap * p.dilation, position = token.position + offset;
      const float* input = earlier + offset >= 0 ? x + offset * channels : kept + max(position, 0) % rows * channels;
      sum = fmaf(p.convolution[tap * channels + channel], position < 0 ? 0 : *input, sum);
    }
    out = before + silu(sum);
  }
  if (earlier > 0) return;
#pragma unroll 1
  for (int i = max(count - rows, 0); i < count; i++) kept[(token.position + i) % rows * channels] = x[i * channels];
}
