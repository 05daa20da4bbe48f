#include "soak/worker.hpp"

#include <omp.h>

#include <cstdio>

namespace billfish::soak {
namespace {

constexpr Sizes kGpuSizes{4096, 256, 96'000'000, 6000, 512 << 20};
constexpr Sizes kCpuSizes{256, 16, 1'000'000, 80, 16 << 20};

}  // namespace

void give_up(const std::string& reason) {
  std::printf("FAILED: %s\n", reason.c_str());
  std::fflush(stdout);
  std::_Exit(1);
}

Worker::Worker(const Device& device, uint64_t seed)
    : sizes_(device.kind == BILLFISH_CUDA ? kGpuSizes : kCpuSizes),
      dice_(seed),
      stream_(device),
      workspace_(device, sizes_.workspace_bytes) {
  workspace_.fill(0xFF);
  begin("starting");
}

void Worker::run_until(Clock::time_point end) {
  omp_set_num_threads(1);
  try {
    do {
      change_a_tenant();
      if (dice_.one_in(3)) change_a_direct_job();
      // Repeats cost the host little, so they are what keeps both streams busy at once.
      const int bursts = stream_.device().kind == BILLFISH_CUDA ? 4 : 1;
      for (int burst = 0; burst < bursts; ++burst) run_every_job();
    } while (Clock::now() < end);
  } catch (const std::exception& error) {
    give_up(error.what() + (", while " + activity().text));
  }
  begin("destroying its layers");
  for (Tenant& tenant : tenants_) {
    tenant.jobs = {};
    tenant.block.reset();
  }
  direct_jobs_ = {};
}

void Worker::change_a_tenant() {
  Tenant& tenant = tenants_[dice_.below(tenants_.size())];
  if (!tenant.block || dice_.one_in(6)) {
    begin("replacing layers");
    tenant.jobs = {};
    tenant.block = std::make_unique<Block>(stream_, sizes_, dice_);
    tally_.layers += 2;
  }
  Block& block = *tenant.block;
  std::unique_ptr<Job>& job = tenant.jobs[dice_.below(tenant.jobs.size())];
  if (!job || dice_.one_in(3)) {
    int64_t tokens = dice_.spread(1, sizes_.most_tokens);
    while (tokens > 1 && block.workspace_bytes(tokens) > workspace_.size()) tokens /= 2;
    begin("making a batch of " + std::to_string(tokens) + " tokens; " + block.describe());
    job = make_layer_job(block, workspace_, tokens, dice_);
    job->start(dice_, tally_);
  } else if (dice_.one_in(2)) {
    begin("renewing " + job->describe());
    job->renew(dice_);
  } else {
    begin("updating " + block.describe());
    block.update(dice_, tally_);
  }
}

void Worker::change_a_direct_job() {
  std::unique_ptr<Job>& job = direct_jobs_[dice_.below(direct_jobs_.size())];
  if (job && dice_.one_in(2)) {
    begin("renewing " + job->describe());
    return job->renew(dice_);
  }
  job = dice_.one_in(4) ? make_indexer_job(stream_, sizes_, dice_)
                        : make_gemm_job(stream_, workspace_, sizes_, dice_);
  begin("starting " + job->describe());
  job->start(dice_, tally_);
}

void Worker::run_every_job() {
  std::vector<Job*> jobs;
  std::string text = "running";
  int most_repeats = 0;
  for (const auto* pair : {&tenants_[0].jobs, &direct_jobs_, &tenants_[1].jobs}) {
    for (const auto& job : *pair) {
      if (!job) continue;
      jobs.push_back(job.get());
      text += "\n  " + job->describe();
      most_repeats = std::max(most_repeats, job->repeats());
    }
  }
  begin(text);
  for (const Job* job : jobs) job->poison_outputs();
  for (int repeat = 0; repeat < most_repeats; ++repeat) {
    for (const Job* job : jobs) {
      if (repeat < job->repeats()) job->enqueue(repeat);
    }
  }
  stream_.wait();
  for (Job* job : jobs) {
    begin("checking " + job->describe());
    job->check(dice_, tally_);
  }
}

void Worker::begin(const std::string& text) {
  const std::lock_guard lock(mutex_);
  activity_ = {text, Clock::now()};
}

Worker::Activity Worker::activity() const {
  const std::lock_guard lock(mutex_);
  return activity_;
}

}  // namespace billfish::soak
