/// What a launch makes of the members of a struct, and of numbers that `<<<>>>` would convert.
#include "tests/modules/c/pointers.hpp"

namespace tenure::test {
namespace {

class Structs : public WithPointers<CheckedTest> {
 protected:
  enum class Use : std::uint8_t { none, reads, writes };

  /// How a command that takes `value` uses `memory`, as the race check tells.
  template <class T, class Given>
  Use use_of(int* memory, const Given& value) {
    const auto conflicts = [&](auto marked) {
      cu::check_races(false);
      cu::check_races(true);
      queue.invoke([](void*, T) {}, value);  // NOLINT(*-unnecessary-value-param)
      gpu.create_stream().enqueue({marked}, [](void*) {});
      return !take_errors().empty();
    };
    return conflicts(cu::reads(memory))    ? Use::writes
           : conflicts(cu::writes(memory)) ? Use::reads
                                           : Use::none;
  }
  template <class T>
  Use use_of(int* memory, const T& value) {
    return use_of<T, T>(memory, value);
  }
};

struct Empty {};

/// As CUDA's `__half2`.
struct Copied {
  Copied() = default;
  Copied(const Copied& other) : bits(other.bits + 0) {}
  Copied& operator=(const Copied&) = default;
  unsigned bits = 0;
};

struct Nested : Empty {
  Copied copied;
  char name[5];
  bool flag;
  unsigned bits : 3;
  enum { only } sort;  // NOLINT(performance-enum-size): as C code has it.
  Job jobs[2];
  std::array<const volatile void*, 2> more;
  int (*function)();
};

#pragma pack(push, 2)
class PackedClass {
 public:
  explicit PackedClass(int* pointer) : pointer_(pointer) {}

 private:
  [[maybe_unused]] int* pointer_;
};

struct Packed {
  short tag;
  const int* pointer;
};
#pragma pack(pop)

struct Hidden {
  std::uintptr_t address;
  union {
    int small;
    int* pointer;
  };
  alignas(8) unsigned char bytes[8];
};

struct Long {
  int numbers[300];
  const int* pointer;
};

class Span {
 public:
  template <class Pointer>
  Span(Pointer first) : first_(&*first) {}

 private:
  [[maybe_unused]] const int* first_;
};

struct WithClass {
  const int* before;
  Span span;
  const int* after;
};

TEST_F(Structs, APointerToConstOnlyReadsAtAnyDepth) {
  int* const p = upload({0, 0});
  Nested nested{};
  EXPECT_EQ(use_of(p, nested), Use::none);
  nested.more[1] = p + 1;
  nested.jobs[0].from = p;
  EXPECT_EQ(use_of(p, nested), Use::reads);
  EXPECT_EQ(use_of<Nested>(p, cu::writes(nested)), Use::writes);
  nested.jobs[1].to = p;
  EXPECT_EQ(use_of(p, nested), Use::writes);
  EXPECT_EQ(use_of<Nested>(p, cu::reads(nested)), Use::reads);
  EXPECT_EQ(use_of(p, Packed{1, p}), Use::reads);
}

TEST_F(Structs, APointerWhoseTypeCannotBeSeenIsFoundAndCountsAsAWrite) {
  int* const p = upload({0});
  std::array<Hidden, 3> hidden{};
  hidden[0].address = reinterpret_cast<std::uintptr_t>(p);
  hidden[1].pointer = p;
  std::memcpy(hidden[2].bytes, static_cast<const void*>(&p), sizeof hidden[2].bytes);
  for (const Hidden& each : hidden) EXPECT_EQ(use_of(p, each), Use::writes);
  EXPECT_EQ(use_of(p, hidden[0].address), Use::writes);
  EXPECT_EQ(use_of(p, std::array{PackedClass(p)}), Use::writes);
  EXPECT_EQ(use_of(p, Long{{}, p}), Use::writes);
  EXPECT_EQ(use_of(p, Span(p)), Use::writes);
  EXPECT_EQ(use_of(p, [p] { return p; }), Use::writes);
  int* const other = upload({0});
  EXPECT_EQ(use_of(p, WithClass{other, p, other}), Use::writes);
  EXPECT_NE(use_of(p, WithClass{other, other, p}), Use::none);
}

TEST_F(Structs, NumbersThatLookLikeAnAddressAreNoPointer) {
  struct Numbers {
    double real;
    std::array<std::uint32_t, 2> halves;
  };
  int* const p = upload({0});
  const Numbers numbers{std::bit_cast<double>(p), std::bit_cast<std::array<std::uint32_t, 2>>(p)};
  EXPECT_EQ(use_of(p, numbers), Use::none);
  EXPECT_EQ(use_of(p, numbers.real), Use::none);
}

TEST_F(Structs, AHandleInAClassIsRefusedButAPlainDestructorIsNot) {
  class Owning {
   public:
    explicit Owning(cu::Tensor tensor) : tensor_(std::move(tensor)) {}

   private:
    cu::Tensor tensor_;
  };
  struct Tidy : Job {
    ~Tidy() { factor = 0; }
  };
  int* const p = upload({3});
  const cu::Kernel<void(Owning)> wrong(tenure_share(scale.get()));
  EXPECT_TRUE(refuses<cu::Error>([&] { queue.launch(wrong, {}, Owning(queue.empty<int>({1}))); },
                                 {"holds a Tensor"}));
  queue.launch(cu::Kernel<void(Tidy)>(tenure_share(scale.get())), {}, Tidy{{p, p, 2}});
  EXPECT_EQ(download(p, 1), Ints{6});
}

TEST_F(Structs, AParallelBatchRunsAStructWithAnUnknownPointerAlone) {
  cu::check_races(false);
  int* const one = upload({1});
  int* const result = upload({0});
  const cu::Buffer all(to_c(ints({0, 0, 0})));
  // The first unknown address could also be the end of this memory.
  int* const known = cu::register_memory<int>(all.subbuffer(0, sizeof(int)));
  for (int turn = 1; turn < 40; ++turn) {
    const cu::Buffer unknown = all.subbuffer((1 + turn % 2) * sizeof(int), sizeof(int));
    const auto step = [&] {
      queue.launch(assign, {1, 1}, unknown, turn, 1);
      queue.launch(scale, {1, 1}, Job{unknown.native<int*>(), result, 1});
      queue.launch(assign, {1, 1}, one, 1, 1);
    };
    cu::batch(queue, step, {.parallel = true});
    EXPECT_EQ(download(result, 1), Ints{turn});
  }
  cu::free(known);
}

TEST_F(Structs, SizesAndNumbersConvertAsBetweenChevrons) {
  enum : std::uint8_t { two = 2 };
  int* const p = upload(Ints(n));
  int shared = n;
  queue.launch(assign, {std::ceil(1.5), two, ++shared}, p, std::floor(7.5F), n);
  EXPECT_EQ(download(p, n), Ints(n, 7));
  for (const double wrong : {1.5, 0x1p31, double{NAN}})
    EXPECT_TRUE(
        refuses<cu::Error>([&] { queue.launch(assign, {}, p, wrong, 0); }, {"does not fit"}));
  EXPECT_TRUE(refuses<cu::Error>([&] { queue.launch(assign, {NAN, 1}, p, 0, 0); }, {"grid"}));
}

}  // namespace
}  // namespace tenure::test
