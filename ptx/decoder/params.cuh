// The parameters and sizes of the decoder's kernels. After a change, `make mirrors` writes Python's side of them.
//
// Each row of an activation, and of a dense weight, is padded with zeros to a `pitch` that is a multiple of 16 values.
// The residual stream and what products give are float32. What products take is bfloat16, or float16 after some norms.
#pragma once

#include "core/params.cuh"

constexpr int PAGE_TOKENS = 512;  // in a page of the KV cache, which is also the most in a step
constexpr int MAX_SEQUENCES = 64, MAX_TOP_LOGPROBS = 20, MAX_STOP_IDS = 16;
constexpr int MAX_QUEUED_STEPS = 16;  // whose tokens the host has not yet read
constexpr int FEW_TOKENS = 8;         // the most of one sequence in a decode step, and of all in the resident kernel
constexpr int HISTORY_TOKENS = 32768, LONGEST_MATCH = 8;  // for drafts from the text
constexpr int NOT_NUMBERS = -1, DRAFT_NOT_NUMBERS = -2;   // in place of an id, for such logits

constexpr int DECODE_WARPS = 8, PREFILL_WARPS = 4, ROPE_WARPS = 4, SAMPLER_WARPS = 32;
constexpr int TEAM = 8;                              // the most queries of one token that share a pass over its keys
constexpr int DENSE_ROWS = 16, DENSE_COLUMNS = 128;  // of a warp's step
constexpr int ROUTE_BYTES = 16;                      // of shared memory, for each of a router's logits
constexpr int STATE_SIZE = 128;                      // to which DeltaNet's heads are padded
constexpr int STATE_WARPS = 16, SCAN_WARPS = 4;      // that hold a head's state, and a part of it in prefill
constexpr int DELTA_TOKEN_BYTES = 16 * STATE_SIZE + 48;  // of shared memory, in a decode step
constexpr int SCAN_TOKENS = 16, SCAN_SHARED_BYTES = 2 * SCAN_TOKENS * (2 * STATE_SIZE + 8 * SCAN_WARPS + 2) * 4;

struct BatchToken {
  int id;
  int position;    // negative for padding, and once its sequence has stopped
  int first_page;  // where its sequence's KV cache starts in the page table. Any recurrent state lies just before
};

// Consecutive tokens of one sequence.
struct BatchSegment {
  int first_token, tokens;
};

// What one id's logit is changed by.
struct Penalty {
  float offset;  // the bias, less the penalties for presence and frequency
  int seen;      // 0 if never, 1 if in the prompt, and 2 if in the answer
};

// A token whose logits are wanted, and how to choose the next from them.
struct BatchOutput {
  int token;     // negative for padding
  int given_id;  // whose logprob is wanted in place of a choice, or negative
  int top_k;     // 0 for no limit
  float temperature, top_p, min_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  Penalty* penalties;  // for each id, or null
  const u32* mask;     // in the host's memory: a bit for each id that may be chosen, or null
  u64 seed;
  int top_logprobs;
  int stop_ids[MAX_STOP_IDS];  // padded with -1
};

// How far a sequence that samples has come.
struct Progress {
  int* history;         // [position % HISTORY_TOKENS], or null: its ids, for drafts from the text
  int end;              // the position at which it has enough tokens
  int steps;            // since the batch was uploaded
  int kept_from, kept;  // the position and the number of the last step's tokens that were right
  int has_bad_draft;
  u32 arrivals;            // of the sampler's thread blocks
  int chosen[FEW_TOKENS];  // after each of the step's tokens
};

// In GPU memory, so that one graph serves every batch of a size. The sampler moves each sequence on, so decode
// steps follow each other with no word from the host.
//
// Only the sampler and the drafter write it, and the kernel that next reads it does not overlap those. So any kernel
// may read it before griddepcontrol_wait.
struct StepInputs {
  int segment_count;
  int width;  // 1, or with drafts the tokens and outputs of each sequence: its last token, and then the drafts
  BatchSegment segments[MAX_SEQUENCES];
  BatchToken tokens[PAGE_TOKENS];
  BatchOutput outputs[MAX_SEQUENCES];
  Progress progress[MAX_SEQUENCES];
};

struct EmbedParams {
  const StepInputs* step;
  Matrix table;  // with no scales, its `codes` are values of `type`
  float global_scale;
  float* out;
  Type type;
  int pitch;
};

struct NormParams {
  const StepInputs* gathered;  // if not null, row i of `out` is for the token of its output i
  const float *x, *weight;
  u8* out;
  Type out_type;
  int width, pitch;
  float epsilon;
};

// Its state is [position % (FEW_TOKENS + 1)][pitch].
struct ShiftParams {
  const StepInputs* step;
  u16* const* page_table;
  i64 state_offset;
  const float* x;
  float* out;
  int state_page, pitch;
};

