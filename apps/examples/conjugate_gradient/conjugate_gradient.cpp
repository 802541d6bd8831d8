/// Solves Poisson's equation on a grid by conjugate gradients, in two ways. The first launches
/// kernels on a stream, and tests for convergence on the host after each step. The second runs the
/// whole loop on the GPU, as a graph's while node.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <exception>
#include <functional>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "modules/support/text.hpp"

import tenure;

namespace {

constexpr int side = 128;
constexpr int n = side * side;
constexpr double tolerance = 1e-20;  // The squared residual at which the solver stops.

constexpr const char* source = R"(
struct Scalars { double rr, pap, next_rr, steps; };

__device__ int cell() { return blockIdx.x * blockDim.x + threadIdx.x; }

__device__ void accumulate(double* sum, double term) {
  for (int lanes = 16; lanes > 0; lanes /= 2) term += __shfl_down_sync(~0u, term, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(sum, term);
}

extern "C" __global__ void start(const double* b, double* x, double* r, double* p, Scalars* s) {
  const int i = cell();
  x[i] = 0;
  r[i] = p[i] = b[i];
  accumulate(&s->rr, b[i] * b[i]);
}

extern "C" __global__ void multiply(const double* p, double* ap, Scalars* s, int side) {
  const int i = cell(), row = i / side, column = i % side;
  ap[i] = 4 * p[i] - (row > 0 ? p[i - side] : 0) - (row + 1 < side ? p[i + side] : 0) -
          (column > 0 ? p[i - 1] : 0) - (column + 1 < side ? p[i + 1] : 0);
  accumulate(&s->pap, p[i] * ap[i]);
}

extern "C" __global__ void descend(const double* p, const double* ap, double* x, double* r,
                                   Scalars* s) {
  const int i = cell();
  x[i] += s->rr / s->pap * p[i];
  r[i] -= s->rr / s->pap * ap[i];
  accumulate(&s->next_rr, r[i] * r[i]);
}

extern "C" __global__ void turn(const double* r, double* p, const Scalars* s) {
  p[cell()] = r[cell()] + s->next_rr / s->rr * p[cell()];
}

extern "C" __global__ void advance(Scalars* s) { *s = {s->next_rr, 0, 0, s->steps + 1}; }

extern "C" __global__ void advance_and_test(Scalars* s, unsigned long long again, double tolerance,
                                            int most_steps) {
  *s = {s->next_rr, 0, 0, s->steps + 1};
  cudaGraphSetConditional(again, s->rr > tolerance && s->steps < most_steps);
})";

struct Scalars {
  double rr, pap, next_rr, steps;
};

/// Computes the expected solution by successive over-relaxation. The method differs from the GPU's,
/// so the two cannot share a mistake.
std::vector<double> solve_on_cpu(std::span<const double> b) {
  std::vector<double> x(n);
  const auto at = [&](int row, int column) {
    return row < 0 || row == side || column < 0 || column == side ? 0 : x[row * side + column];
  };
  const double omega = 2 / (1 + std::sin(std::acos(-1.0) / (side + 1)));
  for (int sweep = 0; sweep < 8 * side; ++sweep) {
    for (int i = 0; i < n; ++i) {
      const int row = i / side;
      const int column = i % side;
      const double around =
          at(row - 1, column) + at(row + 1, column) + at(row, column - 1) + at(row, column + 1);
      x[i] += omega * ((b[i] + around) / 4 - x[i]);
    }
  }
  return x;
}

class Solver {
 public:
  Solver(const tenure::Device& device, const tenure::Buffer& right_side)
      : stream_(device.create_stream()),
        code_(tenure::compile(tenure::Source::cuda(source), {.target = device})),
        seen_(device.pinned_memory().allocate(sizeof(Scalars))),
        solution_(device.pinned_memory().allocate(n * sizeof(double))),
        graph_(device) {
    stream_.copy(b_, right_side);
    // Streams and graphs have the same member functions, so `begin`, `step` and `end` serve both.
    // The loop repeats until the kernel advance_and_test sets the condition `again` to zero.
    const tenure::Condition again = graph_.create_condition(1);
    begin(graph_);
    const tenure::Graph loop = graph_.run_while(again).body();
    step(loop);
    loop.launch(code_.kernel("advance_and_test"), {}, scalars_, again, tolerance, n);
    end(graph_);
    replay_ = graph_.instantiate();
  }

