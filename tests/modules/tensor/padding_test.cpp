/// The copy of an argument that has zeros for its padding.
#include <tenure/padding.hpp>
// Last, because it imports.
#include "tests/support/test.hpp"

namespace tenure::test {
namespace {

struct Inner {
  char letter;
  double number;
};

class Hidden {
 public:
  void set() {
    letter_ = 'h';
    size_ = 3;
  }

 private:
  char letter_;
  int size_;
};

enum class Colour : std::uint8_t { red = 1 };

struct Outer : Inner {
  bool flag;
  const int* pointer;
  Inner several[2];  // NOLINT(modernize-avoid-c-arrays)
  Colour colour;
  std::array<short, 3> numbers;
  Hidden hidden;
};

template <class T, class Set>
std::vector<unsigned char> bytes_after(int garbage, const Set& set, bool zeroed) {
  T value;
  std::memset(static_cast<void*>(&value), garbage, sizeof value);
  set(value);
  const padding::Zeroed<T> copy(value);
  const auto* first = static_cast<const unsigned char*>(zeroed ? copy.data() : &value);
  return {first, first + sizeof value};
}

TEST(Padding, IsZeroedInBasesArraysAndClassesAndNothingElseIs) {
  static const int target = 0;
  const auto set = [](Outer& value) {
    for (Inner* each : {static_cast<Inner*>(&value), &value.several[0], &value.several[1]}) {
      each->letter = 'a';
      each->number = -0.1;
    }
    value.flag = true;
    value.pointer = &target;
    value.colour = Colour::red;
    value.numbers = {-1, -2, -3};
    value.hidden.set();
  };
  EXPECT_EQ(bytes_after<Outer>(0xa5, set, true), bytes_after<Outer>(0, set, false));
}

TEST(Padding, LeavesBitFieldsAndEveryMemberOfAUnionWhole) {
  struct Bits {
    unsigned low : 3;
    double number;
  };
  const auto set_bits = [](Bits& value) { value.low = 5, value.number = -0.1; };
  EXPECT_EQ(bytes_after<Bits>(0, set_bits, true), bytes_after<Bits>(0, set_bits, false));

  struct Either {
    union {
      char letter;
      double number;
    };
    char tag;
  };
  const auto set_number = [](Either& value) { value.number = -0.1, value.tag = 'n'; };
  EXPECT_EQ(bytes_after<Either>(0xa5, set_number, true), bytes_after<Either>(0, set_number, false));
}

}  // namespace
}  // namespace tenure::test
