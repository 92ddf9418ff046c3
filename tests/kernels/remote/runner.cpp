// Runs the kernels for another process, so that they can be built for another CPU or with
// sanitizers. Each request on stdin is eight 64-bit words.
#include <cstdio>
#include <cstdlib>

#include "kernels.cpp"

int main() {
  enum { allocate, release, write, read, run, sample, pack };
  auto reply = [](int64_t word) { std::fwrite(&word, sizeof word, 1, stdout); };
  for (int64_t w[8]; std::fread(w, sizeof w, 1, stdin) == 1; std::fflush(stdout)) {
    void *address = reinterpret_cast<void *>(w[1]);
    if (w[0] == allocate) reply(reinterpret_cast<int64_t>(std::malloc(w[1])));
    if (w[0] == release) std::free(address);
    if (w[0] == write && std::fread(address, 1, w[2], stdin) != size_t(w[2])) return 1;
    if (w[0] == read) std::fwrite(address, 1, w[2], stdout);
    if (w[0] == run)
      reply(qk_run(static_cast<Op *>(address), w[2], w[3], reinterpret_cast<Cache *>(w[4]),
                   reinterpret_cast<int32_t *>(w[5]), w[6], w[7]));
    if (w[0] == sample) {  // from logits whose peak is 0
      float *weights = reinterpret_cast<float *>(w[3]);
      qk_weigh(static_cast<float *>(address), w[2], 0, 1, 0.9f, weights);
      reply(qk_draw(weights, w[2], 0.6));
    }
    if (w[0] == pack)
      qk_pack_codes(static_cast<int8_t **>(address), w[2], w[3], w[4], Type(w[5]),
                    reinterpret_cast<char *>(w[6]), reinterpret_cast<char *>(w[7]), 2);
  }
}