  void solve_by_launches() const {
    begin(stream_);
    do {
      step(stream_);
      stream_.launch(advance_, {}, scalars_);
      stream_.copy(seen_, scalars_);
      stream_.synchronize();
    } while (scalars().rr > tolerance && scalars().steps < n);
    end(stream_);
    stream_.synchronize();
  }

  void solve_by_graph() const {
    stream_.launch(replay_);
    stream_.synchronize();
  }

  [[nodiscard]] const Scalars& scalars() const { return seen_.values<const Scalars>()[0]; }
  [[nodiscard]] std::span<double> solution() const { return solution_.values<double>(); }

 private:
  void begin(const auto& target) const {
    target.fill(scalars_, 0.0);
    target.launch(start_, cells_, b_, x_, r_, p_, scalars_);
  }

  void step(const auto& target) const {
    target.launch(multiply_, cells_, p_, ap_, scalars_, side);
    target.launch(descend_, cells_, p_, ap_, x_, r_, scalars_);
    target.launch(turn_, cells_, r_, p_, scalars_);
  }

  void end(const auto& target) const {
    target.copy(solution_, x_);
    target.copy(seen_, scalars_);
  }

  [[nodiscard]] tenure::Buffer vector() const { return stream_.allocate(n * sizeof(double)); }

  tenure::Stream stream_;
  tenure::Code code_;
  tenure::Buffer seen_;
  tenure::Buffer solution_;
  tenure::Graph graph_;
  tenure::Executable replay_;
  tenure::LaunchOptions cells_{.grid = n / 256, .block = 256};
  tenure::Kernel start_ = code_.kernel("start");
  tenure::Kernel multiply_ = code_.kernel("multiply");
  tenure::Kernel descend_ = code_.kernel("descend");
  tenure::Kernel turn_ = code_.kernel("turn");
  tenure::Kernel advance_ = code_.kernel("advance");
  tenure::Buffer b_ = vector(), x_ = vector(), r_ = vector(), p_ = vector(), ap_ = vector();
  tenure::Buffer scalars_ = stream_.allocate(sizeof(Scalars));
};

}  // namespace

int main() try {
  if (tenure::Device::cuda_count() == 0) {
    std::puts("This example needs a GPU.");
    return 77;
  }
  const tenure::Device device = tenure::Device::cuda(0);
  const tenure::Buffer b = device.pinned_memory().allocate(n * sizeof(double));
  for (int i = 0; double& value : b.values<double>()) value = std::sin(0.01 * i++) + 0.5;
  const std::vector<double> expected = solve_on_cpu(b.values<const double>());
  const Solver solver(device, b);

  struct Way {
    const char* name;
    void (Solver::*solve)() const;
    std::vector<double> milliseconds{};
    double error = 0;
    double steps = 0;
  };
  std::vector<Way> ways{{"stream launches", &Solver::solve_by_launches},
                        {"one while node", &Solver::solve_by_graph}};
  for (int round = 0; round < 3; ++round) {
    for (Way& way : ways) {
      std::ranges::fill(solver.solution(), 0);
      const auto start = std::chrono::steady_clock::now();
      (solver.*way.solve)();
      const std::chrono::duration<double, std::milli> took =
          std::chrono::steady_clock::now() - start;
      way.milliseconds.push_back(took.count());
      way.steps = solver.scalars().steps;
      for (int i = 0; i < n; ++i) {
        const double error = std::abs(solver.solution()[i] / expected[i] - 1);
        if (!(error <= way.error)) way.error = std::isnan(error) ? INFINITY : error;
      }
    }
  }
  for (Way& way : ways) {
    std::ranges::sort(way.milliseconds);
    std::puts(text("{:16} {:4} steps in {:6.2f} ms, within {:.1e} of the CPU's solution", way.name,
                   way.steps, way.milliseconds[1], way.error)
                  .c_str());
  }
  return ways[0].error < 1e-8 && ways[1].error < 1e-8 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "conjugate_gradient: %s\n", error.what());
  return 1;
}
