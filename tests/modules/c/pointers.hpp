#pragma once

#include <tenure/cu.hpp>

#include "tests/support/cuda.hpp"

namespace tenure::test {

/// As in tests/support/kernels.cu.
struct Job {
  const int* from;
  int* to;
  int factor;
};

/// For tests of raw pointers. It frees those that `upload` gave, unless the test has.
template <class Base>
class WithPointers : public Base {
 protected:
  void SetUp() override {
    Base::SetUp();
    if (this->IsSkipped()) return;
    gpu = cu::Device(to_c(this->device));
    queue = cu::Stream(to_c(this->stream));
    add = typed<void(int*, const int*, int)>("add");
    assign = typed<void(int*, int, int)>("assign");
    scale = typed<void(Job)>("scale");
  }

  void TearDown() override {
    cu::check_races(false);
    for (int* pointer : uploaded_) (void)tenure_free(pointer);
    gpu = {}, queue = {}, add = {}, assign = {}, scale = {};
    Base::TearDown();
  }

  template <class Function>
  [[nodiscard]] cu::Kernel<Function> typed(const char* name) const {
    return cu::Kernel<Function>(to_c(this->kernel(name).typed(Signature::of<Function>())));
  }

  /// Memory that is ready for any stream.
  [[nodiscard]] int* upload(const Ints& values) {
    int* const pointer = uploaded_.emplace_back(queue.template malloc<int>(values.size()));
    queue.copy(pointer, values.data(), values.size());
    queue.synchronize();
    return pointer;
  }

  [[nodiscard]] Ints download(const int* pointer, std::size_t count) const {
    Ints values(count);
    queue.copy(values.data(), pointer, count);
    return values;
  }

  /// Counts the release of a pointer's allocation, and passes the pointer on.
  static int* watch(const Probe& probe, int* pointer) {
    probe.watch(from_c<Buffer>(cu::buffer_of(pointer).get()));
    return pointer;
  }

  cu::Device gpu;
  cu::Stream queue;
  cu::Kernel<void(int*, const int*, int)> add;
  cu::Kernel<void(int*, int, int)> assign;
  cu::Kernel<void(Job)> scale;

 private:
  std::vector<int*> uploaded_;
};

}  // namespace tenure::test
