// A batch for a block, at addresses that stay the same. Each repeat of it has outputs of its own, so that
// calls follow each other with nothing between them and yet every one is checked.
#pragma once

#include "soak/judge.hpp"

namespace billfish::soak {

class Job {
 public:
  Job(const Block& block, const Buffer& workspace, int64_t tokens, Dice& dice, Tally& tally);
  Job(const Job&) = delete;  // its graph refers to it
  Job& operator=(const Job&) = delete;

  [[nodiscard]] int repeats() const { return repeats_; }
  [[nodiscard]] std::string describe() const;

  // New input and routing.
  void renew(Dice& dice);
  void poison_outputs() const;
  void enqueue(int repeat) const;
  // The first result on new data goes to the oracle, and every other must have its bits. Throws if not.
  void check(Dice& dice, Tally& tally);

 private:
  // The offsets of one repeat's outputs.
  struct Layout {
    int64_t projected_stride;
    size_t ids;
    size_t weights;
    size_t output;
    size_t bytes;
  };

  static Layout lay_out(const Block& block, int64_t tokens);
  void call(int repeat) const;
  [[nodiscard]] Sample sample(Dice& dice) const;
  [[nodiscard]] std::string place_of(size_t offset) const;

  const Block& block_;
  const Buffer& workspace_;
  int64_t tokens_;
  Layout layout_;
  int repeats_;
  bool routed_;
  std::vector<uint16_t> input_;
  std::vector<int32_t> ids_;  // these two stand in for the router
  std::vector<float> weights_;
  Buffer device_input_;
  Buffer device_ids_;
  Buffer device_weights_;
  Buffer outputs_;
  std::function<void()> replay_;  // of the first half of the repeats, or empty
  std::vector<uint8_t> expected_;
  int64_t judged_version_ = -1;  // of the block's weights; -1 after new input
};

}  // namespace billfish::soak