struct SiluAndMulParams {
  const float *gate, *up;
  nv_bfloat16* out;
  int count;
};

struct SigmoidGateParams {
  nv_bfloat162* x;
  const float* gates;
  int width, pitch, gates_pitch;
  int is_shared;  // whether a token has one gate, and not one for each value
};

struct RouterParams {
  const StepInputs* step;
  const u32* logits;  // float32
  int* ids;           // negative for padding
  float* topk_weights;
  int experts, logits_pitch, slots, slots_pitch;
  int normalize;   // whether a token's top-k weights add up to 1
  int has_shared;  // whether a further expert takes a further slot, with the sigmoid of a further logit
};

struct MomentsParams {
  const StepInputs* step;
  const nv_bfloat16* x;  // [token][slot][pitch], with one slot or with all
  const int* ids;        // or null
  float* sums;           // [matrix][block][16][16], with a further block for the count
  int tokens, slots, slots_pitch, x_slots, pitch;
};

// The outer axis of x, out, experts and topk_weights is the token, and the inner the slot. That of w is the expert.
struct DenseParams {
  Strided w, x, out, experts, topk_weights;
  const float* bias;
  int rows, pitch, tokens;
  int summed_slots;  // 1 without top-k weights
  int adds;          // to what `out` holds
};

// Queries and keys are float16, whose three more bits matter in an exponent. Values are bfloat16, for its range.
// A layer's part of a page is [keys, values][kv head][PAGE_TOKENS][head_size].
struct AttentionParams {
  const StepInputs* step;
  u16* const* page_table;
  i64 cache_offset;                    // of this layer in each page, in values
  const u32* qkv;                      // float32 [token][all heads of queries, then of keys, then of values]
  const u32* gates;                    // if not null, in the rows of qkv: `out` is multiplied by their sigmoid
  u32* out;                            // pairs of bfloat16
  const float *query_norm, *key_norm;  // the weights of their RMS norms, or null
  const float* key_offset;             // [kv head][head_size], which is taken off each key after RoPE, or null
  const double* frequencies;           // of each pair of a head, in cycles for each position
  u16* queries;                        // scratch for prefill: [token][head][head_size]
  u32* parts;                          // scratch for the splits' results
  u32* counts;                         // of splits: in decode those that have arrived, and in prefill each token's
  int heads, kv_heads, head_size;
  int qkv_pitch, out_pitch;  // in words
  int window;                // how many positions a token sees, its own among them
  int hides_first;           // whether later tokens do not see position 0. Only decode takes this
  int most_splits;
  int unsplit_keys, split_tiles;  // in decode: the most keys that are not split, and then the fewest tiles in a split
  float epsilon, rope_gain;
  float score_scale;  // turns the product of a query and a key into a power of two
};

// What a token does to one head's state.
struct DeltaUpdate {
  float key[STATE_SIZE], deltas[STATE_SIZE];
  float decay, padding[3];
};

// A layer's state is [value head][column of values][column of keys], padded to STATE_SIZE. Then come the convolution's
// last inputs, as [position % (taps - 1 + FEW_TOKENS)][channel], so that a decode step writes none that it reads.
struct DeltaNetParams {
  const StepInputs* step;
  u16* const* page_table;
  i64 state_offset;          // in its page, in bytes
  const float* inputs;       // [token][all heads of q, then of k, v and z, and then b and a]
  const float* convolution;  // [taps][convolution_pitch]
  const float *rates, *dt_bias, *norm;
  float* mixed;   // scratch for prefill: [token][head of q, k or v][STATE_SIZE]. Each v is replaced by its result
  float2* gates;  // scratch for prefill: [token][value head], the decay and beta
  DeltaUpdate* updates;  // [token][value head]. A step with drafts writes these, and leaves the state as it is
  nv_bfloat16* out;
  int state_page;  // from a token's first_page, so it is negative
  int key_heads, value_heads, key_size, value_size, taps;
  int inputs_pitch, convolution_pitch, out_pitch;
  float epsilon;
};

struct SampledToken {
  int kept;  // in a sequence's first: how many of its results count
  int id;
  float logprob;
  int top_ids[MAX_TOP_LOGPROBS];
  float top_logprobs[MAX_TOP_LOGPROBS];
};

struct SamplerParams {
  StepInputs* step;
  StepInputs* other;  // with drafts from an MTP head: the head's inputs in the model's step, and the other way round
  const float* logits;
  float* penalized;       // scratch of the same shape
  SampledToken* results;  // in the host's memory: [MAX_QUEUED_STEPS][MAX_SEQUENCES]
  int vocabulary, pitch;
  int draft;  // which it chooses, from 1 on, or 0 in the model's own step
};

struct FillParams {
  uint4* target;
  int count;
  u32 word;
};
