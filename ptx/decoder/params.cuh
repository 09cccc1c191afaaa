// The parameters of the decoder's kernels. nvfp4/llm/_params.py mirrors these structs, field for field.
//
// Each row of an activation, and of a weight that is not NVFP4, is padded with zeros to a `pitch` that is a multiple of
// 16 values. The residual stream and what products give are float32. What products take is bfloat16.
#pragma once

#include "core/params.cuh"

constexpr int CHUNK_TOKENS = 512;

// In GPU memory, so that one graph serves every step. Only the last kernel of a step writes it, and the first does not
// overlap what came before. So any kernel may read it before griddepcontrol_wait.
struct State {
  int position;  // of ids[0]
  int top_k;     // 0 for no limit
  float temperature, top_p;
  u64 seed;
  int ids[CHUNK_TOKENS];
};

struct Embed {
  const State* state;
  Matrix table;  // with no scales, its `codes` are values of `type`
  float global_scale;
  float* out;
  Type type;
  int pitch;
};

struct Norm {
  const float *x, *gain;
  u8* out;
  int width, pitch;
  float epsilon;
};

struct Gate {
  const float *gate, *up;
  nv_bfloat16* out;
  int count;
};

struct Route {
  const u32* scores;  // float32
  int* ids;
  float* shares;
  int experts, scores_pitch, slots, slots_pitch;
  int normalize;  // whether the chosen experts' shares add up to 1
};

// The outer axis of x, out, experts and shares is the token, and the inner the slot. That of w is the expert.
struct Dense {
  Strided w, x, out, experts, shares;
  const float* bias;
  int rows, pitch, tokens;
  int summed_slots;  // 1 without shares
  int adds;          // to what `out` holds
};

// Queries and keys are float16, whose three more bits matter in an exponent. Values are bfloat16, for its range.
struct Attend {
  const State* state;
  const u32* qkv;                      // float32 [token][all heads of queries, then of keys, then of values]
  u16 *keys, *values;                  // [kv head][capacity][head_size]
  u32* out;                            // pairs of bfloat16
  const float *query_gain, *key_gain;  // of their RMS norms, or null
  const double* turns;                 // that each pair of a head makes for each position
  u16* queries;                        // scratch for a prompt: [token][head][head_size]
  u32* parts;                          // scratch for one token: [head][most_splits] parts
  u32* arrivals;                       // of splits, for each head; zero between launches
  int heads, kv_heads, head_size, capacity;
  int window;  // how many positions a token sees, its own among them
  int tokens;
  int most_splits, unsplit_keys;  // one token's keys are split if there are more than this
  float epsilon, rope_gain;
};

struct Choice {
  int id;  // -1 if the logits are not numbers
  float logprob;
};

struct Sample {
  State* state;
  const float* logits;
  Choice* choices;  // in the host's memory, one for each position
  int vocabulary;
};
