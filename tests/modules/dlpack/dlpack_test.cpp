#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

#include "tests/modules/core/manual_timeline.hpp"
#include "tests/support/cuda.hpp"

import tenure.core;

namespace tenure::test {
namespace {

class DLPack : public Test {
 protected:
  Producer producer;
  std::array<int, 12> data{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
};

template <class Managed>
auto guard(Managed* managed) {
  return std::unique_ptr<Managed, void (*)(Managed*)>(managed, managed->deleter);
}

Dims strides_of(const DLTensor& tensor) { return std::span(tensor.strides, tensor.ndim); }

TEST_F(DLPack, NullStridesAreRowMajorAndExportFillsThemIn) {
  for (const Tensor& tensor : {from_dlpack(producer.give(data.data(), {.shape = {3, 4}})),
                               from_dlpack(producer.give_legacy(data.data(), {.shape = {3, 4}}))}) {
    EXPECT_EQ(tensor.at<int>({2, 1}), 9);
    EXPECT_EQ(strides_of(guard(to_dlpack(tensor))->dl_tensor), Dims(4, 1));
    EXPECT_EQ(strides_of(guard(to_legacy_dlpack(tensor))->dl_tensor), Dims(4, 1));
  }
  EXPECT_EQ(producer.deleter.releases(), 2);
}

TEST_F(DLPack, AByteOffsetIsHonouredAndExportFoldsItIntoData) {
  const Tensor tensor = from_dlpack(producer.give(data.data(), {.shape = {4}, .byte_offset = 8}));
  EXPECT_EQ(tensor.at<int>(0), 2);
  const auto exported = guard(to_dlpack(tensor.slice(0, 1, {})));
  EXPECT_EQ(exported->dl_tensor.data, &data[3]);
  EXPECT_EQ(exported->dl_tensor.byte_offset, 0U);
}

TEST_F(DLPack, EmptyTensorsScalarsAndNullDeletersImport) {
  EXPECT_EQ(from_dlpack(producer.give(nullptr, {.shape = {0, 3}})).shape(), Dims(0, 3));
  EXPECT_EQ(from_dlpack(producer.give(&data[7], {})).at<int>({}), 7);
  EXPECT_EQ(producer.deleter.releases(), 2);

  const auto kept = guard(producer.give(data.data(), {.shape = {2}}));
  kept->deleter = nullptr;
  EXPECT_EQ(from_dlpack(kept.get()).at<int>(1), 1);
  EXPECT_EQ(producer.deleter.releases(), 2);
}

TEST_F(DLPack, NegativeAndZeroStridesRoundTripWithTheirByteExtent) {
  const Tensor tensor =
      from_dlpack(producer.give(&data[8], {.shape = {3, 5, 2}, .strides = {-4, 0, 1}}));
  EXPECT_EQ(tensor.owner()->memory_range().address, data.data());
  EXPECT_EQ(tensor.owner()->memory_range().bytes, 10 * sizeof(int));
  const Tensor back = from_dlpack(to_dlpack(tensor));
  EXPECT_EQ(back.strides(), Dims(-4, 0, 1));
  EXPECT_EQ(back.at<int>({2, 4, 1}), 1);
}

TEST_F(DLPack, EveryDTypeRoundTripsWithItsSize) {
  struct Case {
    const char* name;
    DLDataType dtype;
    std::size_t bytes_of_three;
  };
  for (const auto& [name, dtype, bytes] :
       std::initializer_list<Case>{{"bool", {kDLBool, 8, 1}, 3},
                                   {"int4", {kDLInt, 4, 1}, 2},
                                   {"int8x4", {kDLInt, 8, 4}, 12},
                                   {"uint1", {kDLUInt, 1, 1}, 1},
                                   {"uint64", {kDLUInt, 64, 1}, 24},
                                   {"float16", {kDLFloat, 16, 1}, 6},
                                   {"bfloat16", {kDLBfloat, 16, 1}, 6},
                                   {"opaque64", {kDLOpaqueHandle, 64, 1}, 24},
                                   {"complex128", {kDLComplex, 128, 1}, 48},
                                   {"float8_e3m4", {kDLFloat8_e3m4, 8, 1}, 3},
                                   {"float8_e4m3", {kDLFloat8_e4m3, 8, 1}, 3},
                                   {"float8_e4m3b11fnuz", {kDLFloat8_e4m3b11fnuz, 8, 1}, 3},
                                   {"float8_e4m3fn", {kDLFloat8_e4m3fn, 8, 1}, 3},
                                   {"float8_e4m3fnuz", {kDLFloat8_e4m3fnuz, 8, 1}, 3},
                                   {"float8_e5m2", {kDLFloat8_e5m2, 8, 1}, 3},
                                   {"float8_e5m2fnuz", {kDLFloat8_e5m2fnuz, 8, 1}, 3},
                                   {"float8_e8m0fnu", {kDLFloat8_e8m0fnu, 8, 1}, 3},
                                   {"float6_e2m3fn", {kDLFloat6_e2m3fn, 6, 1}, 3},
                                   {"float6_e3m2fnx4", {kDLFloat6_e3m2fn, 6, 4}, 9},
                                   {"float6_e3m2fn_padded", {kDLFloat6_e3m2fn, 6, 1}, 3},
                                   {"float4_e2m1fn", {kDLFloat4_e2m1fn, 4, 1}, 2},
                                   {"float4_e2m1fnx2", {kDLFloat4_e2m1fn, 4, 2}, 3},
                                   {"float4_e2m1fn_padded", {kDLFloat4_e2m1fn, 4, 1}, 3}}) {
    SCOPED_TRACE(name);
    const bool padded = std::string_view(name).ends_with("_padded");
    const std::uint64_t flags = padded ? DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED : 0;
    const Tensor tensor =
        from_dlpack(producer.give(data.data(), {.shape = {3}, .dtype = dtype, .flags = flags}));
    EXPECT_EQ(to_string(tensor.dtype()), name);
    EXPECT_EQ(tensor.dtype(), DType::parse(name));
    EXPECT_EQ(tensor.layout().span_bytes(), bytes);
    const auto exported = guard(to_dlpack(tensor));
    EXPECT_EQ(std::memcmp(&exported->dl_tensor.dtype, &dtype, sizeof dtype), 0);
    EXPECT_EQ(exported->flags, flags);
    if (padded) {
      EXPECT_TRUE(refuses([&] { return to_legacy_dlpack(tensor); }, {"padded"}));
    }
  }
}

TEST_F(DLPack, ReadOnlySurvivesSlicingAndExportAndRefusesWrites) {
  const Tensor view =
      from_dlpack(
          producer.give(data.data(), {.shape = {12}, .flags = DLPACK_FLAG_BITMASK_READ_ONLY}))
          .slice(0, 0, 4);
  EXPECT_EQ(guard(to_dlpack(view))->flags, DLPACK_FLAG_BITMASK_READ_ONLY);
  EXPECT_TRUE(from_dlpack(to_dlpack(view)).is_read_only());
  const Stream stream = Device::host().create_stream();
  EXPECT_TRUE(refuses([&] { stream.copy(view, stream.empty(4, dtype::int32)); }, {"read-only"}));
  EXPECT_TRUE(refuses([&] { stream.fill(view, 1); }, {"read-only"}));
  EXPECT_TRUE(refuses([&] { return view.values<int>(); }, {"read-only"}));
  EXPECT_TRUE(refuses([&] { return to_legacy_dlpack(view); }, {"read-only", "1.0"}));
}

TEST_F(DLPack, ACopyIsFlaggedAsOne) {
  const Tensor tensor = from_dlpack(producer.give_counting({2}));
  EXPECT_EQ(guard(to_dlpack(tensor, {.copied = true}))->flags, DLPACK_FLAG_BITMASK_IS_COPIED);
}

TEST_F(DLPack, ABadFieldIsNamedAndTheDeleterRunsOnce) {
  constexpr std::int64_t huge = std::int64_t{1} << 62;
  using Managed = DLManagedTensorVersioned;
  const std::initializer_list<std::pair<const char*, void (*)(Managed&)>> faults{
      {"version is 2", [](Managed& m) { m.version.major = 2; }},
      {"negative extent", [](Managed& m) { m.dl_tensor.shape[1] = -1; }},
      {"ndim is 65", [](Managed& m) { m.dl_tensor.ndim = 65; }},
      {"ndim is -1", [](Managed& m) { m.dl_tensor.ndim = -1; }},
      {"shape is null", [](Managed& m) { m.dl_tensor.shape = nullptr; }},
      {"data is null", [](Managed& m) { m.dl_tensor.data = nullptr; }},
      {"device_id is 999", [](Managed& m) { m.dl_tensor.device = {kDLCUDA, 999}; }},
      {"device_id is -1", [](Managed& m) { m.dl_tensor.device = {kDLCUDA, -1}; }},
      {"device_type is 8", [](Managed& m) { m.dl_tensor.device.device_type = kDLMetal; }},
      {"dtype", [](Managed& m) { m.dl_tensor.dtype.code = 99; }},
      {"dtype", [](Managed& m) { m.dl_tensor.dtype.lanes = 0; }},
      {"dtype", [](Managed& m) { m.dl_tensor.dtype = {kDLFloat4_e2m1fn, 8, 1}; }},
      {"overflows", [](Managed& m) { m.dl_tensor.shape[0] = huge; }},
      {"overflows", [](Managed& m) { m.dl_tensor.strides[0] = INT64_MIN; }},
      {"byte_offset", [](Managed& m) { m.dl_tensor.byte_offset = UINT64_MAX; }},
      {"address space", [](Managed& m) { m.dl_tensor.strides[0] = -(huge >> 8); }}};
  int expected = 0;
  for (const auto& [words, spoil] : faults) {
    Managed* managed = producer.give(data.data(), {.shape = {3, 4}, .strides = {4, 1}});
    spoil(*managed);
    EXPECT_TRUE(refuses([&] { return from_dlpack(managed); }, {words}));
    EXPECT_EQ(producer.deleter.releases(), ++expected) << words;
  }
}

TEST_F(DLPack, WhatADeleterThrowsGoesToTheErrorHandler) {
  float value = 0;
  DLManagedTensor managed{};
  managed.dl_tensor = {&value, {kDLCPU, 0}, 0, {kDLFloat, 32, 1}, nullptr, nullptr, 0};
  managed.deleter = [](DLManagedTensor* /*self*/) { throw std::runtime_error("from a deleter"); };
  (void)from_dlpack(&managed);
  const std::vector<std::string> errors = take_errors();
  ASSERT_EQ(errors.size(), 1U);
  EXPECT_TRUE(mentions(errors[0], {"from a deleter"}));
}

TEST_F(DLPack, TheHighestRankRoundTrips) {
  const Tensor tensor =
      from_dlpack(producer.give(data.data(), {.shape = std::vector<std::int64_t>(max_rank, 1)}));
  EXPECT_EQ(from_dlpack(to_legacy_dlpack(tensor)).rank(), max_rank);
  EXPECT_TRUE(refuses([&] { return tensor.unsqueeze(0); }, {"limit of 64"}));
}

TEST_F(DLPack, AForkedChildFindsTheWorkOnAViewOfWhatItsParentHasExportedToo) {
  const Tensor tensor = from_dlpack(producer.give(data.data(), {.shape = {4}}));
  (void)from_dlpack(to_dlpack(tensor));
  const pid_t child = fork();
  if (child == 0) {
    (void)to_dlpack(tensor);
    const Tensor view = from_dlpack(producer.give(data.data(), {.shape = {4}}));
    const Ref<ManualTimeline> timeline = make_owner<ManualTimeline>();
    timeline->use({view});
    _exit(detail::work_reaching(*tensor.owner()).size() == 1 ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace tenure::test
