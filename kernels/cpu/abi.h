// What Python hands to the kernels. abi.py mirrors every definition here, field for field.
#pragma once
#include <cstdint>

// Raise it with any change here, or to the layout of weights or the cache.
constexpr int kLayoutVersion = 12;

enum class Kind : int32_t {
  lookup, affine, add, multiply, activate, soft_cap, norm, quantize, linear, cache, attend, route,
  experts, convolve, recur, select, head_linear, adapt
};
enum class Type : int32_t {
  f32, f16, bf16, fp8, int8, int4, int2, int3, int5, int6, nvfp4, mxfp4, int16
};
enum class Activation : int32_t {
  none, silu, gelu, gelu_tanh, relu, relu2, sigmoid, clamped_swiglu
};
enum class Scaling : int32_t { none, group, token, fixed };  // what shares a scale in 8 bits

struct Rows {
  float *data;
  int64_t stride;  // in floats
  float *operator[](int64_t row) const { return data + row * stride; }
};

struct Op {
  Kind kind;
  int32_t inputs, outputs;  // channels in a row
  int32_t block;            // inputs that share a scale, if weights have one for each group
  Rows x, y, out;           // y is the other operand, the residual, the values to cache, or routes

  Type type;            // of `weights`
  Type scale_type;      // of a table's `scales`. Its `bias` is then int8 zero points, if it has any
  const void *weights;  // a table, a packed matrix, a norm's gain or the channels to select
  const float *bias;
  const float *scales;  // for each output of a matrix of FP8 or FP4
  float scale, shift;   // of affine; `scale` also multiplies attention scores
  float cap;            // of soft_cap, or on attention scores; 0 is none
  int32_t by_position;  // lookup indexes by position, not token

  int32_t norm_width, norm_groups, centered;
  float eps;

  Activation activation;
  int32_t gated;
  float limit, alpha;  // of the clamped SwiGLU

  Scaling scaling;
  int32_t group;  // inputs in an int8 group; 0 rounds to FP8 and leaves floats
  float input_scale;
  int32_t fp8_group;  // inputs that share a scale, when they go to FP8 by group

  int64_t cache_offset, head_bytes;  // where the layer starts in a block, and each KV head's size
  int32_t table;                     // which of a chunk's block tables is the layer's
  int32_t heads, kv_heads, head_dim, window;
  int32_t query_interval;  // queries are times 1 + beta ln(1 + position / interval), if it is set
  float query_beta;
  const float *rotary;
  int32_t rotary_width;
  float k_scale, v_scale;
  const float *sinks;
  int32_t latent;  // if it is set, x is the part of a key or query that turns, and y the rest

  // A router's fields are `Routing`'s. Its `bias` and `scales` have an entry for each expert.
  int32_t experts, top_k, sigmoid, renormalize, groups, top_groups;
  const Op *layers;     // of each expert in turn: gate and up, then down
  Rows inner, results;  // what those two give, with a row for each choice of each token
  // In `adapt`, an expert is one head of one adapter, and `inputs` is the highest rank. Where an
  // adapter has no term, its two layers have no outputs.

  // A recurrence's x and y are q and k, in `kv_heads` heads of `head_dim`.
  Rows values, gates;
  const int32_t *places;  // of each piece of a state: which of its blocks, and an offset in floats
  int32_t taps, value_dim, delta;
  float least_step, most_step;
};

struct Cache {
  char *pool;
  int64_t block_bytes;
  Type type;
  int32_t blocks, tables;       // in the pool, and of each chunk
  int32_t vocabulary, context;  // the bounds that a step is checked against
  int32_t state_blocks;         // that hold one recurrent state
};
